"""Reads the tool calls in generated text, and judges them against the reference's."""

import json
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from mlx_dataprep.model.locate import function_of
from mlx_dataprep.records import Json, Message
from mlx_dataprep.rules.tool_schemas import argument_fault

# Each verdict implies that the call passed the tests before it.
CallVerdict = Literal["unparsed", "wrong-tool", "invalid-arguments", "valid"]

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_WORD = re.compile(r"[\w.-]+")


class Call(NamedTuple):
    name: str
    arguments: Json


def reference_calls(message: Message) -> list[Call]:
    functions = map(function_of, message.get("tool_calls") or ())
    return [Call(str(each.get("name")), _as_object(each.get("arguments")) or {}) for each in functions]


def read_calls(text: str, tokenizer: Any, tools: list[Any] | None, reference: str) -> list[Call]:
    """Return the calls in `text`, or none if any of them is malformed.

    This uses the parser that `mlx_lm.server` would. Where mlx-lm has none, calls are read as JSON and must carry the
    markup that the template put around those of `reference`.
    """
    if tokenizer.has_tool_calling:
        return _parsed_by_mlx_lm(text, tokenizer, tools)
    names = _names(tools)
    calls, markup = _json_calls(text, names)
    return calls if markup >= _json_calls(reference, names)[1] else []


def tries_to_call(text: str, tokenizer: Any, tools: list[Any] | None) -> bool:
    """Whether a text has a call, even a malformed one where the template has a tag for calls."""
    return bool(plain_calls(text, tools) or (tokenizer.has_tool_calling and tokenizer.tool_call_start in text))


def plain_calls(text: str, tools: list[Any] | None) -> list[Call]:
    """The calls that a text has as JSON, in any markup. Another model's answer need not follow this template."""
    return _json_calls(text, _names(tools))[0]


def judge_calls(calls: list[Call], expected: list[Call], tools: list[Any] | None) -> CallVerdict:
    if not calls:
        return "unparsed"
    if {call.name for call in calls} != {call.name for call in expected}:
        return "wrong-tool"
    return "invalid-arguments" if any(argument_fault(tools, *call) for call in calls) else "valid"


def same_calls(calls: list[Call], expected: list[Call]) -> bool:
    """Whether the names and the arguments' values are equal. Parallel calls may come in any order."""
    left = list(expected)
    for call in calls:
        match = next((n for n, each in enumerate(left) if same_value(list(call), list(each))), None)
        if match is None:
            return False
        del left[match]
    return not left


def same_value(one: Any, other: Any) -> bool:
    """Equality of JSON values: 2 equals 2.0, but true does not equal 1 as it does in Python."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_value(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_value, one, other))
    return isinstance(one, bool) == isinstance(other, bool) and one == other


def _names(tools: list[Any] | None) -> set[str]:
    return {str(function_of(tool).get("name")) for tool in tools or () if isinstance(tool, dict)}


def _parsed_by_mlx_lm(text: str, tokenizer: Any, tools: list[Any] | None) -> list[Call]:
    start, end = tokenizer.tool_call_start, tokenizer.tool_call_end
    calls = []
    for section in text.split(start)[1:]:
        if end and end not in section:
            return []
        try:
            parsed = tokenizer.tool_parser(section.partition(end)[0] if end else section, tools)
        except Exception:  # a parser may raise anything on text that a model made up
            return []
        for each in parsed if isinstance(parsed, list) else [parsed]:
            match each:
                case {"name": str(name), "arguments": dict(arguments)}:
                    calls.append(Call(name, arguments))
                case _:
                    return []
    return calls


def _json_calls(text: str, names: set[str]) -> tuple[list[Call], set[str]]:
    """Return the calls written as JSON objects, and the tags that stand before the first and after the last."""
    calls: list[Call] = []
    markup: set[str] = set()
    decoder, position, previous_end = json.JSONDecoder(), 0, 0
    while (position := text.find("{", position)) >= 0:
        try:
            value, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            position += 1
            continue
        before = text[previous_end:position]
        if call := _json_call(value, before, names):
            markup |= set() if calls else set(TAG.findall(before))
            calls.append(call)
            previous_end = end
        position = end
    return calls, markup | set(TAG.findall(text[previous_end:]))


def _json_call(value: Json, before: str, names: set[str]) -> Call | None:
    """The object is either a whole call, or the arguments of a tool that is named just before it."""
    function = function_of(value)
    name = function.get("name", function.get("tool_name"))
    arguments = _as_object(function.get("arguments", function.get("parameters")))
    if isinstance(name, str) and arguments is not None:
        return Call(name, arguments)
    words = (form for word in reversed(_WORD.findall(before)) for form in (word, word.partition(".")[2]))
    return next((Call(word, value) for word in words if word in names), None)


def _as_object(arguments: Any) -> Json | None:
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return arguments if isinstance(arguments, dict) else None
