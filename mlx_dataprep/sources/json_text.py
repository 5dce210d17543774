"""The one reader of a JSON line.

Values equal those of the trainer's `json.loads`. What that would misread or pass on broken is a fault: a repeated
key, NaN, half a surrogate pair. msgspec parses nearly every line. The standard library's parser takes the rest, and
names the fault.
"""

import codecs
import gc
import json
import math
import re
from typing import Any, NoReturn

import msgspec

from mlx_dataprep.findings import Fault, Remedy, quoted, size_text
from mlx_dataprep.records import MAX_DEPTH
from mlx_dataprep.sources.pasted import repair

BLANK_LINE = Fault("blank-line", "The line is blank.")
ESCAPED_QUOTE = b"u0022"
_QUOTE = ord('"')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_UNEXPECTED = {
    "\ufeff": "a byte-order mark",
    "```": "a Markdown code fence",
    "//": "a comment",
    "/*": "a comment",
    "#": "a comment",
    "'": "a single quote, as Python prints them,",
    **dict.fromkeys("“”„‘’", "a curly quote"),
}
_CURLY_DELIMITER = re.compile(r"""[“”]\s*(?:[:,]\s*["“{\[]|[}\]])""")
_CURLY_HINT = 'Replace the curly quotes around keys and values with straight ones ("), and turn off smart quotes.'
_PASTED_HINT = "It can be read as pasted JSON: use mlx-dataprep convert, or add {}."


class BadJson(ValueError):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return self.fault.message


