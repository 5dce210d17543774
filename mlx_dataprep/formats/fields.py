"""Reads a type's fields from a row under the user's column names, and tracks which columns were used."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from warnings import catch_warnings

from mlx_dataprep.findings import Fault, quoted, type_name
from mlx_dataprep.records import Json
from mlx_dataprep.settings.dataset import fold
from mlx_dataprep.sources.json_text import BadJson, SpelledFloat, parse_json

# NumPy prints no comma between two objects.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=\})\s+(?=\{)""")
_MAX_PRINTED = 2**20  # characters; Python's parser needs hundreds of bytes for each


class Unconvertible(Exception):
    """A row cannot be converted. `fault` says why."""

    def __init__(self, message: str, hint: str = "", rule: str = "invalid-record") -> None:
        super().__init__(message)
        self.fault = Fault(rule, message, hint)

    @classmethod
    def of(cls, fault: Fault) -> "Unconvertible":
        error = cls(fault.message)
        error.fault = fault
        return error


class MissingField(Unconvertible):
    """The row lacks a field of its type, so it may be of another type."""


class LeftOut(Exception):
    """Part of a service's export that is no training data, such as a notice. It is counted, and is no error.

    `kind` is a noun with {s} where its plural has an s. `fault` is a warning, where the user should know which row.
    """

    def __init__(self, kind: str, fault: Fault | None = None) -> None:
        super().__init__(kind)
        self.kind, self.fault = kind, fault


@dataclass
class Reading:
    """One source's mapping and options, and what its rows have shown so far."""

    mapping: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)  # a speaker's name, in lower case -> its role
    mapped_speakers: dict[str, list[str]] = field(default_factory=dict)  # a role, or skip -> the names from --map
    speakers: dict[str, str | None] = field(default_factory=dict)  # cache of `speakers.role_of`
    trained: set[str] = field(default_factory=set)  # the roles to train
    skipped: Counter[str] = field(default_factory=Counter)  # messages left out by `skip=`, by speaker
    omitted: Counter[str] = field(default_factory=Counter)  # what an export holds besides, by `LeftOut.kind`
    asked: set[str] = field(default_factory=set)  # the fields that the type looked for
    found: set[str] = field(default_factory=set)  # the mapped fields whose column some row had
    left_out: dict[str, None] = field(default_factory=dict)  # the columns that nothing read, in order

    def leave_out(self, name: str) -> None:
        if len(self.left_out) < 200:  # some rows use data as keys
            self.left_out[name] = None


@lru_cache(maxsize=256)
def _by_folded_name(keys: tuple[str, ...]) -> dict[str, str]:
    return {fold(key): key for key in keys} | {key: key for key in keys}


class Fields:
    """Looks up fields in a row, or in an object inside one, through the mapping. Null counts as absent."""

    def __init__(self, row: Json, reading: Reading, inside: str = "") -> None:
        self.row, self.reading, self._inside = row, reading, inside
        self._keys = _by_folded_name(tuple(row))
        self._used: set[str] = set()
        self._entered: dict[str, set[str]] = {}  # a key that paths start with -> their next steps

    def get(self, *names: str) -> Any:
        """The value of the first of these names that is mapped, or else of the first that the row has."""
        mapping = self.reading.mapping
        self.reading.asked.update(names)
        if mapping:
            for name in names:
                # --map user=NAME can name a speaker as well as a column.
                if name in mapping and (name not in ("user", "assistant") or self.column(mapping[name]) is not None):
                    value = self.column(mapping[name] or name)
                    if value is not None or self._key(mapping[name]):
                        self.reading.found.add(name)
                    return value if mapping[name] else None
        for name in names:
            if (key := self._keys.get(name)) and not (mapping and self._is_claimed(key)):
                self._used.add(key)
                if self.row[key] is not None:
                    return self.row[key]
        return None

    def _is_claimed(self, key: str) -> bool:
        """Whether the user mapped this column to a field, so that no other field may read it."""
        mapping = self.reading.mapping
        return any(self._key(column) == key for name, column in mapping.items() if name not in ("role", "content"))

    def column(self, name: str) -> Any:
        """The value under one of the user's own names, which may be a path such as extra.answers.0."""
        if (key := self._key(name)) is not None:
            self._used.add(key)
            return self.row[key]
        first, dot, rest = name.partition(".")
        if not dot or (key := self._key(first)) is None:
            return None
        value, steps = self.row[key], rest.split(".")
        self._entered.setdefault(key, set()).add(steps[0])
        for step in steps:
            if isinstance(value, list) and step.isdecimal() and len(step) < 9 and int(step) < len(value):
                value = value[int(step)]
            else:
                value = value.get(step) if isinstance(value, dict) else None
        return value

    def _key(self, name: str) -> str | None:
        return name if name in self.row else self._keys.get(fold(name))

    def has(self, *names: str) -> bool:
        return self.get(*names) is not None

    def need(self, *names: str) -> Any:
        value = self.get(*names)
        if value is None:
            name = next((name for name in names if name in self.reading.mapping), names[0])
            column = self.reading.mapping.get(name) or name
            where = f"An item of {quoted(self._inside)}" if self._inside else "The row"
            raise (Unconvertible if self._inside else MissingField)(
                f"{where} has no value for {quoted(column)}.",
                "Fill it in, or use --drop invalid-record."
                if column in self.row
                else f"Its fields are {listed(self.row)}. If one of them holds it, add --map {name}=COLUMN.",
            )
        return value

    def text(self, *names: str) -> str:
        return as_text(self.need(*names), names[0])

    def optional_text(self, *names: str) -> str:
        value = self.get(*names)
        return "" if value is None else as_text(value, names[0])

    def items(self, *names: str) -> list[Any]:
        return as_list(self.need(*names), names[0])

    def child(self, item: Any, name: str) -> "Fields":
        if not isinstance(item, dict):
            raise Unconvertible(f"An item of {quoted(name)} is {type_name(item)}, not an object.")
        return Fields(item, self.reading, name)

    def lift(self, name: str) -> None:
        """If this field is an object, treat its keys as the row's own."""
        if isinstance(inner := self.row.get(name), dict):
            self.row = inner | self.row
            self._used.add(name)
            self._keys = _by_folded_name(tuple(self.row))

    def unread(self) -> list[str]:
        return [key for key in self.row if key not in self._used and key not in self._entered]

    def finish(self) -> None:
        """Record the keys that were not read as left out."""
        if len(self._used) < len(self.row):
            for key, value in self.row.items():
                if key in self._used or value is None:
                    continue
                name = f"{self._inside}[].{key}" if self._inside else key
                if key not in self._entered:
                    self.reading.leave_out(name)
                elif isinstance(value, dict):
                    for inner, item in value.items():
                        if inner not in self._entered[key] and item is not None:
                            self.reading.leave_out(f"{name}.{inner}")


