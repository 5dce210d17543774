"""Cuts an endless stream of messages into conversations at its pauses, and makes turns of them."""

import math
import re
from array import array
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.errors import UsageError
from mlx_dataprep.formats.order_keys import DAY_FIRST, YEAR_FIRST, DateEvidence, from_serial, order_key
from mlx_dataprep.formats.transcript_order import Sorter, StoredMessage
from mlx_dataprep.records import Json

Orders = Callable[[], Iterator[tuple[int, str]]]  # each message's number and time
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = re.compile(
    r"(\d{1,9}(?:\.\d+)?) ?(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?) ?"
)
_UNIX_1904 = 2_082_844_800


def parse_gap(text: str) -> float:
    """The seconds in a span such as 6h or 1h30m."""
    spans = _SPAN.findall(spelled := text.strip().lower())
    seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in spans)
    if not seconds or _SPAN.sub("", spelled):
        raise UsageError(f"--gap takes a time with its unit, such as 30m, 6h or 2d, not {text!r}.")
    return seconds


class Cuts(NamedTuple):
    """Message numbers. `numbers` are in the order of time, and a conversation starts at each of `starts`."""

    numbers: NDArray[Any]
    starts: NDArray[Any]
    untimed: NDArray[Any]

    def conversations(self) -> Iterator[NDArray[Any]]:
        ends = np.append(self.starts[1:], len(self.numbers))
        return (self.numbers[start:end] for start, end in zip(self.starts, ends, strict=False))


def cut(orders: Orders, gap: float, sorter: Sorter, *, is_in_order: bool) -> Cuts | None:
    """Find a stream's conversations, or None if that depends on whether its dates start with the day or the month.

    A stream that `is_in_order` is never sorted, since its clock may have been set back. It has its own way with dates.
    """
    numbers = np.frombuffer(array("q", (number for number, _ in orders())), np.int64)
    evidence = DateEvidence() if is_in_order else sorter.dates
    for _, text in orders() if is_in_order else ():
        evidence.add(text)

    def read(date_order: str) -> NDArray[Any]:
        return np.fromiter((_seconds(text, date_order) for _, text in orders()), float, len(numbers))

    readings = list(map(read, (sorter.stated_dates,) if sorter.stated_dates else evidence.orders))
    if is_in_order and not sorter.stated_dates:
        fewest = min(map(_days_backwards, readings))
        readings = [times for times in readings if _days_backwards(times) == fewest]
        if fewest and _days_backwards(times := read(YEAR_FIRST)) < fewest:
            readings = [times]
    first, *others = (_cuts(numbers, times, gap, is_in_order) for times in readings)
    if any(
        not np.array_equal(first.numbers, each.numbers) or not np.array_equal(first.starts, each.starts)
        for each in others
    ):
        if not evidence.is_dotted:
            return None
        sorter.counts["dotted"] += len(first.starts)
    return first


def _seconds(text: str, date_order: str = DAY_FIRST) -> float:
    """A time in seconds, or NaN. A number counts only as a Unix time, in any unit from seconds to nanoseconds."""
    if (key := order_key(from_serial(text), date_order)) is None:
        return math.nan
    if isinstance(key.value, timedelta):
        return key.value.total_seconds()
    units = (unit for unit in (1, 10**3, 10**6, 10**9) if 10**8 * unit <= key.value < 10**11 * unit)
    return float(key.value) / next(units, math.nan) + _UNIX_1904


def _days_backwards(times: NDArray[Any]) -> int:
    """How often the time is unreadable, or goes back by more than a change of zone explains."""
    return int((np.diff(times) < -86400).sum() + np.isnan(times).sum())


def _cuts(numbers: NDArray[Any], times: NDArray[Any], gap: float, is_in_order: bool) -> Cuts:
    timed = np.flatnonzero(~np.isnan(times))
    timed = timed if is_in_order else timed[np.argsort(times[timed], kind="stable")]
    starts = np.flatnonzero(np.abs(np.diff(times[timed], prepend=-np.inf)) >= gap)
    return Cuts(numbers[timed], starts, numbers[np.isnan(times)])


def is_lost(message: StoredMessage) -> bool:
    """Whether only its place is known, as of a photo or a deleted message."""
    return message.message.keys() <= {"role", "content", "weight"} and not message.message.get("content", "-").strip()


def between_lost_turns(messages: list[StoredMessage]) -> Iterator[list[StoredMessage]]:
    """Cut where a whole turn is lost. Joining its neighbours would pair a question with the answer to another."""
    stretch: list[StoredMessage] = []
    for role, turn in groupby(messages, lambda each: each.role):
        if said := [each for each in turn if role == "tool" or not is_lost(each)]:
            stretch += said
        elif stretch:
            yield stretch
            stretch = []
    if stretch:
        yield stretch


def as_turns(messages: list[StoredMessage]) -> list[Json]:
    """One chat for each turn. One person's messages in a row get a line each, and a blank line parts two people's."""
    turns: list[tuple[Json, list[str]]] = []
    speaker = None
    for each in messages:
        assert isinstance(each.converted, dict)
        message, last = each.message, turns[-1][0]["messages"][0] if turns else {}
        is_text = message["role"] != "tool" and message.keys() <= {"role", "content", "weight"}
        if is_text and last | {"content": ""} == message | {"content": ""}:
            turns[-1][1].extend(("\n" if each.speaker == speaker else "\n\n", message["content"]))
        else:
            turns.append((each.converted, [message["content"]]))
        speaker = each.speaker
    return [row | {"messages": [row["messages"][0] | {"content": "".join(texts)}]} for row, texts in turns]
