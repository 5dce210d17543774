"""Counts findings and lists the first of each rule. Every command uses this one tally."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from mlx_dataprep.checking.hash_index import Rows, distinct
from mlx_dataprep.checking.parsed_row import Flag
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.findings import Fault, Finding, place
from mlx_dataprep.judging.policy import RulePolicy, edit_or_drop
from mlx_dataprep.rules.dataset import OTHER


class Tally:
    """Findings, capped for each rule and severity, and their whole counts."""

    def __init__(self, policy: RulePolicy, cap: int) -> None:
        self.findings: list[Finding] = []
        self.counts: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self._policy, self._cap = policy, cap

    def add(self, faults: Iterable[Fault], *, left_out: bool = False) -> None:
        """`left_out` says that the faults' row is dropped, so that they block nothing."""
        self.add_findings(self._policy.finding(fault, left_out=left_out) for fault in faults)

    def add_findings(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            is_error = finding.severity == "error"
            self._count(finding.rule, is_error, 1)
            errors = self.errors[finding.rule]
            # Findings without a line are few, and each needs its own fix.
            if not finding.line or (errors if is_error else self.counts[finding.rule] - errors) <= self._cap:
                self.findings.append(finding)

    def add_rows(
        self, table: RowTable, rejected: Rows, incurable: Callable[[Rows], Iterable[int]] | None = None
    ) -> None:
        """`incurable` gives the positions of those listed entries whose hint must not offer a fix."""
        row_faults = table.row_faults
        rows = row_faults.entries["row"]
        order = table.source_order(rows)
        order = order[~_repeats(table, rejected)[order]]
        blocks = row_faults.matching(lambda fault: self._policy.severity(fault) == "error") & ~rejected[rows]
        names, rule_of = np.unique([fault.rule for fault in row_faults.faults], return_inverse=True)
        groups = (2 * rule_of[row_faults.entries["fault"]] + blocks)[order]
        listed = np.zeros(len(order), bool)
        for group in distinct(groups):
            members = np.flatnonzero(groups == group)
            # Findings on rows that stay must not hide behind those on rows that are left out.
            listed[members[np.argsort(rejected[rows[order[members]]], kind="stable")[: self._cap]]] = True
            self._count(str(names[group // 2]), bool(group % 2), len(members))
        entries = row_faults.entries[order[listed]]
        staying = np.flatnonzero(~rejected[entries["row"]])
        hopeless = {staying[each] for each in incurable(entries[staying])} if incurable else set()
        for position, (row, fault) in enumerate(located(table, entries, table.files)):
            own = fault._replace(hint=edit_or_drop(fault.rule)) if position in hopeless else fault
            self.findings.append(self._policy.finding(own, left_out=rejected[row]))

    def _count(self, rule: str, is_error: bool, count: int) -> None:
        self.counts[rule] += count
        if is_error:
            self.errors[rule] += count


def _repeats(table: RowTable, rejected: Rows) -> Rows:
    """For each fault entry, whether another row that was made of the same line has the same finding."""
    entries = table.row_faults.entries
    is_repeat = table["flags"][entries["row"]] & (Flag.TURN | Flag.SPLIT) > 0
    if len(parts := np.flatnonzero(is_repeat)):
        rows, others = entries["row"][parts], entries["other"][parts]
        keys = [table["input"][rows], table["staged_line"][rows], entries["fault"][parts], rejected[rows]]
        keys.append(table.source_keys(others) * (others >= 0))
        is_repeat[parts[np.unique(np.stack(keys), axis=1, return_index=True)[1]]] = False
    return is_repeat


def located(table: RowTable, entries: Rows, names: list[str]) -> Iterator[tuple[int, Fault]]:
    """Turn fault entries into rows and faults with a file and a line. `names` stand for the table's files."""
    faults, files, lines = table.row_faults.faults, table["file"], table["line"]
    for row, number, other in entries.tolist():
        fault = faults[number].at(names[files[row]], int(lines[row]))
        if other >= 0:
            where = place(names[files[other]], int(lines[other]))
            where = (
                "another row made of this line" if (files[other], lines[other]) == (files[row], lines[row]) else where
            )
            fault = fault._replace(message=fault.message.replace(OTHER, where))
        yield row, fault
