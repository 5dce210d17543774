"""Rows that hold a conversation, or plain text."""

import re
from typing import Any

from mlx_dataprep.formats.fields import Fields, Unconvertible, as_list, as_switch, as_text
from mlx_dataprep.formats.messages import marked, read_messages, said
from mlx_dataprep.formats.tools import tools_of
from mlx_dataprep.records import Json, Message

MESSAGES = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "turns")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
REQUEST = ("question", "prompt", "instruction", "query", "problem", "user", "human")
QUESTION = (*REQUEST, "input", "inputs")  # an input is the question only where there is no other
ANSWER = ("answer", "completion", "output", "response", "assistant", "gpt", "solution", "target", "targets")
_SPEAKERS = (re.compile(r"(?:\A|\n)\s*(Human|Assistant):"), re.compile(r"(Human|Assistant):"))


def with_system(fields: Fields, messages: list[Message], system: str | None = None) -> list[Message]:
    """Put the row's system prompt first, unless the messages have their own."""
    if fields.reading.options.get("drop_system_message"):
        return messages[1:] if messages and messages[0]["role"] == "system" else messages
    if messages and messages[0]["role"] == "system":
        return messages
    system = fields.optional_text(*SYSTEM) if system is None else system
    return [marked(said("system", system), fields.reading), *messages] if system.strip() else messages


def chat_row(fields: Fields, messages: list[Message], system: str | None = None) -> Json:
    return {"messages": with_system(fields, messages, system), **tools_of(fields)}


def taking_turns(fields: Fields, texts: list[str]) -> list[Message]:
    """The user speaks first."""
    return [marked(said("assistant" if n % 2 else "user", text), fields.reading) for n, text in enumerate(texts)]


def conversation(fields: Fields) -> Json:
    messages = read_messages(fields, fields.items(*MESSAGES), "messages")
    if messages and messages[-1]["role"] == "user" and isinstance(answer := fields.get(*ANSWER), str):
        messages.append(marked(said("assistant", answer), fields.reading))  # it has a column of its own
    return chat_row(fields, messages)


def turns(fields: Fields) -> Json:
    """Utterances without roles."""
    return chat_row(
        fields, taking_turns(fields, [_utterance(fields, item) for item in fields.items(*MESSAGES, "data")])
    )


def _utterance(fields: Fields, item: Any) -> str:
    if isinstance(item, str):
        return item
    child = fields.child(item, "messages")
    text = child.text("content", "value", "text", "message", "utterance")
    child.finish()
    return text


def exchanges(fields: Fields) -> Json:
    """A list whose items each hold a question and its answer, as in XTuner and Firefly."""
    system = ""
    texts: list[str] = []
    for item in fields.items(*MESSAGES):
        child = fields.child(item, "messages")
        if not texts:
            system = child.optional_text(*SYSTEM)
        texts += [child.text("input", *QUESTION), child.text("output", *ANSWER)]
        child.finish()
    return chat_row(fields, taking_turns(fields, texts), system or None)


def history(fields: Fields) -> list[Message]:
    items = as_list(fields.get("history"), "history")
    if all(isinstance(item, dict) for item in items):
        return read_messages(fields, items, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        raise Unconvertible("'history' is not a list of [question, answer] pairs.")
    return taking_turns(fields, [as_text(text, "history") for pair in items for text in pair])


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "Assistant:" in value


def is_open_transcript(value: Any) -> bool:
    """A conversation so far, which ends where the assistant is to speak."""
    return is_transcript(value) and value.rstrip().endswith("Assistant:")


def transcript(text: str) -> list[str]:
    """The turns of "Human: ... Assistant: ...". A name inside a line is text, unless only it makes turns alternate."""
    for pattern in _SPEAKERS:
        _, *parts = pattern.split(text)
        if parts[::2] == ["Human", "Assistant"] * (len(parts) // 4):
            return [part.strip() for part in parts[1::2]]
    raise Unconvertible("'Human:' and 'Assistant:' do not take turns in this row.", rule="role-order")


def plain_text(fields: Fields) -> Json:
    return {"text": fields.text("text", "content")}


def segments(fields: Fields) -> Json:
    result = []
    for item in fields.items("segments"):
        child = fields.child(item, "segments")
        result.append({"label": label_of(child, "label"), "text": child.text("text")})
        child.finish()
    return {"segments": result}


def label_of(fields: Fields, *names: str) -> bool:
    label = as_switch(fields.need(*names))
    if label is None:
        raise Unconvertible("'label' is neither true nor false.")
    return label
