"""Conversations in the request formats of Anthropic's and Gemini's APIs."""

import re
from collections.abc import Iterator
from typing import Any

from mlx_dataprep.findings import quoted, type_name
from mlx_dataprep.formats.conversations import conversation_messages, structured_chat
from mlx_dataprep.formats.fields import Fields, Unconvertible, as_json_text, as_text, unpacked
from mlx_dataprep.formats.messages import MEDIA_HINT, message_of, read_messages
from mlx_dataprep.formats.names import MESSAGES, SYSTEM
from mlx_dataprep.formats.tools import json_objects
from mlx_dataprep.records import Json

_MEDIA_BLOCKS = ("image", "document", "audio", "video")
_MEDIA_PARTS = ("inlineData", "fileData")
_SCHEMA_COUNTS = re.compile("(min|max)(Items|Length|Properties)")


def _items(fields: Fields, *names: str) -> list[Json]:
    """The objects in a list that may be absent or malformed, for detection."""
    try:
        value = unpacked(fields.get(*names), names[0])
    except Unconvertible:
        return []
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _block_types(fields: Fields) -> list[Any]:
    contents = [item["content"] for item in _items(fields, *MESSAGES) if isinstance(item.get("content"), list)]
    return [block.get("type") for content in contents for block in content if isinstance(block, dict)]


def is_anthropic(fields: Fields) -> bool:
    """Whether the row has something of Anthropic's that the `messages` type cannot read."""
    if any(kind in ("tool_result", "redacted_thinking") for kind in _block_types(fields)):
        return True
    return isinstance(fields.get("system"), list) and bool(_items(fields, *MESSAGES))


def has_anthropic_calls(fields: Fields) -> bool:
    """Whether the row has Anthropic's calls, before or after the `messages` type converted it and kept their ids."""
    for message in _items(fields, *MESSAGES):
        for part in (message.get("content"), message.get("tool_calls")):
            for call in part if isinstance(part, list) else ():
                if isinstance(call, dict) and (call.get("type") == "tool_use" or "toolu_" in str(call.get("id"))):
                    return True
    return False


def anthropic(fields: Fields) -> Json:
    items = fields.items(*MESSAGES)
    split = [message for number, item in enumerate(items, 1) for message in _anthropic_messages(fields, item, number)]
    system = fields.get(*SYSTEM)
    tools = [_anthropic_tool(tool) for tool in json_objects(fields.get("tools", "functions"), "tools")]
    messages = conversation_messages(fields, split, link=False)
    return structured_chat(fields, messages, tools, _block_text(system, "The system prompt", "\n\n"))


def _anthropic_tool(tool: Json) -> Json:
    return {key: value for key, value in tool.items() if key != "cache_control"}


def _anthropic_messages(fields: Fields, item: Any, number: int) -> Iterator[Any]:
    """Split a message into its tool results, which Anthropic puts in the user's turn, and whatever else it says."""
    if not isinstance(item, dict) or not isinstance(item.get("content"), list):
        yield item
        return
    rest = []
    has_results = False
    for block in item["content"]:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_result":
            has_results = True
            text = _block_text(block.get("content"), f"A tool result in message {number}", "\n")
            if block.get("is_error"):  # no template has a place for the flag
                fields.reading.leave_out("tool_result.is_error")
                text = text or "Error"
            yield message_of("tool", text) | {"tool_call_id": block.get("tool_use_id")}
        elif kind == "redacted_thinking":
            fields.reading.leave_out("redacted_thinking")
        elif kind == "tool_use":
            rest.append({key: block[key] for key in ("type", "id", "name", "input") if block.get(key) is not None})
        else:
            rest.append(block)
    if rest or not has_results:
        yield item | {"content": rest}


def _block_text(content: Any, subject: str, separator: str) -> str:
    """The text of a system prompt or a tool result, which is a string, a list of blocks, or any other JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    kinds = (
        [block.get("type") if isinstance(block, dict) else None for block in content] if type(content) is list else []
    )
    if media := next((kind for kind in kinds if kind in _MEDIA_BLOCKS), None):
        raise Unconvertible(f"{subject} has a block of type {quoted(media)}.", MEDIA_HINT, "unsupported-media")
    if "text" not in kinds and content != []:
        return as_json_text(content)
    return separator.join(
        as_text(block.get("text"), "text") if kind == "text" else as_json_text(block)
        for kind, block in zip(kinds, content, strict=True)
    )


def has_contents(fields: Fields) -> bool:
    return any("parts" in item for item in _items(fields, "contents")[:1])


def has_parts(fields: Fields) -> bool:
    """Whether Gemini's messages stand under another key than `contents`, or in a bare list."""
    return any(item.keys() <= {"role", "parts"} and "parts" in item for item in _items(fields, *MESSAGES)[:1])


