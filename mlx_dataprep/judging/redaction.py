"""Keeps what `--fix secret` and `--fix personal-data` remove out of every other file that is written."""

import json
from collections.abc import Callable, Iterable
from functools import reduce

from mlx_dataprep.rules.registry import rules
from mlx_dataprep.rules.rewriting import map_strings
from mlx_dataprep.sources.json_text import BadJson, parse_json

# In a line that does not parse, an escape is still spelled out, and its letter would hide the start of a value.
_ESCAPES = {"\\n": "\x0b", "\\t": "\x0c", "\\r": "\x1c"}


def text_redactor(fixed: Iterable[str]) -> Callable[[str], str] | None:
    """A function that redacts text as these fixes do, or None if none of them redacts."""
    steps = [redact for name in fixed if (redact := rules()[name].redact)]
    return (lambda text: reduce(lambda done, step: step(done), steps, text)) if steps else None


def line_redactor(fixed: Iterable[str]) -> Callable[[bytes], bytes] | None:
    """The same for a source's line, valid JSON or not. A line with nothing to redact stays byte for byte."""
    if not (redact := text_redactor(fixed)):
        return None

    def as_text(line: bytes) -> bytes:
        text = line.decode(errors="surrogateescape")
        swaps = {escape: space for escape, space in _ESCAPES.items() if b"\\" in line and space not in text}
        for escape, space in swaps.items():
            text = text.replace(escape, space)
        text = redact(text)
        for escape, space in swaps.items():
            text = text.replace(space, escape)
        return text.encode(errors="surrogateescape")

    def redacted(line: bytes) -> bytes:
        try:
            value = parse_json(line)
        except BadJson:
            return as_text(line)
        changed = map_strings(value, redact)
        # The second pass finds what stands in a key.
        return as_text(line if changed == value else json.dumps(changed, ensure_ascii=False).encode())

    return redacted
