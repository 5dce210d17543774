"""Decides the verdict. An adapter is `better` unless something objects, and the gravest objection names the verdict."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

import numpy as np

from mlx_dataprep.evaluation import statistics
from mlx_dataprep.evaluation.answers import StoredAnswer, fault_of
from mlx_dataprep.evaluation.exam import Losses
from mlx_dataprep.evaluation.grading import AnswerSheet
from mlx_dataprep.evaluation.numbers import final_number
from mlx_dataprep.evaluation.results import Gain, Verdict
from mlx_dataprep.evaluation.scorers import MAIN_METRIC
from mlx_dataprep.evaluation.statistics import FEW_ROWS, LEVEL, Groups, Values
from mlx_dataprep.findings import plural

LEAST_GAIN = 0.01  # as a share of the base model's loss
READ_THEM = "Read them with --report."
MORE_ROWS = "Hold out more with --test-size, or name them with --data."
_NEARLY_ALL, _MOST_OTHERS = 0.9, 0.8
_LEAST_ANSWERS = 3  # fewer cannot show that a model always does something
_SHUFFLES = 8
_TRAIN_LESS = "Lower --learning-rate, or for preferences raise --beta."
_TRAIN_MORE = "Train for longer, or with a higher --learning-rate."
_FAULTS = {
    "is empty": ("are empty", "Look at what is trained with 'mlx-dataprep show', or lower --learning-rate."),
    "repeats itself": ("repeat themselves", "Train for longer, or if the loss jumped, with a lower --learning-rate."),
    "does not stop": ("do not stop although the reference does", "Train for longer, with --train-on assistant."),
    "prints its turn end": (
        "print the end of their turn as text",
        "It is no stop token of this model. Train with --chat-template, which makes it one.",
    ),
}


class Objection(NamedTuple):
    verdict: Verdict
    message: str  # with a way forward


def decide(objections: Iterable[Objection]) -> tuple[Verdict, list[str]]:
    """The verdict, and the reasons for it with the gravest first."""
    ordered = sorted(objections, key=lambda each: -get_args(Verdict).index(each.verdict))
    return ordered[0].verdict if ordered else "better", [each.message for each in ordered]


def gain_of(base: Losses, adapter: Losses, groups: Groups, level: float = LEVEL) -> Gain:
    fall = statistics.mean_estimate(base.totals - adapter.totals, base.weights, groups, level)
    count, least = statistics.count_groups(groups[base.weights > 0]), LEAST_GAIN * (base.mean or 0)
    if fall.value is None or fall.low is None or fall.high is None:
        return Gain(None, None, None, None, level, count)
    gain = Gain(fall.value, fall.low, fall.high, fall.value / base.mean if base.mean else 0.0, level, count)
    if (fall.low > 0 and fall.value >= least) or (fall.high < least and count >= FEW_ROWS):
        return gain
    distance = fall.value if fall.value >= least else least - fall.value
    return replace(gain, rows_needed=statistics.rows_to_settle(fall, distance))


def loss_objections(base: float | None, adapter: float | None, gain: Gain) -> Iterator[Objection]:
    if base is None:
        yield Objection("not-proven", "The base model's loss is not finite. Convert a float16 model to bfloat16.")
        return
    if adapter is None or gain.low is None or gain.high is None or gain.relative is None:
        yield Objection("broken", "The adapter's loss is not finite. Train again with a lower --learning-rate.")
        return
    compared = f"The adapter's loss, {adapter:.3f}, is no better than the base model's, {base:.3f}"
    why = "If the training loss fell, it overfits: use --keep-best, or more rows. If not, change --learning-rate."
    settles = (
        f"About {gain.rows_needed:,} rows would settle it." if gain.rows_needed else "More rows would not change that."
    )
    if gain.high < 0 and gain.relative <= -LEAST_GAIN:
        yield Objection("worse", f"{compared}, but clearly higher. {why}")
    elif gain.relative <= 0:
        yield Objection("not-proven", f"{compared}. {settles} {why}")
    elif gain.relative < LEAST_GAIN:
        fell = f"{gain.relative:.2%}" if gain.relative >= 1e-4 else "next to nothing"
        yield Objection("not-proven", f"The loss fell by {fell}, and a pass needs 1%. {settles} {_TRAIN_MORE}")
    elif gain.low <= 0:
        doubt = "that is within chance"
        if gain.independent_rows < FEW_ROWS:
            doubt = f"below {FEW_ROWS} unrelated rows it must fall on every one"
        yield Objection("not-proven", f"The loss fell by {gain.relative:.1%}, but {doubt}. {settles} {MORE_ROWS}")


def answer_loss_objections(base: Losses | None, adapter: Losses | None) -> Iterator[Objection]:
    """Where prompts are trained too, learning them alone lowers the loss."""
    if base and adapter and base.mean and adapter.mean and adapter.mean > (1 - LEAST_GAIN) * base.mean:
        yield Objection(
            "not-proven",
            f"On the answers alone the loss went from {base.mean:.3f} to {adapter.mean:.3f}, so any gain is in the "
            "prompts. Train with --train-on assistant.",
        )


def broken_objections(label: str, sheet: AnswerSheet, base: AnswerSheet | None = None) -> Iterator[Objection]:
    """`label` names the model, as "the adapter"."""
    faults, total = count_faults(sheet, base), len(sheet.answered)
    judged = sum(not answer.cut_off or bool(fault_of(prompt, answer)) for prompt, answer in sheet.answered)
    if 2 * faults.total() > judged >= min(total, _LEAST_ANSWERS):
        fault = faults.most_common(1)[0][0]
        is_new = base and fault != "prints its turn end" and 2 * count_faults(base).total() <= total
        hint = f"The base model mostly does not, so training did this. {_TRAIN_LESS}" if is_new else _FAULTS[fault][1]
        yield Objection("broken", f"Of {plural(total, 'answer')} by {label}, {faults_text(faults)}. {hint}")
    elif same := _same_answers(sheet):
        yield Objection(
            "broken",
            f"Of {plural(total, 'answer')} by {label}, {same:,} are the same although the references differ. "
            "Check that the training rows have varied answers, and train for longer or with a lower --learning-rate.",
        )
    elif same := _same_tool(sheet):
        yield Objection(
            "broken",
            f"Of {plural(total, 'answer')} by {label}, {same:,} call the same tool, also where the reference calls "
            "another or none. Check that the training rows have enough of those, and train for longer.",
        )


def count_faults(sheet: AnswerSheet, base: AnswerSheet | None = None) -> Counter[str]:
    """Greedy decoding makes most models loop in a long text, so there a loop counts only if the base model has none."""
    faults: Counter[str] = Counter()
    for prompt, answer, before in zip(sheet.prompts, sheet.answers, (base or sheet).answers, strict=True):
        is_excused = base and before and before.repeats and prompt.open_ended
        if answer and not is_excused and (fault := fault_of(prompt, answer)):
            faults[fault] += 1
    return faults


def faults_text(faults: Counter[str]) -> str:
    return ", and ".join(
        f"{count:,} {fault if count == 1 else _FAULTS[fault][0]}" for fault, count in faults.most_common()
    )


def task_objections(adapter: AnswerSheet, base: AnswerSheet, level: float = LEVEL) -> Iterator[Objection]:
    if not adapter.answered:
        return
    for name in clearly_below(adapter, base)[:1]:
        yield Objection(
            "worse",
            f"The adapter's {name}, {adapter.mean(name):.3f}, is clearly worse than the base model's, "
            f"{base.mean(name):.3f}. Read the answers with --report; a lower --learning-rate changes the model less.",
        )
    name = "right_tool" if adapter.task == "calls" else MAIN_METRIC[adapter.task]
    if unjudged := list(cut_off_objections(adapter)):
        yield from unjudged
    elif adapter.task == "label":
        yield from _majority_objections(adapter, level)
    elif adapter.mean(name) == 0:
        yield Objection("not-proven", f"The adapter's {name} is 0: it gets nothing right. {_TRAIN_MORE}")
    elif adapter.task != "text" and ignores_prompts(adapter):
        name = MAIN_METRIC[adapter.task]
        yield Objection(
            "not-proven",
            f"The adapter's {name}, {adapter.mean(name):.3f}, could be luck: its answers score about as well against "
            f"other rows' references. {_TRAIN_MORE} Or hold out more rows.",
        )
    elif adapter.task in ("number", "json"):
        yield from _constant_objections(adapter)


def cut_off_objections(sheet: AnswerSheet) -> Iterator[Objection]:
    """A score needs most of the answers. Free text needs a few whole ones, to show that the model ends its turn."""
    total = len(sheet.answered)
    if 2 * sheet.cut_off > total and (sheet.task != "text" or total - sheet.cut_off < _LEAST_ANSWERS):
        yield Objection("not-proven", "Most answers do not fit within --max-tokens, so they were not judged. Raise it.")


def ignores_prompts(sheet: AnswerSheet) -> bool:
    """Whether the answers do not clearly suit their own references better than other rows', where those vary."""
    main = next(each for each in sheet.scorers if each.name == MAIN_METRIC[sheet.task])
    asked, random = np.flatnonzero(~np.isnan(sheet.scores[main.name])), np.random.default_rng(0)
    references = Counter(repr((sheet.prompts[n].expected, sheet.prompts[n].calls)) for n in asked.tolist())
    if statistics.count_groups(sheet.groups[asked]) < FEW_ROWS or max(references.values()) >= _NEARLY_ALL * len(asked):
        return False

    def shuffled() -> Values:
        order, others = random.permutation(asked), np.arange(len(sheet.prompts))
        others[order] = np.roll(order, 1)
        return sheet.run(main, [sheet.prompts[n] for n in others.tolist()])

    by_chance = np.mean([shuffled() for _ in range(_SHUFFLES)], axis=0)
    return not statistics.is_clearly_positive(sheet.scores[main.name] - by_chance, sheet.groups)


