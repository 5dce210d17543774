"""Warnings and notes: what a pass does not show, and where a figure means less than it seems to."""

from collections.abc import Iterator, Mapping

import numpy as np

from mlx_dataprep.evaluation.grading import AnswerSheet
from mlx_dataprep.evaluation.results import Gain
from mlx_dataprep.evaluation.scorers import MAIN_METRIC
from mlx_dataprep.evaluation.statistics import FEW_ROWS, Interval, count_groups, is_clearly_positive
from mlx_dataprep.evaluation.verdict import (
    MORE_ROWS,
    READ_THEM,
    clearly_below,
    count_faults,
    faults_text,
    ignores_prompts,
)
from mlx_dataprep.findings import plural, quoted

_SCORED_BY = {"calls": "a readable tool call", "json": "JSON", "number": "a number"}


def few_rows_warnings(gain: Gain, rows: int) -> Iterator[str]:
    if (count := gain.independent_rows) < FEW_ROWS:
        held = plural(count, "row") + ("" if count == rows else " once related ones count as one")
        yield (
            f"Only {held}, which shows little: an adapter with no true gain improves all of so few 1 time in "
            f"{2**count}. {MORE_ROWS}"
        )


def few_answers_warnings(sheet: AnswerSheet, rows: int) -> Iterator[str]:
    if 0 < len(sheet.answered) < FEW_ROWS <= rows:
        yield f"Only {plural(len(sheet.answered), 'answer')} could be judged, which shows little. Raise --samples."


def fault_warnings(label: str, sheet: AnswerSheet, base: AnswerSheet | None = None) -> Iterator[str]:
    if faults := count_faults(sheet, base):
        yield f"Of {plural(len(sheet.answered), 'answer')} by {label}, {faults_text(faults)}. {READ_THEM}"
    calls = [answer.call for _, answer in sheet.answered if answer.call]
    if count := sum(call != "valid" for call in calls):
        yield f"Of {plural(len(calls), 'answer')} by {label} that need a call, {count:,} had no valid one. {READ_THEM}"


def task_warnings(adapter: AnswerSheet, base: AnswerSheet) -> Iterator[str]:
    """For an adapter that passes: its loss fell, but are its answers any better?"""
    name = MAIN_METRIC[adapter.task]
    own, groups = adapter.scores[name], adapter.groups
    missed = [label for label, row in (adapter.confusion or {}).items() if label not in row and sum(row.values()) > 2]
    if missed:
        names = ", ".join(map(quoted, missed[:5])) + ", ..." * (len(missed) > 5)
        yield f"The adapter never gets {plural(len(missed), 'label')} right: {names}. Train on more rows of each."
    if adapter.task in _SCORED_BY and adapter.answered and np.isnan(own).all():
        yield (
            f"No answered row has {_SCORED_BY[adapter.task]} as its reference, so {name} was not measured, and the "
            "adapter may never give a right one. Name other rows with --data, or raise --samples."
        )
    if count_groups(groups[~np.isnan(own)]) < FEW_ROWS:
        return
    score, majority = adapter.metrics[name], adapter.labels.majority if adapter.task == "label" else None
    if base.mean(name) is not None and not is_clearly_positive(own - base.scores[name], groups):
        yield (
            f"The loss fell, but the adapter's {name}, {score.value:.3f}, is not clearly above the base model's, "
            f"{base.mean(name):.3f}. It may have learned only the answers' form. {READ_THEM}"
        )
    elif majority is not None and (score.low or 0) <= majority:
        yield f"The accuracy's interval includes the {majority:.3f} of always giving the commonest label. {MORE_ROWS}"
    elif majority is None and ignores_prompts(adapter):
        yield (
            f"By {name}, the answers match other rows' references about as well as their own, so the adapter may "
            f"have learned only their form. {READ_THEM}"
        )


def other_model_warnings(sheets: Mapping[str, AnswerSheet]) -> Iterator[str]:
    adapter = sheets["adapter"]
    name = MAIN_METRIC[adapter.task]
    if (shots := sheets.get("few_shot")) and shots.mean(name) and name not in clearly_below(shots, adapter):
        yield (
            f"With examples in its prompt the base model's {name} is {shots.mean(name):.3f}, which is not clearly "
            "below the adapter's. Tuning may not have been needed."
        )
    if given := sheets.get("given"):
        yield from fault_warnings("the given model", given)
        for name in clearly_below(given, adapter)[:1]:
            yield (
                f"The given answers' {name}, {given.mean(name):.3f}, is clearly worse than the adapter's. If they come "
                "from this adapter, check that runtime's template, stop tokens and quantization."
            )


def length_warnings(accuracy: Interval, longer_wins: float) -> Iterator[str]:
    rule, share = ("longer", longer_wins) if longer_wins >= 0.5 else ("shorter", 1 - longer_wins)
    if share > 0.5 and (accuracy.value or 0) <= share:
        yield (
            f'The rule "the {rule} answer wins" gets {share:.3f} of these pairs right, and the adapter '
            f"{accuracy.value or 0:.3f}. It may have learned only length. Test it on pairs of equal length with --data."
        )


def cut_off_warnings(sheet: AnswerSheet, max_tokens: int) -> Iterator[str]:
    if cut := [len(prompt.reference_ids) + 1 for prompt, answer in sheet.answered if answer.cut_off]:
        yield (
            f"{len(cut):,} of {plural(len(sheet.answered), 'answer')} could not be judged, since they and their "
            f"references are longer than --max-tokens {max_tokens}. Raise it to {max(cut)} or more."
        )


def answer_notes(sheet: AnswerSheet, wanted: int) -> Iterator[str]:
    if not sheet.answered:
        why = "no row has a prompt that fits --max-seq-length" if wanted else "--samples is 0"
        yield f"Only the loss was judged, since {why}. The adapter's answers may still be empty, wrong or endless."
    if count := sum(prompt.unreadable_calls for prompt, _ in sheet.answered):
        yield (
            f"Calls are not judged in {plural(count, 'answer')}, since not even the reference's call can be parsed "
            "in this template's format."
        )
