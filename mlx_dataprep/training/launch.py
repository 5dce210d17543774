"""Builds a run from what was checked, and supervises its trainer, in this process or in the background."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from mlx_dataprep.errors import OutputError, SourceError
from mlx_dataprep.frozen.inherit import recorded_policies
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.records import FrozenCopy, Json
from mlx_dataprep.runs.folder import LOG, Record, RunFolder, now
from mlx_dataprep.settings.hosts import ranks
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.options import Options
from mlx_dataprep.storage.atomic import locked, writing
from mlx_dataprep.storage.scratch import scratch_folder
from mlx_dataprep.trainer.job import Job, TrainerReport, encode, read_report
from mlx_dataprep.training.commands import PYTHON, child_command
from mlx_dataprep.training.failures import conclude
from mlx_dataprep.training.process import Echo, Exit, watch, without_colour
from mlx_dataprep.training.resume import ResumePoint
from mlx_dataprep.training.ssh import NO_PROMPTS
from mlx_dataprep.version import versions

_SHAPING = ("system", "remove", "fix", "overflow", "turns", "tool_arguments")


@dataclass(frozen=True)
class Launch:
    """Everything that a supervising process needs."""

    job: Job
    record: Record
    adapter_path: str  # as the user gave it
    may_reuse: bool  # whether the folder may hold an adapter already

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.adapter_path))

    @property
    def remaining(self) -> int:
        return self.job.trainer.iters - self.job.start


class Ended(NamedTuple):
    record: Record
    interrupt: int | None  # the signal that stopped the run
    refused: bool  # see `TrainerReport.refused`


def build_run(settings: Settings, model: ModelFiles, frozen: FrozenCopy, *, lean: bool = False) -> Launch:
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
    hosts = {"hosts": options.hosts and options.hosts.replace(" ", ""), "hostfile": options.hostfile}
    count = ranks(options)
    job = Job(
        trainer,
        frozen.manifest_sha256,
        model.id,
        model.revision,
        exact=options.train_on is not None,
        loss=options.loss if lean or options.loss == "lean" else "full",
        batch_tokens=options.batch_tokens,
        grad_clip=options.grad_clip,
        keep_best=given.trains and (options.keep_best or options.early_stop is not None),
        early_stop=options.early_stop,
        overwrite=options.overwrite or "adapter-exists" in options.allow,
        ranks=count,
        launcher=[f"--{name}={value}" for name, value in hosts.items() if value and count > 1],
    )
    record = Record(
        frozen_id=frozen.id,
        manifest_sha256=frozen.manifest_sha256,
        model={"id": model.id, "revision": model.revision, "identity": model.identity},
        settings=asdict(trainer) | {"dataprep": asdict(options)},
        shaping=_shaping(frozen.manifest),
        versions=versions(),
        ranks=job.ranks,
        keep_best=job.keep_best,
        loss="full" if job.loss == "full" else "lean",
    )
    continues = options.resume or given.resume_adapter_file is not None
    return Launch(job, record, given.adapter_path, may_reuse=continues or job.overwrite)


def _shaping(manifest: Json) -> Json:
    """The options that changed a copy's rows. A run on a frozen copy does not have them among its own settings."""
    recorded, defaults = recorded_policies(manifest) | (manifest.get("waivers") or {}), Options()
    return {name: value for name in _SHAPING if (value := recorded.get(name)) and value != getattr(defaults, name)}


def resumed(run: Launch, point: ResumePoint) -> Launch:
    """The run, continuing from `point`."""
    start, best = point.iteration, point.selection.best
    job = replace(
        run.job,
        trainer=replace(run.job.trainer, resume_adapter_file=str(point.weights.absolute())),
        start=start,
        state_file=str(point.state_file.absolute()) if point.state_file else None,
        selection=point.selection,
    )
    saved = best.iteration if best else start
    record = msgspec.structs.replace(
        run.record, resumed_from=start, saved_iteration=saved, last_iteration=start, best=best
    )
    return replace(run, job=job, record=record)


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
            if folder.has_adapter() and not run.may_reuse:
                raise OutputError(
                    f"{folder.path} holds an adapter. Use --resume, --overwrite or another --adapter-path."
                )
            if not (folder.has_adapter() or run.job.overwrite) and (foreign := folder.foreign_file()):
                raise OutputError(f"The run would replace {foreign}. Use --overwrite or another --adapter-path.")
            yield
    finally:
        if not existed:
            with suppress(OSError):
                folder.path.rmdir()


def execute(job: Job, echo: Echo, *, terminal: bool = False) -> tuple[TrainerReport, Exit]:
    """Run a job's trainer to its end. With `terminal` it may use colours, and draw on our stderr."""
    with scratch_folder() as scratch:
        job = replace(job, report_file=str(scratch.absolute() / "report.json"), terminal=terminal)
        ended = watch(
            child_command(job),
            echo if terminal else without_colour(echo),
            direct=terminal and not job.launcher,
            env=NO_PROMPTS if job.launcher else None,
        )
        return conclude(job, read_report(Path(job.report_file)), ended), ended


def supervise(run: Launch, echo: Echo, *, terminal: bool = False) -> Ended:
    """Run the trainer and keep its record. The caller holds `locked_folder`."""
    folder, trains = run.folder, run.job.trainer.train
    record = msgspec.structs.replace(
        run.record, started=now(), pid=os.getpid(), pid_started=psutil.Process().create_time()
    )
    if trains:
        folder.begin(record)
    report, ended = execute(run.job, echo, terminal=terminal)
    record.outcome, record.message, record.ended = report.outcome, report.message, now()
    record.peak_bytes, record.test_loss = report.peak_bytes, report.test_loss
    record.stopped_early, record.loss = report.stopped_early, report.loss or record.loss
    if trains:
        folder.refresh(record)
        folder.end(record)
    return Ended(record, ended.interrupt, report.refused)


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
