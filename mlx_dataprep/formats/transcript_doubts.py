"""Notices what would make joined conversations wrong: unread staff notes, unread times, damaged ids and repeats."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from mlx_dataprep.findings import Fault, Remedy, quoted
from mlx_dataprep.formats.transcript import PRIVACY_FIELDS, marks_note, plain
from mlx_dataprep.formats.transcript_columns import privacy_field
from mlx_dataprep.formats.transcript_order import StoredMessage
from mlx_dataprep.formats.unused import UNUSED_FIELD
from mlx_dataprep.settings.dataset import fold

# As a spreadsheet shows a long number, or saves it with only 15 digits.
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?E\+\d\d|\d[.,]\d+e\+\d\d")
_LONG_NUMBER, _PADDED = re.compile(r"[1-9]\d{17,}"), re.compile(r"\d{15}0+")
_NO_ID = ("nan", "null", "none", "n/a", "#n/a", "na", "-", "unknown", "undefined")
_KIND_OF_MESSAGE = re.compile(
    r"(message|comment|entry|part)?(visibility|privacy|access|audience|scope|type|kind|flag|recipient|(sent)?to)"
    r"|(is)?(correct|approved|deleted|draft|spam)"
)
_OPENS_AS_NOTE = re.compile(
    r"(?i)[\[(*#]{0,2} ?((internal|private|staff|agent)( (note|comment|only))?|note to (self|team|staff)"
    r"|(?<=[\[(])note)"
    r"( ?[\])*:]| [-–] )"
)
_SECONDS = re.compile(r"\d:\d\d:(?!00)\d\d|^\d+(\.\d+)?$")
_MAX_VALUES, _MAX_COLUMNS, _MAX_CHARACTERS = 12, 200, 30
_NO_NOTES = "If no column marks notes, add --map private="
_ROUNDED_ID = Fault("rounded-id", "The conversation's id looks like a long number that a spreadsheet rounded.")


class NoteMarks:
    """Looks in the unread columns for one that marks staff notes."""

    def __init__(self, mapping: dict[str, str]) -> None:
        self._mapping = mapping
        self._values: dict[str, dict[str, None]] = {}  # by column, the first distinct values
        self._answer_values: dict[str, set[str]] = {}
        self._marked: dict[str, tuple[StoredMessage, str]] = {}  # by column, the first note and its value
        self._parting: dict[str, StoredMessage] = {}  # columns that may tell two kinds of answer apart

    def add(self, messages: list[StoredMessage]) -> str | None:
        """Look at one conversation, and return the column that marks a note in it, if any does."""
        if any(field in self._mapping for field in PRIVACY_FIELDS):
            return None
        read = {fold(column) for column in self._mapping.values()}
        rows = [dict(_short_cells(each.original, read)) for each in messages]
        found = self._add_texts(messages)
        for column in dict.fromkeys(column for row in rows for column in row):
            if column in self._values or len(self._values) < _MAX_COLUMNS:
                cells = [row.get(column, "") for row in rows]
                found = column if self._add_column(column, cells, messages) else found
        return found

    def _add_texts(self, messages: list[StoredMessage]) -> str | None:
        """Staff also mark a note in its own words."""
        for each in messages:
            if each.role == "assistant" and (opening := _OPENS_AS_NOTE.match(each.message["content"])):
                column = self._mapping.get("content", "content")
                self._marked.setdefault(column, (each, f"{opening[0].strip()}*"))
                return column
        return None

    def _add_column(self, column: str, cells: list[str], messages: list[StoredMessage]) -> bool:
        values = self._values.setdefault(column, {})
        if len(values) <= _MAX_VALUES:
            values |= dict.fromkeys(cells)
        answers = [(cell, each) for cell, each in zip(cells, messages, strict=True) if each.role == "assistant"]
        field = privacy_field(column)
        notes = [(each, cell) for cell, each in answers if marks_note(cell, field)]
        if notes and not all(marks_note(cell, field) for cell in cells):
            self._marked.setdefault(column, notes[0])
            return True
        for (one, first), (other, second) in pairwise(zip(cells, messages, strict=True)):
            if one != other and first.role == second.role == "assistant" and _is_word(one) and _is_word(other):
                self._parting.setdefault(column, second)
        if field or _KIND_OF_MESSAGE.fullmatch(plain(column)):
            seen = self._answer_values.setdefault(column, set())
            for cell, each in answers[:_MAX_VALUES] if len(seen) < 2 else ():
                seen.add("" if marks_note(cell, field) is False else cell)
                if len(seen) > 1:
                    self._parting.setdefault(column, each)
        return False

    def remedy(self, column: str) -> Remedy:
        field = privacy_field(column)
        is_text = column == self._mapping.get("content", "content")
        if not is_text and all(marks_note(value, field) is not None for value in self._values[column]):
            return Remedy.safe(map=(f"{field or 'private'}={column}",))
        return Remedy.unsafe(map=(f"private={column}:{self._marked[column][1]}",))

    @property
    def faults(self) -> Iterator[Fault]:
        for column, (message, _) in self._marked.items():
            fault = Fault(UNUSED_FIELD, f"{quoted(column)} marks staff notes, which would be trained as answers.")
            fault = fault.offering(self.remedy(column), hint=f"To leave them out, add {{}}. {_NO_NOTES}")
            yield fault.at(message.file, message.line)
        for column, message in {} if self._marked else self._parting.items():
            values = [value for value in self._values[column] if marks_note(value, None) is None]
            if values and len(self._values[column]) <= _MAX_VALUES:
                remedies = [Remedy.unsafe(map=(f"private={column}:{value}",)) for value in values[:4]]
                fault = Fault(UNUSED_FIELD, f"{quoted(column)} tells the assistant's messages apart, and is not read.")
                fault = fault.offering(
                    *remedies, hint=f"If it marks messages that are not to be trained, add {{}}. {_NO_NOTES}"
                )
                yield fault.at(message.file, message.line)


def _short_cells(row: dict[str, Any], read: set[str], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in row.items():
        if isinstance(value, dict) and not prefix:
            yield from _short_cells(value, read, f"{key}.")
        elif isinstance(value, str | int) and len(text := str(value)) <= _MAX_CHARACTERS:
            yield from [(prefix + key, text.strip())] * (fold(prefix + key) not in read)


def _is_word(cell: str) -> bool:
    """Whether a cell can be a category, unlike a time or a message's id."""
    return len(cell) < 2 or not any(map(str.isdigit, cell))


