"""The `train` job: from a check that passed to a finished run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.checking.planning import RunPlan
from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.freeze import freeze_checked
from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.findings import plural
from mlx_dataprep.model.files import ModelFiles, fetch_weights
from mlx_dataprep.preflight.fit import fitted_text
from mlx_dataprep.preflight.weights import ADAPTER
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import FrozenCopy
from mlx_dataprep.runs.folder import Fit, Record, RunFolder
from mlx_dataprep.settings.merge import Settings, flag_name
from mlx_dataprep.storage.paths import output_path, real_path
from mlx_dataprep.trainer.job import decode
from mlx_dataprep.trainer.ranks import fingerprints
from mlx_dataprep.training.commands import download_command, equivalent_command
from mlx_dataprep.training.launch import Launch, build_run, detach, locked_folder, resumed, supervise
from mlx_dataprep.training.process import Echo
from mlx_dataprep.training.resume import resume_point
from mlx_dataprep.training.ssh import login_failure
from mlx_dataprep.training.trial import Trial, run_trial, wants_trial

_BATCH_SETTINGS = ("batch_size", "batch_tokens", "grad_accumulation_steps")


@dataclass(frozen=True)
class Prepared:
    """What a launch needs from a check that passed, once the rows are closed."""

    given: Settings  # before --fit and --epochs
    planned: RunPlan
    model: ModelFiles
    report: Report
    frozen: FrozenCopy

    def build(self) -> Launch:
        plan = self.planned.plan
        run = build_run(self.planned.settings, self.model, self.frozen, lean=bool(plan and plan.loss == "lean"))
        if plan and plan.fitted:
            run.record.fit = Fit({name: self.given.value(name) for name in plan.fitted}, plan.fitted)
        return run


@dataclass(frozen=True)
class Listener:
    """Where a launch reports while it runs."""

    progress: Progress = SILENT
    echo: Echo = lambda _: None  # takes the trainer's output
    on_trial: Callable[[Trial], None] = lambda _: None  # takes a trial that lets the run start
    terminal: bool = False  # whether `echo` leads to a terminal that takes colours


@dataclass(frozen=True)
class TrainResult:
    """How a launch ended. `record` is None where no trainer was started."""

    kind: Literal["ended", "detached", "nothing-left", "not-started"]
    run: Launch
    record: Record | None = None
    trial: Trial | None = None  # the trial that stopped the launch
    message: str = ""
    interrupt: int | None = None
    refused: bool = False  # a check on the device failed, rather than the trainer


class DryRun(NamedTuple):
    command: list[str]
    download: list[str] | None


def training_settings(settings: Settings, progress: Progress = SILENT) -> Settings:
    """Refuse options that contradict each other, and give a resume the choices that its first part made."""
    options = settings.options
    real_path(output_path(Path(settings.trainer.adapter_path)))  # refuses a loop of links and an unknown ~user
    if options.resume and options.overwrite:
        raise UsageError("--resume keeps the adapter and --overwrite replaces it. Remove one.")
    if not settings.trainer.trains:
        # A recipe's training options may stay when it is used to test.
        unused = ["resume", "detach", *settings.flags & {"keep_best", "early_stop", "grad_clip"}]
        if name := next((name for name in unused if settings.value(name)), None):
            raise UsageError(
                f"{flag_name(name)} is for training, and only --test was asked for. Remove it, or add --train."
            )
    earlier = _resumed_record(settings)
    if earlier is None:
        return settings
    if not earlier.settings["dataprep"].get("train_on") and (key := settings.mask_derived_from):
        progress.note(f"The run keeps the mask that it started with, so {key} is not applied.")
        settings = settings.without_derived_mask()
    if earlier.keep_best and not (options.keep_best or options.early_stop):
        progress.note("The run was started with --keep-best, and continues with it.")
        settings = settings.with_values(keep_best=True)
    if options.loss == "auto" and earlier.loss == "full" and earlier.settings["dataprep"].get("train_on"):
        settings = settings.with_values(loss="full")
    if earlier.fit and _same_batches(settings, earlier, earlier.fit):
        settings = settings.with_values(fit=True)
    return settings


def _resumed_record(settings: Settings) -> Record | None:
    with suppress(SourceError, OSError):  # `resume_point` reports it
        return RunFolder(Path(settings.trainer.adapter_path)).adapter_record() if settings.options.resume else None
    return None


def _same_batches(settings: Settings, earlier: Record, fit: Fit) -> bool:
    """Whether the settings are those that --fit started from."""
    given = earlier.settings | earlier.settings["dataprep"] | fit.given
    return all(settings.value(name) == given.get(name) for name in _BATCH_SETTINGS)


def prepare(resolved: ResolvedData, checked: Checked) -> Prepared:
    """Freeze the checked data. A resume takes the settings that --fit chose for its first part."""
    assert resolved.model
    given = resolved.settings
    prepared = Prepared(given, checked.run, resolved.model, checked.report, freeze_checked(resolved, checked))
    if given.options.fit and (earlier := _resumed_record(given)):
        fit = earlier.fit or Fit({}, {})
        if _same_batches(given, earlier, fit):
            planned = checked.run.with_fitted(fit.chosen)
            if planned.plan != checked.run.plan:
                chosen = fitted_text(planned.plan.fitted) if planned.plan and fit.chosen else "the settings as given"
                notes = [note for note in checked.report.notes if note not in checked.run.notes]
                notes.append(f"--fit repeats its choice for the first part of the run: {chosen}.")
                report = replace(checked.report, plan=planned.plan, notes=notes)
                prepared = replace(prepared, planned=planned, report=report)
    return prepared


def dry_run(prepared: Prepared, progress: Progress = SILENT) -> DryRun:
    """The commands that would do the same training."""
    run, settings = prepared.build(), prepared.planned.settings
    if settings.options.resume:
        resume_point(run.folder, run.record, run.job, progress)
    return DryRun(equivalent_command(run.job, settings), download_command(prepared.model))


def launch(prepared: Prepared, listener: Listener, supervisor: str = "") -> TrainResult:
    """Resume, download, run the trial and train. With --detach, the module `supervisor` calls `run_detached`."""
    options, progress, run = prepared.given.options, listener.progress, prepared.build()
    if run.job.ranks == 1 and (options.hosts or options.hostfile):
        progress.note("Only one host is named, and the first host is always this machine, so the run stays here.")
    with locked_folder(run):
        if options.resume:
            run = _resume(run, progress)
            if message := _why_nothing_is_left(run):
                return TrainResult("nothing-left", run, message=message)
        if failure := login_failure(options):
            return TrainResult("not-started", run, message=failure)
        fetch_weights(prepared.model)
        run = replace(run, job=replace(run.job, fingerprints=fingerprints(run.job, prepared.model)))
        if run.job.trainer.train and wants_trial(options):
            run, trial = _try_out(run, prepared, listener)
            if trial.interrupt or not (trial.fits or (trial.figures and "out-of-memory" in options.allow)):
                refused = trial.report.refused or trial.figures is not None
                return TrainResult("not-started", run, trial=trial, interrupt=trial.interrupt, refused=refused)
            run.record.trial = trial.figures
            listener.on_trial(trial)
        if not options.detach:
            return _supervised(run, listener)
    return TrainResult("detached", run, detach(run, supervisor))


def run_detached(encoded_run: str, listener: Listener) -> TrainResult:
    """The background half of --detach."""
    run = decode(encoded_run, Launch)
    with locked_folder(run):
        return _supervised(run, listener)


def _supervised(run: Launch, listener: Listener) -> TrainResult:
    record, interrupt, refused = supervise(run, listener.echo, terminal=listener.terminal)
    return TrainResult("ended", run, record, interrupt=interrupt, refused=refused)


def _resume(run: Launch, progress: Progress) -> Launch:
    point = resume_point(run.folder, run.record, run.job, progress)
    run = resumed(run, point)
    continues = not _why_nothing_is_left(run)
    if continues or point.weights.name != ADAPTER:  # even with nothing left, a damaged adapter is replaced
        run.folder.rewind(point.iteration, point.weights, point.selection.best)
    if continues:
        state = "restored" if point.state_file else "not restored, since none was saved with these weights and settings"
        progress.note(
            f"Resuming after iteration {point.iteration:,}, with {run.remaining:,} to go. "
            f"The optimizer's state is {state}."
        )
    return run


def _why_nothing_is_left(run: Launch) -> str | None:
    job = run.job
    if run.remaining <= 0:
        text = f"{run.adapter_path} has had {job.start:,} iterations already. To train on, raise --iters or --epochs."
    elif job.early_stop and job.selection.misses >= job.early_stop:
        text = (
            f"{run.adapter_path} stopped early, after {plural(job.selection.misses, 'validation')} without a gain. "
            "To train on, raise --early-stop."
        )
    else:
        return None
    return text + (" To test it, use --test alone." if job.trainer.test else "")


def _try_out(run: Launch, prepared: Prepared, listener: Listener) -> tuple[Launch, Trial]:
    """Run the trial. Under --fit, step down and try again while it needs too much memory."""
    options = prepared.given.options
    may_refit = options.fit and not options.resume  # other batches would change what the iterations so far mean
    while True:
        listener.progress.note("Trial: a few real steps on the widest batch (--no-trial skips them).")
        trial = run_trial(run, prepared.planned.widest_rows, prepared.planned.plan)
        if trial.interrupt or not (may_refit and trial.needs_less_memory):
            listener.echo(trial.output)
            return run, trial
        if run.job.loss == "auto" and trial.report.loss == "full":  # the plan counted on the lean loss
            planned: RunPlan | None = prepared.planned.with_full_loss()
        else:
            planned = prepared.planned.step_down()
        if planned is None or planned.plan is None:
            listener.echo(trial.output)
            return run, trial
        chosen = fitted_text(planned.plan.fitted) or "the full loss"
        listener.progress.note(f"The trial needed too much memory, so --fit steps down to {chosen}.")
        prepared = replace(prepared, planned=planned)
        lighter = prepared.build()
        run = replace(lighter, job=replace(lighter.job, fingerprints=run.job.fingerprints))
