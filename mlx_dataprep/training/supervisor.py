"""Runs a job's trainer to its end, and keeps the run's record."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import psutil

from mlx_dataprep.errors import first_line
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.runs.folder import now
from mlx_dataprep.runs.record import Record
from mlx_dataprep.storage.atomic import atomic_file
from mlx_dataprep.storage.scratch import scratch_folder
from mlx_dataprep.trainer.job import Job, TrainerReport, read_report
from mlx_dataprep.training.commands import child_command
from mlx_dataprep.training.failures import conclude
from mlx_dataprep.training.launch import Launch
from mlx_dataprep.training.process import Echo, Exit, watch, without_colour
from mlx_dataprep.training.ssh import NO_PROMPTS


@dataclass(frozen=True)
class Listener:
    """Where a run reports while it goes."""

    progress: Progress = SILENT
    echo: Echo | None = None  # takes the trainer's output; without it, `progress` counts the trainer's work
    terminal: bool = False  # whether `echo` leads to a terminal


class Ended(NamedTuple):
    record: Record
    report: TrainerReport
    interrupt: int | None = None  # the signal that stopped the run


def execute(
    job: Job, listener: Listener, on_report: Callable[[TrainerReport], None] = lambda _: None
) -> tuple[TrainerReport, Exit]:
    """Run a job's trainer to its end. `on_report` sees its report a few times a second."""
    echo, terminal = listener.echo or (lambda _: None), listener.terminal
    counter = _Counter(SILENT if listener.echo else listener.progress)
    with scratch_folder() as scratch:
        file = scratch.absolute() / "report.json"
        job = replace(job, report_file=str(file), terminal=terminal)

        def tick() -> None:
            report = read_report(file)
            counter.follow(report)
            on_report(report)

        ended = watch(
            child_command(job),
            echo if terminal else without_colour(echo),
            direct=terminal and not job.launcher,
            env=NO_PROMPTS if job.launcher else None,
            tick=tick,
        )
        if terminal:
            echo(b"\r\x1b[K")  # the trainer's last bar
        return conclude(job, read_report(file), ended), ended


class _Counter:
    """Passes the progress in the trainer's reports on."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._label, self._done = progress, "", 0

    def follow(self, report: TrainerReport) -> None:
        if not report.progress:
            return
        label, done, total, unit = report.progress
        if label != self._label or done < self._done:
            self._label, self._done = label, 0
            self._progress.count(label, total, unit)
        if done > self._done:
            self._progress.advance(done - self._done)
            self._done = done


def supervise(run: Launch, listener: Listener) -> Ended:
    """Run the trainer and keep its record. The caller holds `locked_folder`."""
    with recording(run) as record:

        def note_steps(report: TrainerReport) -> None:
            before = msgspec.structs.astuple(record)
            if steps := report.steps:
                record.loss, record.recurrence = "lean" if steps.lean else "full", report.recurrence
                record.shared_start, record.shared_prompt = steps.shared_start, steps.shared_prompt
            if run.job.trainer.train and msgspec.structs.astuple(record) != before:
                run.folder.update(record)

        report, ended = execute(with_reference(run), listener, note_steps)
        record.outcome, record.message, record.stopped_early = report.outcome, report.message, report.stopped_early
        record.peak_bytes, record.process_peak_bytes = report.peak_bytes, report.process_peak_bytes
        record.test_loss = report.test_loss
    return Ended(record, report, ended.interrupt)


def with_reference(run: Launch) -> Job:
    """The job, with a place for its reference's figures. A copy of the starting adapter is kept for `eval`."""
    job = run.job
    if job.reference_file or not run.needs_reference:
        return job
    weights, log_probs = run.folder.reference_files(run.record)
    if job.trainer.resume_adapter_file and not weights.exists():
        with atomic_file(weights) as draft:
            shutil.copyfile(job.trainer.resume_adapter_file, draft)
    return replace(job, reference_file=str(log_probs.absolute()))


def claimed(record: Record) -> Record:
    """The record of a run that this process starts now."""
    process = psutil.Process()
    return msgspec.structs.replace(record, started=now(), pid=os.getpid(), pid_started=process.create_time())


@contextmanager
def recording(run: Launch) -> Iterator[Record]:
    """Write the run's record now, and again when the block ends. A test alone writes none."""
    folder, record, trains = run.folder, claimed(run.record), run.job.trainer.train
    if trains:
        if not run.job.options.resume:
            folder.delete_candidates()
        folder.begin(record)
    try:
        yield record
    except KeyboardInterrupt:
        record.outcome, record.message = "interrupted", "Stopped by SIGINT."
        raise
    except Exception as error:
        record.outcome, record.message = "failed", first_line(error)
        raise
    finally:
        record.ended = now()
        if trains:
            folder.refresh(record)
            folder.end(record)
