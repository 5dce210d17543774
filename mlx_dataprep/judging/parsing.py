"""Parses a record into an `Example`, or says why it is too broken for any other rule to read."""

from typing import Any

from mlx_dataprep.findings import Fault, Remedy, quoted, type_name
from mlx_dataprep.formats.detect import conversion, kind_of, looks_like
from mlx_dataprep.formats.native import to_example
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.records import PAIRED, REASONING_KEYS, Example, Kind
from mlx_dataprep.rules.conversation import ROLES
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.rules.tools import unrenderable_tools

_ADDED_LATER = (
    *("gemini", "xlam", "glaive", "transcript", "classification", "responses", "traces", "batch", "chatgpt", "claude"),
    *("claude_code", "codex", "slack", "discord"),
)


def read_example(record: Any, rules: RowRules) -> tuple[Example | None, list[Fault]]:
    """The example, unless the row is too broken to render, and the faults in its structure."""
    settings = rules.settings
    kind = kind_of(record, settings.features) if isinstance(record, dict) else Kind.UNREADABLE
    if fault := _unusable(record, kind, settings):
        return None, [fault]
    example = to_example(record, kind, settings.features)
    conversations = list(filter(None, (example.messages, example.rejected)))
    for messages in conversations:
        if fault := _message_type_fault(messages):
            return None, [_foreign(record) or fault if fault.rule == "foreign-format" else fault]
    is_broken = any(unrenderable_tools(messages, example.tools) for messages in conversations)
    return None if is_broken else example, rules.structure(example)


def _message_type_fault(messages: list[Any]) -> Fault | None:
    """The first thing that keeps the messages from being rendered at all."""
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict):
            return Fault("invalid-record", f"Message {number} is {type_name(message)}, not an object.")
        role, content = message.get("role"), message.get("content")
        if not isinstance(role, str):
            if "from" in message:
                return Fault("foreign-format", f"Message {number} has ShareGPT's 'from', not 'role'.")
            return Fault("invalid-record", f"Message {number} has no role.")
        if len(message) == 2 and isinstance(content, str):
            continue
        if isinstance(content, list) and content and all(isinstance(p, dict) and "type" in p for p in content):
            if any(word in str(part["type"]) for part in content for word in ("image", "audio", "video")):
                return Fault("unsupported-media", f"Message {number} has an image, audio or video part.")
            return Fault("foreign-format", f"Message {number} is a list of parts, not text.")
        # Templates print a tool's result as JSON, or refuse it.
        if not isinstance(content, str | None) and ROLES.get(role) != "tool":
            return Fault("invalid-record", f"The content of message {number} is {type_name(content)}, not text.")
        for key in REASONING_KEYS:
            if key in message and not isinstance(message[key], str | None):
                return Fault("invalid-record", f"The {key} of message {number} is {type_name(message[key])}, not text.")
        if message.get("weight") not in (None, 0, 1):
            return Fault("invalid-record", f"The weight of message {number} is neither 0 nor 1.")
    return None


def _foreign(record: Any) -> Fault | None:
    if not (name := looks_like(record)):
        return None
    what = "one message of a conversation" if name == "transcript" else f"the type {name}"
    fault = Fault("foreign-format", f"The row looks like {what}, which mlx-lm cannot read.")
    return fault.offering(conversion(name, [record]), hint="Add {} to convert it on the way.")


def as_invalid_record(fault: Fault) -> Fault:
    """The fault under --drop invalid-record, which has always left out rows of the types that were added later."""
    is_later = fault.rule == "foreign-format" and any(
        each.changes.get("type") in _ADDED_LATER for each in fault.remedies
    )
    return fault._replace(rule="invalid-record") if is_later else fault


def _unusable(record: Any, kind: Kind, settings: RowSettings) -> Fault | None:
    problem = _problem(record, kind, settings)
    if problem is None:
        return None
    is_native = kind in (Kind.CHAT, Kind.TEXT, Kind.SEGMENTS, Kind.COMPLETION)
    if problem.rule == "invalid-record" and (not is_native or isinstance(record.get("tools"), str)):
        return _foreign(record) or problem
    return problem


def _problem(record: Any, kind: Kind, settings: RowSettings) -> Fault | None:
    def invalid(message: str) -> Fault:
        return Fault("invalid-record", message)

    features = settings.features
    if not isinstance(record, dict):
        return invalid(f"The row is {type_name(record)}, not an object.")
    if kind is Kind.UNREADABLE:
        keys = ", ".join(map(quoted, list(record)[:6])) or "no keys"
        return invalid(f"The row has {keys}, not {features.chat}, {features.text}, or {' and '.join(features[:2])}.")
    if kind is Kind.CHAT and record.get("label") is False:
        fault = Fault("foreign-format", "The row is labelled as a bad answer, as in KTO, and would be learned.")
        hint = "Add {}, or --type messages if the label does not judge the answer."
        return fault.offering(Remedy.safe(type="kto"), hint=hint)
    if settings.strict and kind is not Kind.CHAT:
        return Fault("invalid-record", f"A {kind.label} row; --strict takes only chats.", "Remove --strict.")
    if kind is Kind.SEGMENTS:
        parts = record["segments"]
        sound = isinstance(parts, list) and parts and all(map(_is_segment, parts))
        return None if sound else invalid("'segments' is not a list of objects with a text and a true or false label.")
    keys_needed = features.keys_of(kind)[: {Kind.CHAT: 1, Kind.TEXT: 1, Kind.PREFERENCE: 3}.get(kind, 2)]
    is_paired = kind in PAIRED
    wanted = list if kind is Kind.CHAT or (is_paired and isinstance(record["prompt"], list)) else str
    for key in keys_needed:
        if record[key] == [] or (record[key] is None and wanted is str):
            return Fault("invalid-record" if wanted is list else "empty-content", f"{quoted(key)} is empty.")
        if not isinstance(record[key], wanted):
            return invalid(f"{quoted(key)} is {type_name(record[key])}, not {type_name(wanted())}.")
    if is_paired and wanted is list and not all(_is_answer(record[key][0]) for key in keys_needed[1:]):
        return invalid("Each answer must hold only what follows the prompt, starting with the assistant.")
    if is_paired and not isinstance(record.get("system"), str | None):
        return invalid("'system' is not text.")
    if kind is not Kind.TEXT and not isinstance(record.get("tools"), list | None):
        return invalid(f"'tools' is {type_name(record['tools'])}, not a list.")
    return None


def _is_segment(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and isinstance(part.get("label"), bool)


def _is_answer(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"
