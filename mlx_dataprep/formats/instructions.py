"""Shapes with one request and its answer. They all become chats, for the model's own template to format."""

import json
from collections.abc import Callable
from string import Formatter
from typing import Any

from mlx_dataprep.errors import UsageError
from mlx_dataprep.findings import quoted
from mlx_dataprep.formats.conversations import (
    alternating,
    chat_row,
    dialogue_turns,
    history,
    is_open_dialogue,
    joined,
    mapped_context,
    plain_text,
    with_mapped_reasoning,
)
from mlx_dataprep.formats.fields import Fields, as_text
from mlx_dataprep.formats.messages import message_of, read_messages
from mlx_dataprep.formats.names import ANSWER, QUESTION, REQUEST, SYSTEM
from mlx_dataprep.formats.speakers import with_weight
from mlx_dataprep.records import Json, Message

INPUT = ("input", "context")
_CLASSIFIED = ("text", "sentence", "review", "tweet", "utterance", "message", "comment", "content")
_LABELS = ("label_text", "label_name", "label", "labels", "intent", "sentiment")


def _answered(fields: Fields, messages: list[Message], system: str | None = None) -> Json:
    return chat_row(fields, history(fields) + with_mapped_reasoning(fields, messages), system)


def _exchange(fields: Fields, request: str, answer: str, system: str | None = None) -> Json:
    return _answered(fields, alternating(fields, [request, answer]), system)


def _input(fields: Fields, *names: str) -> str:
    """The row's input, or its `context` if the input is empty. A context that is mapped follows the input."""
    if "context" in fields.reading.mapping:
        return joined(fields.optional_text(*(name for name in names if name != "context")), mapped_context(fields))
    text = fields.optional_text(*names)
    return text if text.strip() or "context" not in names else fields.optional_text("context")


def has_fields(*names: str) -> Callable[[Fields], bool]:
    """Make a detector for rows with all these fields. It fails if the user mapped another question or answer."""

    def detect(fields: Fields) -> bool:
        mapped = {name for name, column in fields.reading.mapping.items() if column} & {*REQUEST, *ANSWER}
        return all(map(fields.has, names)) and mapped <= set(names)

    return detect


def is_question_answer(fields: Fields) -> bool:
    return (fields.has(*REQUEST) or fields.has(*QUESTION)) and fields.has(*ANSWER)


def is_belle(fields: Fields) -> bool:
    return is_open_dialogue(fields.get("instruction")) and fields.has("output")


def pair(request: str, answer: str, *inputs: str) -> Callable[[Fields], Json]:
    """Make a converter that reads exactly these fields."""
    return lambda fields: _exchange(fields, joined(fields.text(request), _input(fields, *inputs)), fields.text(answer))


def alpaca(fields: Fields) -> Json:
    # LLaMA-Factory's column map calls these prompt, query and response, so those names may be mapped too.
    def names(own: str, *others: str) -> list[str]:
        return [own, *(name for name in others if name in fields.reading.mapping)]

    instruction = fields.text(*names("instruction", "prompt", "question"))
    request = joined(instruction, _input(fields, *names("input", "query"), "context"))
    return _exchange(fields, request, fields.text(*names("output", "response", "answer", "completion")))


def request_text(fields: Fields) -> str:
    """The question under any of its usual names, with the input that goes with it."""
    if fields.has(*REQUEST):
        return joined(fields.text(*REQUEST), _input(fields, *INPUT))
    return joined(fields.text(*QUESTION), _input(fields, "context"))


def as_messages(fields: Fields, value: Any, role: str, name: str) -> list[Message]:
    """Convert a prompt or an answer, which can be text, one message or a list of them."""
    if isinstance(value, list | dict):
        return read_messages(fields, value if isinstance(value, list) else [value], name)
    return [with_weight(message_of(role, as_text(value, name)), fields.reading)]


def is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)


def question_answer(fields: Fields) -> Json:
    asked = fields.get(*REQUEST) or fields.get(*QUESTION)
    prompt = as_messages(fields, asked if is_messages(asked) else request_text(fields), "user", "prompt")
    answer = fields.need(*ANSWER)
    reply = as_messages(fields, answer if is_messages(answer) else as_text(answer, "answer"), "assistant", "completion")
    return _answered(fields, prompt + reply)


def is_classification(fields: Fields) -> bool:
    return isinstance(fields.get(*_CLASSIFIED), str) and isinstance(fields.get(*_LABELS), str | int | float)


