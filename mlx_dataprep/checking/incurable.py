"""Tries the fixes on the rows that a report lists, so that no hint offers a fix that cannot cure its row."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mlx_dataprep.checking.edits import Editor
from mlx_dataprep.checking.engines import Tokenizers
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.parsed_row import parse_row
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.rules.registry import Reads, rules
from mlx_dataprep.rules.row_settings import RowSettings

_ENOUGH_CURED = 50  # a fix of text is slow, so it is trusted once it has cured this many rows and failed on none


def incurable(table: RowTable, entries: Rows, settings: RowSettings, tokenizers: Tokenizers | None) -> Iterator[int]:
    """The positions of the fault entries that get their rule's hint, which offers its fix, and that it cannot cure.

    The rules about the template try their fixes themselves, and a redaction always cures.
    """
    faults = table.row_faults.faults
    for name in {faults[number].rule for number in set(entries["fault"].tolist())}:
        rule = rules()[name]
        is_tried = rule.fix and not rule.redact and rule.reads in (Reads.STRUCTURE, Reads.TEXT)
        if not is_tried or name in settings.fix:
            continue
        offers = np.array([fault.rule == name and not fault.hint for fault in faults])
        positions = np.flatnonzero(offers[entries["fault"]])
        if not len(positions):
            continue
        engine = tokenizers.reference if tokenizers and rule.needs_model else None
        row_rules = RowRules(replace(settings, fix=(name,), system=None, remove=()), engine)
        editor = Editor(row_rules)
        enough = _ENOUGH_CURED if rule.reads is Reads.TEXT else len(positions)
        cured = 0
        for tried, (position, line) in enumerate(table.lines(entries["row"][positions]), 1):
            if any(fault.rule == name for fault in editor.edited(parse_row(line, row_rules)).faults):
                yield int(positions[position])
            elif (cured := cured + 1) == tried == enough:
                break
