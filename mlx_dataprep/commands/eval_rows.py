"""Settles the rows on which `eval` measures every run: which are left, how they are related, and what their task is."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import cast

import numpy as np

from mlx_dataprep.commands.eval_inputs import OpenedRun
from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.evaluation.held_out import HeldOut, is_good, spread
from mlx_dataprep.evaluation.related_rows import related_groups
from mlx_dataprep.evaluation.request import EvalRequest
from mlx_dataprep.evaluation.statistics import Groups
from mlx_dataprep.evaluation.tasks import Task, detect_task, last_answers
from mlx_dataprep.evaluation.training_rows import find_overlap
from mlx_dataprep.findings import plural
from mlx_dataprep.objectives.objective import Objective, choose_objective
from mlx_dataprep.objectives.preferences import PREFERENCES
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import PAIRED, Example, Json, Kind
from mlx_dataprep.rules.answer_labels import label_of
from mlx_dataprep.rules.answer_schema import AnswerSchema
from mlx_dataprep.settings.merge import Settings

_ROWS_FOR_THE_TASK = 2000


@dataclass(frozen=True)
class SettledRows:
    held_out: HeldOut  # without the rows that were trained on
    lines_in_split: int
    described: Json
    groups: Groups
    objective: Objective
    task: Task
    schema: AnswerSchema | None
    trained: dict[str, list[Example]]  # by run, a sample of its training rows in random order
    warnings: list[str]

    def examples_to_show(self, run: OpenedRun, count: int) -> list[Example]:
        """Training rows for --few-shot. Labels take turns, so that as many as possible are shown."""
        rows = [each for each in self.trained[run.name] if each.messages and each.messages[-1]["role"] == "assistant"]
        if not rows or self.held_out.kind in (Kind.TEXT, Kind.SEGMENTS):
            raise UsageError("--few-shot needs conversations, and the run's training data. Remove it.")
        if len(rows) < count:
            raise UsageError(
                f"--few-shot {count} asks for more training rows than the {len(rows):,} at hand. Lower it."
            )
        by_label: dict[str, list[Example]] = {}
        for row, answer in zip(rows, last_answers(rows), strict=True):
            by_label.setdefault(label_of(answer) if self.task == "label" else "", []).append(row)
        return [row for turn in zip_longest(*by_label.values()) for row in turn if row][:count]


def settle_rows(
    runs: list[OpenedRun], whole: HeldOut, described: Json, given: Settings, request: EvalRequest, progress: Progress
) -> SettledRows:
    """The first run decides the objective and the mask. A row that any run was trained on is left out for all."""
    objective = _objective(runs[0], whole, described["path"])
    held_out = whole if objective.is_preference else whole.take(np.flatnonzero(list(map(is_good, whole.examples()))))
    if not held_out.rows:
        raise SourceError(f"{described['path']} has no row that is labelled good. Name other --data.")
    files = {run.name: run.training_files(progress) for run in runs}
    overlap = find_overlap(held_out, [file for own in files.values() for file in own if file], progress)
    seen, alike = int(overlap.trained_on.sum()), int((overlap.same_prompt & ~overlap.trained_on).sum())
    whose = "The adapter" if len(runs) == 1 else "One of these adapters"
    if seen == held_out.rows:
        raise SourceError(
            f"{whose} was trained on every row of {described['path']} ({seen:,}), so they can show nothing. "
            "Name rows that it has not seen with --data."
        )
    warnings = [_unchecked(name, own[0] is None) for name, own in files.items() if None in own]
    warnings += [
        f"The weights in {run.name} are none that its run saved, so they may have been trained on these rows. "
        "Evaluate them in the folder of the run that made them."
        for run in runs
        if run.has_foreign_weights
    ]
    if seen:
        warnings.append(
            f"{whose} was trained on {seen:,} of these {plural(held_out.rows, 'row')}, so they are left out. "
            "Others may be near copies: 'mlx-dataprep check TRAIN HELD_OUT --near-duplicates 0.8' finds those."
        )
    if alike:
        warnings.append(
            f"{plural(alike, 'held-out row')} had the same prompt as a training row, with another answer, which may "
            "flatter the adapter. Name rows with new prompts with --data."
        )
    held_out = held_out.take(np.flatnonzero(~overlap.trained_on))
    trained = {name: overlap.samples[own[0].path] if own[0] else [] for name, own in files.items()}
    if held_out.kind is Kind.TEXT and any(row.messages for row in trained[runs[0].name]):
        warnings.append(
            f"{described['path']} was read as plain texts, and the run trained on conversations. If its rows have "
            "answers, add --type auto."
        )
    schema = runs[0].answer_schema(given)
    task = request.task
    if task == "auto":
        sample = filter(is_good, held_out.take(spread(held_out.rows, _ROWS_FOR_THE_TASK)).examples())
        task = detect_task(list(sample), trained[runs[0].name], schema is not None)
    elif task != "text" and held_out.kind is Kind.TEXT:
        raise UsageError(f"--task {task} needs rows with a prompt and an answer, and these are texts. Leave it out.")
    group_by, similarity = (runs[0].policy(name, given) for name in ("group_by", "near_duplicates"))
    groups = related_groups(held_out, cast("str | None", group_by), cast("float | None", similarity))
    described = described | {"rows_trained_on": seen}
    return SettledRows(held_out, whole.rows, described, groups, objective, task, schema, trained, warnings)


def _objective(run: OpenedRun, held_out: HeldOut, path: str) -> Objective:
    record, kind = run.run.record, held_out.kind
    if record and record.objective != "sft":
        if kind is not PREFERENCES[record.objective].kind:
            raise UsageError(
                f"{path} holds {kind.label} rows, and the run's loss, {record.objective}, needs rows like those "
                "that it trained on. Name such --data, and measure other rows with --general."
            )
        return choose_objective(record.options, kind)
    if kind in PAIRED and not (record and record.options.objective == "sft"):
        raise UsageError(f"{path} holds {kind.label} rows, which the run could not read. Name other --data.")
    return Objective("sft" if held_out.settings.train_on or kind in PAIRED else "stock")


def _unchecked(name: str, is_own: bool) -> str:
    whose = name if is_own else f"an adapter that {name} started from"
    return (
        f"The training data of {whose} is not here, so rows that it was trained on could not be left out. "
        "Put that data, or its frozen copy, back where it was or beside the adapter."
    )
