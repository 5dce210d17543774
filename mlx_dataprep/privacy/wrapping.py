"""Looks through what a terminal, a page or a serializer has put into a text, and maps positions back."""

import html
import re
from bisect import bisect_left, bisect_right

_INVISIBLE = "[\xad\u200b-\u200f\u2060\ufeff]"
_COLOUR = r"(?:\x1b|\^\[|\\+(?:e|0?33|x1[bB]|u001[bB]))\[[0-9;]{0,24}[mK]"
_WRAPPING = re.compile(
    rf"{_COLOUR}|{_INVISIBLE}|<wbr ?/?>"
    # Arguments and results are often JSON within a string, even nested, so an escape has any number of backslashes.
    r"""|(?P<slashes>\\++)(?:u(?P<code>[0-9A-Fa-f]{4})|(?P<escaped>[nrt/"'_*+.=@-]))?"""
    r"|(?P<entity>&(?:quot|apos|amp|lt|gt|nbsp|#[0-9]{2,3}|#x[0-9A-Fa-f]{2});)"
)
_ANY_WRAPPING = re.compile(rf"[\\&\x1b^]|<wbr|{_INVISIBLE}")
_SPACES = {"n": "\n", "r": "\r", "t": "\t"}
# An RE2 pattern for the wrapping that could hide a value from the finders' own screens.
SCREEN = rf"""\\u[0-9A-Fa-f]{{4}}|\\[/_*+.=@-][\w\\]|\\["'][ :=]|{_COLOUR}|{_INVISIBLE}|<wbr|&#x?[0-9A-Fa-f]+;|&nbsp;"""


class Unwrapped:
    """A text without colour codes and invisible characters, and with JSON, Markdown and HTML escapes decoded."""

    def __init__(self, text: str) -> None:
        # After each replacement: the position in `text`, and how far the original is ahead of it.
        self._ends, self._shifts, self._is_removal = [0], [0], [False]
        self.text = _WRAPPING.sub(self._replace, text) if _ANY_WRAPPING.search(text) else text

    def _replace(self, match: re.Match[str]) -> str:
        if match["code"]:
            plain = re.sub(_INVISIBLE, "", chr(int(match["code"], 16)))
        elif match["escaped"]:
            plain = _SPACES.get(match["escaped"], match["escaped"])
        elif match["slashes"]:
            return match[0]
        else:
            plain = html.unescape(match[0]) if match["entity"] else ""
        self._shifts.append(self._shifts[-1] + len(match[0]) - len(plain))
        self._ends.append(match.end() - self._shifts[-1])
        self._is_removal.append(not plain)
        return plain

    def span(self, start: int, end: int) -> tuple[int, int]:
        """Where a part of `text` stands in the original. What was removed just around it stays outside."""
        last = bisect_left(self._ends, end)
        if last == len(self._ends) or self._ends[last] > end or self._is_removal[last]:
            last -= 1
        return start + self._shifts[bisect_right(self._ends, start) - 1], end + self._shifts[last]
