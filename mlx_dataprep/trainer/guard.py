"""Rank 0's guard: records each of the trainer's reports, and lets only sound weights reach the disk."""

import json
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_dataprep.errors import UsageError
from mlx_dataprep.preflight.adapter_files import ADAPTER_CONFIG
from mlx_dataprep.records import Json
from mlx_dataprep.runs.folder import RunFolder, losses
from mlx_dataprep.runs.state import State, all_finite, write_tensors
from mlx_dataprep.storage.atomic import atomic_file
from mlx_dataprep.storage.hashing import file_sha256
from mlx_dataprep.trainer.job import Job, TrainerReport, encode
from mlx_dataprep.trainer.process_memory import process_peak_bytes
from mlx_dataprep.version import NEWEST_TESTED_MLX_LM, installed

_PROBE_TOKENS = 32
_LOWER_THE_RATE = "Lower --learning-rate or the LoRA scale; a float16 model may need converting to bfloat16."


class NonFinite(Exception):
    """A loss or a weight is NaN or infinite."""


class Refused(UsageError):
    """A setting cannot be used with this model on this device."""


class UnknownTrainer(UsageError):
    """The installed mlx-lm does not work as our loop expects. The argument says how."""

    def __str__(self) -> str:
        return (
            f"Our training loop cannot join mlx-lm {installed('mlx-lm')}: {self.args[0]}. "
            f"Add --stock to run the unmodified mlx_lm.lora, or install mlx-lm=={NEWEST_TESTED_MLX_LM}."
        )


class Guard:
    def __init__(self, job: Job) -> None:
        self.job, self.report = job, TrainerReport()
        self.folder = RunFolder(Path(job.trainer.adapter_path))
        self.writes = job.trainer.train and not job.is_trial
        self.adapter_config: Json | None = None  # written with the first weights, so it never describes another run's
        self._iteration = job.start  # the one under way
        self._model: Any = None
        self._probe: Any = None
        earlier = self.folder.metrics() if self.writes else []
        self._earlier_validations = {iteration for iteration, _ in losses(earlier, "val_loss")}
        self.trained_tokens: int = max((line.get("trained_tokens") or 0 for line in earlier), default=0)

    def publish(self) -> None:
        """Write the report for the supervising process."""
        self.report.peak_bytes = max(self.report.peak_bytes or 0, mx.get_peak_memory())
        self.report.process_peak_bytes = max(self.report.process_peak_bytes or 0, process_peak_bytes())
        with atomic_file(Path(self.job.report_file)) as draft:
            draft.write_text(encode(self.report))

    def before_step(self, iteration: int, model: Any, tokens: Any) -> None:
        self._iteration = iteration
        if self._model is None:
            self._model, self._probe = model, tokens[:1, :_PROBE_TOKENS]

    def record(self, values: Json) -> None:
        """Add a line to the metrics. Raise NonFinite if its loss is not finite."""
        if self.job.is_trial and "train_loss" in values:
            self.report.step_seconds = min(1 / values["iterations_per_second"], self.report.step_seconds or math.inf)
        repeated = "val_loss" in values and values["iteration"] in self._earlier_validations  # just after a resume
        if self.writes and not repeated:
            self.folder.add_metrics(values)
        self.refuse_non_finite(values)

    def refuse_non_finite(self, values: Json) -> None:
        for name, label in (("train_loss", "training"), ("val_loss", "validation")):
            if not math.isfinite(values.get(name, 0)):
                raise NonFinite(f"The {label} loss is {values[name]} at iteration {self._iteration}. {self._advice()}")
        if not math.isfinite(values.get("test_loss", 0)):
            raise NonFinite(f"The test loss is {values['test_loss']}. Check that the test rows have trained tokens.")

    def save(self, names: Sequence[str], weights: dict[str, Any], state: State, tensors: dict[str, Any]) -> None:
        """Save the weights under each of `names`, with their resume state.

        The state is written before its weights appear, and the previous state is deleted after. So whenever the
        process is killed, the newest weights have their state.
        """
        self._refuse_unsound(weights, state.iteration)
        if not self.writes:
            return
        first, *copies = (self.folder.path / name for name in names)
        with atomic_file(first) as draft:
            write_tensors(draft, weights)
            state.weights_sha256 = file_sha256(draft)
            if self.adapter_config:
                with atomic_file(self.folder.path / ADAPTER_CONFIG) as config:
                    config.write_text(json.dumps(self.adapter_config, indent=4))
                    self.folder.take_over(delete=self.job.overwrite)
                self.adapter_config = None
            with atomic_file(self.folder.state_path(state.iteration)) as state_draft:
                write_tensors(state_draft, tensors, state)
        for path in copies:
            with atomic_file(path) as draft:
                shutil.copyfile(first, draft)
        self.folder.delete_states(lambda iteration: iteration != state.iteration)
        self.publish()

    def _refuse_unsound(self, weights: dict[str, Any], iteration: int) -> None:
        """Raise NonFinite for unsound weights. Finite ones can still overflow the model, so it runs on a few tokens."""
        self._model.eval()  # no dropout, so no random number is drawn
        sound = all_finite(weights) and all_finite({"logits": mx.logsumexp(self._model(self._probe), axis=-1)})
        self._model.train()
        if not sound:
            raise NonFinite(f"The weights of iteration {iteration} give NaN, and were not saved. {self._advice()}")

    def _advice(self) -> str:
        if self.job.trainer.mask_prompt and not self.job.exact:
            return f"{_LOWER_THE_RATE} A batch whose answers are all cut off by --max-seq-length does this too."
        return _LOWER_THE_RATE