def clearly_below(sheet: AnswerSheet, other: AnswerSheet) -> list[str]:
    """The metrics on which a model is worse than another by more than chance."""
    return [
        each.name
        for each in sheet.scorers
        if statistics.is_clearly_positive(
            each.better * (other.scores[each.name] - sheet.scores[each.name]), sheet.groups
        )
    ]


def reward_objections(accuracy: float | None, guess: float) -> Iterator[Objection]:
    """A preference's loss also falls when all answers become more likely. `guess` is what a constant answer scores."""
    if accuracy is not None and accuracy <= guess:
        yield Objection(
            "not-proven",
            f"The adapter's reward_accuracy, {accuracy:.3f}, does not beat the {guess:.3f} of a guess. {_TRAIN_MORE}",
        )


def collapse_warnings(base: Losses, adapter: Losses) -> Iterator[str]:
    """A preference's loss also falls when both answers become unlikely, as long as the rejected one falls further."""
    if base.mean and adapter.mean and adapter.mean > max(2 * base.mean, base.mean + 1):
        yield (
            f"The chosen answers became far less likely: their loss per token rose from {base.mean:.3f} to "
            f"{adapter.mean:.3f}. Read the adapter's answers, with --samples 20 or more. {_TRAIN_LESS}"
        )


def _majority_objections(sheet: AnswerSheet, level: float) -> Iterator[Objection]:
    """A model that has learned only which labels exist lowers the loss a great deal."""
    labels, accuracy = sheet.labels, sheet.mean("accuracy") or 0
    if labels.majority is None or labels.majority == 1:
        more = "Answer more rows with --samples, hold rows out with --stratify, or name others with --data."
        yield Objection("not-proven", f"All the answered rows have one label, so a constant answer is right. {more}")
    elif accuracy <= labels.majority:
        yield Objection(
            "not-proven",
            f"The adapter's accuracy, {accuracy:.3f}, does not beat the {labels.majority:.3f} of always giving the "
            f"commonest label. {_TRAIN_MORE}",
        )
    elif statistics.count_groups(labels.groups) >= FEW_ROWS and not statistics.agree_beyond_chance(
        labels.references, labels.answers, labels.groups, level
    ):
        rows = statistics.rows_to_settle(sheet.metrics["accuracy"], accuracy - labels.majority)
        yield Objection(
            "not-proven",
            f"The adapter's accuracy, {accuracy:.3f}, could be luck: its answers often do as well in a random order. "
            f"About {rows:,} rows would settle it. {MORE_ROWS}",
        )


