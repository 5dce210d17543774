"""A masked sequence, and how those of a batch relate to one another. The plan and the trainer both ask here."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class MaskedSequence(NamedTuple):
    ids: NDArray[Any]
    trained: NDArray[np.bool_]  # for each token, whether predicting it counts
    is_good: bool = True  # False for a rejected answer, and for a KTO row that is labelled bad


def common_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    """The number of tokens that two sequences start with alike."""
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    place = int(differs.argmax()) if size else 0
    return place if size and differs[place] else size


def fork_of(first: MaskedSequence, second: MaskedSequence) -> int:
    """Where the second sequence starts to run by itself: at the last token in common, since what follows differs."""
    return max(common_length(first.ids, second.ids) - 1, 0)


def with_answer_of(row: MaskedSequence, other: MaskedSequence, limit: int) -> MaskedSequence:
    """One row's prompt with another's answer, from which KTO estimates how far the model has moved."""
    prompt, answer = int(row.trained.argmax()), int(other.trained.argmax())
    ids = np.concatenate([row.ids[:prompt], other.ids[answer:]])
    return MaskedSequence(ids[:limit], np.concatenate([row.trained[:prompt], other.trained[answer:]])[:limit])
