"""Converts tool definitions and tool calls to the OpenAI form that chat templates read."""

import math
from contextlib import suppress
from itertools import groupby
from typing import Any

from mlx_dataprep.findings import type_name
from mlx_dataprep.formats.fields import Fields, Unconvertible, unpacked
from mlx_dataprep.records import Json, Message
from mlx_dataprep.sources.json_text import BadJson, parse_json


def json_objects(value: Any, name: str) -> list[Json]:
    """Read one object or a list of them, any of which may be stored as text."""
    try:
        value = unpacked(value, name)
        items = [unpacked(item, name) for item in (value if isinstance(value, list) else [value] if value else [])]
    except Unconvertible as error:
        raise Unconvertible(error.fault.message, "Write it as JSON.", "invalid-tool-call") from None
    for item in items:
        if not isinstance(item, dict):
            raise Unconvertible(f"{name!r} holds {type_name(item)}, not an object.", rule="invalid-tool-call")
    return items


def tools_of(fields: Fields) -> Json:
    """{"tools": [...]} if the row has tools, and otherwise nothing."""
    tools = json_objects(fields.get("tools", "functions"), "tools")
    return {"tools": [openai_tool(tool) for tool in tools]} if tools else {}


def openai_tool(tool: Json) -> Json:
    if "function" in tool or "name" not in tool:
        return tool
    renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": renamed}


def complete_tool(tool: Json) -> Json:
    """`openai_tool`, with the keys that some templates read without testing for them."""
    tool = openai_tool(tool)
    if not isinstance(function := tool.get("function"), dict):
        return tool
    parameters = function.get("parameters") or {"type": "object"}
    if isinstance(parameters, dict) and parameters.get("type") == "object" and not parameters.get("properties"):
        parameters = parameters | {"properties": {}}
    completed = {
        "name": function.get("name"),
        "description": function.get("description") or "",
        "parameters": parameters,
    }
    return tool | {"function": completed | {key: value for key, value in function.items() if key not in completed}}


def tool_calls(value: Any, name: str) -> list[Json]:
    """Convert one call or a list of them. Calls that are already in OpenAI's form are not changed."""
    return [call if "function" in call else _call(call) for call in json_objects(value, name)]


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


def _call_id(number: int) -> str:
    """Several templates need ids, and Mistral's accepts only nine letters and digits."""
    return f"call{number:05d}"


def link_calls(messages: list[Message]) -> None:
    """Give an id to each call that `_call` built without one, and to its result."""
    count = 0
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "assistant":
            waiting = []
            for call in message.get("tool_calls", ()):
                if call.get("id", "") is None:
                    count += 1
                    call["id"] = _call_id(count)
                    waiting.insert(0, call["id"])
        elif message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop())


def renumber_calls(messages: list[Message]) -> list[Message]:
    """Replace every call's id by one that all templates accept, and put each turn's results in the order of its calls.

    A result belongs to the call with its id, else to the first with its name, else to the first that has none yet.
    Order matters because most templates print neither id nor name.
    """
    linked: list[Message] = []
    waiting: dict[int, Json] = {}  # the calls without a result, as the source has them, by their new number
    count = 0
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = [_link_result(message, waiting) for message in run]
            linked += [result for _, result in sorted(results, key=lambda pair: pair[0])]
            continue
        for message in run:
            if calls := message.get("tool_calls"):
                waiting = dict(enumerate(calls, count + 1))
                count += len(calls)
                renumbered = [
                    {"id": "", "type": "function"} | call | {"id": _call_id(n)} for n, call in waiting.items()
                ]
                message = message | {"tool_calls": renumbered}
            linked.append(message)
    return linked


def _link_result(result: Message, waiting: dict[int, Json]) -> tuple[float, Message]:
    """The number of the result's call, and the result with that call's id. `check` reports one that has no call."""
    wanted, name = result.get("tool_call_id"), result.get("name")
    numbers = [number for number, call in waiting.items() if wanted and call.get("id") == wanted]
    if not numbers:
        free = [number for number, call in waiting.items() if not (wanted and call.get("id"))]
        functions = {number: waiting[number]["function"] for number in free}
        named = [number for number, each in functions.items() if isinstance(each, dict) and each.get("name") == name]
        numbers = named if name else free
    if not numbers:
        return math.inf, result | {"tool_call_id": wanted or _call_id(0)}
    del waiting[numbers[0]]
    return numbers[0], {key: result[key] for key in result if key != "name"} | {"tool_call_id": _call_id(numbers[0])}