def _constant_objections(sheet: AnswerSheet) -> Iterator[Objection]:
    """Where nearly all references are the same, such as an empty list, a guess scores well."""
    name = MAIN_METRIC[sheet.task]
    asked = np.flatnonzero(~np.isnan(sheet.scores[name])).tolist()
    references = Counter(sheet.prompts[n].expected for n in asked)
    if len(references) < 2 or statistics.count_groups(sheet.groups[asked]) < FEW_ROWS:
        return
    commonest, count = references.most_common(1)[0]
    constant = replace(sheet, answers=[each and replace(each, said=commonest) for each in sheet.answers])
    if count >= _NEARLY_ALL * len(asked) and (own := sheet.mean(name) or 0) <= (guess := constant.mean(name) or 0) < 1:
        yield Objection(
            "not-proven",
            f"The adapter's {name}, {own:.3f}, does not beat the {guess:.3f} of always giving the commonest answer. "
            f"Train on more rows with other answers. {READ_THEM}",
        )


def _same_answers(sheet: AnswerSheet) -> int:
    """How many answers are the same, if that is nearly all, and the rows with another reference get it too."""

    def meaning(text: str, calls: object) -> object:
        number = final_number(text) if sheet.task == "number" else None
        return number if number is not None else (" ".join(text.casefold().split()), repr(calls))

    def said(answer: StoredAnswer) -> object:
        return meaning("" if answer.calls else answer.said, answer.calls)

    pairs = [
        (said(answer), meaning("" if prompt.calls else prompt.expected, prompt.calls))
        for prompt, answer in sheet.answered
        if not (answer.cut_off or prompt.unreadable_calls)
    ]
    return _constant_answers(pairs)


def _same_tool(sheet: AnswerSheet) -> int:
    """Likewise for the tools' names alone, since arguments that are copied from the prompt make each answer differ."""
    pairs = [
        (frozenset(call.name for call in answer.calls), frozenset(call.name for call in prompt.calls))
        for prompt, answer in sheet.answered
        if not (answer.cut_off or prompt.unreadable_calls)
    ]
    others = sum(made != due for made, due in pairs)
    calls = sum(bool(made) for made, _ in pairs)
    return _constant_answers(pairs) if others >= _LEAST_ANSWERS and 2 * calls > len(pairs) else 0


def _constant_answers(pairs: Sequence[tuple[object, object]]) -> int:
    """`pairs` are of an answer and its reference."""
    if len(pairs) < _LEAST_ANSWERS or len({reference for _, reference in pairs}) < 2:
        return 0
    commonest, count = Counter(answer for answer, _ in pairs).most_common(1)[0]
    others = [answer == commonest for answer, reference in pairs if reference != commonest]
    return count if count >= _NEARLY_ALL * len(pairs) and np.mean(others) >= _MOST_OTHERS else 0
