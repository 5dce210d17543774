"""Fills the batches of `--batch-tokens`.

Rows are sorted by length and cut into groups. All batches of a group have one shape, so a group costs one compiled
step. Nothing here is random, so every host gets the same answer.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.integer[Any]]
MAX_SHAPES = 32
EMPTY = -1  # in place of a row number: a line of padding that keeps the batch in its group's shape
_WIDTH_BITS = 7  # lengths that agree in so many leading bits share a width, which bounds the search


class BatchGroup(NamedTuple):
    rows: Counts  # row numbers or EMPTY, indexed by step, rank and line
    width: int
    start: int = 0  # the tokens that the rows start with alike, where the budget counts those once

    def of(self, numbers: Counts) -> "BatchGroup":
        """The group with each row's place in `numbers` replaced by the number there."""
        return self._replace(rows=np.where(self.rows == EMPTY, EMPTY, numbers[self.rows]))


def token_batches(
    lengths: Counts, trained: Counts, batch_tokens: int, ranks: int = 1, max_shapes: int = MAX_SHAPES
) -> list[BatchGroup]:
    """Put every row into exactly one batch of at most `batch_tokens` positions on each rank, widest batches first.

    `lengths` are the rows' token counts after truncation, and `trained` counts their trained targets. Shapes and steps
    follow from `lengths` alone. A row longer than `batch_tokens` gets a batch to itself.
    """
    lengths, trained = np.maximum(np.asarray(lengths, np.int64), 2), np.asarray(trained, np.int64)
    if not len(lengths):
        return []
    widths = best_widths(lengths, batch_tokens, max_shapes)
    return list(fill(lengths, trained, widths, batch_tokens, ranks, narrows=True))


def fill(
    lengths: Counts, trained: Counts, widths: list[int], batch_tokens: int, ranks: int, *, narrows: bool
) -> Iterator[BatchGroup]:
    """Make a group for each of these widths that has rows. With `narrows`, it is only as wide as its longest row."""
    order = np.argsort(-lengths, kind="stable")
    negated = -lengths[order]  # ascending, for searchsorted
    first = 0
    for given, next_width in zip(widths, [*widths[1:], 0], strict=True):
        count = int(np.searchsorted(negated, -next_width)) - first
        if count <= 0:
            continue
        width = int(lengths[order[first]]) if narrows else given
        per_step = max(batch_tokens // width, 1) * ranks
        steps = -(-count // per_step)
        members = order[first : first + min(steps * per_step, len(order))]  # shorter rows fill up the last batch
        yield BatchGroup(_deal(members, trained, steps, ranks), width)
        first += len(members)


def best_widths(lengths: Counts, batch_tokens: int, max_shapes: int) -> list[int]:
    """Choose up to `max_shapes` widths, widest first, that waste the least, by dynamic programming."""
    batch_tokens = min(batch_tokens, len(lengths) * int(lengths.max()))  # more than this changes nothing
    distinct, counts = np.unique(lengths, return_counts=True)
    shifts = np.maximum(np.frexp(distinct)[1] - _WIDTH_BITS, 0)
    last_of_kind = np.flatnonzero(np.diff(distinct >> shifts << shifts, append=-1))
    widths, rows_up_to = distinct[last_of_kind], np.cumsum(counts)[last_of_kind]
    # A row costs its padded width, plus its share of a step, so that widths which fill the budget are preferred.
    row_cost = widths + batch_tokens // np.maximum(batch_tokens // widths, 1)
    best, choices = rows_up_to * row_cost, []
    added = np.maximum(rows_up_to[:, None] - rows_up_to, 0) * row_cost[:, None]
    added[np.triu_indices(len(widths), 1)] = 2**61  # the next width is never a wider one
    for _ in range(max_shapes - 1):
        totals = added + best
        choices.append(totals.argmin(axis=1))
        best = totals.min(axis=1)
    chosen = [len(widths) - 1]
    for choice in reversed(choices):
        chosen.append(int(choice[chosen[-1]]))
    return sorted({int(widths[index]) for index in chosen}, reverse=True)


def _deal(members: Counts, trained: Counts, steps: int, ranks: int) -> Counts:
    """Deal rows to batches back and forth, most trained first, so that batches train about as many tokens each."""
    batches = steps * ranks
    lines = -(-len(members) // batches)
    dealt = np.full(lines * batches, EMPTY, np.int64)
    dealt[: len(members)] = members[np.argsort(-trained[members], kind="stable")]
    table = dealt.reshape(lines, batches)
    table[1::2] = table[1::2, ::-1]
    # Rank by rank, so that no step is left without rows when there are fewer rows than batches.
    return table.T.reshape(ranks, steps, lines).transpose(1, 0, 2)
