"""Mean losses: over the steps between two reports, and over a held-out split."""

import time
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import mlx.core as mx

from mlx_dataprep.objectives.batch import Batch
from mlx_dataprep.objectives.objective import Figures, Objective, means
from mlx_dataprep.trainer.batch_order import seeded
from mlx_dataprep.trainer.batches import Batcher, StockBatcher
from mlx_dataprep.trainer.job import Job
from mlx_dataprep.trainer.reporter import Reporter, Sums
from mlx_dataprep.trainer.step import release_cache

Batches = Batcher | StockBatcher


class Totals:
    """Adds up losses and figures on the device."""

    def __init__(self) -> None:
        self.sums: Figures = {}
        self._batches = 0

    def add(self, loss: Any, figures: Figures) -> None:
        self._batches += 1
        for name, value in (figures | {"loss": loss}).items():
            self.sums[name] = self.sums.get(name, 0) + value

    def over_ranks(self) -> Sums:
        sums = {name: mx.distributed.all_sum(self.sums[name], stream=mx.cpu).item() for name in sorted(self.sums)}
        return Sums(self._batches, sums.pop("loss"), sums["tokens"], sums["weight"], means(sums))


class Validator:
    def __init__(self, job: Job, model: Any, objective: Objective, reporter: Reporter) -> None:
        self._job, self._model, self._objective, self._reporter = job, model, objective, reporter
        self._rank = mx.distributed.init().rank()

    def validate(self, split: Batches, done: int) -> float:
        """Measure and report the validation loss after `done` iterations."""
        began, limit = time.perf_counter(), self._job.trainer.val_batches
        if self._job.keep_best and 0 < limit < len(split):
            # Losses on different samples cannot be compared. The shuffle of a plain run is still drawn, so that the
            # training batches stay those of a plain run.
            next(split.one_pass(self._rank))
            values = self.on_fixed_sample(split)
        else:
            values = self._measure("Validating", split, split.one_pass(self._rank), limit)
        self._reporter.validated(done, values, time.perf_counter() - began)
        return values["loss"]

    def on_fixed_sample(self, split: Batches) -> dict[str, float]:
        """The loss and figures on the same validation rows every time."""
        with seeded(self._job.trainer.seed):
            batches = split.one_pass(self._rank)
            first = next(batches)
        return self._measure("Validating", split, chain([first], batches), self._job.trainer.val_batches)

    def test(self, split: Batches) -> dict[str, float]:
        return self._measure("Testing", split, split.one_pass(self._rank), self._job.trainer.test_batches)

    def _measure(self, label: str, split: Batches, batches: Iterator[Batch], limit: int) -> dict[str, float]:
        count, totals = len(split) if limit < 0 else min(limit, len(split)), Totals()
        self._model.eval()
        for done, batch in enumerate(islice(batches, count)):
            self._reporter.show_progress(label, done, count, "batch")
            loss, figures = self._objective.loss(self._model, batch)
            totals.add(loss * figures["weight"], figures)
            mx.eval(totals.sums)
            release_cache(self._job.trainer.clear_cache_threshold)
        self._model.train()
        sums = totals.over_ranks()
        return {"loss": sums.loss / sums.weight if sums.weight else float("nan")} | sums.means
