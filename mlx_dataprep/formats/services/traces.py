"""Tables of model calls from tracing tools, whose input and output cells hold messages as JSON."""

import re
from contextlib import suppress
from typing import Any

from mlx_dataprep.formats.fields import Fields, LeftOut, Unconvertible, as_json_text, unpacked
from mlx_dataprep.formats.messages import MEDIA_HINT
from mlx_dataprep.formats.names import QUESTION
from mlx_dataprep.formats.services.api_calls import exchange, require_success
from mlx_dataprep.formats.services.values import dig, list_at, objects_at, text_at
from mlx_dataprep.records import Json

_INPUT = ("input", "inputs", "request", "request_body", "attributes.input.value")
_OUTPUT = ("output", "outputs", "response", "response_body", "attributes.output.value")
_STEP = ("type", "run_type", "span_kind")
_OTHER_STEPS = ("span", "event", "chain", "tool", "retriever", "agent", "embedding", "evaluator", "guardrail", "parser")
_OWN_COLUMNS = {  # Langfuse's, in its tables and in its storage exports
    *("projectId", "traceId", "parentObservationId", "bookmarked", "completionStartTime", "totalCost"),
    *("project_id", "parent_observation_id", "completion_start_time", "usage_details"),
}
_NAMES_A_ROLE = re.compile(r"""\\*["'](role|type|lc)\\*["']\s*:""")
_BROKEN_MESSAGES = re.compile(r"""[\s"]*(\[\s*)?\{\s*\\*["'](role|messages|content|choices|lc)\\*["']""")
_LANGCHAIN_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}
_MOST_LAYERS = 3


def _decoded(cell: Any) -> Any:
    """Langfuse writes a cell as JSON even where it is JSON already. Text stays text."""
    for _ in range(_MOST_LAYERS):
        if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{", '"'))):
            break
        try:
            cell = unpacked(cell, "input")
        except Unconvertible:
            break
    return cell


def is_trace(fields: Fields) -> bool:
    """Whether the row's input is a conversation that waits for an answer, and no other type reads it as one."""
    if fields.has("instruction"):
        return False
    if "input" in fields.row and "output" in fields.row and len(_OWN_COLUMNS.intersection(fields.row)) > 1:
        return True
    cell, output = fields.get(*_INPUT, "messages"), fields.get(*_OUTPUT)
    is_response = bool(dig(output, "choices") or dig(output, "stop_reason"))
    if isinstance(cell, str):
        if not _NAMES_A_ROLE.search(cell, 0, 2**16) or not fields.has(*_INPUT):
            return False
    elif not (isinstance(cell, dict) or is_response):
        return False
    with suppress(RecursionError):
        request = _request(_decoded(cell))
        messages = list_at(request, "messages") or list_at(request, "input")
        last = messages[-1] if messages else {}
        is_waiting = text_at(last, "role") in ("user", "tool", "system") or text_at(last, "type").endswith("_output")
        return output is not None and (is_waiting or is_response)
    return False


def trace(fields: Fields) -> Json:
    if fields.optional_text(*_STEP).lower() in _OTHER_STEPS:
        raise LeftOut("step{s} that called no model")
    error = fields.get("error")
    if fields.optional_text("level").upper() == "ERROR" or (
        error and str(error).lower() not in ("false", '""', "null")
    ):
        require_success("error")
    require_success(fields.optional_text("finish_reason"))
    asked, output = _decoded(fields.need(*_INPUT, "messages")), _decoded(fields.get(*_OUTPUT))
    if any(isinstance(cell, str) and _BROKEN_MESSAGES.match(cell) for cell in (asked, output)):
        hint = "A spreadsheet cuts cells at 32,767 characters, so use the file as it was exported."
        raise Unconvertible("A cell starts as messages do, and is not whole JSON.", hint)
    cells = as_json_text([asked, output])
    if "@@@langfuseMedia:" in cells:
        raise Unconvertible("The row has an image, audio or a file.", MEDIA_HINT, "unsupported-media")
    if "truncated due to size exceeding limit" in cells:
        require_success("length")
    request = _request(asked)
    if request.keys().isdisjoint(("messages", "input", "prompt", "contents")) or request.get("input") == "":
        raise LeftOut("row{s} whose input is no conversation")
    if fields.has("tools"):
        request.setdefault("tools", _decoded(fields.get("tools")))
    return exchange(fields, request, _response(output))


def _request(value: Any) -> Json:
    """The input as an API's request. Around LangChain, Langfuse lists the tools among the messages."""
    if isinstance(value, dict) and isinstance(value.get("kwargs"), dict) and "lc" not in value:
        value = value["kwargs"]  # the arguments of a traced function
    if isinstance(value, dict) and len(value) == 1 and next(iter(value)) in QUESTION:
        [value] = value.values()
    if isinstance(value, dict) and "role" not in value:
        request = dict(value)
    else:
        request = (
            {"messages": [value]}
            if isinstance(value, dict)
            else {"messages" if isinstance(value, list) else "input": value}
        )
    if messages := list_at(request, "messages"):
        messages = [_plain(each) for each in (messages[0] if isinstance(messages[0], list) else messages)]
        tools = [
            each for each in messages if dig(each, "role") == "tool" and dig(each, "content", "type") == "function"
        ]
        request["messages"] = [each for each in messages if each not in tools]
        request |= {"tools": [each["content"] for each in tools]} if tools else {}
    return request


def _response(output: Any) -> Any:
    if generations := list_at(output, "generations"):
        first = generations[0][0] if isinstance(generations[0], list) and generations[0] else generations[0]
        require_success(text_at(first, "generation_info", "finish_reason"))
        return _plain(dig(first, "message")) or text_at(first, "text")
    if messages := list_at(output, "messages"):
        return list(map(_plain, messages))
    return "" if output in (None, "null") else _plain(output)


def _plain(message: Any) -> Any:
    """A message of LangChain's as one of OpenAI's. Anything else stays as it is."""
    inner = dig(message, "kwargs") or dig(message, "data") or message
    named = "".join(map(str, list_at(message, "id")[-1:])).lower().partition("message")[0]
    role = _LANGCHAIN_ROLES.get(text_at(inner, "type") or text_at(message, "type") or named)
    if not role or not isinstance(inner, dict) or "role" in inner or "content" not in inner:
        return message
    calls = [
        {"id": call.get("id"), "name": call.get("name"), "arguments": as_json_text(call.get("args", {}))}
        for call in objects_at(inner, "tool_calls")
    ]
    ending = dig(inner, "response_metadata", "finish_reason") or dig(inner, "response_metadata", "stop_reason")
    extras = {"tool_calls": calls, "tool_call_id": inner.get("tool_call_id"), "finish_reason": ending}
    return {"role": role, "content": inner["content"]} | {key: value for key, value in extras.items() if value}
