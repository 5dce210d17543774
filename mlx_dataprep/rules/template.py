"""Rules about what the model's template does to a row: refusing it, or leaving parts of it out."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mlx_dataprep.findings import Fault, Remedy, quoted
from mlx_dataprep.model.engine import Engine, RenderError
from mlx_dataprep.model.locate import Piece, function_of, survives, with_function
from mlx_dataprep.model.rendering import Rendering
from mlx_dataprep.model.values import affected, leaves
from mlx_dataprep.records import Message
from mlx_dataprep.rules.inputs import Rendered
from mlx_dataprep.rules.registry import Level, Reads, chat, declare, rule
from mlx_dataprep.rules.template_calls import (
    arguments_survive,
    encodes_twice,
    is_faint,
    printed_calls,
    renders,
    with_arguments_remedy,
)
from mlx_dataprep.rules.template_fixes import other_spellings, respelled
from mlx_dataprep.rules.tools import calling

_SYSTEM_HINT = "Use --fix {} to put the system text in front of the first user message, or choose another model."
_NO_FIX = "choose another model, or use --drop {}."
_WITH_SYSTEM = {"messages": [{"role": "system", "content": "Be brief."}, *chat("Hi", "Hello")["messages"]]}

declare(
    "template-error",
    Reads.TEMPLATE,
    Level.FATAL,
    finds="A row that the model's template refuses.",
    harm="The trainer raises when the row's batch comes up, perhaps hours into the run.",
    hint="Try --fix template-error, choose another model, or use --drop template-error.",
    fix=other_spellings,
    fix_is_safe=True,
    example=_WITH_SYSTEM,
)


def refusal(error: RenderError, engine: Engine, messages: list[Message], tools: list[Any] | None) -> Fault:
    """The `template-error` for a conversation that the template refused, without any text that it quoted."""
    reason = str(error)
    for text in leaves([[message.get("content"), message.get("tool_calls")] for message in messages]):
        if len(text) > 12 and (at := reason.find(text.strip()[:12])) >= 0:
            reason = reason[:at] + "..."
    fault = with_arguments_remedy(
        Fault("template-error", f"The template raises: {reason.rstrip('.')}."), engine, messages, tools
    )
    return fault._replace(hint=fault.hint or _refusal_hint(engine, messages, tools))


def _refusal_hint(engine: Engine, messages: list[Message], tools: list[Any] | None) -> str:
    """Offer the fix only where it cures the row."""
    for other in respelled(messages):
        if renders(engine, other, tools or None):
            if len(other) < len(messages):
                return _SYSTEM_HINT.format("template-error")
            if any("content" in new and old.get("content") is None for old, new in zip(messages, other, strict=True)):
                return 'Use --fix template-error, which gives every message a content, if only "".'
            return "Use --fix template-error, which writes the row's arguments and empty fields as the template needs."
    if tools == [] and renders(engine, messages, None):
        return "Use --fix template-error, which removes the empty list of tools."
    textless = [message | {"content": ""} if message.get("tool_calls") else message for message in messages]
    if textless != messages and renders(engine, textless, tools):
        return f"Remove the text or the reasoning beside the call, {_NO_FIX.format('template-error')}"
    return f"Edit the row, {_NO_FIX.format('template-error')}"


@rule(
    Reads.TEMPLATE,
    Level.ERROR,
    harm="The model never sees that at inference.",
    hint="Remove the start token from the text; the tokenizer or template adds its own.",
    example={"text": "<|bos|>Once upon a time."},
)
def double_bos(row: Rendered) -> Iterator[Fault]:
    """A row that begins with two start tokens."""
    if len(row.ids) > 1 and row.ids[0] == row.ids[1] == row.engine.info.bos_id:
        yield Fault("double-bos", "The row begins with two start tokens.")


@rule(
    Reads.TEMPLATE,
    Level.HARMLESS,
    harm="The tokens change from day to day, so a later run does not train on what was checked.",
    hint="Train on the day of the check, or use --train-on, which freezes the tokens.",
    example=chat("Hi", "Hello"),
)
def template_date(row: Rendered) -> Iterator[Fault]:
    """A template that prints today's date into the row."""
    today = row.conversation and not row.masked and row.engine.info.today
    if row.conversation and today and today in row.conversation.template_text:
        yield Fault("template-date", "The template prints today's date into the prompt.")


@rule(
    Reads.TEMPLATE,
    Level.ERROR,
    harm="The model learns to write a quoted string where a parser expects an object.",
    hint="Try --fix arguments-double-encoded, choose another model, or use --drop arguments-double-encoded.",
    fix=other_spellings,
    fix_is_safe=True,
    example=calling('{"harbour": "Leith"}'),
)
def arguments_double_encoded(row: Rendered) -> Iterator[Fault]:
    """Tool arguments that the template encodes as JSON a second time."""
    if (rendering := row.conversation) and encodes_twice(rendering):
        hint = f"Give the model a sound template with --chat-template, {_NO_FIX.format('arguments-double-encoded')}"
        fault = Fault("arguments-double-encoded", "The template encodes tool arguments a second time.", hint)
        yield with_arguments_remedy(fault, rendering.engine, rendering.messages, rendering.tools)


