"""Finds, from an adapter's folder, the run's settings, its frozen copy and the adapters that it started from."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlx_dataprep.errors import ModelError, SourceError
from mlx_dataprep.frozen.manifest import MANIFEST, BadManifest, parse, read_small
from mlx_dataprep.frozen.verify import Verification, verify
from mlx_dataprep.frozen.writer import DEFAULT_HOME
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.adapter_files import ADAPTER, ADAPTER_CONFIG
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Json
from mlx_dataprep.runs.folder import RunFolder
from mlx_dataprep.runs.record import Record, StartingAdapter
from mlx_dataprep.settings.fields import Role
from mlx_dataprep.settings.merge import Settings, load_settings, names_with
from mlx_dataprep.settings.options import Options
from mlx_dataprep.storage.hashing import file_sha256

# Besides the settings that make tokens and shape rows, these decide which rows of other data the run would have read.
_ROW_FILTERS = ("drop", "near_duplicates", "max_line_bytes")


@dataclass(frozen=True)
class SavedRun:
    """The run that made an adapter."""

    folder: RunFolder
    record: Record | None  # None for an adapter of plain mlx_lm.lora
    stored: Json  # its settings and options by name, from the record or else from adapter_config.json

    @classmethod
    def of(cls, folder: RunFolder, record: Record) -> "SavedRun":
        return cls(folder, record, record.settings["dataprep"] | record.settings | record.shaping)

    @property
    def is_supervised(self) -> bool:
        return not self.record or self.record.objective == "sft"

    def row_settings(self, given: Settings) -> Settings:
        """How the run read its rows, under the flags of `given`. Running a model's own code is never inherited."""
        inherited = {name: self.stored.get(name) for name in (*names_with(Role.TOKENS | Role.ROWS), *_ROW_FILTERS)}
        for name in names_with(Role.ROWS):
            if inherited[name] == getattr(Options(), name):  # stated, it would contradict a copy made with another
                inherited[name] = None
        flags = {name: given.value(name) for name in given.flags}
        for name in ("fix", "drop"):
            flags[name] = (*(inherited[name] or ()), *flags.get(name, ()))
        return load_settings(inherited | flags | {"data": None})

    def places(self, path: object) -> Iterator[Path]:
        """Where a path that the run recorded may be now: where it was, or in the same place beside the adapter."""
        if isinstance(path, str):
            yield _shortened(path)
            here, was_at = os.path.abspath(self.folder.path), self.stored.get("adapter_path")
            if isinstance(was_at, str) and was_at:
                yield _shortened(os.path.join(here, os.path.relpath(path, was_at)))
            yield _shortened(Path(here).parent / Path(path).name)

    def find_copy(self, progress: Progress, named: str | None = None) -> Verification | None:
        """The frozen copy that the run trained on, looked for at `named` first. It is damaged only if all are."""
        return self._find(self.record.frozen_id, self.stored.get("data"), progress, named) if self.record else None

    def find_copy_of(self, adapter: StartingAdapter, progress: Progress) -> Verification | None:
        """The frozen copy that one of `started_from` was trained on."""
        return self._find(adapter.frozen_id, adapter.data, progress) if adapter.frozen_id else None

    def _find(self, wanted: str, was_at: object, progress: Progress, named: str | None = None) -> Verification | None:
        homes = (DEFAULT_HOME, self.folder.path.absolute().parent / DEFAULT_HOME)
        places = [*([Path(named)] if named else []), *self.places(was_at)]
        damaged = None
        for path in [*places, *(path for home in homes for path in sorted(home.glob(f"{wanted}*")))]:
            with suppress(BadManifest, OSError):
                if parse(read_small(path / MANIFEST))["id"] == wanted:
                    progress.start(f"Verifying {path}")
                    if (found := verify(path)).ok:
                        return found
                    damaged = damaged or found
        return damaged

    @property
    def started_from(self) -> list[StartingAdapter]:
        """The adapters whose training is in this one, the latest first."""
        if self.record and self.record.started_from:
            return self.record.started_from
        file = self.stored.get("resume_adapter_file")  # all that older records and plain mlx_lm.lora keep
        if not isinstance(file, str):
            return []
        found = next((path for path in self.places(file) if path.is_file()), None)
        is_own = found and found.parent.samefile(self.folder.path)  # the record beside it is then this run's
        return lineage(found) if found and not is_own else [StartingAdapter(file)]

    def starting_weights(self) -> Path | None:
        """The file of --resume-adapter-file, which is a preference run's reference. None if it was the base model."""
        if not (adapters := self.started_from):
            return None
        first, set_aside = adapters[0], sorted(self.folder.path.glob("earlier-*/*.safetensors"))
        own_copy = self.folder.reference_files(self.record)[:1] if self.record else ()
        for path in (*own_copy, *self.places(first.file), *set_aside):
            if path.is_file() and file_sha256(path) == first.sha256:
                return path
        raise SourceError(f"The weights that the run started from are no longer at {first.file}. Put them back there.")


def lineage(weights: Path) -> list[StartingAdapter]:
    """What a run that starts from the file `weights` builds on: that adapter, and those before it."""
    own = StartingAdapter(os.path.abspath(weights), file_sha256(weights))
    with suppress(SourceError, OSError):
        if record := RunFolder(weights.parent).adapter_record():
            own.frozen_id, own.data = record.frozen_id, record.trainer.data
            unrecorded = record.trainer.resume_adapter_file
            return [own, *(record.started_from or ([StartingAdapter(unrecorded)] if unrecorded else []))]
    return [own]


def open_run(path: Path) -> SavedRun:
    if not path.is_dir():
        raise SourceError(f"There is no folder {path}. Name the --adapter-path of a run.")
    folder = RunFolder(path)
    for name in (ADAPTER, ADAPTER_CONFIG):
        if not (path / name).is_file():
            raise SourceError(f"{path} has no {name}. {_how_to_get_weights(folder)}")
    if record := folder.adapter_record():
        if record.ended is None:
            folder.refresh(record)
        return SavedRun.of(folder, record)
    try:
        return SavedRun(folder, None, ModelFiles(str(path), None, path).read_json(ADAPTER_CONFIG))
    except ModelError:
        raise SourceError(f"{path / ADAPTER_CONFIG} is damaged. Copy the adapter's folder again.") from None


def _how_to_get_weights(folder: RunFolder) -> str:
    record = folder.current_record() if folder.latest_record() else None
    status = folder.command("status")
    if record is None or record.outcome == "finished":
        return "Name the --adapter-path of a run that has saved its weights."
    if record.outcome == "running":
        return f"Its {'sweep' if record.sweep else 'run'} is still going. See how far it has come: {status}"
    if folder.unfinished_sweep() and record.outcome == "interrupted":
        return f"Its sweep was interrupted. Continue it with --resume; this prints the command: {status}"
    return f"Its run stopped before it saved any weights. See why, and what to do: {status}"


def _shortened(path: str | Path) -> Path:
    """The path relative to the working folder, if it is inside it."""
    whole = Path(os.path.abspath(path))
    return whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole
