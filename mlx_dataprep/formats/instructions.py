"""Rows with one request and its answer. They all become chats, which the model's own template then frames."""

from collections.abc import Callable
from string import Formatter
from typing import Any

from mlx_dataprep.errors import UsageError
from mlx_dataprep.findings import quoted
from mlx_dataprep.formats.conversations import (
    ANSWER,
    QUESTION,
    REQUEST,
    SYSTEM,
    chat_row,
    history,
    is_open_transcript,
    plain_text,
    taking_turns,
    transcript,
)
from mlx_dataprep.formats.fields import Fields, as_text
from mlx_dataprep.formats.messages import marked, read_messages, said
from mlx_dataprep.records import REASONING_KEYS, Json, Message

INPUT = ("input", "context")


def joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip()) or texts[0]


def _answered(fields: Fields, messages: list[Message], system: str | None = None) -> Json:
    """A column of reasoning is read only when it is mapped, since not every template prints it."""
    mapped = [name for name in REASONING_KEYS if name in fields.reading.mapping]
    if reasoning := fields.optional_text(*mapped):
        messages[-1]["thinking" if mapped == ["thinking"] else "reasoning_content"] = reasoning
    return chat_row(fields, history(fields) + messages, system)


def _exchange(fields: Fields, request: str, answer: str, system: str | None = None) -> Json:
    return _answered(fields, taking_turns(fields, [request, answer]), system)


def _input(fields: Fields, *names: str) -> str:
    """An empty `input` does not hide the `context` beside it."""
    text = fields.optional_text(*names)
    return text if text.strip() or "context" not in names else fields.optional_text("context")


def pair(request: str, answer: str, *inputs: str) -> Callable[[Fields], Json]:
    """The type that reads exactly these fields."""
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
    return joined(fields.text(*QUESTION), fields.optional_text("context"))


def side(fields: Fields, value: Any, role: str, name: str) -> list[Message]:
    """A prompt or an answer, which can be text, one message or several."""
    if isinstance(value, list | dict):
        return read_messages(fields, value if isinstance(value, list) else [value], name)
    return [marked(said(role, as_text(value, name)), fields.reading)]


def is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)


def question_answer(fields: Fields) -> Json:
    asked = fields.get(*REQUEST) or fields.get(*QUESTION)
    prompt = side(fields, asked if is_messages(asked) else request_text(fields), "user", "prompt")
    answer = fields.need(*ANSWER)
    reply = side(fields, answer if is_messages(answer) else as_text(answer, "answer"), "assistant", "completion")
    return _answered(fields, prompt + reply)


def completion(fields: Fields) -> Json:
    """Axolotl means plain text by this name, and mlx-lm a prompt with its completion."""
    return question_answer(fields) if fields.has("completion") and not fields.has("text") else plain_text(fields)


def belle(fields: Fields) -> Json:
    """The instruction is the conversation so far, ending in an open "Assistant:"."""
    instruction = fields.text("instruction")
    if not is_open_transcript(instruction) or fields.optional_text("input").strip():
        return alpaca(fields)
    return chat_row(fields, taking_turns(fields, [*transcript(instruction)[:-1], fields.text("output").strip()]))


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

    review = {name: fields.need(name) for name in ("scores", "critiques")}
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
            raise UsageError(f"{option} uses {quoted(name)}, which is no column and none of {', '.join(values)}.")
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
