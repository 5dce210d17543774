"""Plans a run from what was checked, and sees it through."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec
import psutil

from mlx_dataprep.errors import OutputError, UsageError
from mlx_dataprep.model.files import ModelFiles, fetch_weights
from mlx_dataprep.progress import Progress
from mlx_dataprep.settings.hosts import ranks
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.atomic import locked
from mlx_dataprep.storage.scratch import scratch_folder
from mlx_dataprep.training.commands import child_command
from mlx_dataprep.training.failures import conclude
from mlx_dataprep.training.folder import Record, RunFolder, now
from mlx_dataprep.training.job import Job, Report, read_report
from mlx_dataprep.training.process import Echo, Exit, watch
from mlx_dataprep.training.ranks import fingerprints
from mlx_dataprep.training.resume import resume_point
from mlx_dataprep.version import versions


@dataclass(frozen=True)
class Run:
    """Everything that a supervising process needs, in this one or in the background."""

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


def refuse_conflicts(settings: Settings) -> None:
    options = settings.options
    if options.resume and options.overwrite:
        raise UsageError("--resume keeps the adapter and --overwrite replaces it. Remove one.")
    for name in ("resume", "detach"):
        if settings.value(name) and not settings.trainer.trains:
            raise UsageError(f"--{name} is for training, and only --test was asked for. Remove it, or add --train.")


def plan_run(settings: Settings, model: ModelFiles, frozen: Path, frozen_id: str, manifest_sha256: str) -> Run:
    given, options = settings.trainer, settings.options
    trainer = replace(
        given,
        model=str(model.folder),
        data=str(frozen.absolute()),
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
        manifest_sha256,
        model.id,
        model.revision,
        exact=options.train_on is not None,
        overwrite=options.overwrite or "adapter-exists" in options.allow,
        ranks=count,
        launcher=[f"--{name}={value}" for name, value in hosts.items() if value and count > 1],
    )
    record = Record(
        frozen_id=frozen_id,
        manifest_sha256=manifest_sha256,
        model={"id": model.id, "revision": model.revision},
        settings=asdict(trainer) | {"dataprep": asdict(options)},
        versions=versions(),
        ranks=job.ranks,
    )
    continues = options.resume or given.resume_adapter_file is not None
    return Run(job, record, given.adapter_path, may_reuse=continues or job.overwrite)


def resumed(run: Run, progress: Progress) -> Run:
    start, weights = resume_point(run.folder, run.record, progress)
    trainer = replace(run.job.trainer, resume_adapter_file=str(weights.absolute()))
    record = msgspec.structs.replace(run.record, resumed_from=start, saved_iteration=start)
    return replace(run, job=replace(run.job, trainer=trainer, start=start), record=record)


def with_weights(run: Run, model: ModelFiles) -> Run:
    fetch_weights(model)
    return replace(run, job=replace(run.job, fingerprints=fingerprints(run.job, model)))


@contextmanager
def holding(run: Run) -> Iterator[None]:
    """Keep other runs out of the adapter's folder. One may have filled it since the check."""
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


def execute(job: Job, echo: Echo, *, direct: bool) -> tuple[Report, Exit]:
    with scratch_folder() as scratch:
        job = replace(job, report_file=str(scratch.absolute() / "report.json"))
        ended = watch(child_command(job), echo, direct=direct and not job.launcher)
        return conclude(job, read_report(Path(job.report_file)), ended), ended


def supervise(run: Run, echo: Echo) -> tuple[Record, int | None]:
    """Run the trainer, while `holding` its folder. Returns the record, and the signal that stopped it if any did."""
    folder, keeps = run.folder, run.job.trainer.train
    record = msgspec.structs.replace(
        run.record, started=now(), pid=os.getpid(), pid_started=psutil.Process().create_time()
    )
    if run.job.start:
        folder.rewind(run.job.start, Path(run.job.trainer.resume_adapter_file or ""))
    if keeps:
        folder.begin(record)
    report, ended = execute(run.job, echo, direct=True)
    record.outcome, record.message, record.ended = report.outcome, report.message, now()
    record.peak_bytes, record.test_loss = report.peak_bytes, report.test_loss
    if keeps:
        record.saved_iteration = report.saved_iteration or record.saved_iteration
        record.best = folder.best(record.saved_iteration)
        folder.end(record)
    return record, ended.interrupt
