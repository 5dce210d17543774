"""Works out a run's batches from row lengths alone: those of mlx-lm's `iterate_batches`, or of --batch-tokens."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from mlx_dataprep.preflight.token_batches import Counts, heaviest, token_batches

PAD_TO = 32


class SplitShape(NamedTuple):
    """Each row's untruncated token count and its number of top-level keys, in the frozen copy's order."""

    lengths: Counts
    keys: Counts


@dataclass(frozen=True, eq=False)
class BatchPlan:
    """One pass over a split."""

    rows: Counts  # of each batch, on one rank
    widths: Counts  # one line per batch, one column per rank
    real_tokens: int
    left_over: Counts  # the rows that are in no batch
    lean_positions: dict[int, int] = field(default_factory=dict)  # by width, under an exact mask

    @property
    def batches(self) -> int:
        return len(self.widths)

    @property
    def padded_tokens(self) -> int:
        """Every position of every batch, the real tokens included."""
        return int(self.rows @ self.widths.sum(axis=1))

    @property
    def widest(self) -> tuple[int, int]:
        """The rows and the width of the widest batch."""
        return self._shape(int(self.widths.max(axis=1).argmax()))

    @property
    def heaviest(self) -> list[tuple[int, int]]:
        """The rows and the width of the batches that can need the most memory."""
        return [self._shape(index) for index in heaviest(self.rows, self.widths.max(axis=1))]

    @property
    def distinct_widths(self) -> int:
        return len(set(self.widths.ravel().tolist()))

    def inputs_reached(self, draws: int) -> int:
        """The input tokens in the largest of so many batches, under the luckiest shuffle. Below 0 means all batches."""
        count = self.batches if draws < 0 else min(draws, self.batches)
        inputs = self.rows * (self.widths.max(axis=1) - 1)
        return int(np.partition(inputs, count - 1)[count - 1]) if count else 0

    def _shape(self, batch: int) -> tuple[int, int]:
        return int(self.rows[batch]), int(self.widths[batch].max())


def trainer_order(keys: Counts) -> Counts:
    """The order in which mlx-lm batches rows. It means to sort by length, but counts each row's JSON keys."""
    return np.argsort(keys, kind="stable")


def plan_batches(lengths: Counts, keys: Counts, batch_size: int, max_seq_length: int, ranks: int = 1) -> BatchPlan:
    """The batches of mlx-lm. `ranks` must divide `batch_size`."""
    order = trainer_order(keys)
    used = len(order) - len(order) % batch_size
    limit = min(max_seq_length, 2**62)
    if not used:
        return BatchPlan(np.zeros(0, np.int64), np.zeros((0, ranks), np.int64), 0, order)
    batched = np.asarray(lengths, np.int64)[order[:used]].reshape(-1, batch_size // ranks, ranks)
    widths = np.minimum(1 + PAD_TO * -(-batched.max(axis=1) // PAD_TO), limit)
    rows = np.full(len(widths), batch_size // ranks)
    return BatchPlan(rows, widths, int(np.minimum(batched, limit).sum()), order[used:])


def plan_token_batches(
    lengths: Counts, trained: Counts, batch_tokens: int, max_seq_length: int, ranks: int = 1
) -> BatchPlan:
    """The batches of --batch-tokens."""
    lengths = np.minimum(np.asarray(lengths, np.int64), min(max_seq_length, 2**62))
    groups = token_batches(lengths, trained, batch_tokens, ranks).groups
    steps = [len(group.rows) for group in groups]
    rows = np.repeat([group.rows.shape[2] for group in groups], steps)
    widths = np.repeat([[group.width] * ranks for group in groups], steps, axis=0)
    positions = {group.width: group.lean_positions for group in groups}
    return BatchPlan(rows, widths, int(lengths.sum()), np.zeros(0, np.int64), positions)


def arrange(
    lengths: Counts, keys: Counts, order: Literal["file", "length", "shuffle", "prefix"], batch_size: int, seed: int
) -> Counts:
    """Order the training rows for the frozen copy. `file` moves nothing, so a clean file is copied as it is."""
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
    return np.concatenate([rows[~np.isin(rows, left_over)], left_over])


def lean_positions(
    lengths: Counts, trained: Counts, batch_size: int, max_seq_length: int, ranks: int = 1
) -> dict[int, int]:
    """For each width of mlx-lm's batches over rows in file order, the most trained targets in a batch of that width.

    The lean loss computes logits for that many positions. One number per width adds no compiled step to the stock ones.
    """
    widths = plan_batches(lengths, np.zeros(len(lengths), np.int64), batch_size, max_seq_length, ranks).widths
    batched = np.asarray(trained, np.int64)[: len(widths) * batch_size].reshape(-1, batch_size // ranks, ranks)
    distinct, index = np.unique(widths.ravel(), return_inverse=True)
    most = np.ones(len(distinct), np.int64)
    np.maximum.at(most, index, batched.sum(axis=1).ravel())
    return dict(zip(distinct.tolist(), most.tolist(), strict=True))
