"""Follows the shuffled batches, so that a resume can find its place in them.

Training and validation both shuffle with NumPy's global generator, as they do in mlx-lm.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mlx_dataprep.objectives.batch import Batch
from mlx_dataprep.runs.state import Position


class BatchOrder:
    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches
        self._shuffle: list[int] = []
        self._drawn = 0
        self._after_draw = _numpy_state()
        self.position = Position([], 0, self._after_draw)  # as of the end of the last iteration

    def draw(self) -> Batch:
        before = _numpy_state()
        batch = next(self._batches)
        self._after_draw = _numpy_state()
        if self._after_draw != before or not self._shuffle:  # a new pass was shuffled
            self._shuffle, self._drawn = before, 0
        self._drawn += 1
        return batch

    def end_iteration(self, *, keep_validation: bool = True) -> None:
        """Move `position` here. Without `keep_validation` it leaves out the random numbers used since the draw."""
        self.position = Position(self._shuffle, self._drawn, _numpy_state() if keep_validation else self._after_draw)

    def skip(self, count: int) -> None:
        for _ in range(count):
            self.draw()
        self.end_iteration()

    def restore(self, position: Position) -> None:
        _set_numpy_state(position.shuffle)
        self.skip(position.batches)
        _set_numpy_state(position.numpy)
        self.position = position


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Shuffle with this seed, and then put the global generator back where it was."""
    before = _numpy_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        _set_numpy_state(before)


def _numpy_state() -> list[int]:
    state: Any = np.random.get_state()
    return [*state[1].tolist(), state[2]]


def _set_numpy_state(state: list[int]) -> None:
    np.random.set_state(("MT19937", np.array(state[:-1], np.uint32), state[-1], 0, 0.0))
