"""The scorers. Each is one function, from a prompt and a stored answer to a score, or to None if none applies."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from mlx_dataprep.evaluation.answers import StoredAnswer, is_empty
from mlx_dataprep.evaluation.calls import same_calls, same_value
from mlx_dataprep.evaluation.numbers import final_number, same_number
from mlx_dataprep.evaluation.samples import Prompt
from mlx_dataprep.evaluation.tasks import NOT_JSON, Task, read_json
from mlx_dataprep.rules.answer_labels import label_of
from mlx_dataprep.rules.answer_schema import AnswerSchema

Score = Callable[[Prompt, StoredAnswer], float | None]


@dataclass(frozen=True)
class Scorer:
    name: str
    score: Score
    better: int = 1  # 1 if higher is better, -1 if lower is, and 0 if the verdict does not compare it
    reads_cut_off: bool = False  # it can judge an answer that --max-tokens ended early


_SCORERS: dict[Task | None, list[Scorer]] = {}
# The metric that says best whether answers are right. It ranks runs.
MAIN_METRIC: dict[Task, str] = {
    "label": "accuracy",
    "number": "accuracy",
    "json": "field_accuracy",
    "calls": "accuracy",
    "text": "chrf",
}


def scorer(task: Task | None, name: str | None = None, **details: Any) -> Callable[[Score], Score]:
    """Make a function one of a task's metrics. With None for the task, it is a rate that every task reports."""

    def register(score: Score) -> Score:
        _SCORERS.setdefault(task, []).append(Scorer(name or score.__name__, score, **details))
        return score

    return register


def scorers_of(task: Task | None, schema: AnswerSchema | None = None) -> list[Scorer]:
    def fits_schema(_prompt: Prompt, answer: StoredAnswer) -> bool | None:
        return schema.fault(answer.said) is None if schema else None

    return [*_SCORERS[task], *([Scorer("fits_schema", fits_schema)] if task == "json" else [])]


@scorer(None)
def stop_rate(_prompt: Prompt, answer: StoredAnswer) -> bool | None:
    return answer.stopped and not answer.prints_turn_end


@scorer(None, reads_cut_off=True)
def repeat_rate(_prompt: Prompt, answer: StoredAnswer) -> bool:
    return answer.repeats


@scorer(None)
def empty_rate(prompt: Prompt, answer: StoredAnswer) -> bool:
    return is_empty(prompt, answer)


@scorer(None)
def exact_match(_prompt: Prompt, answer: StoredAnswer) -> bool | None:
    return answer.exact_match


@scorer("label", "accuracy")
def right_label(prompt: Prompt, answer: StoredAnswer) -> bool:
    return label_of(answer.said) == label_of(prompt.expected)


@scorer("number", "accuracy")
def right_number(prompt: Prompt, answer: StoredAnswer) -> bool | None:
    if (expected := final_number(prompt.expected)) is None:
        return None
    return same_number(final_number(answer.said), expected) and not answer.prints_turn_end


@scorer("json")
def valid_json(_prompt: Prompt, answer: StoredAnswer) -> bool:
    return read_json(answer.said) is not NOT_JSON


@scorer("json", "accuracy")
def right_json(prompt: Prompt, answer: StoredAnswer) -> bool | None:
    expected = read_json(prompt.expected)
    return None if expected is NOT_JSON else same_value(read_json(answer.said), expected)


@scorer("json")
def field_accuracy(prompt: Prompt, answer: StoredAnswer) -> float | None:
    """The share of the reference's fields that have the right value, however deep they lie."""
    if (expected := read_json(prompt.expected)) is NOT_JSON:
        return None
    wanted, given = dict(_fields(expected)), dict(_fields(read_json(answer.said)))
    return sum(path in given and same_value(given[path], value) for path, value in wanted.items()) / len(wanted)


@scorer("calls", "accuracy")
def right_calls(prompt: Prompt, answer: StoredAnswer) -> bool | None:
    return same_calls(answer.calls, prompt.calls) and not answer.prints_turn_end if prompt.calls else None


@scorer(None)
@scorer("calls")
def parsed_calls(_prompt: Prompt, answer: StoredAnswer) -> bool | None:
    return answer.call != "unparsed" if answer.call else None


@scorer(None)
@scorer("calls")
def right_tool(_prompt: Prompt, answer: StoredAnswer) -> bool | None:
    return answer.call in ("invalid-arguments", "valid") if answer.call else None


@scorer(None)
@scorer("calls")
def valid_calls(_prompt: Prompt, answer: StoredAnswer) -> bool | None:
    return answer.call == "valid" if answer.call else None


@scorer("calls", better=-1)
def unneeded_calls(prompt: Prompt, answer: StoredAnswer) -> bool | None:
    return answer.tries_to_call if prompt.tools and not (prompt.calls or prompt.unreadable_calls) else None


@scorer("text")
def chrf(prompt: Prompt, answer: StoredAnswer) -> float | None:
    """From 0 to 1. A text's continuation may end anywhere, so it is compared over the reference's length."""
    said = answer.said[: len(prompt.expected)] if prompt.open_ended else answer.said
    return _chrf().sentence_score(said, [prompt.expected]).score / 100 if prompt.expected else None


@scorer("text", better=0)
def length_ratio(prompt: Prompt, answer: StoredAnswer) -> float | None:
    return len(answer.said) / len(prompt.expected) if prompt.expected and not prompt.open_ended else None


def _fields(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each field's path and value. A list of plain values is one field, and a list of objects has theirs."""
    has_objects = isinstance(value, list) and any(isinstance(each, dict) for each in value)
    if has_objects or (isinstance(value, dict) and value):
        for key, inner in enumerate(value) if has_objects else value.items():
            yield from _fields(inner, (*path, key))
    else:
        yield path, value


@cache
def _chrf() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()
