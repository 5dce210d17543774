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


def incurable(table: RowTable, entries: Rows, settings: RowSettings, tokenizers: Tokenizers | None) -> Iterator[int]:
    """The positions of the fault entries that get their rule's hint, which offers its fix, and that it cannot cure.

    The rules about the template try their fixes themselves.
    """
    faults = table.row_faults.faults
    for name in {faults[number].rule for number in set(entries["fault"].tolist())}:
        rule = rules()[name]
        if not rule.fix or rule.reads not in (Reads.STRUCTURE, Reads.TEXT) or name in settings.fix:
            continue
        offers = np.array([fault.rule == name and not fault.hint for fault in faults])
        positions = np.flatnonzero(offers[entries["fault"]])
        if not len(positions):
            continue
        engine = tokenizers.reference if tokenizers and rule.needs_model else None
        row_rules = RowRules(replace(settings, fix=(name,), system=None, remove=()), engine)
        editor = Editor(row_rules)
        for position, line in table.lines(entries["row"][positions]):
            if any(fault.rule == name for fault in editor.edited(parse_row(line, row_rules)).faults):
                yield int(positions[position])
