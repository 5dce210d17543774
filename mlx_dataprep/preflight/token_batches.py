"""Builds the batches of `--batch-tokens`. The plan and the trainer both call this, so the plan is exact.

Rows are sorted by length and cut into groups. All batches of a group have one shape and one number of lean-loss
positions, so a group costs one compiled step. Nothing here is random, so every host gets the same answer.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.integer[Any]]
MAX_SHAPES = 32
EMPTY = -1  # in place of a row number: a line of padding that keeps the batch in its group's shape
_WIDTH_BITS = 7  # lengths that agree in so many leading bits share a width, which bounds the search


class TokenBatch(NamedTuple):
    """One host's part of a step."""

    rows: Counts  # row numbers, or EMPTY
    width: int
    lean_positions: int  # at least the batch's trained targets, and the same for every batch of this shape


class BatchGroup(NamedTuple):
    rows: Counts  # row numbers or EMPTY, indexed by step, host and line
    width: int
    lean_positions: int


@dataclass(frozen=True, eq=False)
class TokenBatches:
    """One pass over a split, widest batches first. Its length is the number of steps."""

    groups: list[BatchGroup]

    def __len__(self) -> int:
        return sum(len(group.rows) for group in self.groups)

    def batch(self, step: int, host: int = 0) -> TokenBatch:
        for group in self.groups:
            if step < len(group.rows):
                return TokenBatch(group.rows[step, host], group.width, group.lean_positions)
            step -= len(group.rows)
        raise IndexError("The pass has no such step.")

    def heaviest_steps(self) -> list[int]:
        """The one or two steps that can need the most memory."""
        rows, widths = np.array([(group.rows.shape[2], group.width) for group in self.groups]).reshape(-1, 2).T
        return [sum(len(group.rows) for group in self.groups[:index]) for index in heaviest(rows, widths)]


def heaviest(rows: Counts, widths: Counts) -> list[int]:
    """Of batches with these shapes, the one with the most attention scores, and one with clearly more positions."""
    if not len(rows):
        return []
    positions = rows * widths.astype(np.float64)
    most_scores, fullest = int((positions * widths).argmax()), int(positions.argmax())
    return [most_scores, fullest] if positions[fullest] > 1.02 * positions[most_scores] else [most_scores]


def token_batches(lengths: Counts, trained: Counts, batch_tokens: int, hosts: int = 1) -> TokenBatches:
    """Put every row into exactly one batch of at most `batch_tokens` positions on each host.

    `lengths` are the rows' token counts after truncation, and `trained` counts their trained targets. Shapes and steps
    follow from `lengths` alone. A row longer than `batch_tokens` gets a batch to itself.
    """
    lengths, trained = np.maximum(np.asarray(lengths, np.int64), 2), np.asarray(trained, np.int64)
    if not len(lengths):
        return TokenBatches([])
    batch_tokens = min(batch_tokens, len(lengths) * int(lengths.max()))  # more than this changes nothing
    order = np.argsort(-lengths, kind="stable")
    negated = -lengths[order]  # ascending, for searchsorted
    groups, start = [], 0
    for next_width in [*_best_widths(lengths, batch_tokens)[1:], 0]:
        count = int(np.searchsorted(negated, -next_width)) - start
        if count <= 0:
            continue
        width = int(lengths[order[start]])
        per_step = max(batch_tokens // width, 1) * hosts
        steps = -(-count // per_step)
        members = order[start : start + steps * per_step]  # shorter rows fill up the group's last batch
        rows = _deal(members, trained, steps, hosts)
        most_trained = int(np.where(rows == EMPTY, 0, trained[rows]).sum(axis=2).max())
        groups.append(BatchGroup(rows, width, max(most_trained, 1)))
        start += len(members)
    return TokenBatches(groups)


def _best_widths(lengths: Counts, batch_tokens: int) -> list[int]:
    """Choose up to MAX_SHAPES widths, widest first, that waste the least, by dynamic programming."""
    distinct, counts = np.unique(lengths, return_counts=True)
    shifts = np.maximum(np.frexp(distinct)[1] - _WIDTH_BITS, 0)
    last_of_kind = np.flatnonzero(np.diff(distinct >> shifts << shifts, append=-1))
    widths, rows_up_to = distinct[last_of_kind], np.cumsum(counts)[last_of_kind]
    # A row costs its padded width, plus its share of a step, so that widths which fill the budget are preferred.
    row_cost = widths + batch_tokens // np.maximum(batch_tokens // widths, 1)
    best, choices = rows_up_to * row_cost, []
    added = np.maximum(rows_up_to[:, None] - rows_up_to, 0) * row_cost[:, None]
    added[np.triu_indices(len(widths), 1)] = 2**61  # the next width is never a wider one
    for _ in range(MAX_SHAPES - 1):
        totals = added + best
        choices.append(totals.argmin(axis=1))
        best = totals.min(axis=1)
    chosen = [len(widths) - 1]
    for choice in reversed(choices):
        chosen.append(int(choice[chosen[-1]]))
    return sorted({int(widths[index]) for index in chosen}, reverse=True)


def _deal(members: Counts, trained: Counts, steps: int, hosts: int) -> Counts:
    """Deal rows to batches back and forth, most trained first, so that batches train about as many tokens each."""
    batches = steps * hosts
    lines = -(-len(members) // batches)
    dealt = np.full(lines * batches, EMPTY, np.int64)
    dealt[: len(members)] = members[np.argsort(-trained[members], kind="stable")]
    table = dealt.reshape(lines, batches)
    table[1::2] = table[1::2, ::-1]
    # Host by host, so that no step is left without rows when there are fewer rows than batches.
    return table.T.reshape(hosts, steps, lines).transpose(1, 0, 2)
