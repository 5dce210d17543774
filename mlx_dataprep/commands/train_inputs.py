"""What `train` settles before the launch: its settings, its frozen copy, its plan and its sweep."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.checking.planning import RunPlan
from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.freeze import freeze_checked
from mlx_dataprep.commands.train_result import Ending, TrainResult
from mlx_dataprep.errors import UsageError
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.objectives.objective import Objective, choose_objective
from mlx_dataprep.preflight.duration import scaled
from mlx_dataprep.preflight.fit import fitted_text
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import PAIRED, FrozenCopy, Kind
from mlx_dataprep.runs.record import Candidate, Fit
from mlx_dataprep.settings.merge import Settings, flag_name
from mlx_dataprep.storage.paths import output_path, real_path
from mlx_dataprep.training.earlier_choices import (
    earlier_record,
    has_same_batches,
    with_earlier_choices,
    with_starting_template,
)
from mlx_dataprep.training.launch import Launch, build_run
from mlx_dataprep.training.stock import refuse_beyond_stock
from mlx_dataprep.training.sweep_plan import SweepPlan, for_planning, plan_sweep


@dataclass(frozen=True)
class Prepared:
    """What a launch needs from a check that passed, once the rows are closed."""

    given: Settings  # before --fit and --epochs
    planned: RunPlan
    model: ModelFiles
    report: Report
    frozen: FrozenCopy
    objective: Objective

    @property
    def sweep(self) -> SweepPlan | None:
        if not self.given.options.sweep:
            return None
        sweep, plan = plan_sweep(self.planned.settings, self.objective.name), self.planned.plan
        return replace(sweep, seconds=scaled(plan, sweep.iterations) if plan else None)

    def build(self) -> Launch:
        plan, settings = self.planned.plan, self.planned.settings
        run = build_run(settings, self.model, self.frozen, self.objective, lean=bool(plan and plan.loss == "lean"))
        if plan and plan.fitted:
            run.record.fit = Fit({name: self.given.value(name) for name in plan.fitted}, plan.fitted)
        if sweep := self.sweep:
            run.record.sweep, run.record.sweep_iterations = list(map(Candidate, sweep.candidates)), sweep.iterations
        return run

    def result(self, kind: Ending, **fields: Any) -> TrainResult:
        return TrainResult(kind, self.report, self.frozen, Path(self.given.trainer.adapter_path), self.sweep, **fields)


def training_settings(settings: Settings, progress: Progress = SILENT) -> Settings:
    """The settings to check with. Options that contradict each other are refused."""
    options = settings.options
    real_path(output_path(Path(settings.trainer.adapter_path)))  # refuses a loop of links and an unknown ~user
    if options.resume and options.overwrite:
        raise UsageError("--resume keeps the adapter and --overwrite replaces it. Remove one.")
    if not settings.trainer.trains:
        # A recipe's training options may stay when it is used to test.
        unused = ["resume", "detach", *settings.flags & {"keep_best", "early_stop", "grad_clip", "sweep"}]
        if name := next((name for name in unused if settings.value(name)), None):
            raise UsageError(
                f"{flag_name(name)} is for training, and only --test was asked for. Remove it, or add --train."
            )
        settings = settings.with_values(sweep=())
    else:
        settings = with_starting_template(settings, progress)
    refuse_beyond_stock(settings.options)
    return for_planning(with_earlier_choices(settings, progress))


def prepare(resolved: ResolvedData, checked: Checked) -> Prepared:
    """Freeze the checked data, unless the run could not use it."""
    assert resolved.model
    given, kinds = resolved.settings, checked.selection.kinds
    kind = kinds.get("train" if given.trainer.trains else "test", Kind.CHAT)
    objective = choose_objective(given.options, kind)
    refuse_beyond_stock(given.options, is_paired=kind in PAIRED)  # a frozen copy brings options of its own
    if objective.needs_reference and not given.trainer.trains:
        raise UsageError(f"The loss of {objective.name} needs the run's reference. Use mlx-dataprep eval to test it.")
    if given.options.sweep:
        if "valid" not in kinds:
            raise UsageError("--sweep compares candidates on a valid split. Add --valid-size 0.1, or a valid.jsonl.")
        plan_sweep(checked.run.settings, objective.name)
    planned, report = _planned_as_before(given, checked)
    frozen = freeze_checked(resolved, checked, training=True)
    return Prepared(given, planned, resolved.model, report, frozen, objective)


def _planned_as_before(given: Settings, checked: Checked) -> tuple[RunPlan, Report]:
    """A resume takes the batches that the plan chose for its first part."""
    earlier = earlier_record(given) if given.options.fit or given.options.batch_tokens else None
    if not (earlier and has_same_batches(given, earlier)):
        return checked.run, checked.report
    chosen = earlier.fit.chosen if earlier.fit else {}
    planned = checked.run.with_fitted(chosen)
    if planned.plan == checked.run.plan:
        return checked.run, checked.report
    notes = [note for note in checked.report.notes if note not in checked.run.notes]
    if given.options.fit:
        text = fitted_text(planned.plan.fitted) if planned.plan and chosen else "the settings as given"
        notes.append(f"--fit repeats its choice for the first part of the run: {text}.")
    return planned, replace(checked.report, plan=planned.plan, notes=notes)
