"""The `eval` job: decide whether an adapter is better than its base model, on rows that it was not trained on."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from mlx_dataprep.commands.check import AnyPath
from mlx_dataprep.commands.eval_inputs import OpenedRun, checked_rows, open_rows
from mlx_dataprep.commands.eval_rows import SettledRows, settle_rows
from mlx_dataprep.commands.outputs import refuse_overwrite
from mlx_dataprep.errors import UsageError
from mlx_dataprep.evaluation import cautions
from mlx_dataprep.evaluation.answer_files import Replies, read_answers, write_answers
from mlx_dataprep.evaluation.assessment import Assessment
from mlx_dataprep.evaluation.endpoint import Endpoint
from mlx_dataprep.evaluation.fused import FusedCheck, find_fused
from mlx_dataprep.evaluation.held_out import is_good, spread
from mlx_dataprep.evaluation.ranking import rank
from mlx_dataprep.evaluation.request import EvalRequest
from mlx_dataprep.evaluation.requirements import Requirement
from mlx_dataprep.evaluation.results import Evaluation
from mlx_dataprep.evaluation.scorers import Scorer, scorers_of
from mlx_dataprep.evaluation.side_effects import BUILT_IN
from mlx_dataprep.evaluation.statistics import LEVEL
from mlx_dataprep.evaluation.summary import adapter_hashes, fuller_summary, write_summary
from mlx_dataprep.evaluation.tasks import Task
from mlx_dataprep.evaluation.user_scorers import load_function, user_scorer
from mlx_dataprep.preflight.machine import Budget, find_budget, stated_budget
from mlx_dataprep.progress import SILENT, Progress, ProgressCallback, reporting_to
from mlx_dataprep.records import Example
from mlx_dataprep.runs.folder import losses
from mlx_dataprep.settings.command_line import as_flags
from mlx_dataprep.settings.fields import Role
from mlx_dataprep.settings.merge import Settings, flag_name, load_settings, names_with
from mlx_dataprep.storage.cache import Cache

_GENERAL_ROWS = 200
OwnScorer = str | Callable[..., Any]


def evaluate(
    adapter: AnyPath | Sequence[AnyPath] = "adapters",
    data: AnyPath | None = None,
    *,
    task: Task | Literal["auto"] = "auto",
    samples: int | Literal["all"] | None = None,
    max_tokens: int | None = None,
    require: str | Sequence[str] = (),
    scorer: OwnScorer | Sequence[OwnScorer] = (),
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Evaluation:
    """Compare an adapter, or several, with the base model. Any other flag of `eval` is a keyword too.

    A verdict other than "better" is a result; a DataprepError means that the comparison could not be made.
    """
    settings = {name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in settings.items()}
    own = {name: settings.pop(name) for name in settings.keys() & EvalRequest.__dataclass_fields__}
    request = EvalRequest(
        task,
        samples,
        max_tokens,
        require=[require] if isinstance(require, str) else require,
        scorer=[scorer] if isinstance(scorer, str) or callable(scorer) else scorer,
        **{name: value for name, value in own.items() if value is not None},
    )
    adapters = [adapter] if isinstance(adapter, str | os.PathLike) else adapter
    given = load_settings(settings | {"data": data and os.fspath(data)})
    return evaluate_runs([os.fspath(each) for each in adapters], given, request, reporting_to(progress))


def evaluate_runs(
    adapters: list[str], given: Settings, request: EvalRequest, progress: Progress = SILENT
) -> Evaluation:
    _refuse_misuse(adapters, given, request)
    demands = [Requirement.parse(text) for text in request.require]
    functions = list(map(load_function, request.scorer))
    budget = find_budget(given.options, Cache.open(given.options.cache), launching=True)
    runs = [OpenedRun.of(adapter, given, progress) for adapter in adapters]
    first, notes = runs[0], list[str]()
    fused = _fused_check(first, request.fused, given, budget, progress) if request.fused else None

    with open_rows(first.run, given, first.copy, first.model, progress, notes) as (held_out, described):
        rows = settle_rows(runs, held_out, described, given, request, progress)
        scorers = [*scorers_of(rows.task, rows.schema), *(user_scorer(each, rows.held_out.place) for each in functions)]
        _validate_names(demands, scorers, rows, request)
        general, elsewhere = _general_rows(first, given, request, progress), _elsewhere(first, rows, given, request)

        from mlx_dataprep.commands.eval_models import Examiner

        level = 1 - (1 - LEVEL) / len(runs)  # each run is one more chance for noise to pass
        examiner = Examiner(
            first, rows, given, request, scorers, general, elsewhere, fused, budget.size, level, progress
        )
        ranked = []
        for run in runs:
            hashes, assessment = adapter_hashes(run.run.folder.path), examiner.assess(run)
            result = _result(run, first, assessment, rows, request, notes)
            if len(runs) == 1:
                result = _recorded(run.run.folder.path, result, hashes, given, request)
            unmet = [objection for demand in demands for objection in demand.objections(result)]
            ranked.append(assessment.ranked(assessment.with_demands(result, unmet)))
    result = ranked[0].result if len(ranked) == 1 else rank(ranked, rows.groups)
    if request.save_answers:
        write_answers(result.samples, Path(os.path.expanduser(request.save_answers)))
    return result


def refuse_output(path: str | Path, given: Settings, request: EvalRequest) -> None:
    """Raise if writing `path` would change one of the evaluation's inputs."""
    scorers = (each.rpartition(":")[0] for each in request.scorer if isinstance(each, str))
    inputs = filter(None, [given.trainer.data, given.options.answer_schema, request.answers, request.general, *scorers])
    refuse_overwrite(Path(os.path.expanduser(path)), map(os.path.expanduser, inputs), given, None)


