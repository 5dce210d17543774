"""Gives batches that all differ a few shapes to share, since a step is compiled for each shape.

Batches begin in as few groups as possible, each with the one shape that holds all its batches. Then the group whose
split saves the most is split in two, for as long as that saves enough and shapes are left.
"""

from typing import Any, NamedTuple

import numpy as np

from mlx_dataprep.preflight.token_batches import Counts

_HEAD = 0.5  # the cost of a position's logits, where that of running it through the layers is 1
_WORTH_A_SHAPE = 0.005  # of the cost of all batches


class Shapes(NamedTuple):
    """The fields of BatchShape, for many batches."""

    rows: Any
    width: Any
    positions: Any
    start: Any
    tail: Any

    def computed(self, sides: int) -> Any:
        own = self.width - self.start
        return self.start + self.rows * (own + np.where(self.tail > 0, np.minimum(self.tail, own), own) * (sides - 1))

    def scores(self, sides: int) -> Any:
        """The attention scores of one head."""
        own = (self.width - self.start).astype(np.float64)
        second = np.where(self.tail > 0, self.tail * (self.width + self.tail), own * self.width)
        return self.start**2 + self.rows * (own * self.width + second * (sides - 1))


# A shape holds a batch if every field is at least as large, except the start.
_SIGNS = np.array(Shapes(1, 1, 1, -1, 1))


class _Split(NamedTuple):
    saving: float
    parts: tuple[Counts, ...]


def share_shapes(needs: Counts, kinds: Counts, max_shapes: int, sides: int) -> Counts:
    """Return a shape for each line of `needs`. Batches that differ in `kinds` never get the same one."""
    signed, shapes = needs * _SIGNS, np.empty_like(needs)
    order = np.argsort(kinds, kind="stable")
    groups: list[Counts] = list(np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1)) if len(order) else []
    if len(groups) < max_shapes:
        splits = [_best_split(signed, group, sides) for group in groups]
        enough = _WORTH_A_SHAPE * _cost(signed, sides).sum()
        while 0 < len(groups) < max_shapes and (best := max(splits, key=lambda split: split.saving)).saving > enough:
            place = next(place for place, split in enumerate(splits) if split is best)
            groups[place : place + 1] = best.parts
            splits[place : place + 1] = [_best_split(signed, part, sides) for part in best.parts]
    for group in groups:
        shapes[group] = signed[group].max(axis=0) * _SIGNS
    return shapes


def _best_split(signed: Counts, group: Counts, sides: int) -> _Split:
    """Try every cut along every field."""
    best = _Split(0, ())
    for values in signed[group].T:
        if values.min() == values.max():
            continue
        ordered, counts = group[np.argsort(values, kind="stable")], np.arange(1, len(group) + 1)
        before = _cost(np.maximum.accumulate(signed[ordered]), sides) * counts
        after = _cost(np.maximum.accumulate(signed[ordered[::-1]]), sides) * counts
        savings = before[-1] - before[:-1] - after[-2::-1]
        cut = int(savings.argmax())
        if savings[cut] > best.saving:
            best = _Split(float(savings[cut]), (ordered[: cut + 1], ordered[cut + 1 :]))
    return best


def _cost(signed: Counts, sides: int) -> Any:
    shapes = Shapes(*(signed * _SIGNS).T)
    return shapes.computed(sides) + _HEAD * shapes.positions
