"""Makes any text safe to print."""

import re

# Control characters, the marks that reorder a line, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36", "cut": "31;9"}


def printable(text: str) -> str:
    """Escape what a terminal would obey. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def paint(text: str, style: str, colour: bool) -> str:
    text = printable(text)
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and text else text


def one_line(text: str) -> str:
    """A name with a line break in it must not pass for a line of the report."""
    return printable(text).replace("\n", "\\n")