def _refuse_misuse(adapters: list[str], given: Settings, request: EvalRequest) -> None:
    if not adapters or len({os.path.realpath(os.path.expanduser(each)) for each in adapters}) < len(adapters):
        raise UsageError("Name the folder of each run once.")
    if len(adapters) > 1 and (name := next((name for name in ("fused", "endpoint") if getattr(request, name)), None)):
        raise UsageError(f"--{name} is compared with one adapter. Name only that one.")
    try:
        stated_budget(given.options)
    except ValueError as error:
        raise UsageError(f"--{error.args[0]}: {' '.join(error.args[1:])}") from None
    if request.save_answers:
        refuse_output(request.save_answers, given, request)


def _validate_names(demands: list[Requirement], scorers: list[Scorer], rows: SettledRows, request: EvalRequest) -> None:
    names = [each.name for each in scorers]
    names += ["macro_f1"] * (rows.task == "label") + ["reward_accuracy"] * rows.objective.is_preference
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"There is a metric named {twice} already. Give the function of --scorer another name.")
    others = {"fused": request.fused, "few_shot": request.few_shot, "given": request.answers or request.endpoint}
    for demand in demands:
        demand.validate(names, ["base", "adapter", *filter(others.get, others)])


def _fused_check(run: OpenedRun, path: str, given: Settings, budget: Budget, progress: Progress) -> FusedCheck:
    """The hint names a new folder, since a shipped one is never written over."""
    fused = find_fused(path, run.model, budget, progress)
    command = ["mlx-dataprep", "ship", run.name, "--format", "mlx", "--out", f"{fused.folder.name}-again"]
    needed = ("model", "revision", "trust_remote_code", "chat_template", "data", *names_with(Role.READING))
    command += as_flags({name: given.value(name) for name in needed if given.value(name)})
    return FusedCheck(fused, shlex.join(command))


def _general_rows(run: OpenedRun, given: Settings, request: EvalRequest, progress: Progress) -> list[Example] | None:
    """The rows of --general, in any format that can be told by itself. The run's system prompt is not added."""
    if not request.general:
        return None
    own = run.run.row_settings(given)
    values = {name: own.value(name) for name in ("max_seq_length", "template_arg", "encoding")}
    values |= {"train_on": "assistant", "type": "auto", "overflow": "truncate"}
    settings = load_settings(values | {"trust_remote_code": given.trainer.trust_remote_code})
    with checked_rows(request.general, settings, run.model, progress, []) as (rows, _):
        some = rows if request.samples == "all" else rows.take(spread(rows.rows, _GENERAL_ROWS))
        return list(filter(is_good, some.examples()))


def _elsewhere(run: OpenedRun, rows: SettledRows, given: Settings, request: EvalRequest) -> Replies | Endpoint | None:
    if request.answers:
        return read_answers(request.answers, rows.lines_in_split, rows.held_out.lines.tolist(), rows.described["path"])
    if request.endpoint:
        arguments = run.run.row_settings(given).options.template_arguments
        return Endpoint(request.endpoint, request.endpoint_model, request.endpoint_timeout, arguments)
    return None


def _result(
    run: OpenedRun, first: OpenedRun, assessment: Assessment, rows: SettledRows, request: EvalRequest, notes: list[str]
) -> Evaluation:
    model, folder, record = {"id": run.model.id, "revision": run.model.revision}, run.run.folder, run.run.record
    result = assessment.result(run.name, model, rows.described, request.general or BUILT_IN, request.general_tolerance)
    metrics = folder.metrics() if record and not folder.replacing else []
    on_answers = cautions.answer_notes(
        assessment.sheets["adapter"], request.sample_count(rows.task, rows.held_out.rows)
    )
    return replace(
        result,
        warnings=[*rows.warnings, *result.warnings],
        notes=[*run.notes, *notes, *_run_notes(run, first, rows), *on_answers],
        given_source=request.answers or request.endpoint,
        curves={name: losses(metrics, name) for name in ("train_loss", "val_loss")},
        saved_iteration=record.saved_iteration if record else None,
    )


def _recorded(
    folder: Path, result: Evaluation, hashes: dict[str, str], given: Settings, request: EvalRequest
) -> Evaluation:
    """Keep the result for the model card, unless it tested less than the last one, or not as the run was trained."""
    fuller = fuller_summary(folder, result)
    is_softened = result.ok and (request.task == "text" or not given.flags.isdisjoint(names_with(Role.TOKENS)))
    if not fuller and not is_softened:
        write_summary(folder, result, hashes)
    elif fuller and result.ok and fuller.get("verdict") != "better":
        earlier = f"An earlier eval of these weights judged {fuller['answers']:,} answers, and its verdict was"
        warning = f"{earlier} {fuller.get('verdict')}. The model card keeps that verdict."
        return replace(result, warnings=[warning, *result.warnings])
    return result


def _run_notes(run: OpenedRun, first: OpenedRun, rows: SettledRows) -> Iterator[str]:
    record = run.run.record
    if record and (record.keep_best or record.sweep) and rows.described["split"] == "valid":
        yield "These rows also chose the weights, which flatters them. Hold out a test split with --test-size."
    if rows.objective.is_preference and first.run.started_from and run.model.folder == first.model.folder:
        yield f"The base is the model with the adapter that the run started from, {first.run.started_from[0].file}."
    names = (*names_with(Role.ROWS), "train_on", "mask_prompt", "max_seq_length", "objective")
    own, used = ({name: each.run.stored.get(name) or None for name in names} for each in (run, first))
    if differing := [flag_name(name) for name in names if own[name] != used[name]]:
        yield f"{run.name} was trained with another {', '.join(differing)}, and is measured with that of {first.name}."
