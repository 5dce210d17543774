"""Parses one JSON value as the trainer's `json.loads` does, and refuses what that would misread or pass on broken."""

import json
import math
import re
from typing import Any, NoReturn

from mlx_dataprep.findings import Fault, quoted
from mlx_dataprep.records import MAX_DEPTH

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_STRANGERS = {
    "\ufeff": "a byte-order mark",
    "```": "a Markdown code fence",
    "//": "a comment",
    "/*": "a comment",
    "#": "a comment",
    "'": "a single quote, as Python prints them,",
}
_TOO_DEEP = f"The row nests lists and objects more than {MAX_DEPTH} deep."


class BadJson(ValueError):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return self.fault.message


def _refuse(rule: str, message: str) -> NoReturn:
    raise BadJson(Fault(rule, message)) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) != len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                _refuse("duplicate-key", f"The key {quoted(key)} is twice in one object; only its last value is read.")
            seen.add(key)
    return value


def _constant(name: str) -> NoReturn:
    _refuse("nonstandard-constant", f"{name} is not a JSON value.")


def _float(text: str) -> float:
    value = float(text)
    if math.isinf(value):
        _refuse("nonstandard-constant", "A number is so large that it is read as Infinity.")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant, parse_float=_float)


def parse_json(data: bytes | str) -> Any:
    text = data if isinstance(data, str) else decode_utf8(data)
    try:
        value = _DECODER.decode(text)
    except BadJson:
        raise
    except json.JSONDecodeError as error:
        _refuse("invalid-json", _syntax(error))
    except RecursionError:
        _refuse("nesting-too-deep", _TOO_DEEP)
    except ValueError:
        _refuse("invalid-json", "Not readable JSON: a whole number has too many digits.")
    halves = _SURROGATE_ESCAPE.search(text) or (text is data and not text.isascii() and _SURROGATE.search(text))
    if halves or text.count("{") + text.count("[") > MAX_DEPTH:
        _inspect(value, strings=bool(halves))
    return value


def parse_leniently(data: bytes) -> tuple[Any, list[Fault]]:
    """A repeated key and NaN can be allowed, so such a row is read on as the trainer would, and its fault returned."""
    try:
        return parse_json(data), []
    except BadJson as error:
        if error.fault.rule not in ("duplicate-key", "nonstandard-constant"):
            raise
        fault = error.fault
    try:
        value, tamed = (
            json.loads(data.decode()),
            json.dumps(json.loads(data.decode(), parse_constant=str, parse_float=str)),
        )
    except (ValueError, RecursionError):
        _refuse("invalid-json", "Not valid JSON, further on in the line.")
    parse_json(tamed)
    return value, [fault]


def decode_utf8(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        _refuse("invalid-encoding", f"Byte {error.start + 1:,} (0x{data[error.start]:02x}) is not valid UTF-8.")


def _syntax(error: json.JSONDecodeError) -> str:
    for start, stranger in _STRANGERS.items():
        if error.doc.startswith(start, error.pos):
            return f"Not valid JSON: {stranger} at column {error.colno:,}."
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    cause = cause[0].lower() + cause[1:]
    text = error.doc.rstrip()
    if error.pos >= len(text):
        return f"Not valid JSON: the row ends too early, at column {len(text) - text.rfind(chr(10)):,}."
    line = f" of the row's line {error.lineno:,}" if "\n" in text else ""
    return f"Not valid JSON: {cause} at column {error.colno:,}{line}."


def _inspect(value: Any, *, strings: bool) -> None:
    """Walk level by level, so that no depth can exhaust the stack."""
    level, depth = [value], 0
    while level:
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict | list):
                if depth == MAX_DEPTH:
                    _refuse("nesting-too-deep", _TOO_DEEP)
                below += item
                below += item.values() if isinstance(item, dict) else ()
            elif strings and isinstance(item, str) and (half := _SURROGATE.search(item)):
                _refuse("lone-surrogate", f"A text holds \\u{ord(half[0]):04x}, which is only half of a character.")
        level, depth = below, depth + 1
