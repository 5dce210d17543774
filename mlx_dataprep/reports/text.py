"""Makes any text safe to print."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence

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
    """As `printable`, with newlines escaped too, so that a name cannot fake a line of the report."""
    return printable(text).replace("\n", "\\n")


def paragraphs(sections: Iterable[Sequence[str]]) -> list[str]:
    """A paragraph for each section that has any lines."""
    return ["\n".join(map(one_line, lines)) for lines in sections if lines]


def shell_line(words: Iterable[str]) -> str:
    """A command that bash and zsh read back as these words, on one line and with nothing that a terminal would obey."""

    def word(text: str) -> str:
        if one_line(text) == text:
            return shlex.quote(text)
        escaped = (
            chr(byte) if 32 <= byte < 127 and chr(byte) not in "\\'!" else f"\\x{byte:02x}"
            for byte in os.fsencode(text)
        )
        return f"$'{''.join(escaped)}'"

    return " ".join(map(word, words))
