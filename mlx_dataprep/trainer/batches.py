"""A split's batches, as an objective takes them: from a frozen copy's masked sequences, or from mlx-lm's dataset."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.tuner.trainer import iterate_batches
from numpy.typing import NDArray

from mlx_dataprep.frozen.sequences import Sequences
from mlx_dataprep.objectives.batch import Batch, RowScores, make_batch
from mlx_dataprep.objectives.forward import log_probs
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.preflight.layout import Batching, BatchLayout, lay_out
from mlx_dataprep.preflight.row_sizes import ReadRow, RowSizes, two_sided_sizes, with_previous_answers
from mlx_dataprep.preflight.scoring import scoring_batching
from mlx_dataprep.preflight.shared_starts import shared_starts
from mlx_dataprep.preflight.token_batches import EMPTY


class Batcher:
    """The batches of one split under an exact mask. Its length is the number of steps in a pass."""

    def __init__(self, rows: Sequences, objective: Objective, batching: Batching, seed: int = 0) -> None:
        self._objective, self._batching, self._seed = objective, batching, seed
        # Plain supervised runs divide by each rank's own tokens, as mlx-lm does.
        self._spans_ranks = objective.is_preference or rows.sides > 1 or not rows.labels.all()
        self._rows = rows if objective.is_preference else rows.good()
        self._read: ReadRow = self._rows.__getitem__
        if objective.is_labelled:
            self._read = with_previous_answers(self._read, len(rows), batching.limit)
        self.reference: NDArray[np.float32] | None = None  # the reference model's `log_probs`, where one is needed

    def __len__(self) -> int:
        return len(self._layout)

    @property
    def row_count(self) -> int:
        """The rows that the objective reads. Supervised tuning leaves out those that are labelled bad."""
        return len(self._rows)

    @property
    def shares(self) -> bool:
        """Whether any batch runs a start once for all its rows."""
        return bool(self._layout.all_shapes.start.any())

    @property
    def shares_prompts(self) -> bool:
        """Whether any batch runs a prompt once for two answers."""
        return bool(self._layout.all_shapes.tail.any())

    def training(self, rank: int = 0) -> Iterator[Batch]:
        """Pass after pass, each shuffled with NumPy's global generator, just as mlx-lm shuffles its own."""
        while len(self):
            for step in np.random.permutation(len(self)).tolist():
                yield self._batch(step, rank, compiled=True)

    def one_pass(self, rank: int = 0) -> Iterator[Batch]:
        """For validation. Token batches come in one fixed order, so that a sample's losses can be compared."""
        random = np.random.RandomState(self._seed) if self._batching.batch_tokens else np.random
        for step in random.permutation(len(self)).tolist():
            yield self._batch(step, rank, compiled=False)

    def heaviest(self, rank: int = 0) -> list[Batch]:
        """The batches of the one or two steps that can need the most memory."""
        return [self._batch(step, rank, compiled=True) for step, _ in self._layout.heaviest()]

    def first_rows(self, steps: int) -> NDArray[np.bool_]:
        """For each row, whether the first steps of `training` read it, if that starts from the generator's state."""
        random, is_read = np.random.RandomState(), np.zeros(self.row_count, bool)
        random.set_state(np.random.get_state())
        for step in random.permutation(len(self))[:steps].tolist():
            rows = self._layout.rows(step)
            is_read[rows[rows != EMPTY]] = True
        return is_read

    def log_probs(
        self, model: Any, advance: Callable[[int], object] | None = None, wanted: NDArray[np.bool_] | None = None
    ) -> RowScores:
        """Score every row once. The ranks share the work, and all get the result. `advance` counts finished rows.

        With `wanted`, a batch that has none of those rows is skipped, and scores 0. The others stay as they are, so a
        row's figures do not depend on which rows are wanted.
        """
        sides, batching = self._objective.sides, self._batching
        layout = lay_out(self.sizes, scoring_batching(self.sizes, batching))
        rank = mx.distributed.init().rank() if batching.ranks > 1 else 0
        sums, was_training = np.zeros((len(self._rows), sides), np.float32), model.training
        model.eval()
        try:
            for step in range(len(layout)):
                rows = layout.rows(step)
                own, everyone = rows[rank] != EMPTY, rows[rows != EMPTY]
                if not (count := len(everyone) if wanted is None else int(wanted[everyone].sum())):
                    continue
                values = log_probs(model, self._padded(layout, step, rank, compiled=False))
                sums[rows[rank][own]] = np.array(values).reshape(sides, -1).T[own]
                mx.clear_cache()  # shapes differ, so cached buffers would pile up unused
                if advance:
                    advance(count)
        finally:
            model.train(was_training)
        if batching.ranks > 1:
            sums = np.array(mx.distributed.all_sum(mx.array(sums), stream=mx.cpu))
        counts = np.stack([self._first_targets, self.sizes.trained - self._first_targets][:sides], axis=1)
        return RowScores(sums, counts, self._rows.labels[:, 0])

    @cached_property
    def _first_targets(self) -> NDArray[np.int64]:
        return self._rows.targets()[:, 0]

    @cached_property
    def sizes(self) -> RowSizes:
        rows = self._rows
        starts = shared_starts(lambda row: rows[row][0].ids, len(rows)) if self._batching.steps.shared_start else None
        if self._objective.is_preference:
            return two_sided_sizes(self._read, len(rows), starts)
        return RowSizes(rows.lengths[:, 0], np.zeros(len(rows), np.int64), self._first_targets, starts)

    @cached_property
    def _layout(self) -> BatchLayout:
        return lay_out(self.sizes, self._batching)

    def _padded(self, layout: BatchLayout, step: int, rank: int, *, compiled: bool) -> Batch:
        rows = [() if row == EMPTY else self._read(row) for row in layout.rows(step)[rank].tolist()]
        return make_batch(rows, layout.shape(step, rank, compiled=compiled), self._objective.sides)

    def _batch(self, step: int, rank: int, *, compiled: bool) -> Batch:
        batch, rows = self._padded(self._layout, step, rank, compiled=compiled), self._layout.rows(step)
        if self._spans_ranks:
            everyone = rows[rows != EMPTY]
            totals = len(everyone), max(int(self._first_targets[everyone].sum()), 1)
            mean_rows, mean_tokens = (mx.array(total / self._batching.ranks) for total in totals)
            batch = batch._replace(mean_rows=mean_rows, mean_tokens=mean_tokens)
        if self._objective.needs_reference:
            assert self.reference is not None
            reference = np.zeros((len(batch.good), 2), np.float32)
            reference[: rows.shape[1]] = np.where(rows[rank, :, None] == EMPTY, 0, self.reference[rows[rank]])
            batch = batch._replace(reference=mx.array(reference))
        return batch


class StockBatcher:
    """The batches that mlx-lm makes of its own dataset, under the stock mask."""

    shares = shares_prompts = False

    def __init__(self, dataset: Any, batching: Batching) -> None:
        self._dataset, self._batching = dataset, batching

    def __len__(self) -> int:
        return len(self._dataset) // self._batching.batch_size

    def training(self, rank: int = 0) -> Iterator[Batch]:
        return self._batches(loop=True)

    def one_pass(self, rank: int = 0) -> Iterator[Batch]:
        return self._batches(loop=False)

    def _batches(self, *, loop: bool) -> Iterator[Batch]:
        size, limit = self._batching.batch_size, self._batching.max_seq_length
        for tokens, spans in iterate_batches(self._dataset, size, limit, loop=loop, comm_group=mx.distributed.init()):
            yield Batch(tokens, spans)