def listed(names: Any, limit: int = 12) -> str:
    shown = [quoted(name, 30) for name in list(names)[: limit + 1]]
    return ", ".join([*shown[:limit], "..."] if len(shown) > limit else shown) or "none"


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return str(value).lower() if isinstance(value, bool) else str(value)  # a SpelledFloat stays as written
    inner = next(iter(value), "KEY") if isinstance(value, dict) else 0
    raise Unconvertible(
        f"{quoted(name)} is {type_name(value)}, not text.",
        f"To read one part of it, add --map {name}=COLUMN.{str(inner)[:30]}, or write a custom type.",
    )


def as_json_text(value: Any) -> str:
    """`json.dumps`, but with numbers spelled as they were in the source."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return f"{{{', '.join(f'{as_json_text(key)}: {as_json_text(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_json_text, value))}]"
    return str(value) if isinstance(value, SpelledFloat) else json.dumps(value, ensure_ascii=False)


def unpacked(value: Any, name: str) -> Any:
    """Parse a list or an object that is stored as text: as JSON or, by pandas, as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, keep_spelling=True) if value.strip() else None
    except BadJson as error:
        if (printed := _printed_value(value)) is not None:
            return printed
        message = f"{quoted(name)} is text, where a list or an object belongs. {error}"
        raise Unconvertible(message, "Write it as JSON, or name another column with --map.") from None


def _printed_value(text: str) -> Any:
    """Parse what Python or NumPy printed. It must print back the same: Python would read ['a' 'b'] as ['ab']."""
    if not text.lstrip().startswith(("[", "{")) or len(text) > _MAX_PRINTED:
        return None
    text = _STRING_OR_GAP.sub(lambda match: match[1] or ", ", text.strip())
    value = python_literal(text)
    return value if repr(value) == text else None


def python_literal(text: str) -> Any:
    """Parse a Python literal that JSON can hold, or return None."""
    if len(text) <= _MAX_PRINTED:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), catch_warnings(action="ignore"):
            return parse_json(json.dumps(ast.literal_eval(text)))
    return None


def as_list(value: Any, name: str) -> list[Any]:
    value = unpacked(value, name)
    if value is not None and not isinstance(value, list):
        raise Unconvertible(f"{quoted(name)} is {type_name(value)}, not a list.")
    return value or []


def as_switch(value: Any) -> bool | None:
    """Parse a boolean, also from text or from 0 and 1. None for anything else."""
    if isinstance(value, str):
        return {"true": True, "1": True, "false": False, "0": False}.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def column_names(rows: Iterable[Any]) -> list[str]:
    """Every name that --map could take for these rows: their own keys, then those of objects inside them."""
    own: dict[str, None] = {}
    inner: dict[str, None] = {}
    for row in rows:
        for key, value in row.items() if isinstance(row, dict) else [("", row)]:
            own |= {key: None} if key else {}
            if isinstance(value, dict):
                inner |= dict.fromkeys(f"{key}.{name}" for name in value)
            elif isinstance(value, list):
                inner |= {name: None for item in value if isinstance(item, dict) for name in item}
    return list(own | inner)
