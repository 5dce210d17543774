"""Where the loop's news goes: the terminal, the services of --report-to, and the guard. Only rank 0 says anything."""

import math
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_dataprep.objectives.batch import Batch
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.records import Json
from mlx_dataprep.runs.state import State
from mlx_dataprep.trainer.guard import Guard
from mlx_dataprep.trainer.job import Job

_BAR_WIDTH = 30
_CLEAR_LINE = "\r\x1b[K"
_PUBLISH_SECONDS, _LOG_SECONDS = 1, 60


class Sums(NamedTuple):
    """Some batches, added up over all ranks."""

    batches: int  # of one rank
    loss: float
    tokens: int
    weight: float
    means: dict[str, float]  # a preference objective's figures, by row


class Reporter:
    def __init__(self, job: Job, guard: Guard | None, services: Any = None) -> None:
        self._job, self._guard, self._services = job, guard, services
        self._published, self._printed = 0.0, time.monotonic()

    def note(self, line: str) -> None:
        if self._guard:
            sys.stdout.write(f"{_CLEAR_LINE * self._job.terminal}{line}\n")
            self._printed = time.monotonic()

    def show_progress(self, label: str, done: int, total: int, unit: str) -> None:
        """Draw a bar on a terminal. A log gets a line when it has been silent for a while."""
        if not self._guard:
            return
        now, count = time.monotonic(), f"{done / total:4.0%}  {done:,}/{total:,}"
        if self._job.terminal:
            filled = _BAR_WIDTH * done // total
            sys.stdout.write(f"{_CLEAR_LINE}{label} {'█' * filled}{'░' * (_BAR_WIDTH - filled)} {count}\r")
        elif now - self._printed >= _LOG_SECONDS:
            self.note(f"{label} {count}")
        self._guard.report.progress = (label, done, total, unit)
        if now - self._published >= _PUBLISH_SECONDS:
            self._published = now
            self._guard.publish()

    def steps_taken(self, steps: CheaperSteps, recurrence: str | None) -> None:
        if self._guard:
            self._guard.report.steps, self._guard.report.recurrence = steps, recurrence
            self._guard.publish()

    def begin_iteration(self, iteration: int, model: Any, batch: Batch) -> None:
        self.show_progress("Training", iteration - 1, self._job.trainer.iters, "iteration")
        if self._guard:
            self._guard.before_step(iteration, model, batch.tokens)

    def trained(self, done: int, sums: Sums, seconds: float, learning_rate: float) -> None:
        if not self._guard:
            return
        self._guard.trained_tokens += sums.tokens
        loss, speed = sums.loss / (sums.batches * self._job.ranks), sums.tokens / seconds
        self.note(f"{done:>7,}  train_loss {loss:6.3f}{_figures_text(sums.means)}  {speed:,.0f} trained tokens/s")
        self.show_progress("Training", done, self._job.trainer.iters, "iteration")
        values = {
            "iteration": done,
            "train_loss": loss,
            "learning_rate": learning_rate,
            "iterations_per_second": sums.batches / seconds,
            "tokens_per_second": speed,
            "trained_tokens": self._guard.trained_tokens,
            "peak_memory": mx.get_peak_memory() / 1e9,
        }
        self._record("on_train_loss_report", values | sums.means)

    def validated(self, done: int, values: dict[str, float], seconds: float) -> None:
        self.note(f"{done:>7,}  val_loss   {values['loss']:6.3f}{_figures_text(values)}  in {seconds:.1f} s")
        named = {f"val_{name}": value for name, value in values.items()}
        self._record("on_val_loss_report", {"iteration": done, **named, "val_time": seconds})

    def tested(self, done: int, values: dict[str, float]) -> None:
        self.note(f"{done:>7,}  test_loss  {values['loss']:6.3f}{_figures_text(values)}")
        if self._guard:
            self._guard.record({"iteration": done} | {f"test_{name}": value for name, value in values.items()})
            self._guard.report.test_loss = values["loss"]

    def end_round(self, values: dict[str, float]) -> None:
        """Report the validation by which a sweep ranks this run."""
        self.note(f"The round ends with a validation loss of {values['loss']:.4g}.")
        if self._guard:
            self._guard.refuse_non_finite({"val_loss": values["loss"]})
            self._guard.report.last_validation = values

    def stopped_early(self, done: int) -> None:
        self.note(f"Stopping early after iteration {done:,}.")
        if self._guard:
            self._guard.report.stopped_early = True

    def save(self, names: Sequence[str], weights: dict[str, Any], state: State, tensors: dict[str, Any]) -> None:
        if self._guard:
            self._guard.save(names, weights, state, tensors)
            if self._guard.writes:
                self.note(f"{state.iteration:>7,}  saved {' and '.join(names)}")

    def _record(self, method: str, values: Json) -> None:
        if self._guard:
            if self._services:
                getattr(self._services, method)(values)
            self._guard.record(values)


def _figures_text(values: dict[str, float]) -> str:
    accuracy, margin = values.get("reward_accuracy", math.nan), values.get("reward_margin", math.nan)
    return "" if math.isnan(accuracy) else f"  accuracy {accuracy:4.0%}  margin {margin:6.3f}"
