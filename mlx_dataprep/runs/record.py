"""`run.json`: what a run was given and how it ended. It holds no training data."""

import json
from contextlib import suppress
from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict, TypeVar

import msgspec

from mlx_dataprep.errors import SourceError, first_line
from mlx_dataprep.records import Json
from mlx_dataprep.runs.state import Best
from mlx_dataprep.settings.options import Options
from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.storage.atomic import atomic_file

Outcome = Literal["running", "finished", "non-finite", "failed", "interrupted"]
Declared = TypeVar("Declared", Trainer, Options)

SCHEMA = 1
RECORD = "run.json"


class BaseModelRecord(TypedDict):
    id: str  # the Hub name, or the folder as the user gave it
    revision: str | None  # the commit; None for a local folder
    identity: NotRequired[str | None]  # see `ModelFiles.identity`; the first records lack it


class StartingAdapter(msgspec.Struct):
    """Weights that a run started from. Their data is unknown if no record lay beside them."""

    file: str
    sha256: str | None = None
    frozen_id: str | None = None
    data: str | None = None  # where that frozen copy was


class Fit(msgspec.Struct):
    """The settings that --fit changed, before and after."""

    given: Json
    chosen: Json


class Round(msgspec.Struct):
    """A candidate's validation at the end of one of a sweep's rounds."""

    iteration: int
    val_loss: float
    reward_accuracy: float | None = None


class Candidate(msgspec.Struct):
    """One combination of a sweep's values, as far as it was trained."""

    settings: Json
    outcome: Literal["running", "won", "beaten", "non-finite", "out-of-memory"] = "running"
    iterations: int = 0
    val_loss: float | None = None  # that of its last round; None before the first, and once it has failed
    rounds: list[Round] = []
    curve: list[tuple[int, float]] = []  # a sample of its training losses, by iteration
    stopped_early: bool = False

    @property
    def has_failed(self) -> bool:
        return self.outcome in ("non-finite", "out-of-memory")


class _RequiredSettings(msgspec.Struct, kw_only=True):
    model: str
    data: str | None = None
    iters: int
    trust_remote_code: bool
    lora_parameters: dict[str, Any]
    dataprep: dict[str, Any]


class Record(msgspec.Struct, kw_only=True):
    schema: int = SCHEMA
    outcome: Outcome = "running"
    message: str = ""
    started: str = ""
    ended: str | None = None
    frozen_id: str
    manifest_sha256: str
    model: BaseModelRecord
    settings: dict[str, Any]  # as in a recipe; `trainer` and `options` give them typed
    shaping: dict[str, Any] = {}  # the options that changed the frozen copy's rows, perhaps in an earlier `freeze`
    started_from: list[StartingAdapter] = []  # that of --resume-adapter-file, then the one that it started from...
    versions: dict[str, str | None] = {}
    ranks: int = 1
    resumed_from: int | None = None
    saved_iteration: int | None = None  # the iteration that adapters.safetensors holds
    last_iteration: int | None = None  # that of the newest weights, from which --resume continues
    best: Best | None = None
    keep_best: bool = False  # adapters.safetensors holds `best`, once there is one
    stopped_early: bool = False
    stock: bool = False  # the unmodified mlx_lm.lora ran
    objective: str = "sft"
    loss: Literal["lean", "full"] = "full"
    shared_start: bool = False  # whether the tokens that a batch's rows share ran once
    shared_prompt: bool = False  # whether a prompt ran once for both of its answers
    recurrence: str | None = None  # kernel, chunks or token-by-token, if gated-delta layers were compared
    fit: Fit | None = None
    peak_bytes: int | None = None  # of MLX's arrays
    process_peak_bytes: int | None = None  # of the trainer's whole process, with its compiled steps
    test_loss: float | None = None
    trial: dict[str, int | float] | None = None
    sweep: list[Candidate] | None = None
    sweep_iterations: int | None = None  # as planned, of all candidates together
    pid: int | None = None
    pid_started: float | None = None

    @property
    def trainer(self) -> Trainer:
        return _declared(Trainer, self.settings)

    @property
    def options(self) -> Options:
        return _declared(Options, self.settings["dataprep"])

    @property
    def template_arguments(self) -> Json:
        return self.options.template_arguments

    @property
    def winner(self) -> Candidate | None:
        return next((each for each in self.sweep or () if each.outcome == "won"), None)

    def value(self, name: str) -> Any:
        """Any setting by its name. One that is newer than the record has its default."""
        return getattr(self.options if hasattr(Options, name) else self.trainer, name)

    def is_alive(self) -> bool:
        """Whether the supervising process still runs. Process ids are reused, so its start time must match too."""
        import psutil

        with suppress(psutil.Error, ValueError, OverflowError):
            if self.pid and self.pid_started:
                process = psutil.Process(self.pid)
                return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - self.pid_started) < 5
        return False


def _declared(kind: type[Declared], stored: Json) -> Declared:
    """Stored settings as their dataclass. JSON has made lists of its tuples."""
    values: Json = {}
    for declared in fields(kind):
        if (value := stored.get(declared.name)) is not None:
            values[declared.name] = tuple(value) if declared.default == () else value
    return kind(**values)


def as_json(record: Record) -> Json:
    """The record as JSON values. An infinite setting becomes text."""
    return json.loads(json.dumps(msgspec.to_builtins(record)), parse_constant=str)


def write_record(path: Path, record: Record) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(as_json(record), indent=2) + "\n")


def read_record(path: Path) -> Record | None:
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and content.get("schema", SCHEMA) > SCHEMA:
            raise SourceError(f"{path} was written by a newer mlx-dataprep. Upgrade this one.")
        record = msgspec.convert(content, Record)
        msgspec.convert(record.settings, _RequiredSettings)
        _declared(Options, record.settings["dataprep"])
        times = [record.started, record.ended or record.started]
        msgspec.convert(times, list[Annotated[datetime, msgspec.Meta(tz=True)]])
        return record
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise SourceError(f"{path} is no record of a run: {first_line(error)}. Restore it, or train afresh.") from None
