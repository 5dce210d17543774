"""What the supervising process tells the trainer's process, and what it hears back."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from mlx_dataprep.settings.trainer import Trainer

T = TypeVar("T")
Outcome = Literal["running", "finished", "non-finite", "failed", "interrupted"]

# A rank other than the first may be on another machine, so its only way to explain itself is a line that starts so.
RANK_FAILED = "mlx-dataprep: rank"


@dataclass(frozen=True)
class Job:
    trainer: Trainer  # its paths are absolute: `model` is the pinned snapshot and `data` the frozen copy
    manifest_sha256: str
    model_id: str
    revision: str | None
    exact: bool = False  # train on the frozen token ids and mask
    overwrite: bool = False  # an adapter that this run replaces is deleted, not set aside
    start: int = 0  # iterations that an earlier run completed
    trial_rows: list[int] | None = None  # train on these rows only, and keep nothing
    ranks: int = 1
    launcher: list[str] = field(default_factory=list)  # mlx.launch's flags; empty on one machine
    fingerprints: dict[str, str] = field(default_factory=dict)  # what every rank must find equal
    report_file: str = ""


@dataclass
class Report:
    """Rank 0 rewrites this as it goes, so that it says something even after a crash."""

    outcome: Outcome = "running"
    message: str = ""
    saved_iteration: int | None = None
    peak_bytes: int | None = None
    step_seconds: float | None = None  # a trial's quickest step
    test_loss: float | None = None


def encode(value: object) -> str:
    """Through `json`, which keeps the infinities and undecodable file names that msgspec would not."""
    return json.dumps(msgspec.to_builtins(value))


def decode(text: str | bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)


def read_report(path: Path) -> Report:
    return decode(path.read_bytes(), Report) if path.exists() else Report()
