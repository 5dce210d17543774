"""A list of messages in any spelling, as the messages that a chat template reads."""

import json
import re
from typing import Any

from mlx_dataprep.errors import UsageError, closest, did_you_mean
from mlx_dataprep.findings import quoted
from mlx_dataprep.formats.fields import Fields, MissingField, Reading, Unconvertible, as_switch, as_text, listed, noun
from mlx_dataprep.formats.tools import link_calls, tool_calls
from mlx_dataprep.records import Message

ROLES = ("system", "user", "assistant", "tool")
_CALL = "function_call"  # an assistant turn whose text is a call
_ROLE_NAMES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
}
_OLD_AXOLOTL_ROLES = {"input": "user", "output": "assistant"}
_MEDIA = re.compile("image|audio|video|file|document")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
MEDIA_FIELDS = ("images", "image", "videos", "video", "audios", "audio")
MEDIA_HINT = "mlx_lm.lora trains on text alone. Remove these rows, or leave them out with --drop unsupported-media."


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def settle_roles(reading: Reading) -> None:
    """Turn the user's `roles`, `roles_to_train` and --map user=NAME into the tables that the rows are read with."""
    names = dict(_ROLE_NAMES)
    for key, value in reading.options.get("roles", {}).items():
        role = _OLD_AXOLOTL_ROLES.get(key, key)
        if role in (*ROLES, _CALL):
            names |= dict.fromkeys(map(str.lower, [value] if isinstance(value, str) else value), role)
        elif value in ROLES:
            names[key.lower()] = value
        else:
            raise UsageError(f"roles: {quoted(key)} is none of {', '.join(ROLES)}.{did_you_mean(key, ROLES)}")
    reading.roles = names | {name.lower(): role for role, name in reading.mapping.items() if name and role in ROLES}
    trained = reading.options.get("roles_to_train", ["assistant"])
    trained = [trained] if isinstance(trained, str) else trained
    for name in trained:
        if name.lower() not in reading.roles:
            raise UsageError(f"roles_to_train: {quoted(name)} is no role.{did_you_mean(name, reading.roles)}")
    reading.trained = {reading.roles[name.lower()].replace(_CALL, "assistant") for name in trained}


def marked(message: Message, reading: Reading, trained: bool | None = None) -> Message:
    """Add a weight only where it differs from the default, by which just the assistant is trained."""
    if trained is None:
        trained = message["role"] in reading.trained
    if trained != (message["role"] == "assistant"):
        message["weight"] = int(trained)
    return message


def read_messages(fields: Fields, items: list[Any], name: str) -> list[Message]:
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        if isinstance(item, str):
            raise Unconvertible(
                f"Message {number} is text with no role.", "If the speakers take turns, add --type turns."
            )
        child = fields.child(item, name)
        role = _role(child, number)
        message = _message(child, role, number)
        child.finish()
        last = messages[-1] if messages else {}
        if role == _CALL and last.get("role") == "assistant" and last.get("weight") == message.get("weight"):
            _join_call(last, message)
        else:
            messages.append(message)
    link_calls(messages)
    return messages


def _join_call(turn: Message, call: Message) -> None:
    """What the assistant says and the calls that it makes next are one turn."""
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
    spelt = name.strip().lower()
    if role := reading.roles.get(spelt) or reading.roles.get(spelt.replace("-", "_")):
        if role in reading.mapping and reading.mapping[role].lower() == spelt:
            reading.found.add(role)
            reading.asked.add(role)
        return role
    near = closest(spelt, reading.roles)
    meant = reading.roles[near].replace(_CALL, "assistant") if near else "user"
    raise Unconvertible(
        f"Message {number} has the unknown role {quoted(name)}.{did_you_mean(spelt, reading.roles)}",
        f"Correct it, or say which of {', '.join(ROLES)} it is, such as --map {meant}={quoted(name)}.",
        "unknown-role",
    )


def _message(item: Fields, role: str, number: int) -> Message:
    content = item.get("content", "value", "text", "message")
    message: Message = {"role": role.replace(_CALL, "assistant"), "content": content}
    if role == _CALL:
        message["content"] = _take_thought(message, content) if isinstance(content, str) else content
        message["tool_calls"] = tool_calls(message["content"], _CALL)
        message["content"] = ""
    elif role == "tool" and content is not None and not isinstance(content, str) and not _are_parts(content):
        message["content"] = json.dumps(content, ensure_ascii=False)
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
    return marked(message, item.reading, trained)


def _extras(item: Fields, message: Message, number: int) -> bool | None:
    """Carry over what templates read beside the content. Returns the message's own training mark."""
    if any(map(item.get, MEDIA_FIELDS)):
        raise Unconvertible(f"Message {number} has images, audio or video.", MEDIA_HINT, "unsupported-media")
    if item.get("train_detail", "training_detail"):
        raise Unconvertible(f"Message {number} marks parts of its text for training.", "Use the type input_output.")
    # Templates that read `thinking` do not read `reasoning_content`, so it keeps its name.
    for names in (("reasoning_content", "reasoning"), ("thinking",), ("name",), ("tool_call_id",)):
        if value := item.get(*names):
            message[names[0]] = value
    if calls := tool_calls(item.get("tool_calls", _CALL), "tool_calls"):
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
    """A tool's result can be a list of parts, or any JSON."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content] if type(content) is list else []
    return bool(kinds) and all(kind in ("text", "image", "image_url", "audio", "video") for kind in kinds)


def _flatten(message: Message, parts: list[Any], number: int) -> None:
    texts: dict[str, list[str]] = {"content": []}
    calls = []
    for part in parts:
        part = {"text": part} if isinstance(part, str) else part
        if not isinstance(part, dict):
            raise Unconvertible(f"Message {number} has a content part that is {noun(part)}, not an object.")
        kind = str(part.get("type") or next(iter(part), ""))
        value = next((part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None), None)
        if _MEDIA.search(kind):
            raise Unconvertible(f"Message {number} has a part of type {quoted(kind)}.", MEDIA_HINT, "unsupported-media")
        if kind in ("tool_call", "tool_use"):
            calls += tool_calls(part if value is None else value, kind)
        elif kind in ("text", "input_text", "output_text", "reasoning", "thinking"):
            if not isinstance(value, str):
                raise Unconvertible(f"Message {number} has a {kind} part without text.")
            texts.setdefault("content" if kind.endswith("text") else "reasoning_content", []).append(value)
        else:
            hint = "The known parts are text, reasoning and tool_call."
            raise Unconvertible(f"Message {number} has a content part of the unknown type {quoted(kind)}.", hint)
    message |= {key: "".join(pieces) for key, pieces in texts.items()}
    if calls:
        message["tool_calls"] = calls
