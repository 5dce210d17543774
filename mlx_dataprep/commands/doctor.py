"""The `doctor --self-test` job: runs everything that `train` does on a tiny model, on this machine's own device."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlx_dataprep.commands.train import train
from mlx_dataprep.errors import DataprepError, first_line
from mlx_dataprep.findings import plural
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.preflight.readiness import Check
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.runs.folder import RunFolder, losses
from mlx_dataprep.runs.record import Record
from mlx_dataprep.runs.state import read_tensors
from mlx_dataprep.storage.atomic import remove
from mlx_dataprep.storage.scratch import scratch_folder
from mlx_dataprep.training import tiny_model

REPORT_IT = "Please paste this whole output into a bug report."
_ITERS, _BREAK = 6, 3  # the break comes between two updates, so it has accumulated gradients to keep
_SETTINGS: dict[str, Any] = {
    "num_layers": 2,
    "batch_size": 2,
    "iters": _ITERS,
    "learning_rate": 1e-3,
    "grad_accumulation_steps": 2,
    "steps_per_eval": 2,
    "lora_parameters": {"rank": 8, "scale": 20.0, "dropout": 0.05},
    "cache": False,
    "trial": False,
}
_MEMORY_TOLERANCE = 0.15
# A GPU adds floats in no fixed order. Losing the optimizer's state moves the adapter many times further than this.
_RESUME_TOLERANCE = 0.02
_LOSS_TOLERANCE = 0.02
# Adam moves a weight as far for a tiny gradient as for a large one, which magnifies 16-bit rounding.
_SHARING_TOLERANCE = 0.3


@dataclass(frozen=True)
class Measurement:
    """The plan's estimate of a run's peak memory, beside what its trial and the run itself measured."""

    name: str
    estimated_bytes: int | None
    trial_bytes: int
    run_bytes: int
    step_seconds: float

    @property
    def error(self) -> float | None:
        return None if self.estimated_bytes is None else self.estimated_bytes / self.run_bytes - 1


@dataclass
class SelfTest:
    model: str = ""
    checks: list[Check] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    seconds: float = 0


class _StageFailed(Exception):
    """A stage failed. Its arguments are the stage's name and the cause."""


def self_test(progress: Progress = SILENT) -> SelfTest:
    """Check, plan, try out, train and resume with the stock mask; then try token batches and each cheaper step."""
    import mlx.core as mx

    started, on_gpu = time.monotonic(), mx.default_device() == mx.gpu
    size = tiny_model.GPU_SIZE if on_gpu else tiny_model.CPU_SIZE
    device = "GPU" if on_gpu else "CPU"
    result = SelfTest(f"2 layers x {size.hidden}, vocabulary {size.vocabulary:,}, 4-bit {size.dtype}, on the {device}")
    with scratch_folder() as scratch:
        try:
            tiny_model.write_model(scratch / "model", size)
            tiny_model.write_rows(scratch / "data", size)
            runs = _Runs(scratch, result.measurements, progress)
            for stages in (runs.stock(), runs.cheaper(size.row_tokens), _chunked_recurrence()):
                try:
                    for check in stages:
                        result.checks.append(check)
                except _StageFailed as failure:
                    result.checks.append(Check(failure.args[0], "error", failure.args[1], REPORT_IT))
        except (RuntimeError, ValueError, ImportError) as error:  # from MLX itself
            result.checks.append(Check("self-test", "error", f"{type(error).__name__}: {first_line(error)}", REPORT_IT))
        finally:
            progress.finish()
            remove(scratch)  # the frozen copies in it are read-only
    result.seconds = time.monotonic() - started
    return result


