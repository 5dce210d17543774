"""Decides which rows make each batch, and its shape. The plan and the trainer both call this, so the plan is exact.

Rows are batched as mlx-lm does it, or by --batch-tokens. A batch whose rows share little keeps the shape that it
would have anyway. The others, and all batches of preference rows, get a few shapes that fit them closely.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mlx_dataprep.objectives.shapes import BatchShape, CheaperSteps
from mlx_dataprep.preflight.row_sizes import RowSizes
from mlx_dataprep.preflight.shape_choice import Shapes, share_shapes
from mlx_dataprep.preflight.shared_starts import LEAST_START, WORTH_SHARING, Family, families
from mlx_dataprep.preflight.token_batches import EMPTY, MAX_SHAPES, BatchGroup, Counts, best_widths, fill, token_batches
from mlx_dataprep.settings.merge import Settings

PAD_TO = 32
_MAX_STARTS = 6  # the lengths of shared start that token batches use
_NO_LIMIT = 2**62


class Batching(NamedTuple):
    """The settings that decide the batches."""

    batch_size: int
    max_seq_length: int
    batch_tokens: int | None = None
    ranks: int = 1
    steps: CheaperSteps = CheaperSteps()
    by_start: bool = False  # --order prefix: token batches keep to one start, and count it once
    max_shapes: int = MAX_SHAPES  # mlx-lm's own widths are never merged

    @classmethod
    def of(cls, settings: Settings, ranks: int, steps: CheaperSteps) -> "Batching":
        trainer, options = settings.trainer, settings.options
        by_start, max_shapes = options.order == "prefix", options.max_shapes or MAX_SHAPES
        return cls(trainer.batch_size, trainer.max_seq_length, options.batch_tokens, ranks, steps, by_start, max_shapes)

    @property
    def limit(self) -> int:
        return min(self.max_seq_length, _NO_LIMIT)


@dataclass(frozen=True, eq=False)
class BatchLayout:
    """One pass over a split. Its length is the number of steps."""

    blocks: list[Counts]  # row numbers or EMPTY, indexed by step, rank and line
    shapes: Counts  # the fields of BatchShape for each step and rank, as they are compiled
    tight: Counts  # the same for a step that is not compiled, and so needs less padding
    left_over: Counts  # the rows that are in no batch
    sides: int

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def ranks(self) -> int:
        return int(self.shapes.shape[1])

    def rows(self, step: int) -> Counts:
        """A step's row numbers or EMPTY, with a line for each rank."""
        block = bisect_right(self._firsts, step) - 1
        rows: Counts = self.blocks[block][step - self._firsts[block]]
        return rows

    def shape(self, step: int, rank: int, *, compiled: bool = True) -> BatchShape:
        return BatchShape(*(self.shapes if compiled else self.tight)[step, rank].tolist())

    @property
    def all_shapes(self) -> Shapes:
        """The compiled shapes of all batches, by step and then by rank."""
        return Shapes(*self.shapes.reshape(-1, len(Shapes._fields)).T)

    def heaviest(self) -> list[tuple[int, int]]:
        """The step and rank of the batch with the most attention scores, and of one with clearly more positions."""
        if not len(self):
            return []
        shapes = self.all_shapes
        positions = shapes.computed(self.sides)
        most_scores, fullest = int(shapes.scores(self.sides).argmax()), int(positions.argmax())
        found = [most_scores, fullest] if positions[fullest] > 1.02 * positions[most_scores] else [most_scores]
        return [divmod(index, self.ranks) for index in found]

    @cached_property
    def _firsts(self) -> list[int]:
        return list(accumulate(map(len, self.blocks), initial=0))


def trainer_order(keys: Counts) -> Counts:
    """The order in which mlx-lm batches rows. It means to sort by length, but counts each row's JSON keys."""
    return np.argsort(keys, kind="stable")


