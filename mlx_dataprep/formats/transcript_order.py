"""Puts a conversation's messages in order, or says why their order cannot be told."""

import re
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

from mlx_dataprep.errors import UsageError, did_you_mean
from mlx_dataprep.findings import Fault, Remedy, place
from mlx_dataprep.formats.order_keys import (
    DATE_ORDERS,
    DAY_FIRST,
    MONTH_FIRST,
    NO_YEAR,
    TIME_OF_DAY,
    YEAR_FIRST,
    DateEvidence,
    OrderKey,
    mixes_units,
    order_key,
    unknown_zone,
    with_hours,
)
from mlx_dataprep.records import Json

_KEEP_ORDER = "--map order= keeps the file's order."
_ORDER_HINT = f"Write it as a number or a time such as 2026-03-01 09:10, or map another column. {_KEEP_ORDER}"
_WITH_DECIMAL_COMMA = re.compile(r"(?:[0-9]+|[1-9][0-9]{0,2}(?:\.[0-9]{3})+)(?:,[0-9]+)?")
_NEARLY_A_YEAR, _NEARLY_A_DAY = timedelta(days=330), timedelta(hours=20)


class StoredMessage(NamedTuple):
    file: str
    line: int
    original: Any
    order: str | None  # None if no column gives the order
    speaker: str
    converted: Json | Fault  # a chat that holds this one message
    is_in_thread: bool = False  # of a messenger, where a thread is one conversation whatever its pauses

    @property
    def message(self) -> Json:
        return self.converted["messages"][0] if isinstance(self.converted, dict) else {}

    @property
    def role(self) -> str | None:
        return self.message.get("role")


class BadOrder(Exception):
    def __init__(self, message: StoredMessage, text: str, hint: str = _ORDER_HINT) -> None:
        self.fault = Fault("invalid-record", text, hint).at(message.file, message.line)


def unclear_dates(text: str, *orders: str) -> Fault:
    """A fault that only the user can settle, by saying how the dates are written."""
    remedies = (Remedy.unsafe(map=(f"dates={order}",)) for order in (*orders, DAY_FIRST, MONTH_FIRST))
    return Fault("invalid-record", text).offering(*remedies, hint="Add {}.")


class Sorter:
    """Show it every message's order with `dates.add`, then ask for each conversation's."""

    def __init__(self, stated_dates: str | None) -> None:
        if stated_dates not in (None, *DATE_ORDERS):
            advice = did_you_mean(stated_dates or "", DATE_ORDERS)
            raise UsageError(f"--map dates= takes one of {', '.join(DATE_ORDERS)}.{advice}")
        self.stated_dates = stated_dates
        self.dates = DateEvidence()
        self.counts: Counter[str] = Counter()  # conversations, by what was noticed in them

    def ordered(self, messages: list[StoredMessage]) -> list[StoredMessage]:
        """Raises BadOrder."""
        if len(messages) < 2 or all(message.order is None for message in messages):
            return messages
        date_orders = (self.stated_dates,) if self.stated_dates else self.dates.orders
        keys, *other_keys = (_keys(messages, date_order) for date_order in date_orders)
        positions = _positions(keys)
        if not self.stated_dates and _may_start_with_year(messages, keys):
            text = "These dates seem to start with the year, and that changes the order of the messages."
            raise _unclear(messages[0], text, YEAR_FIRST)
        if any(positions != _positions(others) for others in other_keys):
            if not self.dates.is_dotted:
                text = "Day and month cannot be told apart in these dates, and that changes the order of the messages."
                raise _unclear(messages[0], text)
            self.counts["dotted"] += 1
        ties = [(one, other) for one, other in pairwise(positions) if keys[one] == keys[other]]
        self.counts["with ties"] += any(messages[one].message != messages[other].message for one, other in ties)
        # Where the file is not in order anyway, its order says little about two messages with one time.
        if positions != sorted(positions):
            if _may_swap_separators(messages):
                text = "Numbers such as 1.250 can be read in two ways, and that changes the order of the messages."
                hint = "Write them without separators for thousands, and with a point before decimals."
                raise BadOrder(messages[0], text, f"{hint} {_KEEP_ORDER}")
            self.counts["moved"] += 1
            self.counts["tied"] += any(messages[one].role != messages[other].role for one, other in ties)
        return [messages[position] for position in positions]


def _unclear(message: StoredMessage, text: str, *orders: str) -> BadOrder:
    error = BadOrder(message, text)
    error.fault = unclear_dates(text, *orders).at(message.file, message.line)
    return error


def _keys(messages: list[StoredMessage], date_order: str) -> list[OrderKey]:
    keys: list[OrderKey] = []
    for message, text in zip(messages, with_hours([message.order or "" for message in messages]), strict=True):
        if not text:
            raise BadOrder(message, "The message has no value to order it by.")
        if (key := order_key(text, date_order)) is None:
            raise BadOrder(message, "The message's order is neither a number nor a time.")
        if keys and key.kind != keys[0].kind:
            other = place(messages[0].file, messages[0].line)
            raise BadOrder(message, f"The message's order is {key.kind}, and that of {other} is {keys[0].kind}.")
        keys.append(key)
    zones = {unknown_zone(message.order or "") for message in messages}
    if len(zones) > 1:
        text = f"The times are in several zones, and the offset of {min(filter(None, zones))} is not known."
        raise BadOrder(messages[0], text, f"Write offsets such as +0530. {_KEEP_ORDER}")
    if mixes_units(keys):
        raise BadOrder(messages[0], "The times seem to be in several units, such as seconds and milliseconds.")
    if keys[0].kind == NO_YEAR and _span(keys) > _NEARLY_A_YEAR:
        raise BadOrder(messages[0], "The dates have no year, and the conversation seems to cross New Year.")
    if keys[0].kind == TIME_OF_DAY and max(map(_span, pairwise(sorted(keys)))) > _NEARLY_A_DAY:
        raise BadOrder(messages[0], "The times have no date, and the conversation seems to cross midnight.")
    return keys


def _positions(keys: list[OrderKey]) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__)


def _span(keys: Iterable[OrderKey]) -> timedelta:
    """The time from the first key to the last. Numbers span none."""
    times = [key.value for key in keys if isinstance(key.value, timedelta)]
    return max(times) - min(times) if times else timedelta()


def _may_start_with_year(messages: list[StoredMessage], keys: list[OrderKey]) -> bool:
    """Whether dates such as 26/03/01 put a conversation over years, and within one year in another order if read so."""
    if _span(keys) <= _NEARLY_A_YEAR:
        return False
    try:
        others = _keys(messages, YEAR_FIRST)
    except BadOrder:
        return False
    return _span(others) <= _NEARLY_A_YEAR and _positions(others) != _positions(keys)


def _may_swap_separators(messages: list[StoredMessage]) -> bool:
    """Whether the file is in order if 1.000 is a thousand and 1,250 is one and a quarter."""
    texts = [message.order or "" for message in messages]
    if not all(_WITH_DECIMAL_COMMA.fullmatch(text) for text in texts):
        return False
    numbers = [Decimal(text.replace(".", "").replace(",", ".")) for text in texts]
    return numbers == sorted(numbers)
