"""Conversations whose tools, calls and results are written into the text: Hermes' tags, and raw Glaive v2.

They become structured calls, which each model's template then prints in its own markup.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from mlx_dataprep.formats.conversations import conversation_messages, structured_chat, with_system
from mlx_dataprep.formats.fields import Fields, Unconvertible, as_json_text, python_literal
from mlx_dataprep.formats.instructions import question_answer
from mlx_dataprep.formats.messages import message_of
from mlx_dataprep.formats.names import MESSAGES, SYSTEM
from mlx_dataprep.formats.speakers import with_weight
from mlx_dataprep.formats.tools import json_objects, tool_calls
from mlx_dataprep.records import Json, Message
from mlx_dataprep.sources.json_text import BadJson, parse_json

_SPACE = r"(?:\s|\\n)*+"  # parts of the Hermes dataset have a backslash and an n for each line end
_SKIP_SPACE = re.compile(_SPACE)
# A tag opens a call only if something like one follows. Otherwise the text merely mentions the tag.
_CALL = re.compile(rf"<(tool_call|functioncall)>{_SPACE}(?=[{{\[]|<function|[\w.]++(?:\(|\s*<arg_key>))")
_RESPONSE = re.compile(r"\s*<tool_response>(.*?)(?:</tool_response>\s*(?=<tool_response>|\Z)|\Z)", re.DOTALL)
_TOOLS = re.compile(rf"<tools>{_SPACE}(?=[{{\[])")
_QUOTED_ARGUMENTS = re.compile(r"""(\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"arguments"\s*:\s*)'""")
_QUOTED_ARGUMENTS_END = re.compile(r"'\s*\}")
_STRING_OR_BRACKET = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[][{}]""", re.DOTALL)

# A system prompt's instructions for writing the tags. They would contradict those of the model's own template.
_EXAMPLE_CALL = re.compile(rf"<(tool_call|functioncall)>{_SPACE}\{{[^\n]{{0,400}}?\}}{_SPACE}</\1>")
_TAG_INSTRUCTION = re.compile(
    r"</?(?:tools|tool_call|tool_response|functioncall)>|pydantic model json schema|^here are the available tools:"
    r"""|^# tools$|^you may call one or more functions to assist|^\{.*["']functioncall["']""",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"((?<=[.!?]) +|\n)")

_GLAIVE_END = "<|endoftext|>"
_GLAIVE_ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_GLAIVE_SPEAKER = re.compile(r"(?:^|(?<=<\|endoftext\|>))[ \t]*+(USER|ASSISTANT|FUNCTION RESPONSE):", re.MULTILINE)
_GLAIVE_TOOL = re.compile(r"""\{\s*+["']name["']\s*+:""")
_GLAIVE_PREAMBLE = re.compile(r",? with access to the following functions\. Use them if required\s*[-:]?")


def has_tagged_calls(fields: Fields) -> bool:
    items = fields.get(*MESSAGES)
    for item in items if isinstance(items, list) else ():
        text = (item.get("content") or item.get("value")) if isinstance(item, dict) else None
        has_call = isinstance(text, str) and "call>" in text and _CALL.search(text)
        if has_call and item.get("role", item.get("from")) not in ("system", "user", "human"):
            return True
    return False


def hermes(fields: Fields) -> Json:
    if fields.has(*MESSAGES) or not fields.has("output", "response", "completion", "answer"):
        written = with_system(fields, conversation_messages(fields, fields.items(*MESSAGES), link=False))
    else:
        written = question_answer(fields)["messages"]
    tools = json_objects(fields.get("tools", "functions"), "tools")
    messages: list[Message] = []
    for number, message in enumerate(written, 1):
        if message["role"] == "system":
            text, listed = _hermes_system(message["content"], has_tools=bool(tools))
            tools = tools or listed
            messages += [message | {"content": text}] if text else []
        elif message["role"] == "assistant":
            messages.append(_with_calls(message, number))
        elif message["content"].lstrip().startswith("<tool_response>"):
            messages += [with_weight(result, fields.reading) for result in _results(message, messages)]
        else:
            messages.append(message)
    return structured_chat(fields, messages, tools, system="")