@dataclass(frozen=True)
class _Runs:
    home: Path
    measurements: list[Measurement]
    progress: Progress

    def stock(self) -> Iterator[Check]:
        plan, record = self._train("train", "whole", mask_prompt=True, trial=True)
        yield Check("check", "ok", "the rows passed, and were frozen and verified")
        yield from self._memory("plan", "stock mask", plan, record)
        yield Check("trial", "ok", "ran on the widest batch")
        first, last = self._first_and_last_loss("whole")
        yield _verdict("train", last < first, f"validation loss went from {first:.3f} to {last:.3f} in {_ITERS} steps")

        self._train("resume", "resumed", mask_prompt=True, iters=_BREAK)
        self._train("resume", "resumed", mask_prompt=True, resume=True)
        distance = self._distance("whole", "resumed")
        detail = f"differs by {distance:.1e} from" if distance else "equals"
        yield _verdict("resume", distance <= _RESUME_TOLERANCE, f"the adapter {detail} an unbroken run's", distance)

    def cheaper(self, row_tokens: int) -> Iterator[Check]:
        settings = {"train_on": "assistant", "batch_tokens": 4 * row_tokens, "batch_size": None, "shared_start": False}
        # The rows share a system message. With dropout each would draw its own mask for it.
        settings |= {"system": "Be brief. " * (row_tokens // 10), "lora_parameters": None}
        plan, _ = self._train("token-batches", "full", loss="full", **settings)
        first, full = self._first_and_last_loss("full")
        detail = f"{plural(plan.batches, 'step')} in a pass; validation loss went from {first:.3f} to {full:.3f}"
        yield _verdict("token-batches", full < first, detail)

        plan, record = self._train("lean-loss", "lean", loss="lean", trial=True, **settings)
        _, lean = self._first_and_last_loss("lean")
        detail = f"validation loss ended at {lean:.4f}, and with the full loss at {full:.4f}"
        yield _verdict("lean-loss", record.loss == "lean" and abs(lean - full) <= _LOSS_TOLERANCE * full, detail)
        yield from self._memory("lean-plan", "lean loss, token batches", plan, record)

        _, record = self._train("shared-start", "shared", loss="lean", **settings | {"shared_start": True})
        distance = self._distance("lean", "shared")
        detail = f"the adapter differs by {distance:.1e} from the one without it"
        if record.shared_start:
            yield _verdict("shared-start", distance <= _SHARING_TOLERANCE, detail, distance)
        else:
            yield Check("shared-start", "warning", "it differs from the plain step here, so runs go without", REPORT_IT)

    def _train(self, stage: str, folder: str, **settings: Any) -> tuple[Plan, Record]:
        """Do what `train` does. Raise _StageFailed unless the run finishes."""
        self.progress.start(f"Self-test: {stage}")
        places: dict[str, Any] = {
            "model": self.home / "model",
            "adapter_path": self.home / folder,
            "out": self.home / f"frozen-{settings.get('train_on')}",
        }
        try:
            result = train(self.home / "data", **_SETTINGS | places | settings)
        except DataprepError as error:
            raise _StageFailed(stage, str(error)) from None
        if errors := [finding for finding in result.report.findings if finding.severity == "error"]:
            raise _StageFailed(stage, f"the check failed with {errors[0].rule}: {errors[0].message}")
        if not (result.ok and result.record and result.report.plan):
            raise _StageFailed(stage, result.message)
        return result.report.plan, result.record

    def _memory(self, stage: str, name: str, plan: Plan, record: Record) -> Iterator[Check]:
        """An estimate that is merely off is a warning, since training still works."""
        assert record.trial and record.peak_bytes
        trial_bytes, step_seconds = int(record.trial["peak_bytes"]), record.trial["step_seconds"]
        self.measurements.append(Measurement(name, plan.peak_bytes, trial_bytes, record.peak_bytes, step_seconds))
        if (error := self.measurements[-1].error) is None:
            yield Check(stage, "error", f"memory is not modelled: {plan.not_modelled}", REPORT_IT)
        else:
            close = abs(error) <= _MEMORY_TOLERANCE
            detail = f"the estimate is {abs(error):.0%} {'above' if error > 0 else 'below'} the measured peak"
            yield Check(stage, "ok" if close else "warning", detail, "" if close else REPORT_IT, error)

    def _first_and_last_loss(self, folder: str) -> tuple[float, float]:
        validated = losses(RunFolder(self.home / folder).metrics(), "val_loss")
        return validated[0][1], validated[-1][1]

    def _distance(self, first: str, second: str) -> float:
        """How far two adapters are apart, relative to what was learned: the `lora_b` matrices start at zero."""
        one, other = (read_tensors(self.home / folder / ADAPTER) for folder in (first, second))
        apart = sum(((one[name] - other[name]) ** 2).sum().item() for name in one)
        learned = sum((tensor**2).sum().item() for name, tensor in one.items() if name.endswith("lora_b"))
        return float(apart / (learned or 1)) ** 0.5


def _chunked_recurrence() -> Iterator[Check]:
    """Where it differs, runs still work, but need far more memory."""
    from mlx_dataprep.objectives import chunked_recurrence

    form, reason = chunked_recurrence.self_test()
    if form:
        way = "MLX's kernel" if form == "kernel" else "the chunked form"
        yield Check("gated-delta", "ok", f"{way} gives the outputs and gradients of mlx-lm's recurrence", value=form)
    else:
        yield Check("gated-delta", "warning", f"Qwen3.5 would train token by token: {reason}", REPORT_IT)


def _verdict(stage: str, holds: bool, detail: str, value: float | None = None) -> Check:
    return Check(stage, "ok" if holds else "error", detail, "" if holds else REPORT_IT, value)
