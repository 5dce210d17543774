"""The sentences and tables of an evaluation, which the terminal and the page share."""

from collections import Counter
from collections.abc import Iterator

from mlx_dataprep.evaluation.grading import Confusion
from mlx_dataprep.evaluation.results import Evaluation, ModelScores, Sample
from mlx_dataprep.evaluation.scorers import MAIN_METRIC
from mlx_dataprep.evaluation.statistics import FEW_ROWS, Interval
from mlx_dataprep.findings import place, plural
from mlx_dataprep.reports.outline import Grid

OTHER = "(other)"
BASELINES = {"majority": "Always the commonest label", "longer_answer": "The longer answer wins"}
_RATES = {
    "stop_rate": "Stops",
    "repeat_rate": "Repeats itself",
    "empty_rate": "Is empty",
    "exact_match": "Matches exactly",
    "parsed_calls": "Call parses",
    "right_tool": "Names the right tool",
    "valid_calls": "Fits the schema",
}
_SHOWN_IF_ANY = ("repeat_rate", "empty_rate")
_CALL_FAULTS = {"unparsed": "no call that parses", "wrong-tool": "wrong tool", "invalid-arguments": "breaks the schema"}
_MASKS = {"stock": "--mask-prompt", "none": "no mask"}


def verdict_line(result: Evaluation) -> str:
    text = f"Loss {figure(result.base.loss, 'NaN')} without the adapter, {figure(result.adapter.loss, 'NaN')} with it"
    if fused := result.scores.get("fused"):
        text += f", {figure(fused.loss, 'NaN')} fused"
    if (name := main_metric(result)) and name != "chrf":
        before, after = (figure(each.metrics[name].value) for each in (result.base, result.adapter))
        text += f"; {name} {before} and {after}"
    text += "" if result.adapter.answers > result.adapter.cut_off else "; only the loss was judged"
    warnings = f"; {plural(len(result.warnings), 'warning')}" if result.warnings else ""
    subject = f"{result.best} is " if result.candidates else ""
    return f"{'PASSED' if result.ok else 'FAILED'}: {subject}{result.verdict}. {text}{warnings}."


def main_metric(result: Evaluation) -> str | None:
    names = ("reward_accuracy", MAIN_METRIC[result.task])
    return next((name for name in names if result.adapter.metrics.get(name, Interval()).value is not None), None)


def context(result: Evaluation) -> list[tuple[str, str]]:
    model, data, gain = result.model, result.data, result.gain
    size = f"{plural(data['rows'], 'row')}, {plural(data['trained_tokens'], 'trained token')}"
    iteration = f" (iteration {result.saved_iteration:,})" if result.saved_iteration else ""
    answers = f"{plural(result.adapter.answers, 'greedy answer')} of up to {plural(result.max_tokens, 'token')}"
    lines = [
        ("Model", model["id"] + (f" ({model['revision'][:12]})" if model["revision"] else "")),
        ("Adapter", result.adapter_path + iteration),
        ("Fused", result.fused_match.path if result.fused_match else ""),
        ("Given", result.given_source or ""),
        ("Data", f"{data['path']}: {size} ({_MASKS.get(data['mask'], '--train-on ' + data['mask'])})"),
        ("Task", f"{result.task}: {answers}" if result.adapter.answers else ""),
    ]
    if gain.relative is not None:
        span = f"{100 * gain.level:.4g}% interval" if gain.independent_rows >= FEW_ROWS else "range"
        over = plural(gain.independent_rows, "row" if gain.independent_rows == data["rows"] else "unrelated row")
        interval = f"{span} {figure(gain.low)} to {figure(gain.high)} over {over}"
        lines.append(("Gain", f"{figure(gain.value)} ({gain.relative:.1%} of the base model's loss); {interval}"))
    return [(label, text) for label, text in lines if text]


def score_grid(result: Evaluation) -> Grid:
    scores = result.scores.values()
    loss = "Loss per token" if result.objective == "sft" else f"Loss ({result.objective})"
    grid = [["", *result.scores], [loss, *(figure(each.loss) for each in scores)]]
    if result.base.loss_with_padding is not None:
        grid.append(["Loss as mlx_lm.lora reports it", *(figure(each.loss_with_padding) for each in scores)])
    if result.fused_match and (kept := result.fused_match.gain_kept) is not None:
        grid.append(["Gain kept", *(f"{max(kept, 0):.0%}" if name == "fused" else "" for name in result.scores)])
    names = metric_names(result)
    grid += [[name, *(estimate_text(each.metrics.get(name)) for each in scores)] for name in names]
    for name, label in _RATES.items():
        rates = [getattr(each, name) for each in scores]
        if name not in names and any(rate if name in _SHOWN_IF_ANY else rate is not None for rate in rates):
            grid.append([label, *("-" if rate is None else f"{rate:.0%}" for rate in rates)])
    if len({each.answers for each in scores}) > 1:
        grid.append(["Answers", *(f"{each.answers:,}" for each in scores)])
    return grid


def metric_names(result: Evaluation) -> list[str]:
    """The metrics that could be judged for some model."""
    every = (item for each in result.scores.values() for item in each.metrics.items())
    return list(dict.fromkeys(name for name, estimate in every if estimate.value is not None))