def lay_out(sizes: RowSizes, batching: Batching) -> BatchLayout:
    """Without --batch-tokens, `ranks` must divide `batch_size`."""
    sizes = sizes._replace(
        lengths=np.minimum(np.asarray(sizes.lengths, np.int64), batching.limit),
        trained=np.asarray(sizes.trained, np.int64),
        starts=sizes.starts if batching.steps.shared_start else None,
    )
    sides, order = 2 if sizes.sides else 1, trainer_order(sizes.keys)
    if batching.batch_tokens:
        groups, used = list(_by_tokens(sizes, batching, sides)), len(order)
    else:
        used = len(order) - len(order) % batching.batch_size
        lines = batching.batch_size // batching.ranks
        groups = [BatchGroup(order[:used].reshape(-1, lines, batching.ranks).transpose(0, 2, 1), 0)] if used else []
    needs = [_needs(group, sizes, batching, sides) for group in groups]
    tight = np.concatenate([np.zeros((0, len(Shapes._fields)), np.int64), *needs])
    shapes = _rounded(tight, groups, batching, sides)
    if sides == 1:
        _keep_plain_shapes(tight, shapes, batching)
    for table in (tight, shapes):
        _, width, _, start, tail = table.T
        tail[tail > WORTH_SHARING * (width - start)] = 0  # its attention would cost more than the prompt does
    by_step = (-1, batching.ranks, len(Shapes._fields))
    blocks = [group.rows for group in groups]
    return BatchLayout(blocks, shapes.reshape(by_step), tight.reshape(by_step), order[used:], sides)


def _needs(group: BatchGroup, sizes: RowSizes, batching: Batching, sides: int) -> Counts:
    """The least shape for each batch of a group, by step and then by rank. The group's width is 0 if it has none."""
    rows = group.rows.reshape(-1, group.rows.shape[2])
    is_row = rows != EMPTY

    def most(values: Counts) -> Counts:
        return np.where(is_row, values[rows], 0).max(axis=1)

    def least(values: Counts) -> Counts:
        return np.where(is_row, values[rows].astype(np.int64), _NO_LIMIT).min(axis=1)

    nothing = np.zeros(len(rows), np.int64)
    width = nothing + group.width if group.width else np.maximum(most(sizes.lengths), 2)
    positions = np.maximum(np.where(is_row, sizes.trained[rows], 0).sum(axis=1), 1) * batching.steps.lean
    tail = nothing
    if sizes.sides and batching.steps.shared_prompt:
        tail = np.maximum(most(sizes.sides.second - 1 - sizes.sides.forks), 2)
    plain = Shapes(nothing + rows.shape[1], width, positions, nothing + group.start, tail)
    start = plain.start
    if sizes.starts and not group.start:
        common = least(sizes.starts.with_typical)
        if not group.width:  # a step's rows follow one another in the file
            following = group.rows.transpose(0, 2, 1).reshape(len(group.rows), -1)[:, 1:]
            in_step = sizes.starts.with_previous[following].min(axis=1, initial=2**31 - 1)
            common = np.maximum(common, np.repeat(in_step, batching.ranks))
        # The start ends one token early, so that all its targets are shared too.
        start = np.minimum(np.minimum(common, least(sizes.lengths)) - 1, width - 3)
        start = np.minimum(start, least(sizes.sides.forks)) if sizes.sides else start
        saves = plain._replace(start=start).computed(sides) <= WORTH_SHARING * plain.computed(sides)
        start = np.where(saves & (start >= LEAST_START) & is_row.any(axis=1), start, 0)
    return np.stack(plain._replace(start=start), axis=1)


