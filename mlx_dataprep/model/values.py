"""Finds values that cannot carry marks, such as numbers, by changing them and seeing what else changes."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from mlx_dataprep.model.engine import Engine, RenderError
from mlx_dataprep.records import Message

UNKNOWN = (0, 0)
_OTHER_TEXT = "\U00018702"


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix."""
    most = min(len(first), len(second))
    if first[:most] == second[:most]:
        return most
    return bisect_left(range(1, most), True, key=lambda end: first[:end] != second[:end])


def leaves(value: Any, numbers: bool = False) -> Iterator[str]:
    if isinstance(value, str) or (numbers and type(value) in (int, float)):
        yield str(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, numbers)


def scrambled(value: Any) -> Any:
    """The same structure, with every leaf different from its first character to its last."""
    if isinstance(value, dict):
        return {key: item if key == "type" and len(value) > 1 else scrambled(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(scrambled, value))
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return next(int(digit * 3) for digit in "123" if digit not in (str(value)[0], str(value)[-1]))
    return None if value is None else _OTHER_TEXT


def affected(
    engine: Engine, text: str, messages: list[Message], tools: list[Any] | None, prompt: bool = False
) -> tuple[int, int] | None:
    """The stretch of `text` that differs in the rendering of these changed messages and tools. None if none does.

    A template that refuses the change has read the value, at a place UNKNOWN.
    """
    try:
        other = engine.render(messages, tools, prompt)
    except RenderError:
        return UNKNOWN
    if other == text:
        return None
    start = shared_length(text, other)
    return start, len(text) - shared_length(text[start:][::-1], other[start:][::-1])


def replaced(messages: list[Message], index: int, **fields: Any) -> list[Message]:
    return [*messages[:index], messages[index] | fields, *messages[index + 1 :]]
