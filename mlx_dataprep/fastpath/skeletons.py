"""A template's output for one shape of conversation, with placeholders for the texts and values.

Most rows of a dataset share a few shapes, so filling in a skeleton replaces nearly all runs of the template.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from operator import itemgetter
from typing import Any

import jinja2

from mlx_dataprep.fastpath.placeholders import (
    PLACEHOLDER,
    Conditions,
    Printed,
    Untraceable,
    literals,
    number_of,
    placeholder,
)
from mlx_dataprep.fastpath.shapes import Shape, build_row, tool_count
from mlx_dataprep.fastpath.tool_loops import ToolTracer
from mlx_dataprep.fastpath.tracer import Tracer
from mlx_dataprep.model.jinja import to_json, variables

# Bounds on memory: the size of all skeletons, in characters, and the number of keys that are counted.
_MOST_CHARACTERS, _CHARACTERS_PER_MESSAGE, _MOST_COUNTED = 2**22, 128, 2**16


class Filler:
    """Fills traced strings with a row's texts and values."""

    def __init__(self, traced: Sequence[str], conditions: Conditions, printed: dict[int, Printed]) -> None:
        """`printed` says what each placeholder that is no plain text stands for."""
        self._conditions = None if conditions == Conditions() else conditions
        self._printed = [(each.format, each.is_value, each.source) for each in printed.values()]
        self._spelled = {at: each.source for at, each in enumerate(printed.values()) if each.speller}
        # The printed strings come first, so that no position depends on the number of texts.
        positions = {number: position for position, number in enumerate(printed)}
        self._literals = tuple(literal for text in traced for literal in literals(text))
        self._pickers = []
        first, literal_numbers = len(self._literals), count()
        for text in traced:
            picks = [next(literal_numbers)]
            for number in map(number_of, PLACEHOLDER.finditer(text)):
                picks += first + positions.get(number, len(positions) + number), next(literal_numbers)
            # Given one index, `itemgetter` would return the string itself, and not a sequence of strings.
            self._pickers.append(itemgetter(*picks) if picks[1:] else itemgetter(slice(picks[0], picks[0] + 1)))
        self.part_count = len(traced)
        self.takes_any_texts = not printed and not self._conditions

    def add_parts(self, strings: Sequence[str], parts: list[str]) -> None:
        """Fill in each traced string, and append it to `parts`."""
        pieces = (*self._literals, *strings)
        for pick in self._pickers:
            parts.append("".join(pick(pieces)))

    def strings(
        self, texts: Sequence[str], values: Sequence[Any], refuse: Callable[[str], object] | None = None
    ) -> Sequence[str] | None:
        """The strings for `add_parts`. None if the trace does not hold for this row, or `refuse` a printed value."""
        if self._printed:
            printed = [make((values if is_value else texts)[source]) for make, is_value, source in self._printed]
            own = printed
            if self._spelled:
                # Control tokens in a tool's text are the template's, unless the tool itself has them.
                own = [to_json(values[self._spelled[at]]) if at in self._spelled else s for at, s in enumerate(printed)]
            if not all(printed) or (refuse and refuse("\n".join(own))):
                return None
            texts = [*printed, *texts]
        return texts if self._conditions is None or self._conditions.hold(texts) else None


@dataclass(frozen=True)
class Skeleton:
    traced: str
    conditions: Conditions
    printed: dict[int, Printed]

    @cached_property
    def filler(self) -> Filler:
        return Filler([self.traced], self.conditions, self.printed)

    def fill(self, texts: Sequence[str], values: Sequence[Any]) -> str | None:
        """The row's rendering, or None if it does not meet the conditions."""
        if (strings := self.filler.strings(texts, values)) is None:
            return None
        parts: list[str] = []
        self.filler.add_parts(strings, parts)
        return parts[0]


class Skeletons:
    """Traces shapes on demand and remembers the results."""

    def __init__(self, source: str, context: dict[str, Any], normalize: bool = True) -> None:
        self._source, self._context, self._normalize = source, context, normalize
        self._known: dict[tuple[Shape, bool], Skeleton | None] = {}
        self._tracers: dict[type[Tracer], Tracer | None] = {}
        self._repeats = Repeats(8)
        self._room = _MOST_CHARACTERS

    def get(self, shape: Shape, prompt: bool) -> Skeleton | None:
        """None if the template cannot be traced for this shape, or there is no room for another skeleton."""
        key = shape, prompt
        if key not in self._known:
            if self._room <= 0:
                return None
            skeleton = self._known[key] = self._trace(Tracer, shape, prompt) or self._trace(ToolTracer, shape, prompt)
            self._room -= _CHARACTERS_PER_MESSAGE * len(shape) + (len(skeleton.traced) if skeleton else 0)
        return self._known[key]

    def if_common(self, shape: Shape, prompt: bool) -> Skeleton | None:
        """As `get`, but None until the shape has come up often enough to be worth tracing."""
        key = shape, prompt
        return self._known.get(key) or (self.get(shape, prompt) if self._repeats.is_common(key) else None)

    def _tracer(self, kind: type[Tracer]) -> Tracer | None:
        if kind not in self._tracers:
            try:
                self._tracers[kind] = kind(self._source, self._context)
            except (jinja2.TemplateError, RecursionError):
                self._tracers[kind] = None
        return self._tracers[kind]

    def _trace(self, kind: type[Tracer], shape: Shape, prompt: bool) -> Skeleton | None:
        if (kind is ToolTracer and not tool_count(shape)) or not (tracer := self._tracer(kind)):
            return None
        conditions = Conditions()
        printed: dict[int, Printed] = {}
        # The order of a plain message's keys is not in its shape, so it must not matter.
        rows = [build_row(shape, placeholder, tracer.opaque, role_first=first) for first in (True, False)]
        try:
            traced, other = (
                tracer.trace(variables(*row, prompt, self._normalize), conditions, printed) for row in rows
            )
        except (Untraceable, ValueError):
            return None
        return Skeleton(traced, conditions, printed) if traced == other else None


class Repeats:
    """Counts how often keys come up, in bounded memory. A trace costs as much as several renderings."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._counts: Counter[int] = Counter()

    def is_common(self, key: object) -> bool:
        """Count the key, and return whether it has come up at least `least` times."""
        if len(self._counts) > _MOST_COUNTED:
            self._counts.clear()
        self._counts[digest := hash(key)] += 1
        return self._counts[digest] >= self._least
