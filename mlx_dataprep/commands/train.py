"""The `train` job: check, freeze, try out, and run the trainer."""

import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.inputs import Data, ResolvedData, data_of
from mlx_dataprep.commands.check import AnyPath, DamagedCopy, DataArgument, check_data, resolve_data
from mlx_dataprep.commands.train_inputs import Prepared, prepare, training_settings
from mlx_dataprep.commands.train_result import TrainResult
from mlx_dataprep.errors import UsageError
from mlx_dataprep.findings import plural
from mlx_dataprep.model.files import fetch_weights
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.preflight.fit import fitted_text
from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.progress import Progress, ProgressCallback, reporting_to
from mlx_dataprep.runs.status import RunStatus, run_status
from mlx_dataprep.settings.merge import Settings, load_settings
from mlx_dataprep.trainer.job import TrainerReport, decode
from mlx_dataprep.trainer.ranks import fingerprints
from mlx_dataprep.training.commands import download_command, equivalent_command
from mlx_dataprep.training.launch import Launch, detach, locked_folder
from mlx_dataprep.training.resume import resume_run, rewind
from mlx_dataprep.training.ssh import login_failure
from mlx_dataprep.training.stock import run_stock
from mlx_dataprep.training.supervisor import Ended, Listener, supervise
from mlx_dataprep.training.sweep import run_sweep
from mlx_dataprep.training.trial import Trial, run_trial, wants_trial

# A detached run writes the command line's output to its log, so that is the program which supervises it.
_BACKGROUND = "mlx_dataprep.cli.train"


@dataclass(frozen=True)
class TrainListener(Listener):
    """Also hears of the stages before the launch."""

    on_checked: Callable[[ResolvedData, Checked], None] = lambda *_: None  # while the rows can still be read
    on_frozen: Callable[[Prepared], None] = lambda _: None


