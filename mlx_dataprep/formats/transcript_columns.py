"""Finds a transcript's columns from their names and a sample of their cells, and the flags that read it."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from unicodedata import normalize

from mlx_dataprep.errors import UsageError
from mlx_dataprep.findings import Remedy
from mlx_dataprep.formats.fields import Fields, Reading, column_names, listed
from mlx_dataprep.formats.order_keys import DAY_FIRST, TIME_OF_DAY, from_serial, order_key
from mlx_dataprep.formats.speakers import is_certain, likely_roles, prepare_roles, role_of
from mlx_dataprep.formats.transcript import PRIVACY_FIELDS, marks_note, plain
from mlx_dataprep.settings.dataset import fold

REQUIRED = ("conversation", "role", "content")
_THREAD = "conversation|conv|ticket|thread|chat|session|dialog|dialogue|case"
_WHO = "author|sender|speaker|from|user|participant"
# For each field, the usual names of its column, the likeliest first. Names are compared without case or punctuation.
_USUAL_NAMES = {
    "conversation": (f"({_THREAD})(id|no|nr|number|uuid|key|ref)", _THREAD),
    "role": ("role", f"({_WHO})(role|type)", "speaker|author|sender|from|who|sentby|direction", f"({_WHO})name"),
    "content": (
        "content|body|text",
        "(message|comment|plain|msg)(body|text|content)|bodytext",
        "message|comment|utterance",
    ),
}
_ORDER_NAMES = (
    "order|seq|sequence|position|turn|(message|turn)(no|number|index|order)",
    "(message|comment)?(timestamp|ts|(sent|created|posted)(at|on|time|date)?|datetime)(utc)?",
    "(message|comment)?(date|time|when|day)(sent|utc)?",
)
_MESSAGE_ID = "(message|comment|msg)?id"
_PRIVACY_NAMES = {
    "private": re.compile("(is)?((private|internal|hidden|staff|agents?)(note|only|comment)?|note)"),
    "public": re.compile(
        "(is)?(public(reply|comment)?|published|external|visible(to(customer|client|user))?|customervisible)"
    ),
}
_NUMBER, _DATE, _CLOCK, _MOMENT = "number", "date", "clock", "moment"
_HAS_CLOCK = re.compile(r"\d[:h]\d\d|\d,? \d\d?\.\d\d\b")
_CELLS = 30  # of each column, to tell what it holds
_MAX_SPEAKERS = 12


class OrderColumns(NamedTuple):
    columns: str  # as --map order= takes them
    is_certain: bool


def guess_columns(names: Iterable[str], mapping: dict[str, str]) -> dict[str, str]:
    """The likely column of each required field that the user did not map."""
    free = [name for name in names if name not in mapping.values()]
    guesses = {field: next(iter(_named(free, patterns)), None) for field, patterns in _USUAL_NAMES.items()}
    return {field: column for field, column in guesses.items() if column and field not in mapping}


def _named(names: list[str], patterns: Iterable[str]) -> list[str]:
    spelled = {name: plain(name) for name in names}
    return list(dict.fromkeys(name for each in patterns for name in names if re.fullmatch(each, spelled[name])))


def is_message_row(fields: Fields) -> bool:
    return _has_cells(fields, REQUIRED)


def is_stream(rows: list[Any], mapping: dict[str, str]) -> bool:
    """Whether the rows are messages with a speaker and a time, so that pauses can stand in for ids."""
    has_cells = isinstance(rows[0], dict) and _has_cells(Fields(rows[0], Reading(mapping)), ("role", "content"))
    return has_cells and bool(mapping.get("order") or guess_order(rows, mapping, times_only=True))


def _has_cells(fields: Fields, wanted: Iterable[str]) -> bool:
    mapping = fields.reading.mapping
    columns = guess_columns(column_names([fields.row]), mapping) | mapping
    return all(isinstance(fields.column(columns.get(field, "")), str | int | float) for field in wanted)


def default_columns(file: str, rows: list[Any], mapping: dict[str, str], *, has_gap: bool) -> dict[str, str]:
    """Columns for the required fields that are not mapped, and one named `order`. Raises if one cannot be found."""
    names = column_names(rows)
    guesses = guess_columns(names, mapping)
    if "order" not in mapping:
        if has_gap and (times := guess_order(rows, mapping | guesses, times_only=True)):
            guesses["order"] = times.columns
        elif not has_gap and (own := [name for name in names if name.lower() == "order"]):
            guesses |= {} if own[0] in mapping.values() else {"order": own[0]}
    required = ("role", "content", "order") if has_gap else REQUIRED
    if missing := [field for field in required if not mapping.get(field) and field not in guesses]:
        flags = " ".join(f"--map {field}=COLUMN" for field in missing)
        way = " Without ids, --gap 6h starts a conversation after each such pause." * ("conversation" in missing)
        raise UsageError(f"{file}: --type transcript needs {flags}. The fields are {listed(names, 20)}.{way}")
    return guesses


def _cells(rows: list[Any], column: str) -> list[str]:
    values = (Fields(row, Reading()).column(column) for row in rows if isinstance(row, dict))
    return [str(value).strip() if isinstance(value, str | int | float) else "" for value in values]


def _kind(rows: list[Any], column: str) -> str | None:
    """What most of a column's first cells are: numbers, dates, times of day, both together, or none of these."""
    cells = [normalize("NFKC", cell[:200]) for cell in _cells(rows[:_CELLS], column) if cell]
    cells = list(map(from_serial, cells)) if "date" in plain(column) else cells
    kinds = []
    for cell in cells:
        if key := order_key(cell, DAY_FIRST):
            has_clock = _HAS_CLOCK.search(cell.removesuffix("00:00:00"))
            is_number = key.kind.startswith("a number")
            kinds.append(
                _NUMBER if is_number else _CLOCK if key.kind == TIME_OF_DAY else _MOMENT if has_clock else _DATE
            )
    return max(dict.fromkeys(kinds), key=kinds.count) if 2 * len(kinds) > len(cells) else None


