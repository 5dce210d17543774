"""What rules are given to read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_dataprep.model.engine import Engine
from mlx_dataprep.model.exact_mask import Masked
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.records import Example, Message
from mlx_dataprep.rules.row_settings import RowSettings

_FORMAT_KEYS = frozenset({"messages", "role", "content", "tools", "tool_calls", "id", "type", "function", "name"})
_FORMAT_KEYS |= {"arguments", "description", "parameters", "properties", "required"}
_ROLES = frozenset({"system", "user", "assistant", "tool"})
_LONG_NUMBER = 10**6


@dataclass(slots=True)
class Row:
    """A parsed row, for STRUCTURE and TEXT rules and for fixes."""

    example: Example
    settings: RowSettings
    engine: Engine | None = None  # set whenever a rule that needs a model runs

    @property
    def conversations(self) -> list[list[Message]]:
        """One conversation, two for a preference pair, and none for a text row."""
        example = self.example
        if example.rejected:
            return [example.messages, example.rejected]
        return [example.messages] if example.messages else []


def texts_of(value: Any, found: list[str] | None = None) -> list[str]:
    """Every string value in a record but the standard roles: messages, tools, arguments and any other field."""
    found = [] if found is None else found
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str):
            if key != "role" or item not in _ROLES:
                found.append(item)
        elif isinstance(item, dict | list):
            texts_of(item, found)
    return found


def screened_texts(value: Any, found: list[str]) -> list[str]:
    """What the rules' screens are searched in: a record's strings and long numbers, each after its key.

    The standard roles, and the keys of the chat format itself, are left out.
    """
    is_object = type(value) is dict
    for key, item in value.items() if is_object else enumerate(value):
        if is_object and key not in _FORMAT_KEYS:
            found.append(key)  # type: ignore[arg-type]
        kind = type(item)
        if kind is str:
            if key != "role" or item not in _ROLES:
                found.append(item)
        elif kind is dict or kind is list:
            screened_texts(item, found)
        elif kind is int and item >= _LONG_NUMBER:
            found.append(str(item))
    return found


@dataclass(slots=True)
class Rendered:
    """A row as the trainer sees it, for TEMPLATE and TOKENS rules. Each side of a preference pair is one."""

    example: Example
    settings: RowSettings
    engine: Engine
    ids: Sequence[int]
    conversation: Rendering | None = None  # None for text and segments
    masked: Masked | None = None  # the exact mask, under --train-on and for preference rows

    @property
    def under_stock_mask(self) -> Rendering | None:
        """The conversation, if it ends with an answer and mlx-lm's own mask decides what is trained."""
        found = self.conversation
        return found if found and not self.masked and found.messages[-1]["role"] == "assistant" else None


class Size(NamedTuple):
    """For LENGTH rules, which see only the rows that train nothing or exceed the limit or the model's context."""

    tokens: int  # before the trainer cuts the row
    trained: int  # targets within the limit; of a pair, those of the side with fewer
    settings: RowSettings
    is_paired: bool = False  # a preference or KTO row, which always has an exact mask
