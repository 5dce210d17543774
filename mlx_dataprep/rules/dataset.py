"""What the rules about the whole set are given to read."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from mlx_dataprep.findings import Fault
from mlx_dataprep.model.engine import TokenizerInfo
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.settings.merge import Settings

if TYPE_CHECKING:
    from numpy.typing import NDArray

Column: TypeAlias = "NDArray[Any]"
# Stands in a message for the place of another row.
OTHER = "\0"
_SAMPLE = 64


class SplitSummary(NamedTuple):
    file: str | None  # None if the split has several files, or is held out
    members: Column  # its rows
    rejected: int
    kind: Kind
    held_out: bool = False

    @property
    def rows(self) -> int:
        return len(self.members)


class RowsFault(NamedTuple):
    """One fault of many rows. `others` holds, for each, the row that OTHER in the message stands for."""

    rows: Column
    fault: Fault
    others: "Column | int" = -1


@dataclass(frozen=True)
class Labels:
    """The answers of a set whose answers are labels. A row without one has -1 in both columns."""

    spellings: list[str]  # as written. The first ones are each label's commonest, in the labels' order.
    count: int  # of labels
    spelling_of: Column
    label_of: Column


class Dataset(Protocol):
    """All rows as columns of numbers, for DATASET rules. Those yield a `RowsFault`, or a `Fault` about a split."""

    settings: Settings
    tokenizer: TokenizerInfo | None
    training: bool  # whether a run is to read the data
    repeats_intended: bool  # the data is a frozen copy whose weights repeated rows
    rows: int  # all but blank lines, and the copies that --resplit pools
    split_of: Column  # for each row, an index into SPLITS
    kinds: dict[str, Kind]  # each split's commonest format

    @property
    def labels(self) -> Labels | None:
        """None unless the answers are labels."""

    def column(self, name: str) -> Column:
        """One number for each row. `block_result.COLUMNS` lists the names."""

    def comparable(self) -> Column:
        """For each row, whether it is readable and has not been dropped so far."""

    def left_out(self) -> Column:
        """For each of the `rows`, whether it has been dropped so far."""

    def distinct(self) -> Column:
        """As `comparable`, without the rows that repeat an earlier one."""

    def copies(self) -> tuple[Column, Column]:
        """The rows that repeat an earlier one, and the first such row for each."""

    def differed_before_cut(self, rows: Column, others: Column) -> Column:
        """For each pair of equal rows, whether they are so only because --overflow truncate cut a question."""

    def same_prompts(self, among: Column) -> tuple[Column, Column]:
        """The marked rows whose prompt an earlier one has, and the first such row for each."""

    def examples(self, rows: Column) -> Iterable[Example]:
        """Read these rows again. They must be in ascending order."""

    def similar(self, rows: Column, threshold: float) -> list[tuple[int, int, float]]:
        """Positions in `rows` of a row and of an earlier similar one, with their similarity."""

    def unfit_answers(self, rows: Column) -> dict[str, Column]:
        """Those of `rows` that break --answer-schema, by the reason."""

    def excluded(self, rows: Column) -> dict[str, Column]:
        """Those of `rows` that hold a prompt of --exclude, by the prompt's place."""

    def place(self, row: int) -> tuple[str, int]:
        """A row's file and line."""

    def splits(self) -> dict[str, SplitSummary]:
        """The final splits, for rules that drop no rows."""


def training_sample(data: Dataset) -> Column:
    """The first and last training rows. They stand for a large set, so that little of it is read again."""
    rows = (data.comparable() & (data.split_of == 0)).nonzero()[0]
    return rows if len(rows) <= _SAMPLE else rows[[*range(_SAMPLE // 2), *range(-_SAMPLE // 2, 0)]]


def grouped(later: Column, first: Column) -> tuple[Column, Column]:
    """From the result of `copies` or `same_prompts`: every row involved, in order, and its group's first row."""
    import numpy as np

    leaders = np.unique(first, return_counts=True)[0]
    rows = np.concatenate([leaders, later])
    order = np.argsort(rows)
    return rows[order], np.concatenate([leaders, first])[order]


def first_alike(rows: Column, *keys: Column) -> Column:
    """For each of `rows`, the first one that equals it in all the keys."""
    import numpy as np

    _, starts, group_of = np.unique(np.stack(keys), axis=1, return_index=True, return_inverse=True)
    return rows[starts[group_of.reshape(-1)]]
