"""A batch as an objective takes it, and each row's log-probabilities as they come back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.objectives.lean_loss import trained_positions
from mlx_dataprep.objectives.sequences import MaskedSequence, fork_of
from mlx_dataprep.objectives.shapes import BatchShape


class Batch(NamedTuple):
    """A line for each sequence: every row's first one, and then every row's second. `mx.compile` takes it as it is."""

    tokens: Any  # (lines, width)
    trained: Any  # (lines, width) flags; under the stock mask, mlx-lm's offset and length for each line
    positions: Any = None  # for the lean loss: flat indices into `tokens[:, 1:]`, padded with -1
    lines: Any = None  # the line of each of those
    # Where each position's result is among those that are computed: for each of `positions`, or else for all.
    # It is worked out here because arithmetic on a shape's numbers would make MLX build new kernels for each shape.
    index: Any = None
    start: int = 0  # as in BatchShape
    forks: Any = None  # (rows,) with a tail: the position from which a row's second sequence runs by itself
    tails: Any = None  # (rows, tail + 1) its tokens from there
    good: Any = None  # (rows,) KTO's labels
    reference: Any = None  # (rows, sides) the reference model's log-probabilities
    # The rows, and the trained tokens of their first sequences, as a mean over the ranks. Sums are divided by these,
    # so that the mean of the ranks' gradients is that of one large batch.
    mean_rows: Any = None
    mean_tokens: Any = None


class RowScores(NamedTuple):
    """What a model makes of each row of a split."""

    log_probs: NDArray[np.float32]  # (rows, sides): the sum over each sequence's trained tokens
    counts: NDArray[np.int64]  # (rows, sides): the number of those tokens
    good: NDArray[np.bool_]  # (rows,)


def make_batch(rows: Sequence[Sequence[MaskedSequence]], shape: BatchShape, sides: int = 1) -> Batch:
    """Pad rows to a shape that holds them. A row without sequences is all padding."""
    tokens = np.zeros((sides, shape.rows, shape.width), np.int32)
    trained = np.zeros(tokens.shape, bool)
    forks, good = np.full(shape.rows, shape.start, np.int32), np.ones(shape.rows, bool)
    for line, row in enumerate(rows):
        for side, sequence in enumerate(row):
            tokens[side, line, : len(sequence.ids)] = sequence.ids
            trained[side, line, : len(sequence.ids)] = sequence.trained
        if row and sides > 1:
            forks[line], good[line] = fork_of(*row), row[0].is_good
    flags, inputs = trained.reshape(-1, shape.width), shape.width - 1
    batch = Batch(mx.array(tokens.reshape(flags.shape)), mx.array(flags), start=shape.start)
    index = _computed_index(shape, sides, forks)
    if sides > 1:
        batch = batch._replace(good=mx.array(good))
    if shape.tail:
        tails = np.take_along_axis(tokens[1], np.minimum(forks[:, None] + np.arange(shape.tail + 1), inputs), axis=1)
        batch = batch._replace(forks=mx.array(forks), tails=mx.array(tails))
    if shape.positions:
        positions = trained_positions(flags, shape.positions)
        # Padding reads distinct places: its zero gradients would otherwise all be added to one address.
        index = index[np.where(positions >= 0, positions, np.arange(len(positions)) % len(index))]
        batch = batch._replace(positions=mx.array(positions), lines=mx.array(positions // inputs))
    return batch._replace(index=mx.array(index)) if shape.positions or shape.start or shape.tail else batch


def _computed_index(shape: BatchShape, sides: int, forks: NDArray[np.int32]) -> NDArray[np.int32]:
    """For each flat position of `tokens[:, 1:]`, its place among the results of `run_batch`, or that of its twin."""
    columns, own = np.arange(shape.width - 1), shape.width - 1 - shape.start
    lines = np.arange(shape.rows if shape.tail else shape.rows * sides)[:, None]
    index = np.where(columns < shape.start, columns, columns + lines * own)
    if shape.tail:
        in_tail = columns - forks[:, None]
        tails = shape.start + shape.rows * own + lines * shape.tail + np.minimum(in_tail, shape.tail - 1)
        index = np.concatenate([index, np.where(in_tail < 0, index, tails)])
    return index.ravel().astype(np.int32)