def _rounded(needs: Counts, groups: list[BatchGroup], batching: Batching, sides: int) -> Counts:
    """Give the batches that have a shared start, or two sequences to a row, a few shapes."""
    shapes, (_, width, _, start, _) = needs.copy(), needs.T
    plain = (start == 0) & (sides == 1)
    kinds = np.minimum(start, 1)
    if batching.batch_tokens and groups:  # a wider shape or a shorter start could exceed the budget
        counts = [group.rows.shape[0] * group.rows.shape[1] for group in groups]
        counted = np.repeat([group.start for group in groups], counts)
        kinds = np.unique(np.stack([kinds, width, counted], axis=1), axis=0, return_inverse=True)[1].ravel()
    most = batching.max_shapes if sides > 1 else max(batching.max_shapes // 2, 1)
    shapes[~plain] = share_shapes(needs[~plain], kinds[~plain], most, sides)
    return shapes


def _keep_plain_shapes(tight: Counts, shapes: Counts, batching: Batching) -> None:
    """Where a batch's shared shape would save nothing, give it the one that it has in a run without sharing."""
    needs, rounded = Shapes(*tight.T), Shapes(*shapes.T)
    plain = needs.start == 0
    if not batching.batch_tokens:
        stock_width = np.minimum(1 + PAD_TO * -(-needs.width // PAD_TO), batching.limit)
        plain |= rounded.computed(1) >= needs.rows * stock_width
        needs.width[plain], needs.start[plain] = stock_width[plain], 0
    shapes[plain] = share_shapes(tight[plain], needs.width[plain], 0, 1)


def _by_tokens(sizes: RowSizes, batching: Batching, sides: int) -> Iterator[BatchGroup]:
    assert batching.batch_tokens
    budget, lengths, trained = min(batching.batch_tokens, _NO_LIMIT), sizes.lengths, sizes.trained
    by_start = _families_by_start(sizes, budget, batching.max_shapes, sides) if batching.by_start else {}
    # Pairs leave half of the shapes for their tails and their trained positions.
    max_shapes = max(batching.max_shapes // sides // (len(by_start) + 1), 1)
    is_plain = np.ones(len(lengths), bool)
    for start, own_families in by_start.items():
        members = [np.arange(family.first, family.end) for family in own_families]
        own, room = np.maximum(lengths - start, 3), (budget - start) // sides
        widths = best_widths(own[np.concatenate(members)], room, max_shapes)
        for rows in members:
            is_plain[rows] = False
            for group in fill(own[rows], trained[rows], widths, room, batching.ranks, narrows=len(members) == 1):
                yield group.of(rows)._replace(width=start + group.width, start=start)
    rows = np.flatnonzero(is_plain)
    for group in token_batches(lengths[rows], trained[rows], max(budget // sides, 1), batching.ranks, max_shapes):
        yield group.of(rows)


def _families_by_start(sizes: RowSizes, budget: int, max_shapes: int, sides: int) -> dict[int, list[Family]]:
    """The families whose start is worth counting once, under the few lengths of start that save the most."""
    if not sizes.starts:
        return {}
    found, starts = [], []
    for family in families(sizes.starts.with_previous, sizes.lengths):
        rows = slice(family.first, family.end)
        start = min(family.common, int(sizes.lengths[rows].min())) - 1
        start = min(start, int(sizes.sides.forks[rows].min())) if sizes.sides else start
        if _is_worth_sharing(start, sizes.lengths[rows], budget, sides):
            found.append(family)
            starts.append(start)
    longest, weights = np.array(starts, np.int64), np.array([family.end - family.first - 1 for family in found])
    chosen = np.zeros_like(longest)
    for _ in range(min(_MAX_STARTS, max(max_shapes // 4, 1)) if found else 0):
        gains = {start: (np.maximum(start - chosen, 0) * weights)[longest >= start].sum() for start in set(starts)}
        best = max(sorted(gains), key=gains.__getitem__)
        chosen = np.where(longest >= best, np.maximum(chosen, best), chosen)
    by_start: dict[int, list[Family]] = {}
    for family, start in zip(found, chosen.tolist(), strict=True):
        if _is_worth_sharing(start, sizes.lengths[family.first : family.end], budget, sides):
            by_start.setdefault(start, []).append(family)
    return by_start


def _is_worth_sharing(start: int, lengths: Counts, budget: int, sides: int) -> bool:
    if start < LEAST_START:
        return False
    own = sides * max(float(lengths.mean()) - start, 1)
    rows = min(len(lengths), max((budget - start) // own, 1))
    return start + rows * own <= WORTH_SHARING * rows * (sides * start + own)
