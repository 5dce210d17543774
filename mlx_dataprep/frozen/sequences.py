"""The one reader of a frozen copy's masked sequences, for the trainer and for `eval`.

A row holds one sequence, or two for a preference pair: the chosen side and then the rejected one. Each is whole
(prompt and answer), with a flag for every token that is trained.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlx_dataprep.frozen.manifest import token_files
from mlx_dataprep.objectives.sequences import MaskedSequence as MaskedSequence

Numbers = NDArray[np.int64]


def side_files(split: str) -> list[str]:
    """The arrays of a split of pairs or KTO rows: as `token_files`, and then a label for each sequence."""
    return [f"{split}.sides.{name}.npy" for name in ("ids", "trained", "bounds", "labels")]


def has_sequences(folder: Path, split: str) -> bool:
    """Whether a copy stores a split's tokens. Under the stock mask it does not, since mlx-lm makes them."""
    return (folder / token_files(split)[0]).exists() or (folder / side_files(split)[0]).exists()


@dataclass(frozen=True)
class Sequences:
    """The rows of one split, in the order of its JSONL file. `rows[n]` is a tuple of that row's sequences."""

    ids: NDArray[Any]
    trained: NDArray[np.bool_]
    starts: Numbers  # (rows, sides): where each sequence starts in `ids` and `trained`
    lengths: Numbers  # (rows, sides)
    labels: NDArray[np.bool_]  # (rows, sides): `is_good` of each sequence
    numbers: Numbers  # each row's line in the split, counted from 0

    @classmethod
    def open(cls, folder: Path, split: str, limit: int | None = None) -> "Sequences":
        """Map a split's arrays from disk. Sequences end at `limit` tokens, where the trainer cuts them."""
        names = side_files(split) if (folder / side_files(split)[0]).exists() else token_files(split)
        ids, trained, bounds, *labels = (np.asarray(np.load(folder / name, mmap_mode="r")) for name in names)
        return cls._of_arrays(ids, trained, bounds, labels[0] if labels else np.ones((len(bounds) - 1, 1), bool), limit)

    @classmethod
    def of(cls, rows: Iterable[Iterable[MaskedSequence]], limit: int | None = None) -> "Sequences":
        """Hold at least one row in memory."""
        listed = [list(row) for row in rows]
        flat = [each for row in listed for each in row]
        ids = np.concatenate([np.asarray(each.ids, np.uint32) for each in flat])
        trained = np.concatenate([np.asarray(each.trained, bool) for each in flat])
        labels = np.array([[each.is_good for each in row] for row in listed], bool)
        return cls._of_arrays(ids, trained, np.cumsum([0, *(len(each.ids) for each in flat)]), labels, limit)

    @classmethod
    def _of_arrays(
        cls, ids: NDArray[Any], trained: NDArray[Any], bounds: Numbers, labels: NDArray[Any], limit: int | None
    ) -> "Sequences":
        lengths = np.minimum(np.diff(bounds), min(limit or len(ids), len(ids))).reshape(labels.shape)
        return cls(ids, trained, bounds[:-1].reshape(labels.shape), lengths, labels, np.arange(len(labels)))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, row: int) -> tuple[MaskedSequence, ...]:
        sides = zip(self.starts[row].tolist(), self.lengths[row].tolist(), self.labels[row].tolist(), strict=True)
        return tuple(
            MaskedSequence(self.ids[start : start + length], self.trained[start : start + length], is_good)
            for start, length, is_good in sides
        )

    def __iter__(self) -> Iterator[tuple[MaskedSequence, ...]]:
        return map(self.__getitem__, range(len(self)))

    @property
    def sides(self) -> int:
        """The sequences in each row: 2 for pairs, and else 1."""
        return self.starts.shape[1]

    def targets(self) -> Numbers:
        """(rows, sides): the trained tokens of each sequence. Its first token is never predicted."""
        spans = zip(self.starts.ravel().tolist(), self.lengths.ravel().tolist(), strict=True)
        counts = [np.count_nonzero(self.trained[start + 1 : start + length]) for start, length in spans]
        return np.array(counts, np.int64).reshape(self.starts.shape)

    def take(self, rows: ArrayLike) -> "Sequences":
        """These rows, in this order. Nothing is read or copied but their positions."""
        index = np.asarray(rows, np.int64)
        return replace(
            self, **{name: getattr(self, name)[index] for name in ("starts", "lengths", "labels", "numbers")}
        )

    def good(self) -> "Sequences":
        """What supervised tuning trains: the chosen side of each pair, or the KTO rows that are labelled good."""
        first = replace(self, starts=self.starts[:, :1], lengths=self.lengths[:, :1], labels=self.labels[:, :1])
        return first.take(np.flatnonzero(first.labels))
