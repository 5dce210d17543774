"""The messages between the supervising process and the trainer's process."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from mlx_dataprep.records import Json
from mlx_dataprep.runs.folder import Outcome
from mlx_dataprep.runs.state import BestSoFar
from mlx_dataprep.settings.trainer import Trainer

T = TypeVar("T")

# A rank other than the first may be on another machine, so it reports a failure by printing a line with this prefix.
RANK_FAILED = "mlx-dataprep: rank"

# The keys of `Job.state_settings` that must be unchanged for each part of a resume state to apply.
SAME_OPTIMIZER = ("optimizer", "optimizer_config")
SAME_BATCHES = ("batch_size", "batch_tokens", "seed")
SAME_UPDATES = ("grad_accumulation_steps", "ranks")


@dataclass(frozen=True)
class Job:
    trainer: Trainer  # its paths are absolute: `model` is the pinned snapshot and `data` the frozen copy
    manifest_sha256: str
    model_id: str
    revision: str | None
    exact: bool = False  # train on the frozen token ids and mask
    loss: Literal["auto", "lean", "full"] = "full"  # auto is lean, unless that differs from full on the device
    batch_tokens: int | None = None
    grad_clip: float | None = None
    keep_best: bool = False
    early_stop: int | None = None
    overwrite: bool = False  # an adapter that this run replaces is deleted, not set aside
    start: int = 0  # iterations that an earlier run completed
    state_file: str | None = None  # that run's resume state, on the first host
    selection: BestSoFar = field(default_factory=BestSoFar)  # that run's best weights
    trial_rows: list[int] | None = None  # a trial keeps nothing; it trains on these rows, or the heaviest token batches
    ranks: int = 1
    launcher: list[str] = field(default_factory=list)  # mlx.launch's flags; empty on one machine
    fingerprints: dict[str, str] = field(default_factory=dict)  # what every rank must find equal
    terminal: bool = False  # whether the trainer's output is shown on a terminal
    report_file: str = ""

    @property
    def is_trial(self) -> bool:
        return self.trial_rows is not None

    @property
    def state_settings(self) -> Json:
        """The settings that a resume state depends on."""
        trainer = self.trainer
        return {
            "optimizer": trainer.optimizer,
            "optimizer_config": json.loads(encode(trainer.optimizer_config.get(trainer.optimizer, {}))),
            "batch_size": None if self.batch_tokens else trainer.batch_size,
            "batch_tokens": self.batch_tokens,
            "seed": trainer.seed,
            "grad_accumulation_steps": trainer.grad_accumulation_steps,
            "ranks": self.ranks,
        }


@dataclass
class TrainerReport:
    """What rank 0 reports. It is rewritten as the run goes, so it survives a crash."""

    outcome: Outcome = "running"
    message: str = ""
    refused: bool = False  # the failure is a setting that this model cannot use, and nothing was trained
    stopped_early: bool = False
    loss: Literal["lean", "full"] | None = None
    peak_bytes: int | None = None
    device_bytes: int | None = None  # Metal's working set on the host of `peak_bytes`
    step_seconds: float | None = None  # a trial's quickest step
    test_loss: float | None = None


def encode(value: object) -> str:
    """Encode with `json`, which keeps the infinities and undecodable file names that msgspec would not."""
    return json.dumps(msgspec.to_builtins(value))


def decode(text: str | bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)


def read_report(path: Path) -> TrainerReport:
    return decode(path.read_bytes(), TrainerReport) if path.exists() else TrainerReport()
