"""A batch as an objective takes it, and each row's log-probabilities as they come back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.objectives.lean_loss import trained_positions
from mlx_dataprep.objectives.sequences import Masked, fork_of
from mlx_dataprep.objectives.shapes import BatchShape


class Batch(NamedTuple):
    """A line for each sequence: every row's first one, and then every row's second. `mx.compile` takes it as it is."""

    tokens: Any  # (lines, width)
    trained: Any  # (lines, width) flags; under the stock mask, mlx-lm's offset and length for each line
    positions: Any = None  # for the lean loss: flat indices into `tokens[:, 1:]`, padded with -1
    start: int = 0  # as in BatchShape
    tail: int = 0
    forks: Any = None  # (rows,) with a tail: the position from which a row's second sequence runs by itself
    good: Any = None  # (rows,) KTO's labels
    reference: Any = None  # (rows, sides) the reference model's log-probabilities
    # The rows, and the trained tokens of their first sequences, as a mean over the ranks. Sums are divided by these,
    # so that the mean of the ranks' gradients is that of one large batch.
    mean_rows: Any = None
    mean_tokens: Any = None


class Scores(NamedTuple):
    """What a model makes of each row of a split."""

    log_probs: NDArray[np.float32]  # (rows, sides): the sum over each sequence's trained tokens
    counts: NDArray[np.int64]  # (rows, sides): the number of those tokens
    good: NDArray[np.bool_]  # (rows,)


def make_batch(rows: Sequence[Sequence[Masked]], shape: BatchShape, sides: int = 1) -> Batch:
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
    flags = trained.reshape(-1, shape.width)
    return Batch(
        mx.array(tokens.reshape(flags.shape)),
        mx.array(flags),
        mx.array(trained_positions(flags, shape.positions)) if shape.positions else None,
        shape.start,
        shape.tail,
        mx.array(forks) if shape.tail else None,
        mx.array(good) if sides > 1 else None,
    )
