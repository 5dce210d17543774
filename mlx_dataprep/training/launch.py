"""Builds a run from what was checked, claims its folder, and starts it in the background if asked."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mlx_dataprep.errors import OutputError, SourceError
from mlx_dataprep.frozen.inherit import recorded_policies
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.records import FrozenCopy, Json, Manifest
from mlx_dataprep.runs.folder import LOG, RunFolder
from mlx_dataprep.runs.record import Record
from mlx_dataprep.runs.saved_run import lineage
from mlx_dataprep.settings.fields import Role
from mlx_dataprep.settings.hosts import ranks
from mlx_dataprep.settings.merge import Settings, names_with
from mlx_dataprep.settings.options import Options
from mlx_dataprep.storage.atomic import locked, writing
from mlx_dataprep.trainer.job import Job, encode
from mlx_dataprep.training.commands import PYTHON
from mlx_dataprep.version import versions


@dataclass(frozen=True)
class Launch:
    """Everything that a supervising process needs."""

    job: Job
    record: Record
    adapter_path: str  # as the user gave it

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.adapter_path))

    @property
    def settings(self) -> Settings:
        return Settings(self.job.trainer, self.job.options)

    @property
    def needs_reference(self) -> bool:
        return Objective(self.job.objective).needs_reference

    @property
    def remaining(self) -> int:
        """The iterations still to train; in a sweep, those of all candidates."""
        if self.record.sweep and self.record.sweep_iterations and not self.job.resume:
            return max(self.record.sweep_iterations - sum(each.iterations for each in self.record.sweep), 0)
        return self.job.trainer.iters - self.job.start


def build_run(
    settings: Settings, model: ModelFiles, frozen: FrozenCopy, objective: Objective, *, lean: bool = False
) -> Launch:
    """`lean` is whether the plan chose the lean loss."""
    given, options = settings.trainer, settings.options
    trainer = replace(
        given,
        model=str(model.folder),
        data=str(frozen.path.absolute()),
        train=given.trains,
        hf_dataset=None,
        # For a test alone, an empty path means no adapter.
        adapter_path=os.path.abspath(given.adapter_path) if given.adapter_path or given.trains else "",
        resume_adapter_file=given.resume_adapter_file and os.path.abspath(given.resume_adapter_file),
    )
    if objective.is_preference:
        filled = {"objective": objective.name, "beta": objective.beta, "gamma": objective.gamma or options.gamma}
        options = settings.with_values(**filled).options
    shares = options.shared_start and objective.is_exact
    steps = CheaperSteps(lean or options.loss == "lean", shares, shares and objective.is_preference)
    hosts = {"hosts": options.hosts and options.hosts.replace(" ", ""), "hostfile": options.hostfile}
    count, start = ranks(options), trainer.resume_adapter_file if trainer.train else None
    job = Job(
        trainer,
        options,
        frozen.manifest_sha256,
        model.id,
        model.revision,
        objective.name,
        steps,
        ranks=count,
        launcher=[f"--{name}={value}" for name, value in hosts.items() if value and count > 1],
    )
    record = Record(
        frozen_id=frozen.id,
        manifest_sha256=frozen.manifest_sha256,
        model={"id": model.id, "revision": model.revision, "identity": model.identity},
        settings=recorded_settings(Settings(trainer, options)),
        shaping=_shaping(frozen.manifest),
        started_from=lineage(Path(start)) if start else [],
        versions=versions(),
        ranks=job.ranks,
        keep_best=job.keep_best,
        stock=options.stock,
        objective=objective.name if objective.is_preference else "sft",
        loss="lean" if steps.lean else "full",
    )
    return Launch(job, record, given.adapter_path)


def recorded_settings(settings: Settings) -> Json:
    return asdict(settings.trainer) | {"dataprep": asdict(settings.options)}


def _shaping(manifest: Manifest) -> Json:
    """The options that changed a copy's rows. A run on a frozen copy does not have them among its own settings."""
    recorded, defaults = recorded_policies(manifest) | (manifest.get("waivers") or {}), Options()
    values = {name: recorded.get(name) for name in names_with(Role.ROWS)}
    return {name: value for name, value in values.items() if value and value != getattr(defaults, name)}


@contextmanager
def locked_folder(run: Launch) -> Iterator[None]:
    """Keep other runs out of the adapter's folder, and make sure that none has filled it since the check."""
    folder = run.folder
    if not run.job.trainer.train:
        yield
        return
    existed = folder.path.exists()
    try:
        with locked(folder.path / "adapters"):
            _refuse_loss(folder, run.job)
            yield
    finally:
        if not existed:
            with suppress(OSError):
                folder.path.rmdir()


def _refuse_loss(folder: RunFolder, job: Job) -> None:
    if job.overwrite:
        return
    if not folder.has_adapter() and (foreign := folder.foreign_file()):
        raise OutputError(f"The run would replace {foreign}. Use --overwrite or another --adapter-path.")
    ways = "Use --resume, --overwrite or another --adapter-path."
    if not job.options.resume and folder.unfinished_sweep():
        raise OutputError(f"{folder.path} holds an unfinished sweep. {ways}")
    if folder.has_adapter() and not (job.options.resume or job.trainer.resume_adapter_file):
        raise OutputError(f"{folder.path} holds an adapter. {ways}")


def detach(run: Launch, supervisor: str) -> Record:
    """Start the module `supervisor` on the run, in a session of its own. Return once it has written its record."""
    log = run.folder.path / LOG
    with writing(log):
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as stream:
            command = [*PYTHON, "-m", supervisor, encode(run)]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, start_new_session=True
            )
    while True:
        ended = process.poll() is not None
        with suppress(SourceError):  # an earlier run's damaged record is about to be replaced
            if (record := run.folder.latest_record()) and record.pid == process.pid:
                return record
        if ended:
            raise OutputError(f"The background run did not start. The reason is at the end of {log}.")
        time.sleep(0.05)
