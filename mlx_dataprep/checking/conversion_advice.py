"""Works out from a sample of a check's faulty rows which --type and --map would read them."""

import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.findings import Finding
from mlx_dataprep.formats.detect import conversion_flags, looks_like
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.sources.json_text import BadJson, parse_json

TRANSCRIPT = "transcript"
_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 2**24


@dataclass(frozen=True)
class LikelyConversion:
    type: str
    flags: str  # for a shell

    @property
    def map(self) -> tuple[str, ...]:
        words = shlex.split(self.flags)
        return tuple(value for flag, value in zip(words[::2], words[1::2], strict=True) if flag == "--map")


def likely_conversion(table: RowTable, marked: Rows, mapping: dict[str, str]) -> LikelyConversion | None:
    """The conversion that most of the marked rows look to need, if it is one that `--type auto` never chooses."""
    rows = _sample(table, marked, joined=any(each.spec.type == TRANSCRIPT for each in table.inputs))
    types = Counter(looks_like(row, mapping) for row in rows)
    name = max(types, key=types.__getitem__, default=None)
    rows = [row for row in rows if looks_like(row, mapping) == name]
    if name is None or looks_like(rows[0], mapping, auto=True) == name:
        return None
    return LikelyConversion(name, conversion_flags(name, rows, mapping))


def with_speakers_in_hints(findings: list[Finding], table: RowTable, policy: RulePolicy) -> list[Finding]:
    """Complete the hints that name --type transcript. A rule sees one row, and the speakers show only in many."""

    def is_partial(rule: str, hint: str) -> bool:
        return rule == "foreign-format" and f"--type {TRANSCRIPT}" in hint

    if not any(is_partial(each.rule, each.hint) for each in findings):
        return findings
    marked = table.row_faults.rows_with(lambda fault: is_partial(fault.rule, fault.hint), len(table))
    if not (conversion := likely_conversion(table, marked, {})):
        return findings
    hint = policy.redact(f"Add {conversion.flags} to convert it on the way.")
    return [replace(each, hint=hint) if is_partial(each.rule, each.hint) else each for each in findings]


def _sample(table: RowTable, marked: Rows, *, joined: bool) -> list[Any]:
    """The first of the marked rows, parsed. With `joined`, a list is a transcript's conversation: a list of rows."""
    rows = marked.nonzero()[0][:_SAMPLE_ROWS]
    sample: list[Any] = []
    for _, line in table.lines(rows[table["source_size"][rows].cumsum() <= _SAMPLE_BYTES], source=True):
        with suppress(BadJson):
            value = parse_json(line)
            sample += value if joined and isinstance(value, list) else [value]
    return sample
