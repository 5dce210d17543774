"""Joins a transcript's messages into conversations.

Messages of one conversation can be anywhere in the source, so they are first stored in a SQLite file in the scratch
folder. Memory holds one conversation at a time.
"""

import pickle
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

from mlx_dataprep.errors import OutputError, UsageError, did_you_mean
from mlx_dataprep.findings import Fault, place, plural, quoted, size_text
from mlx_dataprep.formats.converter import Converter
from mlx_dataprep.formats.fields import Fields, Unconvertible, as_json_text, column_names, noun
from mlx_dataprep.formats.order_keys import (
    DATE_ORDERS,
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
from mlx_dataprep.formats.speakers import SKIP, count_skipped, map_flags, role_of, speakers_hint
from mlx_dataprep.formats.tools import link_calls
from mlx_dataprep.formats.transcript import SYSTEM_KEY, cell_text, default_columns, guess_columns, is_private
from mlx_dataprep.records import Json
from mlx_dataprep.sources.raw import OVERRUN_BYTES, BadRow, RawRow, Row
from mlx_dataprep.storage.scratch import scratch_folder

_KEEP_ORDER = "--map order= keeps the file's order."
_ORDER_HINT = f"Write it as a number or a time such as 2026-03-01 09:10, or map another column. {_KEEP_ORDER}"
_MAX_UNKNOWN = 12
_WITH_DECIMAL_COMMA = re.compile(r"(?:[0-9]+|[1-9][0-9]{0,2}(?:\.[0-9]{3})+)(?:,[0-9]+)?")
_NEARLY_A_YEAR, _NEARLY_A_DAY = timedelta(days=330), timedelta(hours=20)


class JoinedConversation(NamedTuple):
    """`file` and `line` are those of its first message in the source."""

    file: str
    line: int
    row: Json
    originals: list[Any]  # the source rows, without the skipped ones


class _Message(NamedTuple):
    file: str
    line: int
    original: Any
    order: str | None  # None if no column gives the order
    converted: Json | Fault


class _BadOrder(Exception):
    def __init__(self, message: _Message, text: str, hint: str = _ORDER_HINT) -> None:
        self.fault = Fault("invalid-record", text, hint).at(message.file, message.line)


class TranscriptJoiner:
    """Call `conversations` once. `notes` is complete afterwards."""

    def __init__(self, converter: Converter, max_bytes: int) -> None:
        self._converter, self._reading, self._limit = converter, converter.reading, max_bytes
        self._dates = DateEvidence()
        self._stated_dates = self._reading.mapping.pop("dates", None)
        if self._stated_dates not in (None, *DATE_ORDERS):
            advice = did_you_mean(self._stated_dates or "", DATE_ORDERS)
            raise UsageError(f"--map dates= takes one of {', '.join(DATE_ORDERS)}.{advice}")
        self._has_order = False
        self._unknown: dict[str, str] = {}  # speakers without a role, by their name in lower case
        self._counts: Counter[str] = Counter()
        self._column_notes: list[str] = []

    def prepare(self, file: str, sample: list[Any]) -> None:
        """Find the columns from a file's first rows."""
        mapping = self._reading.mapping
        if guessed := default_columns(file, sample, mapping):
            mapping |= guessed
            if renamed := [(field, column) for field, column in guessed.items() if field != column.lower()]:
                self._column_notes.append(f"columns as with {map_flags(renamed)}.")
        self._converter.require_columns(sample, ("conversation", "role", "content", "order"))
        self._has_order = bool(mapping.get("order"))
        for field, column in guess_columns(column_names(sample), mapping).items():
            advice = "to sort the messages by" if field == "order" else "to leave out staff notes by"
            self._column_notes.append(f"{advice} {quoted(column)}, add {map_flags([(field, column)])}.")

    @property
    def notes(self) -> list[str]:
        counts = self._counts
        joined = f"joined {plural(counts['messages'], 'message')} into {plural(counts['joined'], 'conversation')}."
        notes = [joined] if counts["joined"] else []
        if counts["private"]:
            notes.append(f"skipped {plural(counts['private'], 'private message')}.")
        sentences = {
            "spanning": "{} had messages in several files.",
            "all skipped": "{} had only skipped messages.",
            "tied": "{} had equal times for different speakers, and keep the file's order there.",
            "dotted": "dates such as 01.02.2026 are read as day, then month, which decides the order of {}."
            " Otherwise add --map dates=month-first.",
        }
        notes += [text.format(plural(counts[key], "conversation")) for key, text in sentences.items() if counts[key]]
        if counts["homeless"]:
            rows = plural(counts["homeless"], "row")
            notes.append(f"{rows} could not be assigned to a conversation, so some conversations may lack a message.")
        return list(dict.fromkeys(self._column_notes)) + notes

    def conversations(self, rows: Iterable[Row]) -> Iterator[JoinedConversation | BadRow]:
        """Yield the conversations in the order of their first messages. One bad message fails its conversation."""
        with scratch_folder() as folder:
            try:
                with closing(sqlite3.connect(folder / "messages.db", check_same_thread=False)) as database:
                    database.executescript(
                        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -32000;"
                        " CREATE TABLE messages (conversation TEXT, message BLOB);"
                        " CREATE TABLE skipped (conversation TEXT PRIMARY KEY) WITHOUT ROWID;"
                    )
                    yield from self._store(rows, database)
                    yield from self._load(database)
            except sqlite3.Error as error:
                advice = "Free some space, or set TMPDIR to a folder on a larger disk."
                raise OutputError(f"Cannot sort the messages in {folder.parent}: {error}. {advice}") from None

    def _store(self, rows: Iterable[Row], database: sqlite3.Connection) -> Iterator[BadRow]:
        """Store each message, and yield the rows that belong to no conversation."""
        for row in rows:
            if isinstance(row, RawRow):
                try:
                    conversation, message = self._read(row)
                except Unconvertible as error:
                    row = BadRow(error.fault.at(row.file, row.line), as_json_text(row.value).encode())
                else:
                    if message:
                        database.execute("INSERT INTO messages VALUES (?, ?)", (conversation, pickle.dumps(message)))
                    elif conversation:
                        database.execute("INSERT OR IGNORE INTO skipped VALUES (?)", (conversation,))
                    continue
            self._counts["homeless"] += 1
            yield row

    def _read(self, row: RawRow) -> tuple[str, tuple[Any, ...] | None]:
        """The row's conversation, and the fields of its `_Message` unless it is skipped."""
        if not isinstance(row.value, dict):
            raise Unconvertible(f"The row is {noun(row.value)}, not an object.")
        fields = Fields(row.value, self._reading)
        conversation = cell_text(fields, "conversation")
        order = None
        converted: Json | Fault
        try:
            if self._has_order:
                self._dates.add(order := cell_text(fields, "order"))
            speaker = cell_text(fields, "role")
            role = role_of(speaker, self._reading)
            if role == SKIP:
                count_skipped(speaker, self._reading)
                return conversation, None
            if is_private(fields):
                self._counts["private"] += 1
                return conversation, None
            if role is None and speaker and len(self._unknown) < _MAX_UNKNOWN:
                self._unknown.setdefault(speaker.lower(), speaker)
            [converted] = self._converter.convert(row.value)
        except Unconvertible as error:
            converted = error.fault
        if not conversation:
            column = quoted(self._reading.mapping["conversation"])
            raise Unconvertible(f"The row has no value for {column}.", "Give every message its conversation's id.")
        return conversation, (row.file, row.line, row.value, order, converted)

    def _load(self, database: sqlite3.Connection) -> Iterator[JoinedConversation | BadRow]:
        database.execute("CREATE INDEX by_conversation ON messages (conversation)")
        query = "SELECT count(*) FROM skipped WHERE conversation NOT IN (SELECT conversation FROM messages)"
        self._counts["all skipped"] = database.execute(query).fetchone()[0]
        for (key,) in database.execute("SELECT conversation FROM messages GROUP BY conversation ORDER BY min(rowid)"):
            messages, size = [], 0
            for (data,) in database.execute(
                "SELECT message FROM messages WHERE conversation = ? ORDER BY rowid", (key,)
            ):
                messages.append(_Message(*pickle.loads(data)))
                size += len(data)
                if size > self._limit + OVERRUN_BYTES:
                    yield self._too_long(messages[0])
                    break
            else:
                yield self._conversation(messages)

    def _too_long(self, first: _Message) -> BadRow:
        text = f"The conversation is over {size_text(self._limit)}, so dropping it lists only its first row."
        hint = "Check that --map conversation= names the conversation's id, or raise --max-line-bytes."
        fault = Fault("line-too-long", text, hint).at(first.file, first.line)
        return BadRow(fault, as_json_text(first.original).encode())

    def _conversation(self, messages: list[_Message]) -> JoinedConversation | BadRow:
        first, originals = messages[0], [message.original for message in messages]
        fault = next(
            (self._located(each, each.converted) for each in messages if isinstance(each.converted, Fault)), None
        )
        try:
            ordered = messages if fault else self._ordered(messages)
        except _BadOrder as error:
            fault = error.fault
        if fault:
            return BadRow(fault, as_json_text(originals).encode())
        self._counts.update(messages=len(messages), joined=1, spanning=first.file != messages[-1].file)
        row = _joined([message.converted for message in ordered if isinstance(message.converted, dict)])
        return JoinedConversation(first.file, first.line, self._converter.with_feature_names(row), originals)

    def _located(self, message: _Message, fault: Fault) -> Fault:
        """Place a message's fault. By now every unknown speaker has been seen, so one hint can cover them all."""
        if fault.rule == "unknown-role" and len(self._unknown) > 1 and "--map skip=" in fault.hint:
            fault = fault._replace(hint=speakers_hint(list(self._unknown.values())))
        return fault.at(message.file, message.line)

    def _ordered(self, messages: list[_Message]) -> list[_Message]:
        if len(messages) < 2 or all(message.order is None for message in messages):
            return messages
        date_orders = (self._stated_dates,) if self._stated_dates else self._dates.orders
        keys, *other_keys = (_keys(messages, date_order) for date_order in date_orders)
        positions = _positions(keys)
        if not self._stated_dates and _may_start_with_year(messages, keys):
            text = "These dates seem to start with the year, and that changes the order of the messages."
            hint = "Add --map dates=year-first, or else --map dates=day-first or --map dates=month-first."
            raise _BadOrder(messages[0], text, hint)
        for others in other_keys:
            if positions == _positions(others):
                continue
            if not self._dates.is_dotted:
                text = "Day and month cannot be told apart in these dates, and that changes the order of the messages."
                raise _BadOrder(messages[0], text, "Add --map dates=day-first or --map dates=month-first.")
            self._counts["dotted"] += 1
        # Where the file is not in order anyway, its order says little about two messages with one time.
        if positions != sorted(positions):
            if _may_swap_separators(messages):
                text = "Numbers such as 1.250 can be read in two ways, and that changes the order of the messages."
                hint = "Write them without separators for thousands, and with a point before decimals."
                raise _BadOrder(messages[0], text, f"{hint} {_KEEP_ORDER}")
            ties = (pair for pair in pairwise(positions) if keys[pair[0]] == keys[pair[1]])
            self._counts["tied"] += any(_role(messages[one]) != _role(messages[other]) for one, other in ties)
        return [messages[position] for position in positions]


def _role(message: _Message) -> str | None:
    return message.converted["messages"][0]["role"] if isinstance(message.converted, dict) else None


def _keys(messages: list[_Message], date_order: str) -> list[OrderKey]:
    keys: list[OrderKey] = []
    for message, text in zip(messages, with_hours([message.order or "" for message in messages]), strict=True):
        if not text:
            raise _BadOrder(message, "The message has no value to order it by.")
        if (key := order_key(text, date_order)) is None:
            raise _BadOrder(message, "The message's order is neither a number nor a time.")
        if keys and key.kind != keys[0].kind:
            other = place(messages[0].file, messages[0].line)
            raise _BadOrder(message, f"The message's order is {key.kind}, and that of {other} is {keys[0].kind}.")
        keys.append(key)
    zones = {unknown_zone(message.order or "") for message in messages}
    if len(zones) > 1:
        text = f"The times are in several zones, and the offset of {min(filter(None, zones))} is not known."
        raise _BadOrder(messages[0], text, f"Write offsets such as +0530. {_KEEP_ORDER}")
    if mixes_units(keys):
        raise _BadOrder(messages[0], "The times seem to be in several units, such as seconds and milliseconds.")
    if keys[0].kind == NO_YEAR and _span(keys) > _NEARLY_A_YEAR:
        raise _BadOrder(messages[0], "The dates have no year, and the conversation seems to cross New Year.")
    if keys[0].kind == TIME_OF_DAY and max(map(_span, pairwise(sorted(keys)))) > _NEARLY_A_DAY:
        raise _BadOrder(messages[0], "The times have no date, and the conversation seems to cross midnight.")
    return keys


def _positions(keys: list[OrderKey]) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__)


