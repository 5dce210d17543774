"""The rule about malformed tool definitions and calls, and the two ways to write arguments."""

import json
from collections.abc import Iterator
from typing import Any

from mlx_dataprep.findings import Fault, Remedy, quoted
from mlx_dataprep.model.locate import function_of, with_function
from mlx_dataprep.records import Json, Message
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, chat, rule
from mlx_dataprep.sources.json_text import BadJson, parse_json


def _invalid(message: str, hint: str = "", soft: bool = False) -> Fault:
    return Fault("invalid-tool-call", message, hint, soft)


def _name(entry: Any) -> str | None:
    name = function_of(entry).get("name") if isinstance(entry, dict) else None
    return name if isinstance(name, str) and name.strip() else None


def arguments_of(call: dict[str, Any]) -> dict[str, Any] | None:
    """A call's arguments as an object, however they are written."""
    arguments = function_of(call).get("arguments")
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except BadJson:
        return None
    return arguments if isinstance(arguments, dict) else None


def unrenderable_tools(messages: list[Message], tools: list[Any] | None) -> list[Fault]:
    """The faults in tools and calls that keep a row from being rendered."""
    faults = []
    if tools and not all(isinstance(tool, dict) for tool in tools):
        faults.append(Fault("invalid-record", "'tools' holds something that is not an object."))
    for number, message in enumerate(messages, 1):
        if (calls := message.get("tool_calls")) and not (isinstance(calls, list) and all(map(_name, calls))):
            faults.append(_invalid(f"The tool_calls of message {number} are not a list of calls with names."))
    return faults


def calling(arguments: Any) -> Json:
    """A row for a rule's example, in which the assistant calls a tool, gets its result and answers."""
    question, answer = chat("When is high tide in Leith?", "At ten past two.")["messages"]
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    lookup = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "14:10"}]
    return {"messages": [question, *lookup, answer]}


@rule(
    Reads.STRUCTURE,
    Level.ERROR,
    harm="The model learns calls that no parser accepts. A call to an undeclared tool is only a warning.",
    hint='Write {"function": {"name": ..., "arguments": {...}}}, or use --drop invalid-tool-call.',
    example=calling("Leith"),
)
def invalid_tool_call(row: Row) -> Iterator[Fault]:
    """A tool call or definition without a name, arguments that are no JSON object, or a result for another call."""
    for messages in row.conversations:
        yield from unrenderable_tools(messages, row.example.tools) or _call_faults(messages, row.example.tools)


def _call_faults(messages: list[Message], tools: list[Any] | None) -> Iterator[Fault]:
    declared = {_name(tool) for tool in tools or ()}
    if None in declared and any(not _name(tool) and tool.get("type", "function") == "function" for tool in tools or ()):
        yield _invalid("A tool definition has no name.")
    ids: set[str] = set()  # of the latest calls, if each has one
    for number, message in enumerate(messages, 1):
        calls = message.get("tool_calls") or []
        if message.get("function_call"):
            fault = _invalid(f"Message {number} has the old 'function_call', which no template reads.")
            yield fault.offering(Remedy.safe(type="auto"), hint="Add {}.")
        if calls and message["role"] != "assistant":
            yield _invalid(f"Message {number} has tool calls but is not the assistant's.")
        for call in calls:
            if arguments_of(call) is None:
                yield _invalid(f"The arguments of a call in message {number} are not a JSON object.")
            if declared and _name(call) not in declared:
                text = f"Message {number} calls {quoted(_name(call))}, which is not among the row's tools."
                yield _invalid(text, "Declare the tool, or use --drop invalid-tool-call.", soft=True)
        if calls:
            own = [call.get("id") for call in calls]
            ids = set() if None in own else set(map(repr, own))
        answered = message.get("tool_call_id")
        if answered is not None and ids and repr(answered) not in ids:
            yield _invalid(f"The tool_call_id of message {number} matches no call before it.")


def with_arguments(messages: list[Message], form: str) -> list[Message]:
    """The messages with every call's arguments as an `object` or as a `string`. Key order stays."""

    def rewritten(call: dict[str, Any]) -> dict[str, Any]:
        function, arguments = function_of(call), arguments_of(call)
        if arguments is None or isinstance(function["arguments"], str) == (form == "string"):
            return call
        return with_function(
            call, arguments=json.dumps(arguments, ensure_ascii=False) if form == "string" else arguments
        )

    return [
        message | {"tool_calls": list(map(rewritten, message["tool_calls"]))} if message.get("tool_calls") else message
        for message in messages
    ]
