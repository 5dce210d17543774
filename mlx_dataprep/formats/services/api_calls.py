"""A request to a model's API with its response, as one chat: OpenAI's chat and Responses forms, and Anthropic's.

Everything becomes Anthropic's blocks, which `api_messages` reads.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

from mlx_dataprep.findings import Fault, quoted
from mlx_dataprep.formats.api_messages import anthropic, gemini
from mlx_dataprep.formats.conversations import joined
from mlx_dataprep.formats.fields import Fields, LeftOut, MissingField, Unconvertible, as_json_text, unpacked
from mlx_dataprep.formats.residue import without_citations
from mlx_dataprep.formats.services.values import dig, list_at, objects_at, text_at
from mlx_dataprep.records import Json

_CALLS = ("function_call", "custom_tool_call", "local_shell_call")
_RESULTS = tuple(f"{call}_output" for call in _CALLS)
ITEMS = ("message", "reasoning", *_CALLS, *_RESULTS)  # of the Responses API
_HOSTED = ("_call", "_call_output", "_tool_result", "server_tool_use", "mcp_tool_use", "mcp_list_tools")
_CUT_OFF = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "pause_turn", "incomplete")
_REFUSED = ("content_filter", "refusal", "safety", "recitation", "blocklist", "prohibited_content", "spii")
_FAILED = ("failed", "cancelled", "canceled", "expired", "errored", "error", "queued", "in_progress")
_ABOUT_A_RESPONSE = ("choices", "candidates", "usage", "status_code", "system_fingerprint")
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def leave_out(kind: str, message: str, hint: str = "") -> NoReturn:
    raise LeftOut(kind, Fault("failed-answer", message, hint))


def require_success(status: str) -> None:
    """Raise LeftOut if a status, or the reason why an answer ended, is not that of a whole answer."""
    if (status := status.lower()) in _CUT_OFF:
        leave_out("cut-off answer{s}", f"The answer was cut off ({status}).")
    if status in _REFUSED:
        leave_out("refused answer{s}", f"The request was refused ({status}).")
    if status in _FAILED:
        leave_out("failed request{s}", f"The request has no answer ({status}).")


def is_responses(fields: Fields) -> bool:
    items = [*objects_at(fields.row, "input"), *objects_at(fields.row, "output")]
    parts = [part for item in items for part in objects_at(item, "content")]
    has_items = any(text_at(item, "type") in ITEMS for item in items)
    has_parts = any(text_at(part, "type") in ("input_text", "output_text") for part in parts)
    return has_items or has_parts or (fields.has("instructions") and any("role" in item for item in items))


def responses(fields: Fields) -> Json:
    """A row with the fields of a request to the Responses API, and those of its response."""
    if not fields.has("input"):
        raise MissingField("The row has no 'input'.", "A response does not repeat its request. Save both in one row.")
    request = {name: fields.get(name) for name in ("instructions", "input", "tools", "previous_response_id")}
    response = {name: fields.get(name) for name in ("status", "error", "incomplete_details")}
    output = fields.get("output", "output_text")
    if output is None and not any(response.values()):
        return exchange(fields, request, None)
    return exchange(
        fields, request, response | {"output": [_answer(output)] if isinstance(output, str) else output or []}
    )


def exchange(fields: Fields, request: Any, response: Any) -> Json:
    """The chat of a request and its response. Raises LeftOut for an answer that failed, was refused or was cut off."""
    if not isinstance(request, dict):
        request = {"input": request}
    if "contents" in request:
        return gemini(
            Fields(request | {"contents": [*list_at(request, "contents"), *_candidate(response)]}, fields.reading)
        )
    asked = next((request[key] for key in ("messages", "input", "prompt") if request.get(key) is not None), None)
    if not isinstance(asked, str | list):
        raise Unconvertible("The request has neither 'messages' nor 'input'.")
    items = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
    answer = [] if response is None else _response_items(response)
    if request.get("previous_response_id") or any(text_at(item, "type") == "item_reference" for item in items):
        leave_out("answer{s} without their earlier turns", "The request continues a conversation that the server kept.")
    answer = answer[len(items) :] if answer[: len(items)] == items else answer  # an agent returns its whole state
    if dig(response, "stop_reason") and text_at(items[-1] if items else {}, "role") == "assistant" and answer:
        items, answer = items[:-1], [_continued(items[-1], answer[0]), *answer[1:]]
    system = [{"role": "system", "content": request[key]} for key in ("instructions", "system") if request.get(key)]
    row = chat_of_items(
        fields, [*system, *items, *answer], unpacked(request.get("tools") or request.get("functions"), "tools")
    )
    last = row["messages"][-1] if row["messages"] and answer else {}
    if response is not None and not (
        last.get("role") == "assistant" and (last["content"].strip() or last.get("tool_calls"))
    ):
        leave_out("failed request{s}", "The response holds no answer.")
    return row


def _continued(start: Json, answer: Any) -> Json:
    """An answer of Anthropic's, with the start that the request gave it."""
    parts = (
        each if isinstance(each, list) else [each or ""] for each in (start.get("content"), dig(answer, "content"))
    )
    return (answer if isinstance(answer, dict) else {}) | _answer([block for part in parts for block in part])


def _candidate(response: Any) -> list[Json]:
    """The answer in a response of Gemini's."""
    first = next(iter(objects_at(response, "candidates")), {})
    require_success(text_at(first, "finishReason") or text_at(first, "finish_reason"))
    if not (parts := list_at(first, "content", "parts")):
        leave_out("failed request{s}", "The response holds no answer.")
    return [{"role": "model", "parts": parts}]


def _answer(content: Any) -> Json:
    return {"role": "assistant", "content": content}


