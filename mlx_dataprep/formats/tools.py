"""Tool lists and tool calls, in the OpenAI form that chat templates read."""

from contextlib import suppress
from typing import Any

from mlx_dataprep.formats.fields import Fields, Unconvertible, noun, unpacked
from mlx_dataprep.records import Json, Message
from mlx_dataprep.sources.json_text import BadJson, parse_json


def _objects(value: Any, name: str) -> list[Json]:
    try:
        value = unpacked(value, name)
        items = [unpacked(item, name) for item in (value if isinstance(value, list) else [value] if value else [])]
    except Unconvertible as error:
        raise Unconvertible(error.fault.message, "Write it as JSON.", "invalid-tool-call") from None
    for item in items:
        if not isinstance(item, dict):
            raise Unconvertible(f"{name!r} holds {noun(item)}, not an object.", rule="invalid-tool-call")
    return items


def tools_of(fields: Fields) -> Json:
    """What to add to a row: its tools, if it has any."""
    tools = _objects(fields.get("tools", "functions"), "tools")
    return {"tools": [_tool(tool) for tool in tools]} if tools else {}


def _tool(tool: Json) -> Json:
    if "function" in tool or "name" not in tool:
        return tool
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": renamed}


def tool_calls(value: Any, name: str) -> list[Json]:
    """Calls that are in OpenAI's form already stay as they are."""
    return [call if "function" in call else _call(call) for call in _objects(value, name)]


def _call(call: Json) -> Json:
    if not isinstance(call.get("name"), str):
        raise Unconvertible(
            "A tool call has no name.", 'Write it as {"name": ..., "arguments": {...}}.', "invalid-tool-call"
        )
    key = next((key for key in ("arguments", "parameters", "args", "input") if key in call), "arguments")
    if unread := sorted(set(call) - {"id", "type", "name", key}):
        raise Unconvertible(
            f"A tool call has {unread[0][:40]!r} beside its name.", "Put it under arguments.", "invalid-tool-call"
        )
    arguments = call.get(key, {})
    if isinstance(arguments, str):
        with suppress(BadJson):  # for `check` to report
            arguments = parse_json(arguments)
    return {"id": call.get("id"), "type": "function", "function": {"name": call["name"], "arguments": arguments}}


def link_calls(messages: list[Message]) -> None:
    """Give an id to each call that `_call` built without one, and to its result.

    Several templates need ids, and Mistral's accepts only nine letters and digits.
    """
    count = 0
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = []
            for call in message.get("tool_calls", ()):
                if call.get("id", "") is None:
                    count += 1
                    call["id"] = f"call{count:05d}"
                    waiting.insert(0, call["id"])
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop())
