"""Rules about well-formed tool calls that teach the wrong thing."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from mlx_dataprep.findings import Fault, quoted
from mlx_dataprep.model.locate import function_of, with_function
from mlx_dataprep.records import Json, Message
from mlx_dataprep.rules.conversation import ROLES
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, rule
from mlx_dataprep.rules.rewriting import map_messages
from mlx_dataprep.rules.tool_schemas import SCHEMA_MAPS, allows_null, alternatives, argument_fault, schema_of
from mlx_dataprep.rules.tools import arguments_of, calling
from mlx_dataprep.sources.json_text import BadJson, parse_json

_LITERALS = ("default", "const", "enum", "examples", "example")  # in a schema, these hold values and not schemas
_SCHEMA = {"type": "object", "properties": {"harbour": {"type": "string"}}, "required": ["harbour"]}
_TOOLS = {"tools": [{"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": _SCHEMA}}]}
_LOOKUP = calling({"harbour": "Leith"})["messages"]
_PROMPT_ROLES = ("system", "developer", "user")
_RESULT_TAG = re.compile(r"<(?:tool|function)_(?:response|result|output)s?>")


def _may_hold_null(value: Any) -> bool:
    """A quick test, which spares most rows a walk through their tools."""
    return b"null" in msgspec.json.encode(value)


def _calls(message: Message) -> list[Json]:
    """A message's calls. Malformed ones are left to invalid-tool-call."""
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def _unpadded_definition(value: Any) -> Any:
    """A tool definition, or a part of one, without null properties and null keywords."""
    if isinstance(value, list):
        return list(map(_unpadded_definition, value))
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if key in SCHEMA_MAPS and isinstance(item, dict):
            kept[key] = {name: _unpadded_definition(each) for name, each in item.items() if each is not None}
        elif key in _LITERALS[:2] or item is not None:
            kept[key] = item if key in _LITERALS else _unpadded_definition(item)
    return kept


def _unpadded_value(value: Any, schemas: list[Any], root: Json, is_nested: bool = True) -> Any:
    """Arguments, or a part of them, without the null fields that none of `schemas` allows or requires."""
    if not isinstance(value, dict | list):
        return value
    schemas = alternatives(schemas, root)
    if isinstance(value, list):
        return [_unpadded_value(item, [schema.get("items") for schema in schemas], root) for item in value]
    declared = [schema["properties"] for schema in schemas if isinstance(schema.get("properties"), dict)]
    others = [schema["additionalProperties"] for schema in schemas if schema.get("additionalProperties") is not None]
    if is_nested and root and not declared and not others:  # a free-form object
        return value
    if not is_nested and not declared and not isinstance(root.get("type"), str):  # parameters listed by name
        declared = [root]
    required = [name for schema in schemas if isinstance(schema.get("required"), list) for name in schema["required"]]
    kept = {}
    for key, item in value.items():
        own = [properties[key] for properties in declared if properties.get(key) is not None] or others
        if item is not None or key in required or any(allows_null(schema, root) for schema in own):
            kept[key] = _unpadded_value(item, own, root)
    return kept


def _unpadded_arguments(call: Json, row: Row) -> Json | None:
    """A call's arguments without padding, or None if they are no object."""
    arguments = arguments_of(call)
    if not arguments or not _may_hold_null(arguments):
        return arguments
    schema = schema_of(row.example.tools, function_of(call).get("name"))
    # Without a schema a null may be meant, unless the row shows that it went through Arrow.
    if schema is None and not any(message.get("tool_calls", ...) is None for message in row.example.messages):
        return arguments
    return _unpadded_value(arguments, [schema], schema or {}, is_nested=False)


def _without_nulls(fields: Json, keep: str = "") -> Json:
    return {key: value for key, value in fields.items() if value is not None or key == keep}


def _remove_padding(row: Row) -> Iterator[Json]:
    """Also remove the other null fields of messages and calls, which Arrow adds in the same way."""

    def unpadded_call(call: Json) -> Json:
        arguments = _unpadded_arguments(call, row)
        if arguments != arguments_of(call):
            is_text = isinstance(function_of(call)["arguments"], str)
            call = with_function(call, arguments=json.dumps(arguments, ensure_ascii=False) if is_text else arguments)
        return _without_nulls(call)

    def unpadded(message: Message) -> Message:
        calls = list(map(unpadded_call, _calls(message)))
        return _without_nulls(message | {"tool_calls": calls or None}, keep="content")

    record = map_messages(row.example, row.settings, lambda messages: list(map(unpadded, messages)))
    tools = _unpadded_definition(row.example.tools)
    yield record | {"tools": tools} if tools else {key: value for key, value in record.items() if key != "tools"}


