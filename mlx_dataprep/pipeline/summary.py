"""Boils the table down to findings and figures."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from mlx_dataprep.findings import Fault, Finding, place
from mlx_dataprep.pipeline.index import Rows, distinct
from mlx_dataprep.pipeline.ledger import OTHER
from mlx_dataprep.pipeline.report import Lengths, SourceShare, SplitReport, TokenCounts
from mlx_dataprep.pipeline.selection import Selection
from mlx_dataprep.pipeline.table import Table
from mlx_dataprep.pipeline.units import Flag
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.catalog import Waivers

_USUAL_LIMITS = (512, 1024, 2048, 4096)
_BINS, _LONGEST = 10, 5


class Tally:
    """Findings, capped for each rule and severity, and their whole counts."""

    def __init__(self, waivers: Waivers, cap: int) -> None:
        self.findings: list[Finding] = []
        self.counts: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()
        self._waivers, self._cap = waivers, cap

    def add(self, faults: Iterable[Fault]) -> None:
        for finding in map(self._waivers.finding, faults):
            self.findings.append(finding)
            self._count(finding.rule, finding.severity == "error", 1)

    def add_rows(self, table: Table, rejected: Rows) -> None:
        ledger = table.ledger
        rows = ledger.entries["row"]
        order = table.source_order(rows)
        blocks = ledger.matching(lambda fault: self._waivers.severity(fault) == "error") & ~rejected[rows]
        names, rule_of = np.unique([fault.rule for fault in ledger.faults], return_inverse=True)
        groups = (2 * rule_of[ledger.entries["fault"]] + blocks)[order]
        listed = np.zeros(len(order), bool)
        for group in distinct(groups):
            members = np.flatnonzero(groups == group)
            listed[members[: self._cap]] = True
            self._count(str(names[group // 2]), bool(group % 2), len(members))
        for row, fault in located(table, ledger.entries[order[listed]], table.files):
            self.findings.append(self._waivers.finding(fault, left_out=rejected[row]))

    def _count(self, rule: str, is_error: bool, count: int) -> None:
        self.counts[rule] += count
        if is_error:
            self.errors[rule] += count


def located(table: Table, entries: Rows, names: list[str]) -> Iterator[tuple[int, Fault]]:
    """Ledger entries as rows and faults. `names` stand for the table's files."""
    faults, files, lines = table.ledger.faults, table["file"], table["line"]
    for row, number, other in entries.tolist():
        fault = faults[number].at(names[files[row]], int(lines[row]))
        if other >= 0:
            where = place(names[files[other]], int(lines[other]))
            where = (
                "another row made of this line" if (files[other], lines[other]) == (files[row], lines[row]) else where
            )
            fault = fault._replace(message=fault.message.replace(OTHER, where))
        yield row, fault


def split_report(table: Table, rows: Rows, kind: Kind, limit: int | None) -> SplitReport:
    """`limit` is None without a model."""
    label = kind.label if kind else None
    rendered = rows[table["tokens"][rows] > 0]
    if limit is None or not len(rendered):
        return SplitReport(len(rows), label, None if limit is None else 0)
    tokens = table["tokens"][rendered].astype(np.int64)
    ordered = np.sort(tokens)

    def percentile(share: int) -> int:
        return int(ordered[max(math.ceil(share * len(ordered) / 100), 1) - 1])

    counts = TokenCounts(
        int(tokens.sum()), int(table["trained"][rendered].sum()), *map(percentile, (0, 50, 90, 99, 100))
    )
    over = rendered[tokens > limit]
    lost = int((table["answer"][over] >= limit).sum())
    limits = [
        {"limit": n, "rows": int((tokens <= n).sum()), "tokens": int(np.minimum(tokens, min(n, counts.max)).sum())}
        for n in sorted({*_USUAL_LIMITS, limit, counts.p99, counts.max})
    ]
    top = distinct(rendered[tokens >= ordered[-min(len(ordered), 100)]])
    longest = top[np.argsort(-table["tokens"][top].astype(np.int64), kind="stable")[:_LONGEST]]
    places = [
        dict(zip(("file", "line", "tokens"), (*table.place(row), int(table["tokens"][row])), strict=True))
        for row in longest
    ]
    lengths = Lengths(len(over) - lost, lost, _histogram(ordered, limit), limits, counts.p99, counts.max, places)
    return SplitReport(len(rows), label, len(over), counts, lengths)


def _histogram(ordered: Rows, limit: int) -> list[dict[str, int]]:
    """Equal bins over the bulk of the rows, one for the tail, and an edge at the limit."""
    least, most = int(ordered[0]), int(ordered[-1])
    bulk = int(ordered[math.ceil(0.99 * len(ordered)) - 1])
    width = 2 ** max(math.ceil(math.log2(max(bulk - least, 1) / _BINS)), 0)
    edges = {*range((least - 1) // width * width, bulk + width, width)}
    edges |= {most} if most > max(edges) else set()
    edges |= {limit} if min(edges) < limit < max(edges) else set()
    bounds = sorted(edges)
    counts = np.diff(np.searchsorted(ordered, bounds, side="right")).tolist()
    # A run of empty bins becomes one, unless the limit lies within it.
    bounds = [edge for edge, a, b in zip(bounds, [1, *counts], [*counts, 1], strict=True) if a or b or edge == limit]
    counts = np.diff(np.searchsorted(ordered, bounds, side="right")).tolist()
    return [{"above": a, "up_to": b, "rows": rows} for a, b, rows in zip(bounds, bounds[1:], counts, strict=False)]


def changes(table: Table, selection: Selection) -> dict[str, int]:
    kept = table["flags"] * ~selection.rejected

    def count(flag: Flag) -> int:
        return int(np.count_nonzero(kept & flag))

    def sources(flag: Flag) -> int:
        rows = np.flatnonzero(kept & flag)
        return len(distinct(table.source_keys(rows)))

    found = {
        "truncated": count(Flag.TRUNCATED),
        "split": sources(Flag.SPLIT),
        "split_into": count(Flag.SPLIT),
        "expanded": sources(Flag.TURN),
        "expanded_into": count(Flag.TURN),
        "arguments_rewritten": count(Flag.ARGUMENTS),
        "stop_token_added": count(Flag.ADDED_STOP),
        "repeated": selection.repeats,
        "rejected": int(selection.rejected.sum()),
    }
    return {name: number for name, number in found.items() if number}


def dropped(table: Table, drop: frozenset[str]) -> dict[str, int]:
    def count(rule: str) -> int:
        return int(table.ledger.rows_with(lambda fault: fault.rule == rule, len(table)).sum())

    return {rule: rows for rule in sorted(drop) if (rows := count(rule))}


def source_shares(table: Table, rows: Rows, measured: bool) -> list[SourceShare]:
    inputs, size = table["input"][rows], len(table.inputs)
    counts, trained = np.bincount(inputs, minlength=size), np.bincount(inputs, table["trained"][rows], size)
    return [
        SourceShare(
            each.spec.path,
            each.staged.type if each.staged else None,
            each.spec.weight,
            int(counts[number]),
            int(trained[number]) if measured else None,
        )
        for number, each in enumerate(table.inputs)
        if each.spec.into == "train"
    ]
