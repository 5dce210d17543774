"""What decides a compiled step, as plain values that the plan and the trainer share."""

from collections.abc import Iterable
from typing import NamedTuple


class CheaperSteps(NamedTuple):
    """The faster ways to the same loss and gradients that a run takes."""

    lean: bool = False  # logits only for trained tokens
    shared_start: bool = False  # the tokens that all rows of a batch start with run once
    shared_prompt: bool = False  # a row's prompt runs once for its two answers

    def without(self, names: Iterable[str]) -> "CheaperSteps":
        return self._replace(**dict.fromkeys(names, False))


class BatchShape(NamedTuple):
    """One rank's batch. The step is compiled once for each distinct shape."""

    rows: int  # a pair is one row
    width: int  # of the longest sequence, padded
    positions: int = 0  # the lean loss computes logits for so many; 0 selects the full loss
    start: int = 0  # the tokens that run once for all rows
    tail: int = 0  # a row's second sequence runs only so many tokens, after its prompt; 0 runs it whole

    def computed(self, sides: int = 1) -> int:
        """The positions that go through the model, for rows of `sides` sequences."""
        own = self.width - self.start
        return self.start + self.rows * (own + (self.tail or own) * (sides - 1))
