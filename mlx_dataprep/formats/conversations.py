"""Shapes that hold a conversation or plain text, and the helpers that build a chat row."""

import re
from collections import Counter
from typing import Any

from mlx_dataprep.formats.fields import Fields, LeftOut, Unconvertible, as_json_text, as_list, as_switch, as_text
from mlx_dataprep.formats.messages import join_call, message_of, read_messages
from mlx_dataprep.formats.names import ANSWER, MESSAGES, QUESTION, SYSTEM
from mlx_dataprep.formats.speakers import with_weight
from mlx_dataprep.formats.tools import complete_tool, renumber_calls, tools_of
from mlx_dataprep.records import REASONING_KEYS, Json, Message

_SPEAKERS = (re.compile(r"(?:\A|\n)\s*(Human|Assistant):"), re.compile(r"(Human|Assistant):"))


def with_system(fields: Fields, messages: list[Message], system: str | None = None) -> list[Message]:
    """Put the row's system prompt first, unless the messages have their own."""
    if fields.reading.options.get("drop_system_message"):
        return messages[1:] if messages and messages[0]["role"] == "system" else messages
    if messages and messages[0]["role"] == "system":
        return messages
    system = fields.optional_text(*SYSTEM) if system is None else system
    return [with_weight(message_of("system", system), fields.reading), *messages] if system.strip() else messages


def chat_row(fields: Fields, messages: list[Message], system: str | None = None) -> Json:
    return {"messages": with_system(fields, messages, system), **tools_of(fields)}


def structured_chat(fields: Fields, messages: list[Message], tools: list[Json], system: str | None = None) -> Json:
    """A chat row whose tools, calls and results any template can print."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else {}
        is_bare_call = message.get("tool_calls") and not message["content"] and "thinking" not in message
        if is_bare_call and last.get("role") == "assistant" and last.get("weight") == message.get("weight"):
            join_call(last, message)
        else:
            joined.append(message)
    if system and joined and joined[0]["role"] == "system":  # the messages have their own
        fields.reading.leave_out("system")
    row = {"messages": with_system(fields, renumber_calls(joined), system)}
    return row | {"tools": list(map(complete_tool, tools))} if tools else row


def whole_exchanges(messages: list[Message], omitted: Counter[str]) -> list[Message]:
    """The system prompt, and what lies between the first question and the last answer. Raises LeftOut if nothing."""
    roles = [message["role"] for message in messages]
    start = roles.index("user") if "user" in roles else len(roles)
    if not (end := max((at + 1 for at in range(start, len(roles)) if roles[at] == "assistant"), default=0)):
        raise LeftOut("conversation{s} without a question and its answer")
    system = [message for message in messages[:start] if message["role"] == "system"]
    omitted["turn{s} before the first question"] += start - len(system)
    omitted["turn{s} after the last answer"] += len(messages) - end
    return system + messages[start:end]


def alternating(fields: Fields, texts: list[str]) -> list[Message]:
    """Messages whose roles alternate, starting with the user."""
    return [
        with_weight(message_of("assistant" if n % 2 else "user", text), fields.reading) for n, text in enumerate(texts)
    ]


def messages_spelling(fields: Fields) -> str | None:
    """Which of messages, sharegpt and exchanges the row's list of messages is, if it has one."""
    items = fields.get(*MESSAGES)
    if isinstance(items, str) and items.lstrip().startswith("[") and "{" in items[:20]:
        return "sharegpt" if re.search("[\"']from[\"']:", items[:200]) else "messages"
    if not isinstance(items, list):
        return None
    if items and isinstance(items[0], dict):
        first = Fields(items[0], fields.reading)
        if first.has("from"):
            return "sharegpt"
        if not first.has("role") and first.has(*QUESTION) and first.has(*ANSWER):
            return "exchanges"
    return "messages"


def conversation_messages(fields: Fields, items: list[Any], *, link: bool = True) -> list[Message]:
    """Convert the messages. If the user speaks last, the answer may be in a column of its own."""
    messages = read_messages(fields, items, "messages", link=link)
    if messages and messages[-1]["role"] == "user" and isinstance(answer := fields.get(*ANSWER), str):
        messages.append(with_weight(message_of("assistant", answer), fields.reading))
    return messages


def conversation(fields: Fields) -> Json:
    messages = conversation_messages(fields, fields.items(*MESSAGES))
    question = next((message for message in messages if message["role"] == "user"), None)
    if question and (context := mapped_context(fields)):
        question["content"] = joined(question["content"], context)
    return chat_row(fields, with_mapped_reasoning(fields, messages))


def joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip()) or texts[0]


def mapped_context(fields: Fields) -> str:
    """The column of `--map context=` as text. A list gets a line for each item, and A+B for each column."""
    columns = fields.reading.mapping.get("context")
    value = None if columns is None else fields.get("context")
    if value is None and columns and "+" in columns:
        cells = {name: fields.column(name) for name in columns.split("+")}
        value = [f"{name}: {as_text(cell, name)}" for name, cell in cells.items() if cell not in (None, "")]
        fields.reading.found.update(["context"] if value else [])
    items = value if isinstance(value, list) else [] if value is None else [value]
    return "\n".join(item if isinstance(item, str) else as_json_text(item) for item in items)


def with_mapped_reasoning(fields: Fields, messages: list[Message]) -> list[Message]:
    """Give the last answer a reasoning column. It is read only when mapped, since not every template prints it."""
    mapped = [name for name in REASONING_KEYS if name in fields.reading.mapping]
    value = fields.get(*mapped)
    steps = value if isinstance(value, list) else [] if value is None else [value]
    reasoning = "\n".join(as_text(step, "reasoning") for step in steps)
    if reasoning and messages and messages[-1]["role"] == "assistant":
        messages[-1]["thinking" if mapped == ["thinking"] else "reasoning_content"] = reasoning
    return messages


def turns(fields: Fields) -> Json:
    """A list of messages without roles."""
    return chat_row(fields, alternating(fields, [_utterance(fields, item) for item in fields.items(*MESSAGES, "data")]))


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
    return chat_row(fields, alternating(fields, texts), system or None)


def history(fields: Fields) -> list[Message]:
    items = as_list(fields.get("history"), "history")
    if all(isinstance(item, dict) for item in items):
        return read_messages(fields, items, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        raise Unconvertible("'history' is not a list of [question, answer] pairs.")
    return alternating(fields, [as_text(text, "history") for pair in items for text in pair])


def is_dialogue(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "Assistant:" in value


def is_open_dialogue(value: Any) -> bool:
    """Whether the text is a "Human: ... Assistant:" dialogue that ends where the assistant is to speak."""
    return is_dialogue(value) and value.rstrip().endswith("Assistant:")


def dialogue_turns(text: str) -> list[str]:
    """Split "Human: ... Assistant: ..." into turns. A name inside a line starts a turn only if turns then alternate."""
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