def side_lines(result: Evaluation) -> list[tuple[str, str]]:
    effects = result.side_effects
    lines = [("Baseline", f"{BASELINES[name]}: {share:.3f}") for name, share in result.baselines.items()]
    if effects.drift is not None:
        lines.append(("Drift", f"KL divergence from the base model: {effects.drift:.3f} per held-out token"))
    if lost := effects.forgetting:
        change = f"{lost.base:.3f} to {lost.adapter:.3f} ({lost.rise.value:+.0%})"
        lines.append(("General", f"Loss {change} on {plural(lost.rise.rows, 'row')}: {lost.source}"))
    if known := effects.memorisation:
        losses = (
            f"{known.training_loss:.3f} on {plural(known.rows, 'training row')}, {known.held_out_loss:.3f} held out"
        )
        lines.append(("Training", f"Loss {losses}; AUC of telling them apart {known.auc:.2f}"))
    return lines


def candidate_grid(result: Evaluation) -> Grid:
    name = main_metric(result)
    grid = [["Run", "verdict", "loss", "gain", *([name] if name else [])]]
    for each in result.candidates:
        gain = estimate_text(Interval(each.gain.value, each.gain.low, each.gain.high))
        metric = [estimate_text(each.adapter.metrics.get(name))] if name else []
        grid.append([each.adapter_path, each.verdict, figure(each.adapter.loss), gain, *metric])
    return grid


def lead_sentence(result: Evaluation) -> str:
    if not (lead := result.lead):
        return ""
    by = f"Its lead over {lead.over} in {lead.metric}, {estimate_text(lead.difference)},"
    other = next(each for each in result.candidates if each.adapter_path == lead.over)
    if other.verdict != result.verdict and (lead.difference.value or 0) <= 0:
        return f"Best: {result.best}, by its verdict alone. It has no lead over {lead.over} in {lead.metric}."
    return f"Best: {result.best}. {by} is {'within' if lead.within_chance else 'beyond'} chance."


def confusion_of(result: Evaluation) -> tuple[str, ModelScores] | None:
    """The model whose confusion matrix is shown."""
    return next(
        ((name, each) for name in ("adapter", "given") if (each := result.scores.get(name)) and each.confusion), None
    )


def confusion_counts(confusion: Confusion) -> tuple[list[str], list[list[int]]]:
    """The columns, and a line for each reference. Answers that are no reference's label share the last column."""
    labels = list(confusion)
    lines = [[row.get(label, 0) for label in labels] for row in confusion.values()]
    others = [sum(row.values()) - sum(line) for row, line in zip(confusion.values(), lines, strict=True)]
    if not any(others):
        return labels, lines
    return [*labels, OTHER], [[*line, other] for line, other in zip(lines, others, strict=True)]


def mistake_grid(confusion: Confusion, count: int) -> Grid:
    """For more labels than a matrix can show: the commonest mistakes."""
    wrong = Counter({(own, said): n for own, row in confusion.items() for said, n in row.items() if said != own})
    return [["Reference", "Answer", "rows"], *([*pair, f"{rows:,}"] for pair, rows in wrong.most_common(count))]


def worst_title(result: Evaluation) -> str:
    got_worse = any(row.change is None or row.change > 0 for row in result.worst_rows)
    which = "These got worst" if got_worse else "These gained least"
    return f"The loss fell on {result.rows_improved:,} of {plural(result.data['rows'], 'row')}. {which}:"


def worst_grid(result: Evaluation) -> Grid:
    return [["Row", "tokens", "base", "adapter", "change"]] + [
        [
            place(row.file, row.line),
            f"{row.tokens:,}",
            figure(row.base, "NaN"),
            figure(row.adapter, "NaN"),
            "" if row.change is None else f"{row.change:+.3f}",
        ]
        for row in result.worst_rows
    ]


def worst_first(result: Evaluation) -> list[Sample]:
    """The samples, with useless answers first and then wrong ones. Those of the base model do not count."""

    def badness(sample: Sample) -> tuple[bool, float]:
        judged = [name for name in ("adapter", "fused", "given") if name in sample.answers]
        scores = [sample.scores.get(name, 1 - _calls_needlessly(sample, name)) for name in judged]
        return not any(name in sample.faults for name in judged), min(scores)

    return sorted(result.samples, key=badness)


def remarks(result: Evaluation, sample: Sample, model: str) -> Iterator[tuple[str, bool]]:
    """Short labels for one answer, each with whether it is good."""
    answer, score = sample.answers[model], sample.scores.get(model)
    if model in sample.faults:
        yield sample.faults[model], False
    if answer.cut_off:
        yield "cut off by --max-tokens", False
    elif answer.call in _CALL_FAULTS:
        yield _CALL_FAULTS[answer.call], False
    elif result.task != "text" and score is not None:
        yield ("right" if score == 1 else "wrong" if score == 0 else f"{score:.0%} of the fields"), score == 1
    elif answer.exact_match:
        yield "exact match", True
    elif _calls_needlessly(sample, model):
        yield "calls when no call is due", False


def figure(value: float | None, missing: str = "-") -> str:
    return missing if value is None else f"{value:.3f}"


def estimate_text(estimate: Interval | None) -> str:
    if estimate is None or estimate.value is None:
        return "-"
    return f"{estimate.value:.3f} ({estimate.low:.2f} to {estimate.high:.2f})"


def _calls_needlessly(sample: Sample, model: str) -> bool:
    return sample.answers[model].tries_to_call and not sample.expects_call
