"""Works out from a sample of a check's faulty rows which --type and --map would read them."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.findings import Fault, Finding, Remedy
from mlx_dataprep.formats.detect import conversion, looks_like
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.sources.json_text import BadJson, parse_json

TRANSCRIPT = "transcript"
_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 2**24


def likely_conversion(table: RowTable, marked: Rows) -> Remedy | None:
    """The conversion that most of the marked rows look to need, if it is one that `--type auto` never chooses."""
    rows = _sample(table, marked)
    types = Counter(map(looks_like, rows))
    name = max(types, key=types.__getitem__, default=None)
    rows = [row for row in rows if looks_like(row) == name]
    return None if name is None or looks_like(rows[0], auto=True) == name else conversion(name, rows)


def with_speakers_in_hints(findings: list[Finding], table: RowTable, policy: RulePolicy) -> list[Finding]:
    """Complete the hints that name --type transcript. A rule sees one row, and the speakers show only in many."""

    def is_partial(fault: Fault) -> bool:
        return any(remedy.changes.get("type") == TRANSCRIPT for remedy in fault.remedies)

    partial = {(fault.rule, policy.redact(fault.message)) for fault in table.row_faults.faults if is_partial(fault)}
    if not partial or not (remedy := likely_conversion(table, table.row_faults.rows_with(is_partial, len(table)))):
        return findings
    check = "" if remedy.keeps_meaning else " Check each speaker's role and each column: some are guesses, or missing."
    hint = policy.redact(f"Add {remedy} to convert it on the way.{check}")
    return [
        replace(each, hint=hint) if (each.rule, each.message) in partial and not each.left_out else each
        for each in findings
    ]


def _sample(table: RowTable, marked: Rows) -> list[Any]:
    """The first of the marked rows, parsed."""
    rows = marked.nonzero()[0][:_SAMPLE_ROWS]
    sample = []
    for _, line in table.lines(rows[table["source_size"][rows].cumsum() <= _SAMPLE_BYTES], source=True):
        with suppress(BadJson):
            sample.append(parse_json(line))
    return sample
