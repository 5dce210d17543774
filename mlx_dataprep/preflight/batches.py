"""What one pass over a split comes to, and the order of its rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from mlx_dataprep.objectives.shapes import BatchShape
from mlx_dataprep.preflight.layout import Batching, BatchLayout, lay_out
from mlx_dataprep.preflight.row_sizes import RowSizes
from mlx_dataprep.preflight.shape_choice import Shapes
from mlx_dataprep.preflight.token_batches import Counts


@dataclass(frozen=True, eq=False)
class BatchPlan:
    """One pass over a split."""

    layout: BatchLayout
    real_tokens: int

    @property
    def batches(self) -> int:
        return len(self.layout)

    @property
    def left_over(self) -> Counts:
        """The rows that are in no batch."""
        return self.layout.left_over

    @property
    def padded_tokens(self) -> int:
        """Every position of every batch, the real tokens included."""
        return int((self._all.rows * self._all.width).sum()) * self.layout.sides

    @property
    def computed_tokens(self) -> int:
        """The positions that go through the model. What rows share is counted once."""
        return int(self._all.computed(self.layout.sides).sum())

    @property
    def widest(self) -> tuple[int, int]:
        """The rows and the width of the widest batch."""
        return self.layout.shape(*divmod(int(self._all.width.argmax()), self.layout.ranks))[:2]

    @cached_property
    def shapes(self) -> dict[BatchShape, int]:
        """The number of batches of each shape, over all ranks. A training step is compiled for each one."""
        table = np.ascontiguousarray(self.layout.shapes).reshape(-1, len(Shapes._fields))
        _, firsts, counts = np.unique(
            table.view(f"V{table.shape[1] * table.itemsize}"), return_index=True, return_counts=True
        )
        return dict(zip(map(BatchShape._make, table[firsts].tolist()), counts.tolist(), strict=True))

    @property
    def heaviest_shapes(self) -> list[BatchShape]:
        """Those of the batches that can need the most memory."""
        return [self.layout.shape(step, rank) for step, rank in self.layout.heaviest()]

    @property
    def distinct_widths(self) -> int:
        return len({shape.width for shape in self.shapes})

    def inputs_reached(self, draws: int) -> int:
        """The input tokens in the largest of so many batches, under the luckiest shuffle. Below 0 means all batches."""
        count = self.batches if draws < 0 else min(draws, self.batches)
        computed = self._all.computed(self.layout.sides) - self._all.rows * self.layout.sides
        inputs = computed.reshape(-1, self.layout.ranks).max(axis=1)
        return int(np.partition(inputs, count - 1)[count - 1]) if count else 0

    @property
    def _all(self) -> Shapes:
        return self.layout.all_shapes


def plan_pass(sizes: RowSizes, batching: Batching) -> BatchPlan:
    layout = lay_out(sizes, batching)
    tokens = sizes.tokens(batching.limit)
    return BatchPlan(layout, int(tokens.sum() - tokens[layout.left_over].sum()))


def plan_batches(lengths: Counts, keys: Counts, batch_size: int, max_seq_length: int, ranks: int = 1) -> BatchPlan:
    """The batches of mlx-lm. `ranks` must divide `batch_size`."""
    return plan_pass(RowSizes(lengths, keys, lengths), Batching(batch_size, max_seq_length, ranks=ranks))


def arrange(
    lengths: Counts,
    keys: Counts,
    order: Literal["file", "length", "shuffle", "prefix"],
    batch_size: int,
    seed: int,
    families: Counts | None = None,
) -> Counts:
    """Order the training rows for the frozen copy. `file` moves nothing, so a clean file is copied as it is.

    `prefix` needs `families`, a number for each row that is equal for rows with the same start.
    """
    count = len(lengths)
    if order == "file":
        return np.arange(count)
    # RandomState's stream is fixed across numpy releases, and the copy's id depends on it.
    shuffled = np.random.RandomState(seed).permutation(count)
    by_length = np.argsort(lengths, kind="stable")
    spare = count % batch_size if count > batch_size else 0
    # The trainer leaves over the last rows of those with the most keys. Among them, the longest are picked last.
    ordinary = np.ones(count, bool)
    ordinary[by_length[count - spare :]] = False
    left_over = shuffled[np.lexsort((ordinary[shuffled], np.asarray(keys)[shuffled]))[count - spare :]]
    rows = by_length if order == "length" else shuffled
    if families is not None:
        rows = rows[np.argsort(families[rows], kind="stable")]
    return np.concatenate([rows[~np.isin(rows, left_over)], left_over])
