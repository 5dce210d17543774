"""Tells by its name whether a column that nothing reads holds content, and which flags would read it."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from mlx_dataprep.findings import Fault, Remedy, quoted
from mlx_dataprep.formats.names import ANSWER, MESSAGES
from mlx_dataprep.records import Kind

UNUSED_FIELD = "unused-field"
_NO_CONTENT = ("", "[]", "{}", "null", "none", "nan", "n/a", "true", "false", "on", "off", "0", "1")


class _Content(NamedTuple):
    field: str  # what --map calls it
    noun: str
    names: str  # a pattern for the column's name, in snake case
    kinds: tuple[Kind, ...]  # the rows that lack something without it
    is_certain: bool = False  # reading it cannot change what the row was meant to teach


_ANSWERED = (Kind.CHAT, Kind.COMPLETION)
_PROMPTED = (*_ANSWERED, Kind.PREFERENCE, Kind.KTO)
_FIRST_CHOICE = r"a|opa|(option|choice)_?[a1]"
_CONTENTS = (
    _Content(
        "rejected",
        "a rejected answer",
        r"((answer|response|completion|output)_)?(rejected|dispreferred|non_preferred)"
        r"(_(answer|response|completion|output|text|messages))?|(bad|negative|worse)_(answer|response)",
        _ANSWERED,
    ),
    _Content(
        "reasoning",
        "reasoning",
        r"(\w+_)?(reasoning|thinking|think|thoughts?|cot|rationale|scratchpad)"
        r"(_(content|text|trace|steps|process|trajectory|chain))?",
        _ANSWERED,
    ),
    _Content("tools", "tools", r"(available_)?(tool|function)(s|_list|_definitions|_schemas?|_specs?)", _PROMPTED),
    _Content("system", "a system prompt", r"sys(tem)?(_?(prompt|message|instructions?))?", _PROMPTED, True),
    _Content(
        "context",
        "context",
        r"(\w+_)?(contexts?|schema)|(retrieved_)?(documents?|docs|passages?)|paragraphs?|article|evidence|background"
        r"|knowledge|choices|options|input|instruction|question|premise|hypothesis|text_pair|text_?[b2]|sentence_?2",
        _PROMPTED,
    ),
    _Content("context", "the first of several choices", _FIRST_CHOICE, _PROMPTED),
    _Content("role", "a speaker", r"role|speaker|(author|sender)_(role|type)", (Kind.TEXT,)),
    _Content(
        "label",
        "a label",
        r"(\w+_)?labels?(_text|_name)?|class|category|intent|sentiment|emotion|topic",
        (Kind.TEXT,),
    ),
    _Content("answer", "an answer", "|".join((*ANSWER, "reply", "summary", "translation")), (Kind.TEXT,)),
)


def snake_case(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()))


@lru_cache(maxsize=1024)
def _content_of(column: str, kind: Kind) -> _Content | None:
    name = snake_case(column[:80])
    if re.match("(has|is|num|n|use|enable|with|max)_", name):
        return None
    return next((each for each in _CONTENTS if kind in each.kinds and re.fullmatch(each.names, name)), None)


def holds_content(column: str, value: Any, kind: Kind, read: Any) -> bool:
    """Whether a row of this kind plainly loses something without this value. `read` is what the row trains on."""
    if value is None or (content := _content_of(column, kind)) is None:
        return False
    if content.names == _FIRST_CHOICE:
        return value != ""
    if content.field in ("label", "role"):
        return isinstance(value, int | float) or bool(value)
    if content.field == "tools" and isinstance(value, list):
        return any(isinstance(tool, dict) for tool in value)
    texts = [text for text in map(str.strip, _texts(value)) if text[:6].lower() not in _NO_CONTENT]
    trained = "\n".join(_texts(read)) if texts else ""
    return any(text not in trained for text in texts)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def unused_field(column: str, kind: Kind, columns: Collection[str], mapping: dict[str, str]) -> Fault | None:
    """The fault for a column that `holds_content`, unless the user has mapped its field, be it to nothing."""
    content = _content_of(column, kind)
    assert content
    if content.field in mapping:
        return None

    def own(*names: str) -> str:
        mapped = (mapping[name] for name in names if mapping.get(name))
        found = (each for name in names for each in columns if snake_case(each) == name)
        return next(mapped, None) or next(found, names[0])

    settings: dict[str, Any] = {"map": (f"{content.field}={column}",)}
    if content.field == "rejected":
        settings = {"type": "preference", "map": (f"chosen={own(*ANSWER, *MESSAGES)}", f"rejected={column}")}
    elif content.names == _FIRST_CHOICE:
        choices = [name for name in columns if name[:-1] == column[:-1] and name[-1:].lower() in "abcdefgh12345678"]
        settings = {"map": (f"context={'+'.join(choices)}",)}
    elif content.field == "role":
        settings = {"type": "transcript", "map": ("conversation=COLUMN",)}
    elif content.field == "answer":
        settings = {"type": "qa", "map": (f"question={own('text')}", f"answer={column}")}
    elif kind is Kind.TEXT:
        settings = {"type": "classification", "map": (f"label={column}",)}
    remedy = Remedy.safe(**settings) if content.is_certain else Remedy.unsafe(**settings)
    fault = Fault(UNUSED_FIELD, f"{quoted(column)} seems to hold {content.noun}, and is not trained.")
    return fault.offering(remedy, hint=f"To read it, add {{}}. If it is not needed, add --map {content.field}=")
