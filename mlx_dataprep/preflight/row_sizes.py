"""The numbers about each row that decide its batch. The check and the trainer measure them with the same code."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlx_dataprep.objectives.sequences import MaskedSequence, fork_of, with_answer_of
from mlx_dataprep.preflight.shared_starts import SharedStarts
from mlx_dataprep.preflight.token_batches import Counts

ReadRow = Callable[[int], Sequence[MaskedSequence]]


class Sides(NamedTuple):
    """About rows that put two sequences into a batch."""

    first: Counts  # the length of each
    second: Counts
    forks: Counts  # where the second starts to run by itself


class RowSizes(NamedTuple):
    """Numbers for each row of a split, in the frozen copy's order."""

    lengths: Counts  # tokens before truncation; of the longer sequence, if there are two
    keys: Counts  # top-level JSON keys, by which mlx-lm sorts; all equal under an exact mask
    trained: Counts  # trained targets after truncation
    starts: SharedStarts | None = None  # None where rows share too little to matter
    sides: Sides | None = None

    def tokens(self, limit: int) -> Counts:
        """The tokens that each row puts into a batch."""
        if self.sides:
            return self.sides.first + self.sides.second
        return np.minimum(np.asarray(self.lengths, np.int64), limit)


def with_previous_answers(read: ReadRow, count: int, limit: int) -> ReadRow:
    """Give each KTO row a second sequence: its prompt with the answer of the row before it, or of the last row.

    That follows the file and not the batch, so the reference's log-probabilities hold for any batch size.
    """

    def both(row: int) -> tuple[MaskedSequence, MaskedSequence]:
        (own,), (previous,) = read(row), read((row - 1) % count)
        return own, with_answer_of(own, previous, limit)

    return both


def two_sided_sizes(read: ReadRow, count: int, starts: SharedStarts | None) -> RowSizes:
    """Measure rows of two sequences."""
    table = np.zeros((count, 4), np.int64)
    for row in range(count):
        first, second = read(row)
        trained = np.count_nonzero(first.trained[1:]) + np.count_nonzero(second.trained[1:])
        table[row] = len(first.ids), len(second.ids), fork_of(first, second), trained
    return RowSizes(table[:, :2].max(axis=1), np.zeros(count, np.int64), table[:, 3], starts, Sides(*table.T[:3]))
