"""Writes rejected.jsonl: the rows that were left out, as their sources have them and in their order."""

from itertools import groupby
from pathlib import Path

import numpy as np

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.rejected import RejectedWriter
from mlx_dataprep.checking.source_rows import source_lines
from mlx_dataprep.checking.tally import located
from mlx_dataprep.judging.redaction import line_redactor
from mlx_dataprep.records import SPLITS


def write_rejected(checked: Checked, path: Path, names: list[str]) -> Path:
    """Write the check's rejected rows to `path`. `names` are the names to give the table's files."""
    table, rejected, policy = checked.table, checked.selection.rejected, checked.policy
    row_faults = table.row_faults
    is_reason = row_faults.matching(lambda fault: policy.leaves_out(fault) or policy.severity(fault) == "error")
    entries = row_faults.entries[is_reason & rejected[row_faults.entries["row"]]]
    entries = entries[table.source_order(entries["row"])]
    rows = np.flatnonzero(rejected)
    sources = source_lines(table, rows[table.source_order(rows)])
    with RejectedWriter(path, redact=line_redactor(policy.fix)) as writer:
        for row, own in groupby(located(table, entries, names), lambda pair: pair[0]):
            split = SPLITS[checked.selection.split_of[row]]
            writer.add([policy.redacted(fault) for _, fault in own], next(sources), split=split)
    return path