@rule(
    Reads.STRUCTURE,
    Level.WARNING,
    harm="The model learns to pass other tools' arguments as null, and some templates take any tool_calls for a call.",
    hint="Use --fix null-padding. Parquet files and the datasets library add these nulls.",
    fix=_remove_padding,
    fix_is_safe=True,
    example=calling({"harbour": "Leith", "sku": None}) | _TOOLS,
)
def null_padding(row: Row) -> Iterator[Fault]:
    """What a round trip through Arrow adds: null properties and arguments of other tools, and null or empty
    tool_calls. A null that the tool's schema allows, or gives as the default, is no padding.
    """
    places = []
    if (tools := row.example.tools) and _may_hold_null(tools) and _unpadded_definition(tools) != tools:
        places.append("null fields in its tool definitions")
    for messages in row.conversations:
        for message in messages:
            if "tool_calls" not in message:
                continue
            if message["tool_calls"] in (None, []):
                places.append("null or empty tool_calls")
            elif _may_hold_null(message["tool_calls"]) and any(
                _unpadded_arguments(call, row) != arguments_of(call) for call in _calls(message)
            ):
                places.append("null arguments that the tool does not take")
    if places:
        yield Fault("null-padding", f"The row has {', and '.join(sorted(set(places)))}.")


@rule(
    Reads.STRUCTURE,
    Level.WARNING,
    harm="The model learns to ignore the schema, and makes calls that the tool refuses.",
    hint="Correct the call or the tool's definition, or use --drop schema-mismatch.",
    example=calling({"harbour": 3}) | _TOOLS,
)
def schema_mismatch(row: Row) -> Iterator[Fault]:
    """Call arguments that break the JSON Schema of their tool."""
    example = row.example
    # A rejected answer may be wrong on purpose.
    if not example.tools or example.record.get("label") is False:
        return
    for number, message in enumerate(example.messages, 1):
        for call in _calls(message) if message.get("tool_calls") and message.get("weight") != 0 else ():
            name, arguments = function_of(call).get("name"), _unpadded_arguments(call, row)
            if arguments is not None and (cause := argument_fault(example.tools, name, arguments)):
                yield Fault("schema-mismatch", f"In the call of {quoted(name)} in message {number}, {cause}.")
                return


@rule(
    Reads.STRUCTURE,
    Level.WARNING,
    harm="The model learns to call tools that it was never offered.",
    hint='Add the definitions under "tools", as the server will send them, or use --drop undeclared-tools.',
    example=calling({"harbour": "Leith"}),
)
def undeclared_tools(row: Row) -> Iterator[Fault]:
    """A call in a row that has no tools, and whose prompt does not name the tool either."""
    messages = row.example.messages
    for number, message in enumerate(() if row.example.tools else messages, 1):
        for call in _calls(message) if "tool_calls" in message else ():
            name = str(function_of(call).get("name"))
            prompts = (str(each.get("content")) for each in messages[: number - 1] if each["role"] in _PROMPT_ROLES)
            if not any(_describes(text, name) for text in prompts):
                yield Fault("undeclared-tools", f"Message {number} calls {quoted(name)}, and the row has no tools.")
                return


def _describes(text: str, name: str) -> bool:
    """Whether a prompt offers the tool. A name that is also a plain word counts only where it is written as code."""
    written = (
        re.escape(name) if re.search("[_.A-Z]", name[1:]) else rf"[\"'`]{re.escape(name)}[\"'`]|\b{re.escape(name)}[(:]"
    )
    return bool(re.search(written, text))


def _results_in(message: Message) -> int:
    """How many calls a message answers. Several results may come as one list, or between tags in the user's turn."""
    content = message.get("content")
    if isinstance(content, str) and (tagged := len(_RESULT_TAG.findall(content))):
        return tagged
    if ROLES.get(message["role"]) != "tool":
        return 0
    with suppress(BadJson):
        content = parse_json(content) if isinstance(content, str) and content.startswith("[") else content
    return max(len(content), 1) if isinstance(content, list) and "tool_call_id" not in message else 1


@rule(
    Reads.STRUCTURE,
    Level.WARNING,
    harm="The model learns to answer as if it had a result, so it makes results up.",
    hint="Add a tool message for each call, or use --drop missing-tool-result.",
    example={"messages": [*_LOOKUP[:2], {"role": "user", "content": "Well?"}, _LOOKUP[-1]]} | _TOOLS,
)
def missing_tool_result(row: Row) -> Iterator[Fault]:
    """A call that has no result before the assistant's next answer."""
    caller = waiting = 0
    for number, message in enumerate(row.example.messages, 1):
        if message["role"] != "assistant":
            waiting = waiting and max(waiting - _results_in(message), 0)
        elif calls := _calls(message):
            caller, waiting = caller if waiting else number, waiting + len(calls)
        elif waiting:
            text = f"Message {caller} has a call that gets no result before the answer in message {number}."
            yield Fault("missing-tool-result", text)
            return
