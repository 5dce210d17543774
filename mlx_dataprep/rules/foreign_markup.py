"""Rules about text that was formatted for another model or another trainer."""

import re
from collections.abc import Iterator

from mlx_dataprep.findings import Fault, Remedy, quoted
from mlx_dataprep.model.engine import Engine
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.conversation import ROLES
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, chat, rule
from mlx_dataprep.rules.template_probes import every_role, per_engine

# These patterns also serve as screens, so they keep to what RE2 and Python read alike.
_SPACE = "[ \t\r\n]*"
_MARKER = re.compile(
    r"<\|(?:im_[a-z]+|eo[tm]_id|(?:start|end)_header_id|(?:begin|end|start)_?of_?(?:text|turn|role)|python_tag"
    r"|system|user|assistant|prompter|observation|start|end|message|channel|return|call|header_(?:start|end)|eot"
    r"|[A-Z_]+_TOKEN)\|>|<｜[A-Za-z▁]+｜>|<(?:start|end)_of_turn>|<\|turn>|<turn\|>|<</?SYS>>|<seed:[be]os>|<SPECIAL_1[0-2]>"
    r"|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]|\[gMASK\]|\]~b\]|\[e~\["
)
_END_MARKER = "</s>"  # also HTML, so it counts only at the end of a text that has no <s> in its middle
_KEY = r"""\\?["'](?:role|from|content|value)\\?["']"""
_SERIALIZED = re.compile(
    rf"""{_SPACE}"?(?:\{{{_SPACE}\\?["'](?:messages|conversations?)\\?["']:{_SPACE})?(?:\[{_SPACE})?\{{{_SPACE}{_KEY}:"""
)
_SPEAKER = re.compile(r"""["'](?:role|from)\\?["']: ?\\?["'](?:user|assistant|system|human|gpt)\\?["']""")
_SPOKEN = re.compile(r"""["'](?:content|value)\\?["']:""")
_FIRST_SPEAKER = re.compile(f"{_SPACE}(?:### ?)?(?:Human|HUMAN|User|USER):")
_SECOND_SPEAKER = re.compile(r"(?:\n|### ?)(?:Assistant|ASSISTANT):| ASSISTANT:")
_ALPACA = ("### Instruction:", "### Response:")
_WRITTEN_CALL = re.compile(r"(?<!`)<tool_call>(?:\s|\\n)*\{")


def _foreign_markers(text: str, engine: Engine | None) -> list[str]:
    """The markers that are not the model's own, and are not quoted as code."""
    # The even parts stand outside backticks.
    prose = "\n".join(re.split("`+", text)[::2]) if "`" in text else text
    markers = _MARKER.findall(prose)
    if prose.rstrip().endswith(_END_MARKER) and "<s>" not in prose.lstrip()[1:]:
        markers.append(_END_MARKER)
    return [marker for marker in markers if not (engine and _is_own(engine, marker))]


@per_engine
def _is_own(engine: Engine, marker: str) -> bool:
    return marker in engine.info.controls or any(marker in text for text in every_role(engine))


def _is_serialized(text: str) -> bool:
    return bool(_SERIALIZED.match(text) and _SPEAKER.search(text) and _SPOKEN.search(text))


def _is_transcript(text: str, engine: Engine | None) -> bool:
    """Whether a text is a whole prompt in one of the plain-text templates, other than the model's own."""
    second = _SECOND_SPEAKER.search(text) if _FIRST_SPEAKER.match(text) else None
    label = second[0].strip() if second else _ALPACA[1] if all(each in text for each in _ALPACA) else None
    return bool(label and not (engine and _is_own(engine, label)))


@rule(
    Reads.TEXT,
    Level.WARNING,
    harm="To this model it is ordinary text, which it learns to expect and to write.",
    hint="Write each turn as a message of its own, or use --drop foreign-template.",
    example=chat("[INST] What is the capital of Peru? [/INST]", "Lima."),
    screen=rf"{_MARKER.pattern}|{_END_MARKER}|\x00{_SERIALIZED.pattern}|\x00{_FIRST_SPEAKER.pattern}|{_ALPACA[1]}",
)
def foreign_template(row: Row) -> Iterator[Fault]:
    """Another model's chat markers, or a serialized conversation, as text."""
    example, engine = row.example, row.engine
    if example.segments:
        # Such a row may be formatted on purpose. Only a model with another template shows that it is wrong.
        if engine and engine.info.has_template and (markers := _foreign_markers(example.text, engine)):
            yield Fault("foreign-template", f"The text holds {quoted(markers[0])}, a marker of another template.")
        elif _is_serialized(example.text):
            yield Fault("foreign-template", "The text is a conversation written out as JSON.")
    first, markers = 0, []
    for messages in row.conversations:
        for number, message in enumerate(messages, 1):
            # A tool may well return a conversation.
            if not isinstance(text := message.get("content"), str) or ROLES.get(message["role"]) == "tool":
                continue
            if _is_serialized(text) or _is_transcript(text, engine):
                yield Fault("foreign-template", f"Message {number} is a conversation written out as text.")
                return
            markers += _foreign_markers(text, engine)
            first = first or number * bool(markers)
    if markers:
        pattern = "|".join(map(re.escape, sorted(set(markers))[:8]))
        whose = "another model's template" if engine else "a chat template"
        hint = f"Take such markers out with {Remedy.unsafe(remove=(pattern,))}, or use --drop foreign-template."
        yield Fault("foreign-template", f"Message {first} holds {quoted(markers[0])}, a marker of {whose}.", hint)


@rule(
    Reads.TEXT,
    Level.HARMLESS,
    harm="Unless the model's template prints calls in just this form, its server will not recognize them.",
    hint="Add {} to make them structured calls.",
    remedies=(Remedy.safe(type="hermes"),),
    example=chat("When is high tide?", '<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'),
    screen="<tool_call>",
)
def calls_as_text(row: Row) -> Iterator[Fault]:
    """Tool calls that are written into an answer between `<tool_call>` tags, and not given as tool_calls."""
    for number, message in enumerate(row.example.messages if row.example.kind is Kind.CHAT else (), 1):
        is_text = message["role"] == "assistant" and not message.get("tool_calls")
        if is_text and _WRITTEN_CALL.search(message.get("content") or ""):
            yield Fault("calls-as-text", f"Message {number} has a tool call written into its text.")
            return
