"""Names the task from the reference answers."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

from mlx_dataprep.evaluation.numbers import announces_number, is_bare_number
from mlx_dataprep.evaluation.row_content import plain_content
from mlx_dataprep.records import Example
from mlx_dataprep.rules.answer_labels import are_labels, label_of
from mlx_dataprep.sources.json_text import BadJson, parse_json

Task = Literal["label", "number", "json", "calls", "text"]

NOT_JSON = object()
_NEARLY_ALL, _SOME = 0.9, 0.1


def detect_task(held_out: Sequence[Example], trained: Sequence[Example], has_schema: bool) -> Task:
    """A few held-out rows have too few repeats to show that they are labels, so training rows count as well."""
    with_tools = sum(bool(row.tools) or _calls(row) for row in held_out)
    if with_tools > _SOME * len(held_out) and any(map(_calls, (*held_out, *trained))):
        return "calls"
    answers, known = last_answers(held_out), last_answers(trained)

    def mostly(test: Callable[[str], bool]) -> bool:
        return bool(answers) and sum(map(test, answers)) >= _NEARLY_ALL * len(answers)

    if has_schema or mostly(lambda text: isinstance(read_json(text), dict | list)):
        return "json"
    if mostly(announces_number):
        return "number"
    labels = set(map(label_of, known))
    is_same_task = 2 * sum(label_of(text) in labels for text in answers) > len(answers)
    if are_labels(Counter(answers)) or (is_same_task and are_labels(Counter(answers + known))):
        return "label"
    return "number" if mostly(is_bare_number) else "text"


def last_answers(rows: Sequence[Example]) -> list[str]:
    ends = ([message for message in row.messages if message.get("role") == "assistant"][-1:] for row in rows)
    return [plain_content(message) for end in ends for message in end]


def read_json(text: str) -> Any:
    """The value of a text that is JSON and nothing else, or `NOT_JSON`."""
    with suppress(BadJson):
        return parse_json(text)
    return NOT_JSON


def _calls(row: Example) -> bool:
    return any(message.get("tool_calls") for message in row.messages)
