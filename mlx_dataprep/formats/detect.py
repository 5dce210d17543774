"""Tells a row's type from its fields."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from mlx_dataprep.formats.conversations import ANSWER, MESSAGES, QUESTION, REQUEST, is_open_transcript
from mlx_dataprep.formats.fields import Fields, Reading, as_switch
from mlx_dataprep.formats.preferences import CHOSEN, LABEL, REJECTED

# A type, and the fields that give it away. The first that fits wins.
_TELLTALES = (
    ("input_output", ("segments",)),
    ("self_instruct", ("instruction", "instances")),
    ("reflection", ("instruction", "output", "reflection", "corrected")),
    ("alpaca", ("instruction", "output")),
    ("gpteacher", ("instruction", "response")),
    ("context_qa", ("article", "question", "answer")),
    ("explainchoice", ("question", "choices", "solution")),
    ("explainchoice", ("question", "choices", "explanation")),
    ("alpaca_chat.load_camel_ai", ("message_1", "message_2")),
    ("summarizetldr", ("article", "summary")),
    ("metharme", ("prompt", "generation")),
    ("creative_acr.load_answer", ("instruction", "revision")),
)


def looks_like(row: Any, mapping: dict[str, str] | None = None) -> str | None:
    """The `--type` that would read this row."""
    mapping = mapping or {}
    if isinstance(row, list):
        row = {"messages": row} if row and isinstance(row[0], dict) else None
    if not isinstance(row, dict):
        return "text" if isinstance(row, str) else None
    fields = Fields(row, Reading(mapping))
    if fields.has(*CHOSEN) and fields.has(*REJECTED):
        return "preference"
    # Many supervised sets have a 0 or 1 as `label`, which says nothing about their quality.
    label = fields.get(*LABEL)
    stated = str(label).lower() in ("true", "false") or "label" in mapping or fields.has("kto_tag")
    if stated and as_switch(label) is not None and fields.has(*MESSAGES, "completion", "output", "response"):
        return "kto"
    if "text" in mapping and fields.has("text"):
        return "text"
    if chat := _conversation(fields):
        return chat
    return _instruction(fields) or ("text" if isinstance(fields.get("text"), str) else None)


def _conversation(fields: Fields) -> str | None:
    items = fields.get(*MESSAGES)
    if isinstance(items, str) and items.lstrip().startswith("[") and "{" in items[:20]:
        return "sharegpt" if re.search("[\"']from[\"']:", items[:200]) else "messages"
    if not isinstance(items, list):
        return None
    if items and isinstance(items[0], dict):
        first = Fields(items[0], fields.reading)
        if first.has("from"):
            return "sharegpt"
        if not first.has("role") and first.has(*QUESTION) and first.has(*ANSWER):
            return "exchanges"
    return "messages"


def _instruction(fields: Fields) -> str | None:
    if is_open_transcript(fields.get("instruction")) and fields.has("output"):
        return "belle"
    # What the user maps wins over what the row happens to have.
    mapped = {name for name, column in fields.reading.mapping.items() if column} & {*REQUEST, *ANSWER}
    for name, telltales in _TELLTALES:
        if all(map(fields.has, telltales)) and mapped <= set(telltales):
            return name
    if (fields.has(*REQUEST) or fields.has(*QUESTION)) and fields.has(*ANSWER):
        return "qa"
    return "zephyr.nectar" if fields.has("prompt") and "'rank'" in str(fields.get("answers")) else None


def detect_type(rows: Iterable[Any], mapping: dict[str, str]) -> str | None:
    """The type that most rows look like."""
    votes = Counter(filter(None, (looks_like(row, mapping) for row in rows)))
    if votes["belle"]:  # it reads Alpaca rows too
        votes["belle"] += votes.pop("alpaca", 0)
    return max(votes, key=votes.__getitem__, default=None)
