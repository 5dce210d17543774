"""Finds private keys in PEM form: whole or cut short, in source code, and behind the line prefixes of a log or diff."""

import re
from collections.abc import Iterator

from mlx_dataprep.privacy.generated import is_random, is_token
from mlx_dataprep.privacy.scanner import Finders, Hit

_BASE64 = "[A-Za-z0-9+/=]"
_KEY_HEADER = re.compile(r"-{4,5} ?BEGIN [A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)? ?-{4,5}")
_KEY_GAP = (
    r"""(?:[\s"'`,>#\\]|(?<=["' ])\+(?=\s)|<br ?/?>){0,80}+"""  # a line break, in a file, in code or in a quotation
)
_KEY_FIELDS = re.compile(r"(?:\s{0,80}+(?:Proc-Type|DEK-Info|Version|Comment): [^\n\r\x0b\"\\]{0,100}){0,4}")
_KEY_LINE = re.compile(f"{_KEY_GAP}({_BASE64}+)")
_KEY_FOOTER = re.compile(
    rf"(?:\s{{0,8}}(?:\.\.\.|…))?{_KEY_GAP}(-{{4,5}} ?END [A-Z0-9 ]{{0,24}}PRIVATE KEY(?: BLOCK)? ?-{{4,5}})"
)
_LONG_KEY_LINE = 16
_NEXT_LINE = re.compile(r"[^\n]{0,200}+\n([^\n]{0,400}+)")
_MOST_OTHER_LINES = 5  # fields, blank lines and short last lines, in a row


def _private_keys(text: str) -> Iterator[Hit]:
    for header in _KEY_HEADER.finditer(text):
        yield from _private_key(text, header)
        yield from _prefixed_lines(text, header)


def _prefixed_lines(text: str, header: re.Match[str]) -> Iterator[Hit]:
    """The key's part of each line after a header, whatever stands before and after it in that line."""
    position, column, others = header.end(), None, 0
    while others < _MOST_OTHER_LINES and (line := _NEXT_LINE.match(text, position)) and "PRIVATE KEY" not in line[1]:
        position, runs = line.end(), list(re.finditer(f"{_BASE64}+", line[1]))
        run = max(runs, key=lambda each: len(each[0]), default=None)
        if run and len(run[0]) >= 2 * _LONG_KEY_LINE and (column is not None or is_random(run[0]) or len(run[0]) >= 64):
            column, others = run.start(), 0
        elif column is not None:  # the last line is short, and counts only just before the footer
            following = _NEXT_LINE.match(text, position)
            if not (runs and following and "END" in following[1] and "PRIVATE KEY" in following[1]):
                return
            run = next((each for each in runs if each.start() == column), runs[-1])
        else:
            others += 1
            continue
        if is_token(run[0]):
            yield Hit(line.start(1) + run.start(), line.start(1) + run.end(), "a private key")


def _private_key(text: str, header: re.Match[str]) -> Iterator[Hit]:
    """The key that starts at a header, to its footer or to where it is cut off. A header alone is only a mention."""
    fields = _KEY_FIELDS.match(text, header.end())
    assert fields
    parts, position, short_lines = [(header.start(), fields.end())], fields.end(), 0
    # The last line is short, and PGP adds a checksum after it.
    while (line := _KEY_LINE.match(text, position)) and (short_lines < 2 or len(line[1]) >= _LONG_KEY_LINE):
        short_lines = short_lines + 1 if len(line[1]) < _LONG_KEY_LINE else 0
        parts.append(line.span(1))
        position = line.end()
    if footer := _KEY_FOOTER.match(text, position):
        parts.append(footer.span(1))
    else:
        while short_lines and not re.search("[0-9+/=]|[a-z][A-Z]", text[slice(*parts[-1])]):  # words after a cut key
            parts.pop()
            short_lines -= 1
    lines = [text[start:end] for start, end in parts[1 : -1 if footer else None]]
    if not any(len(line) >= _LONG_KEY_LINE and is_token(line) for line in lines):
        return
    # A key in source code can be several string literals. Their quotes must stay.
    start, end = parts[0]
    for next_start, next_end in parts[1:]:
        if re.search("[\"'`]", text[end:next_start]):
            yield Hit(start, end, "a private key")
            start = next_start
        end = next_end
    yield Hit(start, end, "a private key")


FINDERS: Finders = {_private_keys: "PRIVATE KEY"}
