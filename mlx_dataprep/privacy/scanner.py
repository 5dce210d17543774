"""Applies a set of finders to texts and records, and puts markers in the place of what they find."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from mlx_dataprep.privacy import wrapping
from mlx_dataprep.records import Json
from mlx_dataprep.sources.json_text import BadJson, parse_json

_SHORTEST = 6
_SMALLEST_NUMBER = 10**6
_MOST_PASSES = 4


class Hit(NamedTuple):
    start: int
    end: int
    kind: str  # for the message, such as "a GitHub token"
    marker: str = "[SECRET]"


# Each search, with an RE2 pattern that matches in every text in which it can find something.
Finders = dict[Callable[[str], Iterator[Hit]], str]


class Scanner:
    """Applies one set of patterns to texts and records."""

    def __init__(self, finders: Finders) -> None:
        self._finders, self._patterns = list(finders), list(finders.values())
        self.screen = "|".join([*self._patterns, wrapping.SCREEN])

    @cached_property
    def _screens(self) -> Any:
        import re2

        screens = re2.Set.SearchSet()
        for pattern in [*self._patterns, "^"]:
            screens.Add(pattern)
        screens.Compile()
        return screens

    def _find(self, text: str) -> list[Hit]:
        # The last pattern always matches. So no match at all means that RE2 gave up, and then every finder runs.
        matched = self._screens.Match(text.encode(errors="replace")) or range(len(self._finders))
        return [hit for number in sorted(matched) if number < len(self._finders) for hit in self._finders[number](text)]

    def hits(self, text: str, key: str = "") -> list[Hit]:
        """The values in a text, in order and without overlaps. `key` is the text's name in its object."""
        label = f"{key}: " if key.replace(" ", "_").replace(".", "_").isidentifier() or "-" in key else ""
        plain = wrapping.Unwrapped(text)
        hits: list[Hit] = []
        for hit in sorted(self._find(label + plain.text), key=lambda hit: (hit.start, -hit.end)):
            if hit.start < len(label):
                continue
            start, end = plain.span(hit.start - len(label), hit.end - len(label))
            if hits and start < hits[-1].end:
                hits[-1] = hits[-1]._replace(end=max(end, hits[-1].end))
            else:
                hits.append(hit._replace(start=start, end=end))
        return hits

    def kinds(self, value: Any, key: str = "") -> Iterator[str]:
        """What stands in a JSON value: in its strings, its keys and its long numbers."""
        if isinstance(value, dict):
            for name, item in value.items():
                if name not in ("messages", "content", "role"):
                    yield from self.kinds(name)
                if name != "role" or item not in ("user", "assistant", "system"):
                    yield from self.kinds(item, _name_of(name, key))
        elif isinstance(value, list):
            for item in value:
                yield from self.kinds(item, key)
        elif text := _as_text(value):
            yield from (hit.kind for hit in self.hits(text, key))

    def redact(self, text: str, key: str = "") -> str:
        """The text with a marker in each value's place. JSON stays valid."""
        redacted = text
        # A marker can uncover a value that touched the one that it replaces.
        for _ in range(_MOST_PASSES):
            if not (hits := self.hits(redacted, key)):
                break
            redacted = _with_markers(redacted, hits)
        if redacted != text and (parsed := _parsed(text)) and not _parsed(redacted):
            return json.dumps(self.redact_value(parsed), ensure_ascii=False)
        return redacted

    def redact_value(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            redacted: Json = {}
            for number, (name, item) in enumerate(value.items(), 1):
                new = self.redact_value(name)
                redacted[f"{new} {number}" if new in redacted else new] = self.redact_value(item, _name_of(name, key))
            return redacted
        if isinstance(value, list):
            return [self.redact_value(item, key) for item in value]
        text = _as_text(value)
        return new if text and (new := self.redact(text, key)) != text else value


def _name_of(field: str, owner: str) -> str:
    """What a field's value is called. In {"password": {"value": ...}}, that is the name of the field's owner."""
    return owner if owner and field.lower() in ("value", "values") else field


def _as_text(value: Any) -> str:
    """A string or a whole number as text, if it is long enough to hold anything."""
    if isinstance(value, str):
        return value if len(value) >= _SHORTEST else ""
    return str(value) if type(value) is int and value >= _SMALLEST_NUMBER else ""


def _with_markers(text: str, hits: list[Hit]) -> str:
    parts, position = [], 0
    for start, end, _, marker in hits:
        # A marker for a JSON number needs quotes, escaped like those of its key.
        key = text[start:end].isdigit() and re.search(r'(\\*")\s*:\s*\Z', text[max(start - 16, 0) : start])
        quote = key[1] if key and re.match(r"\s*[,}]", text[end : end + 16]) else ""
        parts += [text[position:start], quote, marker, quote]
        position = end
    return "".join([*parts, text[position:]])


def _parsed(text: str) -> Any:
    """The object or list that a text spells in JSON, or None."""
    try:
        return parse_json(text) if text.lstrip().startswith(("{", "[")) else None
    except BadJson:
        return None
