"""The rule about content that repeats the markup which the template adds."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mlx_dataprep.findings import Fault
from mlx_dataprep.model.engine import Engine
from mlx_dataprep.model.locate import function_of
from mlx_dataprep.records import Json, Message
from mlx_dataprep.rules import template_probes as probes
from mlx_dataprep.rules.conversation import ROLES
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, chat, rule
from mlx_dataprep.rules.rewriting import map_messages
from mlx_dataprep.rules.template_probes import per_engine
from mlx_dataprep.rules.tools import arguments_of

# These patterns also serve as screens, so they keep to what RE2 and Python read alike.
_SPACE = "[ \t\r\n]*"
_TAG = r"<[^ \t\r\n<>\x00]+>|\[/?[A-Z_]+\]"
_LABEL = "(?:#+ )?(?i:user|human|assistant|system|instruction|response|question|answer|observation):"
_OPENER = re.compile(f"{_TAG}|{_LABEL}")
# This leaves out <think>, with which many answers start.
_STARTS_WITH_OPENER = re.compile(rf"{_SPACE}(?:<(?:[^t]|t[^h])[^ \t\r\n<>\x00]*>|\[/?[A-Z_]+\]|{_LABEL})")
_CALL_TAG = re.compile(r"<[^ \t\r\n<>/\x00]*(?i:tool_?calls?)>")


class _Wrapper(NamedTuple):
    """The template's text around a message, in every length that a content could repeat, longest first."""

    openings: list[str]
    closings: list[str]


@per_engine
def _wrapper(engine: Engine, role: str) -> _Wrapper:
    own = {"system": probes.SYSTEM, "user": probes.NEXT_QUESTION, "assistant": probes.ANSWER, "tool": probes.RESULT}
    text = next((text for text in probes.every_role(engine) if own[role] in text), "")
    # Think tags have a rule of their own.
    before, _, after = engine.info.think_pattern.sub("", text).partition(own[role])
    before, after = before.rpartition("qz")[2].rstrip(), after.partition("zq")[0].lstrip()
    # A pair of tags counts by itself too, where the template prints more between them and the content.
    pairs = {tag: closing for tag in re.findall(_TAG, before) if (closing := f"{tag[0]}/{tag[1:]}") in after}
    return _Wrapper(
        [*(before[match.start() :] for match in _OPENER.finditer(before)), *pairs],
        [*[after[: match.end()] for match in re.finditer(_TAG, after)][::-1], *pairs.values()],
    )


def _unwrapped(engine: Engine, role: str, text: str) -> str | None:
    """A content without the template's own markup around it, or None if it has none."""
    if not _STARTS_WITH_OPENER.match(text):
        return None
    wrapper, inner = _wrapper(engine, role), text.strip()
    for depth in range(4):
        if not (opening := next((each for each in wrapper.openings if inner.startswith(each)), None)):
            return inner if depth else None
        closing = next((each for each in wrapper.closings if inner.endswith(each)), "")
        # A sentence about a tag can start with it.
        if not closing and not depth and re.fullmatch(_TAG, opening) and re.match(" [a-z]", inner[len(opening) :]):
            return None
        inner = inner.removeprefix(opening).removesuffix(closing).strip()
    return inner


def _repeated_call_tag(engine: Engine, message: Message) -> str | None:
    """The tag in which the template prints calls, if a message with calls has it in its text too."""
    found = message.get("tool_calls") and _CALL_TAG.search(message["content"])
    return found[0] if found and found[0] in probes.every_role(engine)[-1] else None


def _without_written_calls(message: Message, tag: str) -> str:
    """The message's text without the calls that are also in its `tool_calls`."""
    calls = [(function_of(call)["name"], arguments_of(call)) for call in message["tool_calls"]]
    text, *blocks = message["content"].split(tag)
    kept = [text]
    for block in blocks:
        written, closing, rest = block.partition(f"</{tag[1:]}")
        is_repeated = False
        with suppress(ValueError, RecursionError):
            call = json.loads(written)
            is_repeated = bool(closing) and isinstance(call, dict) and (call.get("name"), arguments_of(call)) in calls
        kept.append(rest if is_repeated else tag + block)
    return "".join(kept).strip()


def _remove_wrappers(row: Row) -> Iterator[Json]:
    engine = row.engine
    assert engine

    def unwrapped(message: Message) -> Message:
        if not (role := ROLES.get(message["role"])) or not isinstance(message.get("content"), str):
            return message
        if tag := _repeated_call_tag(engine, message):
            message = message | {"content": _without_written_calls(message, tag)}
        inner = _unwrapped(engine, role, message["content"])
        # Several results in one message would be left with the tags between them.
        if inner is None or any(opening in inner for opening in _wrapper(engine, role).openings):
            return message
        return message | {"content": inner} if inner or role == "tool" else message

    yield map_messages(row.example, row.settings, lambda messages: list(map(unwrapped, messages)))


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="The model is trained on the markup twice over, and meets it only once at inference.",
    hint="Use --fix doubled-markup to take it out of the content, or --drop doubled-markup.",
    example=chat("<|open|>user\nHi<|close|>", "Hello"),
    needs_model=True,
    screen=rf"\x00{_STARTS_WITH_OPENER.pattern}|{_CALL_TAG.pattern}",
    fix=_remove_wrappers,
    fix_is_safe=True,
)
def doubled_markup(row: Row) -> Iterator[Fault]:
    """Content that is already wrapped in what the template adds, such as `<tool_response>`."""
    assert row.engine
    for messages in row.conversations:
        for number, message in enumerate(messages, 1):
            if not isinstance(text := message.get("content"), str) or not (role := ROLES.get(message["role"])):
                continue
            if _unwrapped(row.engine, role, text) is not None:
                yield Fault("doubled-markup", f"Message {number} is already wrapped in what the template adds to it.")
                return
            if "tool_calls" in message and _repeated_call_tag(row.engine, message):
                yield Fault("doubled-markup", f"Message {number} has calls both in tool_calls and in its text.")
                return
