"""One line of JSONL, parsed and judged as far as that is possible without rendering it."""

from dataclasses import dataclass
from enum import IntFlag
from typing import Any

import msgspec
from xxhash import xxh3_64_digest, xxh3_128_digest

from mlx_dataprep.checking.row_keys import field_value
from mlx_dataprep.findings import Fault, size_text
from mlx_dataprep.formats.detect import kind_of
from mlx_dataprep.formats.native import prompt_length
from mlx_dataprep.judging.parsing import read_example
from mlx_dataprep.judging.row_rules import RowRules, reads_tokens
from mlx_dataprep.records import MAX_DEPTH, NO_GROUP, Example, Kind
from mlx_dataprep.rules.inputs import screened_texts
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.sources.json_text import BLANK_LINE, read_line

NO_HASHES = bytes(32)
_TOO_DEEP = Fault("nesting-too-deep", "The row nests lists and objects too deep to be read.")


class Flag(IntFlag):
    BLANK = 1  # a blank line, which is no row
    TIDIED = 2  # a byte-order mark or carriage return is removed; the row is the same
    ARGUMENTS = 4
    TURN = 8
    TRUNCATED = 16
    SPLIT = 32
    ADDED_STOP = 64
    FIXED = 128
    REWRITTEN = ARGUMENTS | TURN | TRUNCATED | SPLIT | FIXED


@dataclass(slots=True)
class ParsedRow:
    """A row on its way to the frozen copy. --turns each and --overflow split make several of one line."""

    example: Example | None
    faults: list[Fault]
    hashes: bytes = NO_HASHES  # 16 bytes for the row, 8 for its prompt, 8 for its group
    kind: int = 0
    reads_tokens: bool = False  # a rule needs this row's own tokens, so it cannot share another's verdict
    flags: int = 0
    fixes: int = 0  # a bit for each of `edit_names` that changed the row
    data: bytes | None = None  # the line to write, where it is not the source's own
    line: int = 0  # counted from 0 within the block
    start: int = 0
    size: int = 0


def line_too_long(settings: RowSettings) -> Fault:
    hint = "Shorten it, remove --strict, or use --drop line-too-long." if settings.strict else ""
    return Fault("line-too-long", f"The line is over {size_text(settings.longest_line)}.", hint)


def parse_row(line: bytes, rules: RowRules, number: int = 0, start: int = 0) -> ParsedRow:
    """Parse and judge a line that has no line end. `number` and `start` are its place in the block."""
    settings = rules.settings
    read = read_line(line, settings.longest_line, None if _TOO_DEEP.rule in settings.skipped else MAX_DEPTH)
    if read.has_value:
        try:
            row = judge_record(read.value, rules)
        except RecursionError:
            row = ParsedRow(None, [_TOO_DEEP])
        row.faults[:0] = read.faults
    elif len(read.body) > settings.longest_line:
        row = ParsedRow(None, [line_too_long(settings)])
    else:
        row = ParsedRow(None, read.faults, flags=Flag.BLANK if BLANK_LINE in read.faults else 0)
    row.line, row.start, row.size = number, start + read.start, len(read.body)
    if read.start:
        row.faults.insert(0, Fault("byte-order-mark", "The line starts with a byte-order mark."))
    # To the trainer a carriage return ends the line, even where JSON takes it for a space.
    if row.kind and b"\r" in read.body:
        row.data = read.body.replace(b"\r", b" ")
    if row.data or row.size < len(line):
        row.flags |= Flag.TIDIED
    return row


def judge_record(record: Any, rules: RowRules) -> ParsedRow:
    """Apply the STRUCTURE and TEXT rules to a parsed line, and hash it."""
    settings = rules.settings
    example, faults = read_example(record, rules)
    if example is None:
        return ParsedRow(None, faults, kind=kind_of(record, settings.features) if isinstance(record, dict) else 0)
    if candidates := rules.candidates(screened_texts(record, [])):
        faults += rules.text(example, candidates)
    return ParsedRow(example, faults, _hashes(example, settings.group_by), example.kind, reads_tokens(candidates))


def _hashes(example: Example, group_by: str | None) -> bytes:
    """Splits depend on these, so they must not change between releases."""
    record = example.record
    if example.segments:
        canonical = prompt = _canonical(example.segments)
    else:
        extras = [example.tools, example.rejected, record.get("label") if example.kind is Kind.KTO else None]
        canonical = _canonical(example.messages) + (_canonical(extras) if any(extras) else b"")
        prompt = _canonical(example.messages[: prompt_length(example)])[:-1]
    group = NO_GROUP
    if group_by and (value := field_value(record, group_by)) is not None:
        group = xxh3_64_digest(_canonical(value))
    return xxh3_128_digest(canonical) + xxh3_64_digest(prompt) + group


def _canonical(value: Any) -> bytes:
    return msgspec.json.encode(value, order="sorted")
