"""The exact mask for mlx-lm's training loop: a dataset, its batches, and the full or the lean loss."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tuner import trainer
from mlx_lm.tuner.datasets import CacheDataset

from mlx_dataprep.frozen.manifest import token_files
from mlx_dataprep.objectives import lean_loss
from mlx_dataprep.preflight.batches import lean_positions
from mlx_dataprep.preflight.token_batches import EMPTY, TokenBatches, token_batches
from mlx_dataprep.trainer.job import Job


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
        """A row's ids and its number, which travels through mlx-lm's batching in place of the stock offset."""
        row = self.rows[index]
        return self.ids[self.bounds[row] : self.bounds[row + 1]], row

    def counts(self, limit: int) -> tuple[Any, Any]:
        """Each row's length and number of trained targets, once it is cut at `limit`."""
        rows, bounds, trained = np.asarray(self.rows), np.asarray(self.bounds, np.int64), np.asarray(self.trained)
        starts = bounds[rows]
        lengths = np.minimum(bounds[rows + 1] - starts, min(limit, 2**62))
        spans = zip(starts.tolist(), lengths.tolist(), strict=True)
        return lengths, np.array([np.count_nonzero(trained[start + 1 : start + size]) for start, size in spans])


def iterate_batches(dataset: TokenRows, *arguments: Any, **options: Any) -> Iterator[tuple[Any, Any]]:
    """mlx-lm's own batches, each with a flag per token in place of the offsets."""
    for tokens, rows in trainer.iterate_batches(dataset, *arguments, **options):
        trained = np.zeros(tokens.shape, bool)
        for place, (row, length) in enumerate(rows.tolist()):
            start = int(dataset.bounds[row])
            trained[place, :length] = dataset.trained[start : start + length]
        yield tokens, mx.array(trained)


def loss(model: Any, tokens: Any, trained: Any) -> tuple[Any, Any]:
    """The mean loss over the trained tokens, and their number. With none, the loss is 0, not NaN."""
    mask = trained[:, 1:]
    each = nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]) * mask
    count = mask.sum()
    return each.astype(mx.float32).sum() / mx.maximum(count, 1), count


class Batcher:
    """One split's batches for a job: by --batch-size or --batch-tokens, for the full or the lean loss."""

    def __init__(self, rows: TokenRows, job: Job, *, lean: bool) -> None:
        self._rows, self._job, self._lean = rows, job, lean

    def __len__(self) -> int:
        """The steps in one pass."""
        return len(self._by_tokens) if self._job.batch_tokens else len(self._rows) // self._job.trainer.batch_size

    def __call__(self, *, loop: bool, comm_group: Any) -> Iterator[tuple[Any, Any]]:
        """Yield this rank's batches: endlessly for training (`loop`), or one pass."""
        batches = self._token_batches if self._job.batch_tokens else self._row_batches
        for tokens, trained, positions in batches(loop, comm_group):
            if self._lean:
                # A training step is compiled for each shape, so its positions are padded to a planned number.
                trained = lean_loss.trained_positions(np.asarray(trained), positions if loop else None)
            yield mx.array(tokens), mx.array(trained)

    def _row_batches(self, loop: bool, group: Any) -> Iterator[tuple[Any, Any, int | None]]:
        size, limit = self._job.trainer.batch_size, self._job.trainer.max_seq_length
        planned = lean_positions(*self._rows.counts(limit), size, limit, self._job.ranks) if self._lean and loop else {}
        for tokens, trained in iterate_batches(self._rows, size, limit, loop=loop, comm_group=group):
            yield tokens, trained, planned.get(tokens.shape[1])

    @cached_property
    def _by_tokens(self) -> TokenBatches:
        assert self._job.batch_tokens
        counts = self._rows.counts(self._job.trainer.max_seq_length)
        return token_batches(*counts, self._job.batch_tokens, self._job.ranks)

    def _token_batches(self, loop: bool, group: Any) -> Iterator[tuple[Any, Any, int | None]]:
        rows, limit = self._rows, self._job.trainer.max_seq_length
        for step in self._steps(loop):
            batch = self._by_tokens.batch(step, group.rank() if group else 0)
            tokens = np.zeros((len(batch.rows), batch.width), np.int32)
            trained = np.zeros(tokens.shape, bool)
            for line, row in enumerate(batch.rows.tolist()):
                if row != EMPTY:
                    start = int(rows.bounds[row])
                    length = min(int(rows.bounds[row + 1]) - start, limit)
                    tokens[line, :length] = rows.ids[start : start + length]
                    trained[line, :length] = rows.trained[start : start + length]
            yield tokens, trained, batch.lean_positions

    def _steps(self, loop: bool) -> Iterator[int]:
        """The order of the token batches, the same on every rank."""
        trainer = self._job.trainer
        if not loop:  # a fixed sample, so that --val-batches sees all lengths and its losses can be compared
            yield from np.random.RandomState(trainer.seed).permutation(len(self)).tolist()
        elif self._job.is_trial:
            heaviest = self._by_tokens.heaviest_steps()
            yield from (heaviest[min(done * 2 // trainer.iters, len(heaviest) - 1)] for done in count())
        else:
            while True:  # mlx-lm has seeded this generator, and shuffles its own batches with it
                yield from np.random.permutation(len(self)).tolist()