def _hermes_system(text: str, *, has_tools: bool) -> tuple[str, list[Json]]:
    """Split a system prompt into its own text and its tools. `has_tools` means that the row lists them too."""
    tools: list[Json] = []
    if start := _TOOLS.search(text):
        position = start.end()
        try:
            while text.startswith(("{", "["), position):
                value, position = _value_at(text, position, "A tool in the system prompt")
                tools += json_objects(value, "tools")
                position = _after_space(text, _after_space(text, position, ","))
        except Unconvertible:
            if not has_tools or (position := text.find("</tools>", position)) < 0:
                raise
        text = f"{text[: start.start()]}\n{text[position:].removeprefix('</tools>')}"
    elif _GLAIVE_PREAMBLE.search(text):
        text, tools = _glaive_system(text)
    elif not (has_tools and "<tool_call>" in text):
        return text, []
    pieces = _SENTENCE_END.split(_EXAMPLE_CALL.sub("\n", text) + "\n")
    sentences = zip(pieces[::2], pieces[1::2], strict=False)
    kept = "".join(end.strip(" ") if _TAG_INSTRUCTION.search(own.strip()) else own + end for own, end in sentences)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in kept.split("\n"))).strip(), tools


def _after_space(text: str, position: int, then: str = "") -> int:
    """The position after any white space, and after `then` if that follows."""
    space = _SKIP_SPACE.match(text, position)
    position = space.end() if space else position
    return position + len(then) if text.startswith(then, position) else position


def _with_calls(message: Message, number: int) -> Message:
    """Move the calls in an answer's text to its `tool_calls`. A call that is only drafted while thinking stays."""
    text = message["content"]
    position = max(text.find("</think>"), 0) if text.lstrip().startswith("<think>") else 0
    pieces, calls, start = [], [], 0
    while tag := _CALL.search(text, position):
        pieces.append(text[start : tag.start()])
        value, position = _value_at(text, tag.end(), f"A call in message {number}")
        calls += tool_calls(value, tag[1])
        start = position = _after_space(text, _after_space(text, position, f"</{tag[1]}>"))
    if not calls:
        return message
    content = "\n\n".join(piece.strip() for piece in (*pieces, text[start:]) if piece.strip())
    return message | {"content": content, "tool_calls": [*message.get("tool_calls", ()), *calls]}


def _value_at(text: str, start: int, subject: str) -> tuple[Any, int]:
    """Parse the object or list that starts here, as JSON or as Python prints it. Returns it and where it ends."""
    with suppress(ValueError, RecursionError):
        if quoted := _QUOTED_ARGUMENTS.match(text, start):
            return _glaive_call(text, quoted)
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start) if text.startswith(("{", "["), start) else ():
        depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
        if not depth:
            with suppress(BadJson):
                return parse_json(text[start : token.end()], keep_spelling=True), token.end()
            if (value := python_literal(text[start : token.end()])) is not None:
                return value, token.end()
            break
    hint = "Write it as JSON, or leave the row out with --drop invalid-tool-call."
    raise Unconvertible(f"{subject} is not valid JSON.", hint, "invalid-tool-call")


def _glaive_call(text: str, start: re.Match[str]) -> tuple[Any, int]:
    """Glaive puts the arguments between single quotes, and escapes an apostrophe in them only sometimes."""
    for end in islice(_QUOTED_ARGUMENTS_END.finditer(text, start.end()), 20):
        arguments = text[start.end() : end.start()]
        for spelling in (arguments, arguments.replace("\\'", "'")):
            with suppress(BadJson):
                return parse_json(f"{start[1]}{spelling or '{}'}}}"), end.end()
    raise ValueError


