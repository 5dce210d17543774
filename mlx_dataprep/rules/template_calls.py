"""Finds out what a template makes of a row's tool calls, for the rules in `template`."""

import json
from collections.abc import Iterator
from typing import Any

from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.model.engine import Engine, RenderError
from mlx_dataprep.model.locate import function_of, survives, with_function
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.model.values import leaves, scrambled
from mlx_dataprep.records import Message
from mlx_dataprep.rules.tools import arguments_of, with_arguments

_CALLS_FOR_A_HINT = 32


def renders(engine: Engine, messages: list[Message], tools: list[Any] | None) -> str | None:
    """The template's text, or None if it refuses."""
    try:
        return engine.render(messages, tools)
    except RenderError:
        return None


def with_arguments_remedy(fault: Fault, engine: Engine, messages: list[Message], tools: list[Any] | None) -> Fault:
    """Offer the form of arguments that this template prints well, if the row has the other."""
    for form in ("object", "string"):
        other = with_arguments(messages, form)
        if other != messages and (text := renders(engine, other, tools)):
            # Each call is searched for in the whole text, and the first few are enough for a hint.
            calls = [call for message in other for call in message.get("tool_calls") or ()][:_CALLS_FOR_A_HINT]
            survive = all(arguments_survive(call, text) for call in calls)
            if survive and not (
                any(_looks_encoded_twice(call, text) for call in calls)
                and encodes_twice(Rendering(engine, other, tools, False))
            ):
                return fault.offering(Remedy.safe(tool_arguments=form), hint="Add {}; this template needs that form.")
    return fault


def printed_calls(rendering: Rendering) -> Iterator[tuple[int, dict[str, Any], str]]:
    """Each call whose name is printed: its message's index, the call, and the text around the name."""
    calls = [call for message in rendering.messages for call in message.get("tool_calls") or ()]
    names = [piece for piece in rendering.pieces if piece.part == "call"] if calls else []
    for call, name in zip(calls, names, strict=True):
        if name.start >= 0:
            yield (
                name.message,
                call,
                rendering.text[rendering.previous_end(name.start) : rendering.next_start(name.end)],
            )


def encodes_twice(rendering: Rendering) -> bool:
    """Whether the template encodes a call's arguments a second time."""

    def shows_it(rendered: Rendering) -> bool:
        return any(_looks_encoded_twice(call, region) for _, call, region in printed_calls(rendered))

    def without_values(call: dict[str, Any]) -> dict[str, Any]:
        arguments, is_text = scrambled(arguments_of(call)), isinstance(function_of(call).get("arguments"), str)
        return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False) if is_text else arguments)

    if not shows_it(rendering):
        return False
    # A value that is itself JSON text looks the same, so the calls are rendered again with other values.
    messages = [
        message | {"tool_calls": list(map(without_values, message["tool_calls"]))}
        if message.get("tool_calls")
        else message
        for message in rendering.messages
    ]
    try:
        return shows_it(Rendering(rendering.engine, messages, rendering.tools, False))
    except RenderError:
        return True


def _looks_encoded_twice(call: dict[str, Any], region: str) -> bool:
    arguments = arguments_of(call)
    if not arguments:
        return arguments is not None and '"{}"' in region
    forms = [json.dumps(next(iter(arguments)), ensure_ascii=escape) for escape in (False, True)]
    return any(json.dumps(form, ensure_ascii=False)[1:-1] in region for form in forms)


def is_faint(call: dict[str, Any]) -> bool:
    """Whether all of the call's values are so short that a search would find them anywhere."""
    arguments = arguments_of(call)
    return scrambled(arguments) != arguments and all(len(value) < 12 for value in leaves(arguments))


def arguments_survive(call: dict[str, Any], region: str) -> bool:
    written = function_of(call).get("arguments")
    if isinstance(written, str) and survives(written.strip(), region):
        return True
    return all(survives(value, region) for value in leaves(arguments_of(call), numbers=True))
