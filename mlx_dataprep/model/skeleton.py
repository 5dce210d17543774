"""A template's output for one shape of plain conversation, with gaps for the texts.

Most rows of a dataset share a few shapes, so filling a skeleton replaces nearly all runs of the template.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlx_dataprep.model.jinja import variables
from mlx_dataprep.model.tracing import PLACEHOLDER, Conditions, Tracer, Untraceable, placeholder, placeholder_index
from mlx_dataprep.records import Message

# Each message's role, with the whitespace around its text where it has any.
Shape = tuple[str | tuple[str, str, str], ...]
Fill = Callable[..., str]
MAX_SHAPES = 4096
_MAX_MESSAGES = 512


def shape_of(messages: list[Message]) -> tuple[Shape, list[str]] | None:
    """The shape and the texts; None unless each message is just a role and then a text."""
    shape: list[Any] = []
    texts = []
    for message in messages:
        content = message.get("content")
        if len(message) != 2 or type(content) is not str or not (text := content.strip()):
            return None
        if len(text) == len(content):
            shape.append(message["role"])
        else:
            start = content.index(text[0])
            shape.append((message["role"], content[:start], content[start + len(text) :]))
        texts.append(text)
    return tuple(shape), texts


def stand_ins(shape: Shape) -> list[Message]:
    """Messages of this shape, with placeholders for texts."""
    parts = [(part, "", "") if isinstance(part, str) else part for part in shape]
    return [{"role": role, "content": f"{a}{placeholder(n)}{b}"} for n, (role, a, b) in enumerate(parts)]


def filler(traced: str) -> Fill:
    """A function from the texts to the string that `traced` stands for."""
    escaped = traced.replace("{", "{{").replace("}", "}}")
    return PLACEHOLDER.sub(lambda match: f"{{{placeholder_index(match[1])}}}", escaped).format


@dataclass(frozen=True)
class Skeleton:
    traced: str
    fill: Fill
    conditions: Conditions


class Skeletons:
    def __init__(self, source: str, context: dict[str, Any]) -> None:
        self._tracer = Tracer(source, context)
        self._known: dict[tuple[Shape, bool], Skeleton | None] = {}

    def get(self, shape: Shape, prompt: bool) -> Skeleton | None:
        key = shape, prompt
        if key not in self._known:
            if len(self._known) >= MAX_SHAPES or len(shape) > _MAX_MESSAGES:
                return None
            self._known[key] = self._trace(shape, prompt)
        return self._known[key]

    def _trace(self, shape: Shape, prompt: bool) -> Skeleton | None:
        messages = stand_ins(shape)
        reordered = [dict(reversed(message.items())) for message in messages]
        conditions = Conditions()
        try:
            # A shape does not record which of its two keys a message has first, so that must not matter.
            traced, other = (self._tracer.trace(variables(m, None, prompt), conditions) for m in (messages, reordered))
        except (Untraceable, ValueError):
            return None
        return Skeleton(traced, filler(traced), conditions) if traced == other else None
