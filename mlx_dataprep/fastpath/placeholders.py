"""The placeholders that a template is traced on, and the conditions under which real texts can replace them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlx_dataprep.model.jinja import to_json

# Any escaping or quoting changes the middle of a placeholder, so that it cannot go unnoticed.
_OPEN, _CLOSE, _FIRST_NUMBER = "\U00018700", '"\0\U00018701', 0xF0000
PLACEHOLDER = re.compile(f"{_OPEN}(.){_CLOSE}")
# Lower numbers are the row's texts.
FIRST_PRINTED, MOST_NUMBERS = 0x4000, 0xFFFE


class Untraceable(Exception):
    """The template does something with a text that depends on what the text is."""


def placeholder(number: int) -> str:
    return f"{_OPEN}{chr(_FIRST_NUMBER + number)}{_CLOSE}"


def number_of(match: re.Match[str]) -> int:
    """The number of the placeholder that PLACEHOLDER matched."""
    return ord(match[1]) - _FIRST_NUMBER


def has_placeholder(value: object) -> bool:
    """Whether this is a string with a placeholder, or with what is left of one."""
    return isinstance(value, str) and (_OPEN in value or _CLOSE[-1] in value)


def literals(text: str) -> list[str]:
    """The text around the placeholders, all of which must be intact."""
    parts = PLACEHOLDER.split(text)[::2]
    if any(map(has_placeholder, parts)):
        raise Untraceable
    return parts


class Printed(NamedTuple):
    """A string that the template makes of a text or a value, such as its JSON. It has a placeholder of its own."""

    is_value: bool
    source: int  # the number of the text or the value
    json_options: tuple[Any, ...] | None  # the arguments of `tojson`; None for Python's `str`
    margin: str = ""  # the indentation of the place where a value stands in larger JSON
    speller: Callable[[Any], str] | None = None  # for a tool that the template spells out; it gives "" if it cannot

    def format(self, given: Any) -> str:
        """The string, given that text or value."""
        is_value, _, options, margin, speller = self
        if speller:
            return speller(given)
        if options is None:
            return str(given)
        text = to_json(given, *options)
        return text[1:-1] if not is_value else text.replace("\n", "\n" + margin) if margin else text


@dataclass
class Conditions:
    """What must hold of the texts, beyond being non-empty with no whitespace at either end."""

    absent: set[str] = field(default_factory=set)
    not_first: set[str] = field(default_factory=set)
    not_last: set[str] = field(default_factory=set)
    distinct: bool = False

    def __or__(self, other: "Conditions") -> "Conditions":
        return Conditions(**{name: value | getattr(other, name) for name, value in vars(self).items()})

    def hold(self, texts: Sequence[str]) -> bool:
        for text in texts:
            if text[0] in self.not_first or text[-1] in self.not_last:
                return False
            for needle in self.absent:
                if needle[0] in text and needle in text:
                    return False
        return not self.distinct or len(set(texts)) == len(texts)

    def exclude(self, needle: object, subject: str) -> None:
        """Add the condition that no match of `needle` in `subject` overlaps a text, in whole or in part."""
        if not isinstance(needle, str) or _OPEN in needle or (needle and needle in placeholder(0)):
            raise Untraceable
        if not needle:
            return
        parts = literals(subject)
        if any(between in needle for between in parts[1:-1]):
            raise Untraceable
        self.absent.add(needle)
        for at, character in enumerate(needle):
            if at > 0 and any(before.endswith(needle[:at]) for before in parts[:-1]):
                self.not_first.add(character)
            if at < len(needle) - 1 and any(after.startswith(needle[at + 1 :]) for after in parts[1:]):
                self.not_last.add(character)
