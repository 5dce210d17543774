"""Rank 0's part in a run: it records each report, and lets only sound weights reach the disk."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_dataprep.preflight.weights import ADAPTER, ADAPTER_CONFIG
from mlx_dataprep.records import Json
from mlx_dataprep.storage.atomic import atomic_file
from mlx_dataprep.training.folder import RunFolder, checkpoint_name
from mlx_dataprep.training.job import Job, Report, encode
from mlx_dataprep.training.weights import all_finite

_PROBE_TOKENS = 32
_LOWER_THE_RATE = "Lower --learning-rate or the LoRA scale; a float16 model may need converting to bfloat16."
_write_weights = mx.save_safetensors  # taken before the trainer's calls of it are redirected here


class NonFinite(Exception):
    """A loss or a weight is NaN or infinite."""


class Guard:
    def __init__(self, job: Job) -> None:
        self.job, self.report = job, Report()
        self.folder = RunFolder(Path(job.trainer.adapter_path))
        self.keeps = job.trainer.train and job.trial_rows is None
        self.iteration = job.start  # the one under way
        self._model: Any = None
        self._probe: Any = None
        self._write_config: Callable[[Path], None] | None = None
        earlier = self.folder.metrics() if self.keeps else []
        self._earlier_tokens = max((line.get("trained_tokens") or 0 for line in earlier), default=0)

    def publish(self) -> None:
        with atomic_file(Path(self.job.report_file)) as draft:
            draft.write_text(encode(self.report))

    def hold_config(self, write: Callable[[Path], None]) -> None:
        """The config goes in with the first weights, so that it never describes another run's."""
        self._write_config = write

    def before_step(self, model: Any, tokens: Any) -> None:
        self.iteration += 1
        if self._model is None:
            self._model, self._probe = model, tokens[:1, :_PROBE_TOKENS]

    def record(self, values: Json) -> None:
        """Take one of the trainer's reports."""
        if "val_loss" in values and self.job.trainer.val_batches == 0:
            return  # the mean of no batches
        if "train_loss" in values:
            values = values | {"trained_tokens": values["trained_tokens"] + self._earlier_tokens}
            if self.job.trial_rows is not None:
                self.report.step_seconds = min(
                    1 / values["iterations_per_second"], self.report.step_seconds or math.inf
                )
        self.report.peak_bytes = mx.get_peak_memory()
        if self.keeps:
            self.folder.add_metrics(values)
        for name, label in (("train_loss", "training"), ("val_loss", "validation")):
            if not math.isfinite(values.get(name, 0)):
                raise NonFinite(f"The {label} loss is {values[name]} at iteration {self.iteration}. {self._advice()}")

    def record_test(self, loss: float) -> None:
        if self.job.trainer.test_batches == 0:
            return
        if self.keeps:
            self.folder.add_metrics({"iteration": self.iteration, "test_loss": loss})
        if not math.isfinite(loss):
            raise NonFinite(f"The test loss is {loss}. Check that the test rows have trained tokens.")
        self.report.test_loss = loss

    def save(self, file: str, weights: dict[str, Any]) -> None:
        """The trainer saves the adapter, and then the same weights as a numbered checkpoint."""
        is_adapter = Path(file).name == ADAPTER
        if is_adapter:
            self._refuse_unsound(weights)
        if not self.keeps:
            return
        with atomic_file(self.folder.path / (ADAPTER if is_adapter else checkpoint_name(self.iteration))) as draft:
            with draft.open("wb") as stream:
                _write_weights(stream, weights)
            if self._write_config:
                with atomic_file(self.folder.path / ADAPTER_CONFIG) as config:
                    self._write_config(config)
                    self.folder.take_over(delete=self.job.overwrite)
                self._write_config = None
        self.report.saved_iteration = self.iteration
        self.publish()

    def _refuse_unsound(self, weights: dict[str, Any]) -> None:
        """Weights can be finite and yet so large that the model overflows, so it also runs on a few tokens."""
        self._model.eval()  # no dropout, so the run's random numbers stay as they are
        sound = all_finite(weights) and all_finite({"logits": mx.logsumexp(self._model(self._probe), axis=-1)})
        self._model.train()
        if not sound:
            raise NonFinite(f"The weights of iteration {self.iteration} give NaN, and were not saved. {self._advice()}")

    def _advice(self) -> str:
        if self.job.trainer.mask_prompt and not self.job.exact:
            return f"{_LOWER_THE_RATE} A batch whose answers are all cut off by --max-seq-length does this too."
        return _LOWER_THE_RATE
