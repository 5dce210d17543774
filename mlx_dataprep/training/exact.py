"""The exact mask, as a dataset, batches and a loss for mlx-lm's own training loop."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner import trainer
from mlx_lm.tuner.datasets import CacheDataset

from mlx_dataprep.frozen.manifest import token_files


class TokenRows(CacheDataset):  # type: ignore[misc]
    """A split's frozen token ids, mapped from disk. `rows` selects some of them.

    The trainer sorts a CacheDataset by `itemlen` and anything else by length, so this one stays in file order.
    """

    def __init__(self, folder: Path, split: str, rows: Sequence[int] | None = None) -> None:
        self.ids, self.trained, self.bounds = (np.load(folder / name, mmap_mode="r") for name in token_files(split))
        self.rows = range(len(self.bounds) - 1) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def itemlen(self, index: int) -> int:
        return 0

    def __getitem__(self, index: int) -> tuple[Any, int]:
        """The row's number travels through mlx-lm's batching in the place of the stock offset."""
        row = self.rows[index]
        return self.ids[self.bounds[row] : self.bounds[row + 1]], row


def iterate_batches(dataset: TokenRows, *arguments: Any, **options: Any) -> Iterator[tuple[Any, Any]]:
    """mlx-lm's own batches, each with a flag per token in place of the offsets."""
    for tokens, rows in trainer.iterate_batches(dataset, *arguments, **options):
        trained = np.zeros(tokens.shape, bool)
        for place, (row, length) in enumerate(rows.tolist()):
            start = int(dataset.bounds[row])
            trained[place, :length] = dataset.trained[start : start + length]
        yield tokens, mx.array(trained)


def loss(model: Any, tokens: Any, trained: Any) -> tuple[Any, Any]:
    """The mean over the trained tokens, and their number. A batch that has none costs nothing, not NaN."""
    mask = trained[:, 1:]
    each = nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]) * mask
    count = mask.sum()
    return each.astype(mx.float32).sum() / mx.maximum(count, 1), count
