"""One line of JSONL, parsed and judged as far as that is possible without a model."""

import codecs
import json
from dataclasses import dataclass
from enum import IntFlag
from typing import Any

import orjson
from xxhash import xxh3_64_digest, xxh3_128_digest

from mlx_dataprep.findings import Fault, size_text
from mlx_dataprep.formats.native import kind_of, prompt_length
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.rules.contract import Contract
from mlx_dataprep.rules.shape import MOJIBAKE, has_mojibake, read_example
from mlx_dataprep.sources.json_text import BadJson, parse_leniently

NO_HASHES = bytes(32)
_NO_GROUP = bytes(8)
_CHAT = Kind.CHAT  # looking up an enum's member is slow
_NEXT_ROLE = {"system": "user", "user": "assistant", "assistant": "user"}
_LAST_MESSAGE = b',{"content":'


class Flag(IntFlag):
    BLANK = 1  # no row at all
    TIDIED = 2  # the container changes, the row does not
    ARGUMENTS = 4
    TURN = 8
    TRUNCATED = 16
    SPLIT = 32
    RENDERED = 64
    ADDED_STOP = 128
    REWRITTEN = ARGUMENTS | TURN | TRUNCATED | SPLIT


@dataclass(slots=True)
class Unit:
    """A row on its way to the frozen copy. A policy can make several of one line."""

    example: Example | None
    faults: list[Fault]
    hashes: bytes = NO_HASHES  # 16 bytes for the row, 8 for its prompt, 8 for its group
    kind: int = 0
    flags: int = 0
    data: bytes | None = None  # the line to write, where it is not the source's own
    line: int = 0  # counted from 0 within the block
    start: int = 0
    size: int = 0


def line_too_long(contract: Contract) -> Fault:
    hint = "Shorten it, remove --strict, or use --drop line-too-long." if contract.strict else ""
    return Fault("line-too-long", f"The line is over {size_text(contract.longest_line)}.", hint)


def read_units(data: bytes, contract: Contract) -> list[Unit]:
    lines = data.split(b"\n")
    if not lines[-1]:
        lines.pop()
    # One search of the block spares each of its lines one.
    has_returns = b"\r" in data
    is_quick = b"\\u0022" not in data and not contract.group_by
    longest, chat = contract.longest_line, contract.features.chat
    units, start = [], 0
    for number, line in enumerate(lines):
        is_tidy = not has_returns and line[:1] == b"{"
        body, skipped = (line, 0) if is_tidy else _trimmed(line)
        if len(body) > longest:
            unit = Unit(None, [line_too_long(contract)])
        else:
            unit = (is_quick and _plain_chat(body, chat)) or _any_row(body, contract)
        unit.line, unit.start, unit.size = number, start + skipped, len(body)
        if not is_tidy:
            _note_container(unit, line, body, skipped)
        units.append(unit)
        start += len(line) + 1
    return units


def _trimmed(line: bytes) -> tuple[bytes, int]:
    skipped = len(codecs.BOM_UTF8) if line.startswith(codecs.BOM_UTF8) else 0
    return line[skipped:].rstrip(b"\r"), skipped


def _note_container(unit: Unit, line: bytes, body: bytes, skipped: int) -> None:
    if skipped:
        unit.faults.insert(0, Fault("byte-order-mark", "The line starts with a byte-order mark."))
    # To the trainer a carriage return ends the line, even where JSON takes it for a space.
    if unit.kind and b"\r" in body:
        unit.data = body.replace(b"\r", b" ")
    if skipped or unit.data or len(line) - len(body) > 1:
        unit.flags |= Flag.TIDIED


def _plain_chat(line: bytes, key: str) -> Unit | None:
    """The common row, several times faster: a sound chat with nothing but roles and texts. None for any other."""
    try:
        record = orjson.loads(line)
        messages = record[key]
        role = messages[0]["role"]
        if len(record) != 1 or role == "assistant" or messages[-1]["role"] != "assistant":
            return None
        for message in messages:
            content = message["content"]
            if message["role"] != role or len(message) != 2 or type(content) is not str or not content.strip():
                return None
            role = _NEXT_ROLE[role]
    except (ValueError, LookupError, TypeError):
        return None
    canonical = orjson.dumps(messages, option=orjson.OPT_SORT_KEYS)
    # A repeated key leaves quotation marks in the line that the parsed row lacks.
    if line.count(b'"') != canonical.count(b'"') + 2:
        return None
    hashes = xxh3_128_digest(canonical) + xxh3_64_digest(canonical[: canonical.rfind(_LAST_MESSAGE)]) + _NO_GROUP
    return Unit(Example(_CHAT, record, messages), [MOJIBAKE] if has_mojibake(canonical) else [], hashes, _CHAT)


def _any_row(line: bytes, contract: Contract) -> Unit:
    if not line.strip():
        return Unit(None, [Fault("blank-line", "The line is blank.")], flags=Flag.BLANK)
    try:
        record, faults = parse_leniently(line)
    except BadJson as error:
        return Unit(None, [error.fault])
    unit = judged(record, contract)
    unit.faults[:0] = faults
    return unit


def judged(record: Any, contract: Contract) -> Unit:
    example, faults = read_example(record, contract)
    if example is None:
        return Unit(None, faults, kind=kind_of(record, contract.features) if isinstance(record, dict) else 0)
    if example.segments:
        canonical = prompt = _canonical(example.segments)
    else:
        extras = [example.tools, example.rejected, record.get("label") if example.kind is Kind.KTO else None]
        canonical = _canonical(example.messages) + (_canonical(extras) if any(extras) else b"")
        prompt = _canonical(example.messages[: prompt_length(example)])[:-1]
    if has_mojibake(canonical):
        faults.append(MOJIBAKE)
    group = _NO_GROUP
    if contract.group_by and (value := _field(record, contract.group_by)) is not None:
        group = xxh3_64_digest(_canonical(value))
    return Unit(example, faults, xxh3_128_digest(canonical) + xxh3_64_digest(prompt) + group, example.kind)


def _field(record: Any, name: str) -> Any:
    """A top-level field, or a nested one such as `meta.author`."""
    if name in record:
        return record[name]
    for key in name.split("."):
        record = record.get(key) if isinstance(record, dict) else None
    return record


def _canonical(value: Any) -> bytes:
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    except TypeError:  # integers beyond 64 bits
        return json.dumps(value, sort_keys=True, ensure_ascii=False).encode()
