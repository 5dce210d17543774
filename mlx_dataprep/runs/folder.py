"""The adapter's folder: weights, checkpoints, the resume state, `run.json` and `metrics.jsonl`."""

import json
import math
import re
import shlex
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import NamedTuple

from mlx_dataprep.errors import SourceError, program
from mlx_dataprep.preflight.adapter_files import ADAPTER, ADAPTER_CONFIG, checkpoints, has_adapter
from mlx_dataprep.records import Json
from mlx_dataprep.runs.record import RECORD, SCHEMA, Record, read_record, write_record
from mlx_dataprep.runs.state import Best, State, read_state
from mlx_dataprep.storage.atomic import atomic_file, remove, writing
from mlx_dataprep.storage.hashing import file_sha256, json_sha256

METRICS = "metrics.jsonl"
LOG = "train.log"
_PENDING = "next."
_CANDIDATES = "sweep-candidates"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def checkpoint_name(iteration: int) -> str:
    return f"{iteration:07d}_{ADAPTER}"


class SavedState(NamedTuple):
    """A resume state, with its file and the weights that it belongs to."""

    state: State
    path: Path
    weights: Path


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes the files of an adapter's folder.

    A run that replaces an adapter keeps its records as `next.*` until it has sound weights of its own. Until then the
    old adapter and its records stay intact, even if the new run fails.
    """

    path: Path

    @property
    def replacing(self) -> bool:
        return self.pending_record.exists()

    @property
    def pending_record(self) -> Path:
        return self.path / (_PENDING + RECORD)

    def _latest(self, name: str) -> Path:
        return self.path / (_PENDING + name if self.replacing else name)

    def command(self, name: str, *flags: str) -> str:
        """The shell line that runs one of our commands on this folder."""
        word = self.path.absolute() if str(self.path).startswith("-") else self.path
        return shlex.join([program("mlx-dataprep"), name, str(word), *flags])

    def checkpoints(self) -> dict[int, Path]:
        return checkpoints(self.path)

    def has_adapter(self) -> bool:
        return has_adapter(self.path)

    def candidate(self, number: int) -> "RunFolder":
        """The folder of a sweep's candidate, counted from 1. It lasts until the sweep has a winner."""
        return RunFolder(self.path / _CANDIDATES / str(number))

    def unfinished_sweep(self) -> Record | None:
        """The record of a sweep that --resume can continue."""
        record = self.latest_record() if (self.path / _CANDIDATES).is_dir() else None
        return record if record and record.sweep and record.outcome != "finished" else None

    def delete_candidates(self) -> None:
        remove(self.path / _CANDIDATES)

    def reference_files(self, record: Record) -> tuple[Path, Path]:
        """A preference run's copy of the adapter that it started from, and its reference's log-probabilities.

        Their names follow from their content, so a run never reads those of another.
        """
        start = record.started_from[0].sha256 if record.started_from else None
        key = json_sha256([start, record.manifest_sha256, record.model.get("identity")])
        return self.path / f"reference-{str(start)[:12]}.safetensors", self.path / f"reference-{key[:12]}.npz"

    def state_path(self, iteration: int) -> Path:
        return self.path / f"resume-{iteration:07d}.state"

    def _states(self) -> dict[int, Path]:
        names = (re.fullmatch(r"resume-([0-9]{7,})\.state", path.name) for path in self.path.glob("resume-*.state"))
        return dict(sorted((int(name[1]), self.path / name[0]) for name in names if name))

    def delete_states(self, where: Callable[[int], bool]) -> None:
        for iteration, path in self._states().items():
            if where(iteration):
                path.unlink(missing_ok=True)

    def saved_state(self) -> SavedState | None:
        """The newest resume state whose weights are here, unchanged."""
        for iteration, path in reversed(self._states().items()):
            state = read_state(path)
            for weights in (self.path / checkpoint_name(iteration), self.path / ADAPTER):
                with suppress(OSError):
                    if state and state.iteration == iteration and file_sha256(weights) == state.weights_sha256:
                        return SavedState(state, path, weights)
        return None

    def foreign_file(self) -> Path | None:
        """A file that has the name of one of ours, and that no run wrote."""
        try:
            return self.path / METRICS if self.adapter_record() is None and (self.path / METRICS).exists() else None
        except SourceError:
            return self.path / RECORD

    def begin(self, record: Record) -> None:
        """Write a new run's record. A resumed run keeps the metrics of the iterations that it builds on."""
        start = record.resumed_from
        for name in (RECORD, METRICS):
            (self.path / (_PENDING + name)).unlink(missing_ok=True)
        prefix = _PENDING if start is None and self.has_adapter() else ""
        if not prefix:
            self.delete_states(lambda iteration: iteration > (start or 0))
        kept = [] if start is None else [line for line in self.metrics() if line["iteration"] <= start]
        with atomic_file(self.path / (prefix + METRICS)) as draft:
            draft.write_text("".join(json.dumps(line) + "\n" for line in kept))
        write_record(self.path / (prefix + RECORD), record)

    def rewind(self, iteration: int, weights: Path, best: Best | None) -> None:
        """Make the weights that a resume starts from both a checkpoint and the adapter, but keep an older best."""
        other = checkpoint_name(iteration) if weights.name == ADAPTER else ADAPTER
        if best and (best.iteration != iteration or weights.name == ADAPTER):
            return
        with atomic_file(self.path / other) as draft:
            shutil.copyfile(weights, draft)

    def take_over(self, *, delete: bool) -> Path | None:
        """Delete the earlier adapter, or move it into a folder of its own and return that."""
        if not self.replacing:
            return None
        aside = next(path for number in count(1) if not (path := self.path / f"earlier-{number}").exists())
        for path in (
            *self.checkpoints().values(),
            *self._states().values(),
            *(self.path / name for name in (ADAPTER, ADAPTER_CONFIG, METRICS, RECORD)),
        ):
            if delete:
                path.unlink(missing_ok=True)
            elif path.exists():
                aside.mkdir(exist_ok=True)
                path.replace(aside / path.name)
        for name in (METRICS, RECORD):
            (self.path / (_PENDING + name)).replace(self.path / name)
        return aside if aside.exists() else None

    def end(self, record: Record) -> None:
        """Write the final record. Delete the drafts of a killed trainer, and the reference of a replaced run."""
        for draft in (*self.path.glob(f".*{ADAPTER}.*"), *self.path.glob(".resume-*.state.*")):
            draft.unlink(missing_ok=True)
        if not self.replacing:
            for path in set(self.path.glob(f"reference-{'[0-9a-f]' * 12}.*")) - set(self.reference_files(record)):
                path.unlink()
        self.update(record)

    def update(self, record: Record) -> None:
        write_record(self._latest(RECORD), record)

    def latest_record(self) -> Record | None:
        return read_record(self._latest(RECORD))

    def current_record(self) -> Record:
        """The latest record, brought up to date if its run is still going or was killed."""
        record = self.latest_record()
        if record and record.outcome == "running" and not record.is_alive():
            record = self.latest_record()  # it may have ended properly just now
            if record and record.outcome == "running":
                record.outcome = "interrupted"
                record.message = "Its process is gone: it was killed, or the machine restarted."
        if record is None:
            raise SourceError(f"{self.path} has no {RECORD}. Name the --adapter-path of a run of mlx-dataprep train.")
        if record.ended is None:
            self.refresh(record)
        return record

    def refresh(self, record: Record) -> None:
        """Set the record's saved iterations and best weights from the files that are here."""
        if self.replacing:
            return
        saved = self.saved_state()
        last = saved.state.iteration if saved else max([record.last_iteration or 0, *self.checkpoints()])
        record.last_iteration = max(last, record.saved_iteration or 0) or None
        if not record.keep_best:
            record.saved_iteration = record.last_iteration
            record.best = self._best_checkpoint(record.saved_iteration)
            return
        if saved:
            record.best = saved.state.selection.best or record.best
        elif (self.path / ADAPTER).exists():
            record.best = self._best_validation(record)
        record.saved_iteration = record.best.iteration if record.best else record.last_iteration

    def adapter_record(self) -> Record | None:
        """The record of the run whose weights are here."""
        return read_record(self.path / RECORD)

    def add_metrics(self, values: Json) -> None:
        """Append a line to the metrics. JSON has no NaN or infinity, so they become null."""
        line = {name: value if math.isfinite(value) else None for name, value in values.items()}
        path = self._latest(METRICS)
        with writing(path), path.open("a") as stream:
            stream.write(json.dumps({"schema": SCHEMA, "time": now()} | line) + "\n")

    def metrics(self) -> list[Json]:
        """The lines of the metrics, skipping any that a crash cut short."""
        lines = []
        with suppress(FileNotFoundError), self._latest(METRICS).open("rb") as stream:
            for text in stream:
                with suppress(ValueError):
                    line = json.loads(text)
                    if isinstance(line, dict) and isinstance(line.get("iteration"), int):
                        lines.append(line)
        return lines

    def _best_validation(self, record: Record) -> Best | None:
        """What --keep-best has kept, going by the metrics. It stands in for a resume state that is lost."""
        first = record.resumed_from or 1
        candidates = [Best(ADAPTER, *each) for each in losses(self.metrics(), "val_loss") if each[0] >= first]
        return min(filter(None, [record.best, *candidates]), key=lambda candidate: candidate.val_loss, default=None)

    def _best_checkpoint(self, saved_iteration: int | None) -> Best | None:
        """The checkpoint with the lowest validation loss.

        The trainer validates just before a step and saves just after it, so the two are one iteration apart.
        """
        files = {iteration: path.name for iteration, path in self.checkpoints().items()}
        if saved_iteration:
            files = {saved_iteration: ADAPTER} | files
        candidates = {
            iteration: Best(files[iteration], iteration, loss)
            for measured, loss in losses(self.metrics(), "val_loss")
            if measured and (iteration := measured if measured in files else measured + 1) in files
        }
        return min(candidates.values(), key=lambda candidate: candidate.val_loss, default=None)


def losses(metrics: list[Json], name: str) -> list[tuple[int, float]]:
    """The finite values of the loss `name`, each with its iteration."""
    return [(line["iteration"], line[name]) for line in metrics if isinstance(line.get(name), int | float)]