@rule(
    Reads.TEMPLATE,
    Level.ERROR,
    harm="The model never sees it, and learns answers that depend on nothing.",
    hint="Try --fix content-dropped, choose a model whose template prints it, or use --allow content-dropped.",
    fix=other_spellings,
    fix_is_safe=True,
    example=_WITH_SYSTEM,
)
def content_dropped(row: Rendered) -> Iterator[Fault]:
    """A message, reasoning, tool definition or call that the template leaves out. Earlier turns' reasoning, or a
    change of case or punctuation, is a warning.
    """
    if not (rendering := row.conversation):
        return
    # A row gets one finding, with the causes of all errors or else of all warnings.
    faults = _losses(rendering)
    if worst := [fault for fault in faults if not fault.soft] or faults:
        fault = worst[0]._replace(message=" ".join(dict.fromkeys(fault.message for fault in worst)))
        yield fault if fault.hint else fault._replace(hint=_loss_hint(rendering))


def _loss_hint(rendering: Rendering) -> str:
    """Offer the fix only where it cures the row."""
    for other in respelled(rendering.messages):
        with suppress(RenderError):
            if all(fault.soft for fault in _losses(Rendering(rendering.engine, other, rendering.tools or None, False))):
                if len(other) < len(rendering.messages):
                    return _SYSTEM_HINT.format("content-dropped")
                return "Use --fix content-dropped, which writes the row as the template needs."
    return "Choose a model whose template prints it, or train without it: --allow content-dropped."


def _losses(rendering: Rendering) -> list[Fault]:
    return [*_lost_pieces(rendering), *_lost_arguments(rendering), *_lost_tools(rendering)]


def _lost_pieces(rendering: Rendering) -> Iterator[Fault]:
    for piece in rendering.pieces:
        if piece.start < 0:
            yield _loss(piece, rendering)
        elif piece.is_altered:
            hint = "See how with 'mlx-dataprep show'. The model meets the same change at inference."
            yield Fault(
                "content-dropped", "The template changes the case or the punctuation of a text.", hint, soft=True
            )


def _loss(piece: Piece, rendering: Rendering) -> Fault:
    role = rendering.messages[piece.message]["role"]
    if piece.part == "call":
        hint = "Choose a model made for tool calls, or give this one such a model's template with --chat-template."
        return Fault("content-dropped", "The template leaves out tool calls.", hint)
    if piece.part == "reasoning" and piece.message < len(rendering.messages) - 1:
        hint = "Models are made to work so. To train on that reasoning, use --turns each."
        return Fault("content-dropped", "The template removes the reasoning of earlier turns.", hint, soft=True)
    if piece.part == "reasoning":
        hint = "Choose a model whose template keeps it, or train without it: --allow content-dropped."
        if "</think>" not in (rendering.messages[-1].get("content") or ""):
            hint = "Try writing it at the start of the answer, between <think> and </think>. " + hint
        return Fault("content-dropped", "The template leaves out the answer's reasoning.", hint)
    if role in ("system", "developer"):
        return Fault("content-dropped", f"The template leaves out the {role} message.")
    if not piece.text:
        fault = Fault("content-dropped", "The template leaves out a tool result that is not text.")
        return fault.offering(Remedy.safe(type="auto"), hint="Write the result as JSON text; {} does that.")
    whose = "a tool result" if role == "tool" else f"text of the {quoted(role, 20).strip(chr(39))}"
    beside = " that stands beside a tool call" if rendering.messages[piece.message].get("tool_calls") else ""
    hint = "To train the calls without that text, use --allow content-dropped. Or choose another model." * bool(beside)
    return Fault("content-dropped", f"The template leaves out {whose}{beside}.", hint)


def _lost_arguments(rendering: Rendering) -> Iterator[Fault]:
    """Arguments cannot carry marks, so they are searched for beside their call's name."""
    is_lost = any(
        not arguments_survive(call, region) or (is_faint(call) and not rendering.arguments_extent(index))
        for index, call, region in printed_calls(rendering)
    )
    if is_lost and not encodes_twice(rendering):
        fault = Fault("content-dropped", "The template leaves out the arguments of tool calls.")
        yield with_arguments_remedy(fault, rendering.engine, rendering.messages, rendering.tools)


def _lost_tools(rendering: Rendering) -> Iterator[Fault]:
    tools = rendering.tools or []
    for index, tool in enumerate(tools):
        function = function_of(tool)
        if not _prints_heading(function, rendering.template_text):
            hint = "Choose a model made for tool calls, or describe the tools in the system message."
            yield Fault("content-dropped", "The template leaves out tool definitions.", hint)
            return
        if (renamed := _renamed_parameters(function.get("parameters"), rendering.template_text)) is not None:
            changed = [*tools[:index], with_function(tool, parameters=renamed), *tools[index + 1 :]]
            if not affected(rendering.engine, rendering.text, rendering.messages, changed):
                hint = 'Write them as JSON Schema, {"type": "object", "properties": {...}}, or choose another model.'
                yield Fault("content-dropped", "The template leaves out the parameters of tools.", hint)
                return


def prints_tool(tool: dict[str, Any], text: str) -> bool:
    """Whether all that `content-dropped` looks for of a tool is plainly in the text."""
    function = function_of(tool)
    return _prints_heading(function, text) and _renamed_parameters(function.get("parameters"), text) is None


def _prints_heading(function: dict[str, Any], text: str) -> bool:
    return all(survives(value, text) for key in ("name", "description") if isinstance(value := function.get(key), str))


def _renamed_parameters(parameters: Any, template_text: str) -> dict[str, Any] | None:
    """The parameters under other names, unless there are none or they are plainly there."""
    if not isinstance(parameters, dict):
        return None
    if not isinstance(named := parameters.get("properties"), dict):
        named = {name: value for name, value in parameters.items() if isinstance(value, dict)}
        return {f"_{name}": value for name, value in named.items()} or None
    if all(name in template_text for name in named):
        return None
    return parameters | {"properties": {f"_{name}": value for name, value in named.items()}}