def _results(message: Message, earlier: list[Message]) -> Iterator[Message]:
    """One tool message for each <tool_response>, without the {"name", "content"} wrapper of the Hermes dataset."""
    calls = next((each.get("tool_calls", ()) for each in reversed(earlier) if each["role"] == "assistant"), ())
    names = [call["function"].get("name") for call in calls if isinstance(call.get("function"), dict)]
    for response in _RESPONSE.finditer(message["content"]):
        text, closed, after = response[1].rpartition("</tool_response>")
        if not closed or "</tool_response>" in response[0][len(response[1]) :]:
            text, after = response[1], ""
        result = message_of("tool", text.strip().removeprefix("\\n").removesuffix("\\n"))
        if message.get("tool_call_id"):
            result["tool_call_id"] = message["tool_call_id"]
        with suppress(Unconvertible):
            value, end = _value_at(result["content"], 0, "")
            is_whole = isinstance(value, dict) and end == len(result["content"])
            if is_whole and value.keys() - {"tool_call_id"} == {"name", "content"} and value["name"] in names:
                content = value["content"]
                result |= {"content": content if isinstance(content, str) else as_json_text(content)}
                result["name"] = value["name"]
        yield result
        if after.strip():
            yield message_of("user", after.strip())


def is_glaive(fields: Fields) -> bool:
    chat = fields.get("chat")
    return isinstance(chat, str) and bool(_GLAIVE_SPEAKER.match(chat.lstrip()))


def glaive(fields: Fields) -> Json:
    system, tools = _glaive_system(fields.optional_text(*SYSTEM))
    messages = []
    for number, (role, text) in enumerate(_glaive_turns(fields.text("chat").strip()), 1):
        message = with_weight(message_of(role, text.strip().removesuffix(_GLAIVE_END).strip()), fields.reading)
        messages.append(_with_calls(message, number) if role == "assistant" else message)
    return structured_chat(fields, messages, tools, system)


def _glaive_turns(chat: str) -> list[tuple[str, str]]:
    before, *parts = _GLAIVE_SPEAKER.split(chat)
    if before or not parts:
        raise Unconvertible("'chat' does not start with 'USER:'.", "Correct the row, or choose another --type.")
    turns: list[tuple[str, str]] = []
    marks_ends = _GLAIVE_END in chat
    for speaker, text in zip(parts[::2], parts[1::2], strict=True):
        role, last = turns[-1] if turns else ("", "")
        is_ended = last.rstrip().endswith(_GLAIVE_END) or last.endswith("\n\n\n") or speaker == "FUNCTION RESPONSE"
        if role == "assistant" and marks_ends and not is_ended:  # the answer quotes a dialogue
            turns[-1] = role, f"{last}{speaker}:{text}"
        elif speaker != "ASSISTANT" and text.rstrip().endswith(_GLAIVE_END) and " ASSISTANT:" in text:
            question, _, answer = text.partition(" ASSISTANT:")  # both on one line
            turns += [(_GLAIVE_ROLES[speaker], question), ("assistant", answer)]
        else:
            turns.append((_GLAIVE_ROLES[speaker], text))
    return turns


def _glaive_system(text: str) -> tuple[str, list[Json]]:
    """Split a system prompt into its own text and the JSON objects that declare its tools."""
    pieces, tools, position = [], [], 0
    while start := _GLAIVE_TOOL.search(text, position):
        pieces.append(text[position : start.start()])
        tool, position = _value_at(text, start.start(), "A tool in the system prompt")
        tools += json_objects(tool, "tools")
    pieces.append(text[position:])
    own = "\n\n".join(piece.strip() for piece in pieces if piece.strip(" \t\r\n,[]"))
    own = own.removeprefix("SYSTEM:").strip()
    return (_GLAIVE_PREAMBLE.sub(".", own).rstrip(" \n-[") if tools else own), tools
