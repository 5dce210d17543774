"""The messages between the supervising process and the trainer's process."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.records import Json
from mlx_dataprep.runs.record import Outcome
from mlx_dataprep.runs.state import BestSoFar
from mlx_dataprep.settings.options import Options
from mlx_dataprep.settings.trainer import Trainer

T = TypeVar("T")
# Failures that the supervisor acts on: a setting that this model cannot use, an mlx-lm that our loop cannot join, and
# too little memory.
FailureCause = Literal["setting", "mlx-lm", "memory"]

# A rank other than the first may be on another machine, so it reports a failure by printing a line with this prefix.
RANK_FAILED = "mlx-dataprep: rank"

# The keys of `Job.state_settings` that must be unchanged for each part of a resume state to apply.
SAME_OPTIMIZER = ("optimizer", "optimizer_config")
SAME_BATCHES = ("batch_size", "batch_tokens", "max_shapes", "start_counts_once", "seed")
SAME_UPDATES = ("grad_accumulation_steps", "ranks")


@dataclass(frozen=True)
class ResumePoint:
    """Where an earlier part of the run stopped. The files are on the first host."""

    iteration: int
    weights: str
    state_file: str | None  # None if the optimizer must start afresh
    selection: BestSoFar


@dataclass(frozen=True)
class Job:
    trainer: Trainer  # its paths are absolute: `model` is the pinned snapshot and `data` the frozen copy
    options: Options = field(default_factory=Options)  # with a preference objective's defaults filled in
    manifest_sha256: str = ""
    model_id: str = ""
    revision: str | None = None
    objective: str = "stock"  # see `Objective.name`
    steps: CheaperSteps = field(default_factory=CheaperSteps)  # each is taken if it equals the plain step on the device
    resume: ResumePoint | None = None
    pause_at: int | None = None  # a sweep's round ends after this iteration, with a validation
    reference_file: str | None = None  # where the first host keeps the reference's log-probabilities
    trial_rows: list[int] | None = None  # a trial keeps nothing; it trains on these rows, or on the heaviest batches
    ranks: int = 1
    launcher: list[str] = field(default_factory=list)  # mlx.launch's flags; empty on one machine
    fingerprints: dict[str, str] = field(default_factory=dict)  # what every rank must find equal
    terminal: bool = False  # whether the trainer's output is shown on a terminal
    report_file: str = ""

    @property
    def is_trial(self) -> bool:
        return self.trial_rows is not None

    @property
    def exact(self) -> bool:
        """Whether the run reads the frozen token ids and masks, rather than have mlx-lm make them."""
        return self.objective != "stock"

    @property
    def start(self) -> int:
        """The iterations that are done already."""
        return self.resume.iteration if self.resume else 0

    @property
    def end(self) -> int:
        return self.pause_at or self.trainer.iters

    @property
    def keep_best(self) -> bool:
        return self.trainer.train and (self.options.keep_best or self.options.early_stop is not None)

    @property
    def overwrite(self) -> bool:
        """Whether an adapter that this run replaces is deleted, rather than set aside."""
        return self.options.overwrite or "adapter-exists" in self.options.allow

    @property
    def state_settings(self) -> Json:
        """The settings that a resume state depends on."""
        trainer, options, batch_tokens = self.trainer, self.options, self.options.batch_tokens
        return {
            "optimizer": trainer.optimizer,
            "optimizer_config": json.loads(encode(trainer.optimizer_config.get(trainer.optimizer, {}))),
            "batch_size": None if batch_tokens else trainer.batch_size,
            "batch_tokens": batch_tokens,
            "max_shapes": batch_tokens and options.max_shapes,
            "start_counts_once": bool(batch_tokens and options.order == "prefix" and options.shared_start) or None,
            "seed": trainer.seed,
            "grad_accumulation_steps": trainer.grad_accumulation_steps,
            "ranks": self.ranks,
        }


@dataclass
class TrainerReport:
    """What rank 0 reports. It is rewritten as the run goes, so it survives a crash."""

    outcome: Outcome = "running"
    message: str = ""
    cause: FailureCause | None = None
    progress: tuple[str, int, int, str] | None = None  # the work under way, how much is done, of how many, of what
    stopped_early: bool = False
    steps: CheaperSteps | None = None  # those that are taken
    recurrence: str | None = None  # see `Record.recurrence`
    peak_bytes: int | None = None
    process_peak_bytes: int | None = None
    device_bytes: int | None = None  # Metal's working set on the host of `peak_bytes`
    step_seconds: float | None = None  # a trial's quickest step
    test_loss: float | None = None
    last_validation: dict[str, float] | None = None  # that at `Job.pause_at`


def encode(value: object) -> str:
    """Encode with `json`, which keeps the infinities and undecodable file names that msgspec would not."""
    return json.dumps(msgspec.to_builtins(value))


def decode(text: str | bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)


def read_report(path: Path) -> TrainerReport:
    return decode(path.read_bytes(), TrainerReport) if path.exists() else TrainerReport()