def gemini(fields: Fields) -> Json:
    items = fields.items("contents", *MESSAGES)
    split = [message for number, item in enumerate(items, 1) for message in _gemini_messages(fields, item, number)]
    tools = [tool for group in json_objects(fields.get("tools"), "tools") for tool in _gemini_tools(fields, group)]
    system = fields.get("systeminstruction", *SYSTEM)
    if isinstance(system, str) and re.match(r"""\s*\{\s*["'](parts|role)["']""", system):
        system = unpacked(system, "systemInstruction")  # from a table's cell
    if isinstance(system, dict):
        system = system.get("parts", system)
    texts = [as_text(part.get("text"), "systemInstruction") for part in _parts(system, "The system instruction")]
    return structured_chat(fields, read_messages(fields, split, "contents", link=False), tools, "\n\n".join(texts))


def _camel_case(value: Json) -> Json:
    """Gemini takes keys in both cases. Its Python SDK writes snake case, with null for everything that is unset."""
    return {
        re.sub("(?<=[a-z])_([a-z])", lambda match: match[1].upper(), key): item
        for key, item in value.items()
        if item is not None
    }


def _parts(parts: Any, subject: str) -> Iterator[Json]:
    for part in parts if isinstance(parts, list) else [] if parts is None else [parts]:
        if not isinstance(part, str | dict):
            raise Unconvertible(f"{subject} has a part that is {type_name(part)}, not an object.")
        part = {"text": part} if isinstance(part, str) else _camel_case(part)
        if media := next((key for key in _MEDIA_PARTS if key in part), None):
            raise Unconvertible(f"{subject} has a part of type {media!r}.", MEDIA_HINT, "unsupported-media")
        yield part


def _gemini_messages(fields: Fields, item: Any, number: int) -> Iterator[Json]:
    """Split a message into its function responses and whatever else it says."""
    child = fields.child(item, "contents")
    role = child.get("role") or "user"
    blocks: list[Json] = []
    has_results = False
    for part in _parts(child.need("parts"), f"Message {number}"):
        if "text" in part:
            kind = "thinking" if part.get("thought") else "text"
            blocks += [{"type": kind, "text": text}] if (text := as_text(part["text"], "text")) else []
        if isinstance(result := part.get("functionResponse"), dict):
            has_results = True
            list(_parts(result.get("parts"), f"A function response in message {number}"))  # refuses media
            value = result.get("response")
            text = value if isinstance(value, str) else "" if value is None else as_json_text(value)
            yield message_of("tool", text) | {"tool_call_id": result.get("id"), "name": result.get("name")}
        elif isinstance(call := part.get("functionCall"), dict):
            arguments = call.get("args") or call.get("arguments") or {}
            blocks.append({"type": "tool_use", "id": call.get("id"), "name": call.get("name"), "input": arguments})
        elif "text" not in part and (unknown := next((key for key in part if not key.startswith("thought")), None)):
            hint = "The known parts are text, functionCall and functionResponse."
            raise Unconvertible(f"Message {number} has a part of the unknown type {quoted(unknown)}.", hint)
    child.finish()
    if blocks or not has_results:
        yield {"role": role, "content": blocks}


def _gemini_tools(fields: Fields, group: Json) -> Iterator[Json]:
    if "name" in group or "function" in group:
        yield group
        return
    for key, value in _camel_case(group).items():
        if key != "functionDeclarations":  # a tool that Google runs, such as search
            fields.reading.leave_out(f"tools[].{key}")
            continue
        for declared in map(_camel_case, json_objects(value, key)):
            tool: Json = {name: declared[name] for name in ("name", "description") if name in declared}
            if "parameters" in declared:
                tool["parameters"] = _json_schema(declared["parameters"])
            elif "parametersJsonSchema" in declared:
                tool["parameters"] = declared["parametersJsonSchema"]
            yield tool


def _json_schema(schema: Any) -> Any:
    """Gemini's schema as JSON Schema: types in lower case, and counts as numbers. Property names are not touched."""
    if not isinstance(schema, dict):
        return schema
    result = _camel_case(schema)
    for key, value in result.items():
        if key == "type" and isinstance(value, str):
            result[key] = value.lower()
        elif key in ("properties", "defs", "$defs") and isinstance(value, dict):
            result[key] = {name: _json_schema(item) for name, item in value.items()}
        elif key in ("items", "anyOf", "additionalProperties"):
            result[key] = list(map(_json_schema, value)) if isinstance(value, list) else _json_schema(value)
        elif _SCHEMA_COUNTS.fullmatch(key) and isinstance(value, str) and re.fullmatch("[0-9]{1,18}", value):
            result[key] = int(value)
    if result.get("type") == "type_unspecified":
        del result["type"]
    return result