def _response_items(response: Any) -> list[Any]:
    if response in ({}, []):
        return []
    if isinstance(response, list) and all(dig(item, "role") or dig(item, "type") for item in response):
        are_blocks = all(text_at(item, "type") in ("text", "thinking", "tool_use") for item in response)
        items = [_answer(response)] if are_blocks else response
    elif not isinstance(response, dict):
        items = [_answer(response if isinstance(response, str) else as_json_text(response))]
    elif choices := objects_at(response, "choices"):
        require_success(text_at(choices[0], "finish_reason"))
        message = choices[0].get("message")
        items = [{"role": "assistant"} | message if isinstance(message, dict) else _answer(choices[0].get("text"))]
    elif isinstance(response.get("output"), list):
        require_success(text_at(response, "incomplete_details", "reason"))
        require_success("failed" if response.get("error") else text_at(response, "status"))
        items = response["output"]
    elif "role" in response or text_at(response, "type") in ITEMS:
        items = [response]
    elif (response.get("error") and len(response) < 4) or not response.keys().isdisjoint(_ABOUT_A_RESPONSE):
        items = []
    else:
        items = list_at(response, "messages") or [_answer(as_json_text(response))]
    return [_whole_answer(item) for item in items]


def _whole_answer(item: Any) -> Any:
    """An item of a response, without what it says about the response."""
    if not isinstance(item, dict):
        return item
    for key in (
        "stop_reason",
        "finish_reason",
        *(("status",) if text_at(item, "type") in ("message", *_CALLS) else ()),
    ):
        require_success(text_at(item, key))
    if item.get("refusal") or any(part.get("type") == "refusal" for part in objects_at(item, "content")):
        require_success("refusal")
    about = ("stop_reason", "stop_sequence", "finish_reason", "model", "usage", "annotations")
    return {key: value for key, value in item.items() if key not in about}


def chat_of_items(fields: Fields, items: list[Any], tools: Any = None) -> Json:
    """The chat of a list of messages and Responses items. What the assistant says in a row is one turn."""
    messages: list[Json] = []
    for message in _messages(fields, items):
        last = messages[-1] if messages else {}
        if last.get("role") == message["role"] != "tool" and len(last) == len(message) == 2:
            both_speak = all(any(dig(block, "type") == "text" for block in each["content"]) for each in (last, message))
            gap = [{"type": "text", "text": "\n\n"}] if both_speak and message["role"] == "assistant" else []
            last["content"] += gap + message["content"]
        else:
            messages.append(message)
    declared = list(_tools(fields, tools if isinstance(tools, list) else []))
    return anthropic(Fields({"messages": messages, "tools": declared}, fields.reading))


def _messages(fields: Fields, items: list[Any]) -> Iterator[Json]:
    """Each item as a message. Unless it is a tool's result, its content is a list of blocks."""
    omitted = fields.reading.omitted
    for item in items:
        item = fields.child(item, "input").row
        kind, id = text_at(item, "type"), item.get("call_id")
        if kind in _CALLS:
            arguments = (
                {"input": item.get("input")}
                if kind == "custom_tool_call"
                else item.get("arguments", item.get("action"))
            )
            yield _answer([{"type": "tool_use", "id": id, "name": item.get("name", "local_shell"), "input": arguments}])
        elif kind in _RESULTS:
            output = item.get("output")
            result = [_block(part) for part in output] if isinstance(output, list) else output
            yield {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result}]}
        elif kind == "reasoning":
            if text := joined(
                "", *(text_at(part, "text") for part in list_at(item, "content") or list_at(item, "summary"))
            ):
                yield _answer([{"type": "thinking", "thinking": text}])
            else:
                omitted["encrypted reasoning step{s}"] += 1
        elif kind.endswith(_HOSTED) and "role" not in item:
            omitted["step{s} of a tool that the service ran"] += 1
        elif not (role := text_at(item, "role")):
            raise Unconvertible(f"An item has the unknown type {quoted(kind)}." if kind else "A message has no role.")
        else:
            yield _message(fields, item, "system" if role == "developer" else role)


def _message(fields: Fields, item: Json, role: str) -> Json:
    rest = {
        key: value
        for key, value in item.items()
        if key not in ("type", "id", "status", "phase") and value not in (None, [])
    }
    if role in ("tool", "function"):
        return rest | {"role": role, "content": item.get("content") or ""}
    content = item.get("content")
    blocks = [_block(part) for part in (content if isinstance(content, list) else [content] if content else [])]
    kept = [block for block in blocks if not text_at(block, "type").endswith(_HOSTED[2:])]
    fields.reading.omitted["step{s} of a tool that the service ran"] += len(blocks) - len(kept)
    return rest | {"role": role, "content": [block for block in kept if dig(block, "thinking") != ""]}


def _block(part: Any) -> Any:
    kind = text_at(part, "type")
    if isinstance(part, str) or kind in ("input_text", "refusal"):
        return {
            "type": "text",
            "text": part if isinstance(part, str) else text_at(part, "text") or text_at(part, "refusal"),
        }
    if kind == "output_text":
        return {"type": "text", "text": without_citations(text_at(part, "text"))}
    return {"type": "image"} if kind == "input_image" else part


def _tools(fields: Fields, tools: list[Any]) -> Iterator[Any]:
    for tool in tools:
        kind = text_at(tool, "type")
        if kind == "custom" and "input_schema" not in tool:
            yield {"name": tool.get("name"), "description": tool.get("description"), "parameters": _FREE_TEXT}
        elif kind in ("", "function", "custom"):
            yield tool
        else:
            fields.reading.leave_out(f"tools[].{kind[:40]}")