class SpelledFloat(float):
    """A float whose `str` is its spelling in the file, such as 4.10 or 1e3, for when it becomes text."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return SpelledFloat, (self._text,)


class JsonLine(msgspec.Struct, gc=False):
    """A line as `read_line` read it."""

    body: bytes  # without its byte-order mark and line end
    start: int  # where `body` starts in the line: 3 after a byte-order mark, and otherwise 0
    has_value: bool  # if not, the one fault says why: the line is blank, too long or unreadable
    value: Any
    faults: list[Fault]  # with a value: a repeated key or NaN, which the user can allow


def read_line(line: bytes, max_bytes: int, max_depth: int | None = MAX_DEPTH, keep_spelling: bool = False) -> JsonLine:
    """Read one line of JSONL. With `max_depth=None`, a row may nest as deep as Python can parse."""
    # Files that were joined with `cat` have a mark at each seam.
    start = 3 if line.startswith(codecs.BOM_UTF8) else 0
    body = line[start:].rstrip(b"\r\n")
    if len(body) > max_bytes:
        return JsonLine(body, start, False, None, [Fault("line-too-long", f"The line is over {size_text(max_bytes)}.")])
    if (value := _parse_fast(body, max_depth, keep_spelling)) is not None:
        return JsonLine(body, start, True, value, [])
    if not body.strip():
        return JsonLine(body, start, False, None, [BLANK_LINE])
    try:
        value, faults = _parse_as_trainer(body, max_depth, keep_spelling)
    except BadJson as error:
        return JsonLine(body, start, False, None, [with_pasted_hint(error.fault, body)])
    return JsonLine(body, start, True, value, faults)


def parse_json(data: bytes | str, *, max_depth: int | None = MAX_DEPTH, keep_spelling: bool = False) -> Any:
    """Parse one JSON value, and raise BadJson for any fault. `keep_spelling` makes 4.10 a `SpelledFloat`."""
    encoded = data.encode(errors="surrogatepass") if isinstance(data, str) else data
    if (value := _parse_fast(encoded, max_depth, keep_spelling)) is not None:
        return value
    return _parse_thoroughly(data, max_depth, keep_spelling)


def with_pasted_hint(fault: Fault, row: bytes) -> Fault:
    """Point to `convert` if it can read a row that is not valid JSON."""
    is_pasted = fault.rule == "invalid-json" and repair(row)
    return fault.offering(Remedy.safe(type="auto"), hint=_PASTED_HINT) if is_pasted else fault


def may_repeat_key(line: bytes, encoded: bytes, keys_left_out: int = 0) -> bool:
    """Whether msgspec, which keeps a repeated key's last value in silence, may have met one in `line`.

    `encoded` is the parsed value as msgspec encodes it, less `keys_left_out` keys. A repeated key leaves quotation
    marks in the line that the value lacks. A quotation mark written as an escape code could hide that.
    """
    return line.count(_QUOTE) != encoded.count(_QUOTE) + 2 * keys_left_out or ESCAPED_QUOTE in line


def _refuse(rule: str, message: str) -> NoReturn:
    raise BadJson(Fault(rule, message)) from None


def _refuse_depth(max_depth: int | None) -> NoReturn:
    _refuse("nesting-too-deep", f"The row nests lists and objects more than {max_depth or MAX_DEPTH} deep.")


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


def _spelled_float(text: str) -> float:
    value = _float(text)
    return value if repr(value) == text else SpelledFloat(text)


# Both are indexed by `keep_spelling`.
_FAST = (msgspec.json.Decoder().decode, msgspec.json.Decoder(float_hook=_spelled_float).decode)
_THOROUGH = tuple(
    json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant, parse_float=hook).decode
    for hook in (_float, _spelled_float)
)
_encode = msgspec.json.Encoder(enc_hook=float).encode


def _parse_fast(data: bytes, max_depth: int | None, keep_spelling: bool) -> Any:
    """The value, or None if it may have a fault."""
    try:
        value = _FAST[keep_spelling](data)
        if may_repeat_key(data, _encode(value)):
            return None
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
    if max_depth is None or len(data) <= 2 * max_depth:
        return value
    # The garbage collector lists the items of a whole level at C speed.
    level = [value]
    for _ in range(max_depth):
        if not (level := gc.get_referents(*level)):
            return value
        if keep_spelling:  # it lists a SpelledFloat's class too
            level = [item for item in level if item is not SpelledFloat]
    return None


def _parse_thoroughly(data: bytes | str, max_depth: int | None, keep_spelling: bool) -> Any:
    text = data if isinstance(data, str) else decode_utf8(data)
    try:
        value = _THOROUGH[keep_spelling](text)
    except BadJson:
        raise
    except json.JSONDecodeError as error:
        raise BadJson(_syntax_fault(error)) from None
    except RecursionError:
        _refuse_depth(max_depth)
    except ValueError:
        _refuse("invalid-json", "Not readable JSON: a whole number has too many digits.")
    halves = _SURROGATE_ESCAPE.search(text) or (text is data and not text.isascii() and _SURROGATE.search(text))
    if halves or (max_depth is not None and text.count("{") + text.count("[") > max_depth):
        _inspect(value, max_depth, strings=bool(halves))
    return value


def _parse_as_trainer(data: bytes, max_depth: int | None, keep_spelling: bool) -> tuple[Any, list[Fault]]:
    """Parse a row with a repeated key or NaN as the trainer would, and return that fault. Raise any other."""
    try:
        return _parse_thoroughly(data, max_depth, keep_spelling), []
    except BadJson as error:
        if error.fault.rule not in ("duplicate-key", "nonstandard-constant"):
            raise
        fault = error.fault
    try:
        value = json.loads(data.decode())
    except (ValueError, RecursionError):
        _refuse("invalid-json", "Not valid JSON, further on in the line.")
    _inspect(value, max_depth, strings=True)
    return value, [fault]


def decode_utf8(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        _refuse("invalid-encoding", f"Byte {error.start + 1:,} (0x{data[error.start]:02x}) is not valid UTF-8.")


def _syntax_fault(error: json.JSONDecodeError) -> Fault:
    message = _syntax(error)
    if "curly" not in message and _CURLY_DELIMITER.search(error.doc, max(error.pos - 2**12, 0), error.pos + 2**12):
        message += " A curly quote seems to end a string."
    return Fault("invalid-json", message, _CURLY_HINT if "curly" in message else "")


def _syntax(error: json.JSONDecodeError) -> str:
    for start, name in _UNEXPECTED.items():
        if error.doc.startswith(start, error.pos):
            return f"Not valid JSON: {name} at column {error.colno:,}."
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    cause = cause[0].lower() + cause[1:]
    text = error.doc.rstrip()
    if error.pos >= len(text):
        return f"Not valid JSON: the row ends too early, at column {len(text) - text.rfind(chr(10)):,}."
    line = f" of the row's line {error.lineno:,}" if "\n" in text else ""
    return f"Not valid JSON: {cause} at column {error.colno:,}{line}."


def _inspect(value: Any, max_depth: int | None, *, strings: bool) -> None:
    """Refuse deep nesting and, with `strings`, lone surrogates. Walks level by level, so the stack cannot overflow."""
    level, depth = [value], 0
    while level:
        below: list[Any] = []
        for item in level:
            if isinstance(item, dict | list):
                if depth == max_depth:
                    _refuse_depth(max_depth)
                below += item
                below += item.values() if isinstance(item, dict) else ()
            elif strings and isinstance(item, str) and (half := _SURROGATE.search(item)):
                _refuse("lone-surrogate", f"A text holds \\u{ord(half[0]):04x}, which is only half of a character.")
        level, depth = below, depth + 1