def _span(keys: Iterable[OrderKey]) -> timedelta:
    """The time from the first key to the last. Numbers span none."""
    times = [key.value for key in keys if isinstance(key.value, timedelta)]
    return max(times) - min(times) if times else timedelta()


def _may_start_with_year(messages: list[_Message], keys: list[OrderKey]) -> bool:
    """Whether dates such as 26/03/01 put a conversation over years, and within one year in another order if read so."""
    if _span(keys) <= _NEARLY_A_YEAR:
        return False
    try:
        others = _keys(messages, YEAR_FIRST)
    except _BadOrder:
        return False
    return _span(others) <= _NEARLY_A_YEAR and _positions(others) != _positions(keys)


def _may_swap_separators(messages: list[_Message]) -> bool:
    """Whether the file is in order if 1.000 is a thousand and 1,250 is one and a quarter."""
    texts = [message.order or "" for message in messages]
    if not all(_WITH_DECIMAL_COMMA.fullmatch(text) for text in texts):
        return False
    numbers = [Decimal(text.replace(".", "").replace(",", ".")) for text in texts]
    return numbers == sorted(numbers)


def _joined(rows: list[Json]) -> Json:
    """Join one-message chats. Each other field takes its first value that is not empty."""
    joined: Json = {"messages": [message for row in rows for message in row["messages"]]}
    for row in rows:
        joined |= {name: value for name, value in row.items() if joined.get(name, "") == ""}
    if (system := joined.pop(SYSTEM_KEY, None)) and joined["messages"][0]["role"] != "system":
        joined["messages"][:0] = system
    link_calls(joined["messages"])
    return joined
