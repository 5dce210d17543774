"""What rules are given to read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from mlx_dataprep.findings import Fault
from mlx_dataprep.model.engine import Engine, TokenizerInfo
from mlx_dataprep.model.exact_mask import Masked
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.records import Example, Kind, Message
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.settings.merge import Settings

if TYPE_CHECKING:
    from numpy.typing import NDArray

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
        return [messages for messages in (self.example.messages, self.example.rejected) if messages]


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
    """For LENGTH rules."""

    tokens: int  # before the trainer cuts the row
    trained: int  # targets within the limit; of a pair, those of the side with fewer
    settings: RowSettings
    is_paired: bool = False  # a preference or KTO row, which always has an exact mask


class SplitSummary(NamedTuple):
    file: str | None  # None if the split has several files, or is held out
    rows: int
    rejected: int
    kind: Kind
    held_out: bool = False


class RowsFault(NamedTuple):
    """One fault of many rows. `others` holds, for each, the row that OTHER in the message stands for."""

    rows: "NDArray[Any]"
    fault: Fault
    others: "NDArray[Any] | int" = -1


# Stands in a message for the place of another row.
OTHER = "\0"


class Dataset(Protocol):
    """All rows as columns of numbers, for DATASET rules. Those yield a `RowsFault`, or a `Fault` about a split."""

    settings: Settings
    tokenizer: TokenizerInfo | None
    training: bool  # whether `mlx_lm.lora` is to read the data
    repeats_intended: bool  # the data is a frozen copy whose weights repeated rows
    rows: int  # all but blank lines
    split_of: "NDArray[Any]"  # for each row, an index into SPLITS
    kinds: dict[str, Kind]  # each split's commonest format

    def column(self, name: str) -> "NDArray[Any]":
        """One number for each row. `block_result.COLUMNS` lists the names."""

    def comparable(self) -> "NDArray[Any]":
        """For each row, whether it is readable and has not been dropped so far."""

    def left_out(self) -> "NDArray[Any]":
        """For each row, whether it has been dropped so far."""

    def distinct(self) -> "NDArray[Any]":
        """As `comparable`, without the rows that repeat an earlier one."""

    def copies(self) -> "tuple[NDArray[Any], NDArray[Any]]":
        """The rows that repeat an earlier one, and the first such row for each."""

    def same_prompts(self, among: "NDArray[Any]") -> "tuple[NDArray[Any], NDArray[Any]]":
        """The marked rows whose prompt an earlier one has, and the first such row for each."""

    def examples(self, rows: "NDArray[Any]") -> Iterable[Example]:
        """Read these rows again. They must be in ascending order."""

    def similar(self, rows: "NDArray[Any]", threshold: float) -> list[tuple[int, int, float]]:
        """Positions in `rows` of a row and of an earlier similar one, with their similarity."""

    def place(self, row: int) -> tuple[str, int]:
        """A row's file and line."""

    def splits(self) -> dict[str, SplitSummary]:
        """The final splits, for rules that drop no rows."""