def train(
    data: DataArgument = None,
    *,
    config: AnyPath | None = None,
    progress: ProgressCallback | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> TrainResult:
    """Check, freeze and train. A failed check or run is a result that is not `ok`; a DataprepError could not run.

    Ctrl-C ends the trainer, records the run as interrupted, and then raises KeyboardInterrupt.
    """
    listener = TrainListener(reporting_to(progress))
    result = train_on(data_of(data), load_settings(settings, config), listener, dry_run=dry_run)
    if result.interrupt == signal.SIGINT:
        raise KeyboardInterrupt
    if result.interrupt:
        signal.raise_signal(result.interrupt)  # it was held back until the trainer had gone
    return result


def train_on(data: Data, settings: Settings, listener: TrainListener, *, dry_run: bool = False) -> TrainResult:
    """The whole job, for the command line and the library alike."""
    settings = training_settings(settings, listener.progress)
    try:
        resolved = resolve_data(data, settings, listener.progress, needs_model="train")
        with check_data(resolved, training=True, launching=not dry_run) as checked:
            listener.on_checked(resolved, checked)
            if not checked.report.ok:
                return TrainResult("check-failed", checked.report)
            prepared = prepare(resolved, checked)
    except DamagedCopy as error:
        return TrainResult("check-failed", error.report)
    listener.on_frozen(prepared)
    return commands_for(prepared, listener.progress) if dry_run else launch(prepared, listener)


def commands_for(prepared: Prepared, progress: Progress) -> TrainResult:
    """--dry-run: the commands that would do the same training."""
    run = prepared.build()
    if run.job.options.resume:
        resume_run(run, progress)
    return prepared.result("dry-run", command=equivalent_command(run.job), download=download_command(prepared.model))


def launch(prepared: Prepared, listener: Listener) -> TrainResult:
    """Resume, download, run the trial and train."""
    progress, run = listener.progress, prepared.build()
    options = run.job.options
    if run.job.ranks == 1 and (options.hosts or options.hostfile):
        progress.note("Only one host is named, and the first host is always this machine, so the run stays here.")
    with locked_folder(run):
        if options.resume:
            run = _resume(run, progress)
            if message := _why_nothing_is_left(run):
                return prepared.result("nothing-left", message=message)
        if failure := login_failure(options):
            run.record.outcome, run.record.message = "failed", failure
            return prepared.result("not-started", record=run.record, message=failure)
        fetch_weights(prepared.model, progress)
        run = replace(run, job=replace(run.job, fingerprints=fingerprints(run.job, prepared.model)))
        if run.job.trainer.train and wants_trial(options):
            run, trial = _try_out(run, prepared, listener)
            _refuse_unknown_trainer(trial.report)
            if trial.interrupt or not (trial.fits or (trial.figures and "out-of-memory" in options.allow)):
                refused = trial.report.cause == "setting" or trial.figures is not None
                stopped = {"trial": trial, "message": trial.message, "interrupt": trial.interrupt, "refused": refused}
                return prepared.result("not-started", **stopped)
            run.record.trial = trial.figures
            progress.note(trial.message)
        if not options.detach:
            record, report, interrupt = _run(run, listener)
            status = run_status(run.folder, record) if run.job.trainer.train else None
            refused = report.cause == "setting"
            ended = {"record": record, "status": status, "message": record.message, "interrupt": interrupt}
            return prepared.result("ended", refused=refused, **ended)
    record = detach(run, _BACKGROUND)
    return prepared.result("detached", record=record, status=run_status(run.folder, record))


def run_detached(encoded_run: str, listener: Listener) -> RunStatus:
    """The background half of --detach."""
    run = decode(encoded_run, Launch)
    with locked_folder(run):
        return run_status(run.folder, _run(run, listener).record)


def _run(run: Launch, listener: Listener) -> Ended:
    options = run.job.options
    ended = (run_stock if options.stock else run_sweep if options.sweep else supervise)(run, listener)
    _refuse_unknown_trainer(ended.report)
    return ended


def _refuse_unknown_trainer(report: TrainerReport) -> None:
    if report.cause == "mlx-lm":
        raise UsageError(report.message)


def _resume(run: Launch, progress: Progress) -> Launch:
    run = resume_run(run, progress)
    if (point := run.job.resume) is None:
        progress.note(f"Resuming the sweep, with about {plural(run.remaining, 'iteration')} to go.")
        return run
    continues = not _why_nothing_is_left(run)
    if continues or Path(point.weights).name != ADAPTER:  # even with nothing left, a damaged adapter is replaced
        rewind(run.folder, point)
    if continues:
        state = "restored" if point.state_file else "not restored, since none was saved with these weights and settings"
        progress.note(
            f"Resuming after iteration {point.iteration:,}, with {run.remaining:,} to go. "
            f"The optimizer's state is {state}."
        )
    return run


def _why_nothing_is_left(run: Launch) -> str | None:
    job = run.job
    if job.resume is None:
        return None
    if run.remaining <= 0:
        text = f"{run.adapter_path} has had {job.start:,} iterations already. To train on, raise --iters or --epochs."
    elif job.resume.selection.is_exhausted(job.options.early_stop):
        misses = plural(job.resume.selection.misses, "validation")
        text = f"{run.adapter_path} stopped early, after {misses} without a gain. To train on, raise --early-stop."
    else:
        return None
    return text + (" To test it, use --test alone." if job.trainer.test else "")


def _try_out(run: Launch, prepared: Prepared, listener: Listener) -> tuple[Launch, Trial]:
    """Run the trial. Under --fit, step down and try again while it needs too much memory."""
    options = prepared.given.options
    may_refit = options.fit and not options.resume  # other batches would change what the iterations so far mean
    while True:
        listener.progress.note("Trial: a few real steps on the widest batch (--no-trial skips them).")
        planned = prepared.planned
        trial = run_trial(run, [] if run.job.exact else planned.widest_rows, planned.plan)
        lighter = None
        if may_refit and trial.needs_less_memory and not trial.interrupt:
            lost = _steps_lost(planned.plan, trial.report)
            lighter = planned.without(lost) if lost else planned.step_down()
        if lighter is None or lighter.plan is None:
            if listener.echo:
                listener.echo(trial.output)
            return run, trial
        chosen = fitted_text(lighter.plan.fitted) or "the plain step"
        listener.progress.note(f"The trial needed too much memory, so --fit steps down to {chosen}.")
        prepared = replace(prepared, planned=lighter)
        refitted = prepared.build()
        run = replace(refitted, job=replace(refitted.job, fingerprints=run.job.fingerprints))


def _steps_lost(plan: Plan | None, report: TrainerReport) -> set[str]:
    """The cheaper steps that the plan counted on, and that failed their comparison on the device."""
    if not (plan and report.steps):
        return set()
    counted = CheaperSteps(plan.loss == "lean", bool(plan.shared_start), plan.shared_prompt)
    lost = {name for name in CheaperSteps._fields if getattr(counted, name) and not getattr(report.steps, name)}
    in_chunks = plan.recurrence not in (None, "token-by-token")
    return lost | ({"chunked_recurrence"} if in_chunks and report.recurrence == "token-by-token" else set())
