"""The result of `train`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.freeze import FreezeResult
from mlx_dataprep.display import Displayed
from mlx_dataprep.records import FrozenCopy, Json
from mlx_dataprep.runs.record import Record, as_json
from mlx_dataprep.runs.status import RunStatus
from mlx_dataprep.training.sweep_plan import SweepPlan
from mlx_dataprep.training.trial import Trial

Ending = Literal["check-failed", "dry-run", "nothing-left", "not-started", "detached", "ended"]


@dataclass(frozen=True)
class TrainResult(Displayed):
    """How far `train` came. `ok` is whether the command line would exit with 0."""

    kind: Ending
    report: Report = field(repr=False)
    copy: FrozenCopy | None = None
    adapter_path: Path | None = None
    sweep_plan: SweepPlan | None = field(default=None, repr=False)
    message: str = ""  # why it stopped, or did not start
    record: Record | None = field(default=None, repr=False)  # run.json
    status: RunStatus | None = field(default=None, repr=False)  # None unless a run started and trains
    trial: Trial | None = field(default=None, repr=False)  # the trial that stopped the launch
    interrupt: int | None = None  # the signal that stopped it
    refused: bool = False  # a check on the device failed, rather than the trainer
    command: list[str] | None = None  # of a dry run
    download: list[str] | None = None  # to run before `command`

    @property
    def ok(self) -> bool:
        if self.kind == "ended":
            return self.record is not None and self.record.outcome == "finished"
        return self.kind not in ("check-failed", "not-started")

    @property
    def metrics(self) -> list[Json]:
        """The lines of metrics.jsonl."""
        return self.status.metrics if self.status else []

    def to_json(self) -> Json:
        """What `train --json` prints."""
        document: Json = FreezeResult(self.report, self.copy).to_json() | {"ok": self.ok}
        if self.kind == "dry-run":
            document |= {"command": self.command, "download": self.download}
        if self.sweep_plan:
            document["sweep_plan"] = asdict(self.sweep_plan) | {"iterations": self.sweep_plan.iterations}
        if self.trial:
            document["trial"] = (self.trial.figures or {}) | {"message": self.trial.message}
        if self.record:
            document["run"] = self.status.to_json() if self.status else as_json(self.record)
            if self.record.sweep:
                document["sweep"] = document["run"]["sweep"]
        return document