def guess_order(rows: list[Any], mapping: dict[str, str], *, times_only: bool = False) -> OrderColumns | None:
    """The columns that order the messages. One that is the same throughout each conversation describes that instead."""
    names = [name for name in column_names(rows) if name not in mapping.values()]
    kinds = {name: kind for name in names if (kind := _kind(rows, name))}
    usual = _named(list(kinds), _ORDER_NAMES[times_only:])
    others = [name for name, kind in kinds.items() if kind != _NUMBER and name not in usual]
    others += [] if times_only else _named(list(kinds), [_MESSAGE_ID])
    ids = _cells(rows, mapping.get("conversation", ""))
    varying = [
        name for name in (*usual, *others) if len(set(zip(ids, _cells(rows, name), strict=True))) > len(set(ids))
    ]
    if not (candidates := varying or usual):
        return None
    return OrderColumns(with_other_half(candidates[0], rows, mapping), candidates[0] in usual)


def with_other_half(column: str, rows: list[Any], mapping: dict[str, str]) -> str:
    """A date's column with the time's, or a time's with the date's, as Date+Time. Any other column stays alone."""
    if (kind := _kind(rows, column)) not in (_DATE, _CLOCK):
        return column
    names = [name for name in column_names(rows) if name not in mapping.values() and fold(name) != fold(column)]
    stem = re.sub("date|day|time", "", plain(column))
    patterns = (f"({re.escape(stem)})(date|day|time)|(date|day|time)({re.escape(stem)})", *_ORDER_NAMES[1:])
    wanted = _CLOCK if kind == _DATE else _DATE
    halves = [name for name in _named(names, patterns) if _kind(rows, name) == wanted]
    halves = halves or [name for name in names if wanted == _DATE == _kind(rows, name)]
    return column if not halves else f"{column}+{halves[0]}" if kind == _DATE else f"{halves[0]}+{column}"


def privacy_field(column: str) -> str | None:
    """`private` or `public`, if the column's name says that true means that."""
    name = plain(column.rpartition(".")[2])
    return next((field for field, names in _PRIVACY_NAMES.items() if names.fullmatch(name)), None)


def guess_privacy(rows: list[Any], mapping: dict[str, str]) -> dict[str, str]:
    """The column that marks staff notes, if each of its cells is understood and it parts some conversation."""
    if any(field in mapping for field in PRIVACY_FIELDS):
        return {}
    ids = _cells(rows, mapping.get("conversation", ""))
    for column in column_names(rows):
        if column not in mapping.values():
            field = privacy_field(column)
            marks = [marks_note(cell[:80], field) for cell in _cells(rows, column)]
            if None not in marks and len(set(zip(ids, marks, strict=True))) > len(set(ids)):
                return {field or "private": column}
    return {}


def transcript_flags(rows: list[Any], mapping: dict[str, str]) -> Remedy:
    """The flags that these rows probably need. They are safe if no column and no speaker's role is a guess."""
    names = column_names(rows)
    columns = guess_columns(names, mapping)
    pairs = list(columns.items())
    if is_safe := len(rows) > 1:  # one row shows too little of the speakers and the other columns
        order = None if "order" in mapping else guess_order(rows, mapping | columns)
        columns |= {"order": order.columns} if order and order.is_certain else {}
        pairs = list((columns | guess_privacy(rows, mapping | columns)).items())
        reading = Reading(mapping)
        prepare_roles(reading)
        speakers = {cell.lower(): cell for cell in _cells(rows, (columns | mapping)["role"]) if cell}
        unknown = [speaker for speaker in speakers.values() if role_of(speaker, reading) is None]
        pairs += likely_roles(unknown)[:_MAX_SPEAKERS]
        # Some help desks call their own staff users.
        has_two_askers = "user" in speakers and any(role == "user" for role, _ in likely_roles(unknown))
        is_safe = all(map(is_certain, unknown)) and not has_two_askers
        is_safe &= "conversation" in mapping or _has_one_grouping(rows, names)
    settings: dict[str, Any] = {"type": "transcript", "map": tuple(f"{key}={value}" for key, value in pairs)}
    return Remedy.safe(**settings) if is_safe else Remedy.unsafe(**settings)


def _has_one_grouping(rows: list[Any], names: list[str]) -> bool:
    """Whether all columns that are named like a conversation's id group the rows alike."""
    columns = [_cells(rows, name) for name in _named(names, _USUAL_NAMES["conversation"][:1])]
    return all(len(set(cells)) == len(set(zip(*columns, strict=True))) for cells in columns)
