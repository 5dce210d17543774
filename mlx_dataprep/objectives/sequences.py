"""How the sequences of a batch relate to one another. The plan and the trainer both ask here."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class SequenceLike(Protocol):
    """A sequence of token ids, with a flag for each one that is trained."""

    @property
    def ids(self) -> NDArray[Any]: ...
    @property
    def trained(self) -> NDArray[np.bool_]: ...
    @property
    def is_good(self) -> bool: ...


class MadeSequence(NamedTuple):
    """One that comes from no frozen copy."""

    ids: NDArray[Any]
    trained: NDArray[np.bool_]
    is_good: bool = True


def common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    """The number of tokens that two sequences start with alike."""
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    place = int(differs.argmax()) if size else 0
    return place if size and differs[place] else size


def fork_of(first: SequenceLike, second: SequenceLike) -> int:
    """Where the second sequence starts to run by itself: at the last token in common, since what follows differs."""
    return max(common_length(first.ids, second.ids) - 1, 0)


def with_answer_of(row: SequenceLike, other: SequenceLike, limit: int) -> MadeSequence:
    """One row's prompt with another's answer, from which KTO estimates how far the model has moved."""
    prompt, answer = int(row.trained.argmax()), int(other.trained.argmax())
    ids = np.concatenate([row.ids[:prompt], other.ids[answer:]])
    return MadeSequence(ids[:limit], np.concatenate([row.trained[:prompt], other.trained[answer:]])[:limit])