def classification(fields: Fields) -> Json:
    """A text as the question, and its label as the answer. Several labels are joined by commas."""
    names = (*_LABELS, "category", "class")
    label = fields.need("label", *names) if (found := fields.get(*names)) is None else found  # the hint names "label"
    label = (
        int(label) if isinstance(label, float) and label.is_integer() else label
    )  # as pandas leaves a column with gaps
    answer = ", ".join(as_text(each, "label") for each in (label if isinstance(label, list) else [label]))
    return _exchange(fields, joined(fields.text(*_CLASSIFIED), _input(fields)), answer.strip())


def completion(fields: Fields) -> Json:
    """`completion` is plain text in Axolotl, and a prompt with its completion in mlx-lm. Read whichever the row is."""
    return question_answer(fields) if fields.has("completion") and not fields.has("text") else plain_text(fields)


def belle(fields: Fields) -> Json:
    """The instruction is the conversation so far, ending in an open "Assistant:"."""
    instruction = fields.text("instruction")
    if not is_open_dialogue(instruction) or fields.optional_text("input").strip():
        return alpaca(fields)
    return chat_row(fields, alternating(fields, [*dialogue_turns(instruction)[:-1], fields.text("output").strip()]))


def self_instruct(fields: Fields) -> list[Json]:
    instruction, rows = fields.text("instruction"), []
    for item in fields.items("instances"):
        child = fields.child(item, "instances")
        rows.append(_exchange(fields, joined(instruction, child.optional_text("input")), child.text("output")))
        child.finish()
    return rows


def jeopardy(fields: Fields) -> Json:
    request = joined(fields.text("question"), fields.optional_text("category"))
    return _exchange(fields, request, "what is " + fields.text("answer"))


def choice(fields: Fields) -> Json:
    choices = "\n".join(f'- "{as_text(item, "choices")}"' for item in fields.items("choices"))
    return _exchange(fields, joined(fields.text("question"), choices), fields.text("solution", "explanation"))


def reflection(fields: Fields) -> Json:
    request = joined(fields.text("instruction"), fields.optional_text("input"))
    return _exchange(fields, request, joined(*map(fields.text, ("output", "reflection", "corrected"))))


def article_question(fields: Fields) -> Json:
    return _exchange(fields, f"{fields.text('article')}\n===\n{fields.text('question')}", fields.text("answer"))


def unanswerable(fields: Fields) -> Json:
    request = f"{fields.text('article')}\n===\n{fields.text('unanswerable_question')}"
    return _exchange(fields, request, "The article does not contain the answer to this question.")


def context_question(fields: Fields) -> Json:
    request = f"Context: {fields.text('context')}\nQuestion: {fields.text('question')}"
    return _exchange(fields, request, "Answer: " + fields.text("answer"))


def _review(fields: Fields) -> str:
    import yaml

    review = json.loads(json.dumps({name: fields.need(name) for name in ("scores", "critiques")}))  # plain floats
    return yaml.safe_dump(review, allow_unicode=True, sort_keys=False).strip()


def critique(fields: Fields) -> Json:
    return _exchange(fields, joined(fields.text("instruction"), fields.text("answer")), _review(fields))


def revision(fields: Fields) -> Json:
    request = joined(fields.text("instruction"), fields.text("answer"), _review(fields))
    return _exchange(fields, request, fields.text("revision"))


def formatted(fields: Fields, option: str, default: str, **values: str) -> str:
    """Fill in one of the user's formats. Only plain {names} work: `str.format` could reach into Python objects."""
    template = fields.reading.options.get(option)
    if template is None:
        return default
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise UsageError(f"{option}: {error}. Write a literal brace twice.") from None
    result = []
    for literal, name, _, _ in parts:
        value = "" if name is None else values.get(name, fields.column(name))
        if value is None:
            raise UsageError(f"{option} uses {quoted(name)}, which is neither a column nor one of {', '.join(values)}.")
        result += [literal, as_text(value, name or option)]
    return "".join(result)


def user_defined(fields: Fields) -> Json:
    """Axolotl's `type:` mapping."""
    system = fields.optional_text(*SYSTEM) or fields.reading.options.get("system_prompt", "")
    instruction, extra = fields.text("instruction"), fields.optional_text("input")
    option = "no_input_format" if not extra and "no_input_format" in fields.reading.options else "format"
    request = formatted(fields, option, joined(instruction, extra), instruction=instruction, input=extra, system=system)
    system = system and formatted(fields, "system_format", system, system=system)
    return _exchange(fields, request, fields.text("output"), system)
