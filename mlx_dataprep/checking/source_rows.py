"""Reads rows as their sources have them, and finds the secrets there that the rules for a parsed row cannot see."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.parsed_row import Flag
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.findings import Fault
from mlx_dataprep.judging.redaction import line_redactor

SECRET = "secret"
SourceLine = bytes | Iterable[bytes]  # a line that is too long to hold comes in chunks
_IN_SOURCE = Fault(SECRET, "The row's source holds what looks like a secret.")


def source_lines(table: RowTable, rows: Rows) -> Iterator[SourceLine]:
    """The rows before any conversion or edit. They must be in `source_order`."""
    # Rows that could not be converted stand last in the table, so two readers run.
    is_late = rows >= table.checked_rows
    checked, late = _checked(table, rows[~is_late]), table.lines(rows[is_late], source=True)
    return (next(late)[1] if flag else next(checked) for flag in is_late)


def rows_with_secrets(table: RowTable) -> Rows:
    """For each row, whether it has a `secret` finding."""
    return table.row_faults.rows_with(lambda fault: fault.rule == SECRET, len(table))


def find_shadowed_secrets(table: RowTable) -> None:
    """Add a finding where a repeated key hides a secret. The parser skips that value, but the copy has the line."""
    repeats = table.row_faults.rows_with(lambda fault: fault.rule == "duplicate-key", len(table))
    rows = np.flatnonzero(repeats & (table["keys"] > 0) & ~rows_with_secrets(table))
    _add_findings(table, rows, (line for _, line in table.lines(rows)))


def find_rejected_secrets(table: RowTable, rejected: Rows) -> None:
    """Add a finding where rejected.jsonl would get a secret that no rule has seen.

    That happens in a row that is too broken to parse, and in a part that conversion or an edit has removed.
    """
    has_originals = np.array([bool(each.staged and each.staged.originals) for each in table.inputs], bool)
    is_unseen = (table["keys"] == 0) | (table["flags"] & Flag.REWRITTEN > 0) | has_originals[table["input"]]
    rows = np.flatnonzero(rejected & is_unseen & ~rows_with_secrets(table))
    rows = rows[table.source_order(rows)]
    _add_findings(table, rows, source_lines(table, rows))


def _add_findings(table: RowTable, rows: Rows, lines: Iterable[SourceLine]) -> None:
    redact = line_redactor([SECRET])
    assert redact
    found = [any(redact(part) != part for part in ([line] if isinstance(line, bytes) else line)) for line in lines]
    table.row_faults.add(rows[np.array(found, bool)], _IN_SOURCE)


def _checked(table: RowTable, rows: Rows) -> Iterator[SourceLine]:
    oversize = {part.first: part.block for part in table.parts if part.block and part.block.oversize}
    for number, each in enumerate(table.inputs):
        if not len(own := rows[table["input"][rows] == number]):
            continue
        if each.staged and each.staged.originals:
            yield from _lines_of(each.staged.originals, table["staged_line"][own].tolist())
            continue
        for position, line in table.lines(own, source=True):
            block = oversize.get(int(own[position]))
            yield block.chunks(3 * 2**20) if block else line


def _lines_of(path: Path, numbers: list[int]) -> Iterator[bytes]:
    wanted = Counter(numbers)
    with path.open("rb") as stream:
        for number, line in enumerate(stream):
            yield from [line] * wanted[number]
