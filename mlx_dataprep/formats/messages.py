"""Converts a list of messages in any common spelling to the messages that a chat template reads."""

import re
from typing import Any

from mlx_dataprep.findings import quoted, type_name
from mlx_dataprep.formats.fields import (
    Fields,
    MissingField,
    Unconvertible,
    as_json_text,
    as_switch,
    as_text,
    listed,
)
from mlx_dataprep.formats.speakers import CALL, SKIP, count_skipped, role_of, unknown_speaker, with_weight
from mlx_dataprep.formats.tools import link_calls, tool_calls
from mlx_dataprep.records import Message

_MEDIA = re.compile("image|audio|video|file|document")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_ABOUT_A_CALL = ("caller", "cache_control")  # what Anthropic's API adds to a call
MEDIA_FIELDS = ("images", "image", "videos", "video", "audios", "audio")
MEDIA_HINT = "mlx_lm.lora trains on text alone. Remove these rows, or leave them out with --drop unsupported-media."


def message_of(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def read_messages(fields: Fields, items: list[Any], name: str, *, link: bool = True) -> list[Message]:
    """Convert the items of the field `name`. With `link`, calls without an id get one, and so do their results."""
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        if isinstance(item, str):
            raise Unconvertible(
                f"Message {number} is text with no role.", "If the speakers take turns, add --type turns."
            )
        child = fields.child(item, name)
        role = _role(child, number)
        if role == SKIP:
            continue
        message = read_message(child, role, number)
        child.finish()
        last = messages[-1] if messages else {}
        if role == CALL and last.get("role") == "assistant" and last.get("weight") == message.get("weight"):
            join_call(last, message)
        else:
            messages.append(message)
    if link:
        link_calls(messages)
    return messages


def join_call(turn: Message, call: Message) -> None:
    """Add the calls of `call` to the assistant turn before it."""
    turn["tool_calls"] = [*turn.get("tool_calls", ()), *call.get("tool_calls", ())]
    if "reasoning_content" in call:
        turn["reasoning_content"] = turn.get("reasoning_content", "") + call["reasoning_content"]


def _role(item: Fields, number: int) -> str:
    name, reading = item.get("role", "from", "speaker"), item.reading
    if not isinstance(name, str):
        raise MissingField(
            f"Message {number} has no role.",
            f"Its fields are {listed(item.row)}. Add --map role=KEY; or --type turns if the speakers take turns; or"
            " --type exchanges if each item holds a question and its answer.",
        )
    role = role_of(name, reading)
    if role is None:
        raise Unconvertible.of(unknown_speaker(name, reading, f"Message {number}"))
    if role == SKIP:
        count_skipped(name, reading)
    return role


def read_message(item: Fields, role: str, number: int) -> Message:
    """Convert one message, whose role is known."""
    content = item.get("content", "value", "text", "message")
    message: Message = {"role": role.replace(CALL, "assistant"), "content": content}
    if role == CALL:
        message["content"] = _take_thought(message, content) if isinstance(content, str) else content
        message["tool_calls"] = tool_calls(message["content"], CALL)
        message["content"] = ""
    elif role == "tool" and content is not None and not isinstance(content, str) and not _are_parts(content):
        message["content"] = as_json_text(content)
    elif isinstance(content, list | dict):
        _flatten(message, content if isinstance(content, list) else [content], number)
    elif content is not None:
        message["content"] = as_text(content, "content")
    trained = _extras(item, message, number) if len(item.row) > 2 or content is None else None
    if message["content"] is None:
        if len(message) == 2 and not any(key in item.row for key in ("content", "value")):
            item.need("content")
        message["content"] = ""
    if message["role"] == "assistant" and item.reading.options.get("split_thinking"):
        message["content"] = _take_thought(message, message["content"])
    return with_weight(message, item.reading, trained)


def _extras(item: Fields, message: Message, number: int) -> bool | None:
    """Copy reasoning, name and tool calls into `message`. Returns whether the item says that it is trained."""
    if any(map(item.get, MEDIA_FIELDS)):
        raise Unconvertible(f"Message {number} has images, audio or video.", MEDIA_HINT, "unsupported-media")
    if item.get("train_detail", "training_detail"):
        raise Unconvertible(f"Message {number} marks parts of its text for training.", "Use the type input_output.")
    # Templates that read `thinking` do not read `reasoning_content`, so it keeps its name.
    for names in (("reasoning_content", "reasoning"), ("thinking",), ("name",), ("tool_call_id",)):
        if value := item.get(*names):
            message[names[0]] = value
    if calls := tool_calls(item.get("tool_calls", CALL), "tool_calls"):
        message["tool_calls"] = [*message.get("tool_calls", ()), *calls]
    mark = item.get("weight", "loss_weight", "loss", "train", "training")
    if mark is not None and as_switch(mark) is None:
        raise Unconvertible(f"Message {number} has a weight other than 0 or 1.", "A message is trained or it is not.")
    return as_switch(mark)


def _take_thought(message: Message, text: str) -> str:
    if thought := _THOUGHT.match(text):
        message["reasoning_content"] = message.get("reasoning_content", "") + thought[1].strip()
        return text[thought.end() :]
    return text


def _are_parts(content: Any) -> bool:
    """Whether a tool's result is a list of content parts, and not just any JSON."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content] if type(content) is list else []
    return bool(kinds) and all(kind in ("text", "image", "image_url", "audio", "video") for kind in kinds)


def _flatten(message: Message, parts: list[Any], number: int) -> None:
    """Store a list of content parts as the message's text, reasoning and calls."""
    texts: dict[str, list[str]] = {"content": []}
    calls = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict):
            raise Unconvertible(f"Message {number} has a content part that is {type_name(part)}, not an object.")
        kind = str(part.get("type") or next(iter(part), ""))
        value = next((part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None), None)
        if _MEDIA.search(kind):
            raise Unconvertible(f"Message {number} has a part of type {quoted(kind)}.", MEDIA_HINT, "unsupported-media")
        if kind in ("tool_call", "tool_use"):
            call = {key: item for key, item in part.items() if key not in _ABOUT_A_CALL}
            calls += tool_calls(call if value is None else value, kind)
        elif kind in ("text", "input_text", "output_text", "reasoning", "thinking"):
            if not isinstance(value, str):
                raise Unconvertible(f"Message {number} has a {kind} part without text.")
            texts.setdefault("content" if kind.endswith("text") else "reasoning_content", []).append(value)
        else:
            hint = "The known parts are text, reasoning and tool_call."
            raise Unconvertible(f"Message {number} has a content part of the unknown type {quoted(kind)}.", hint)
    # An answer is cut into parts anywhere, such as around a citation. Anyone else's parts are separate texts.
    join = "".join if message["role"] == "assistant" else _apart
    message |= {key: join(pieces) for key, pieces in texts.items()}
    if calls:
        message["tool_calls"] = calls


def _apart(texts: list[str]) -> str:
    """Join texts, with a blank line between two that have no space there."""
    pieces: list[str] = []
    for text in filter(None, texts):
        pieces += ["\n\n", text] if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()) else [text]
    return "".join(pieces)