class DamagedIds:
    """Finds the ids that may stand for several conversations. Show it every id before asking about any."""

    def __init__(self) -> None:
        self._has_whole_number = False

    def add(self, id: str) -> None:
        self._has_whole_number |= bool(_LONG_NUMBER.fullmatch(id) and not _PADDED.fullmatch(id))

    def fault(self, id: str) -> Fault | None:
        if id.lower() in _NO_ID:
            hint = "Give each conversation its own id, or remove these rows."
            return Fault("rounded-id", "The id is a placeholder, and all rows that have it are joined as one.", hint)
        is_padded = not self._has_whole_number and _LONG_NUMBER.fullmatch(id) and _PADDED.fullmatch(id)
        return _ROUNDED_ID if is_padded or _ROUNDED.fullmatch(id) else None


def repeats(messages: list[StoredMessage], *, within_files: bool) -> list[StoredMessage]:
    """The messages that overlapping exports hold a second time. `messages` are in the source's order.

    People repeat themselves too. So a repeat has the same time and is in another file, or is the same row again.
    """
    keys = [(each.speaker.lower(), each.order, repr(each.message)) for each in messages]
    if len(set(keys)) == len(keys):
        return []
    first: dict[Any, int] = {}
    in_file: Counter[Any] = Counter()
    found = []
    has_times = len({each.order for each in messages}) > 1  # one time for all is the conversation's own
    for at, (key, each) in enumerate(zip(keys, messages, strict=True)):
        in_file[key, each.file] += 1
        earlier, twin = first.setdefault(key, at), first.setdefault((key, in_file[key, each.file]), at)
        if earlier == at:
            continue
        if has_times and twin != at:
            found.append(each)
        elif within_files and (twin != at or each.original == messages[earlier].original):
            is_run = any(
                earlier + step >= 0
                and at + step < len(keys)
                and at - earlier > 1
                and keys[earlier + step] == keys[at + step]
                for step in (-1, 1)
            )
            is_same_moment = _SECONDS.search(each.order or "") or messages[at - 1].order != each.order
            if is_run or (has_times and is_same_moment):
                found.append(each)
    return found
