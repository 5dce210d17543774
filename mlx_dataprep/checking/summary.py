"""Computes the report's figures from the row table."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from mlx_dataprep.checking.hash_index import Rows, distinct
from mlx_dataprep.checking.labels import label_counts
from mlx_dataprep.checking.parsed_row import Flag
from mlx_dataprep.checking.report import Lengths, SourceShare, SplitReport, TokenCounts
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.checking.selection import Selection
from mlx_dataprep.findings import plural
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.registry import edit_names

_USUAL_LIMITS = (512, 1024, 2048, 4096)
_BINS, _LONGEST = 10, 5
# A few long rows dominate if their parts make up this share of train, and this many times their share of its lines.
_DOMINANT_SHARE, _DOMINANT_FACTOR = 0.25, 3


def split_reports(table: RowTable, selection: Selection, limit: int | None) -> dict[str, SplitReport]:
    return {
        name: replace(
            split_report(table, rows, selection.kinds[name], limit), labels=label_counts(selection.labels, rows)
        )
        for name, rows in selection.splits.items()
    }


def split_report(table: RowTable, rows: Rows, kind: Kind, limit: int | None) -> SplitReport:
    """A split's size and length statistics. `limit` is None without a model."""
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
    longest = top[np.argsort(-table["tokens"][top].astype(np.int64), kind="stable")]
    longest = longest[np.sort(np.unique(table.source_keys(longest), return_index=True)[1])[:_LONGEST]]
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


def changes(table: RowTable, selection: Selection) -> dict[str, int]:
    kept = table["flags"] * selection.written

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
        # A row that was fixed while it was read may have been fixed again, so this is the least that it can be.
        "fixed": max([sources(Flag.FIXED), *_fixed_while_reading(table).values()]),
        "repeated": selection.repeats,
        "unsampled": selection.unsampled,
        "rejected": int(selection.rejected.sum()),
    }
    return {name: number for name, number in found.items() if number}


def fixed(table: RowTable, selection: Selection) -> dict[str, int]:
    """How many source rows each fix or edit changed, of those that are kept."""
    rows = np.flatnonzero((table["fixes"] > 0) & selection.written)
    changed = {name: rows[table["fixes"][rows] >> bit & 1 > 0] for bit, name in enumerate(edit_names())}
    counts = {name: len(distinct(table.source_keys(own))) for name, own in changed.items() if len(own)}
    return dict(_fixed_while_reading(table) + Counter(counts))


def _fixed_while_reading(table: RowTable) -> Counter[str]:
    return sum((each.staged.fixed for each in table.inputs if each.staged), Counter())


def dropped(table: RowTable, policy: RulePolicy) -> dict[str, int]:
    def count(rule: str) -> int:
        marked = table.row_faults.rows_with(lambda fault: fault.rule == rule and policy.leaves_out(fault), len(table))
        return int(marked.sum())

    names = {fault.rule for fault in table.row_faults.faults if policy.leaves_out(fault)}
    return {rule: rows for rule in sorted(names) if (rows := count(rule))}


def dominance_notes(table: RowTable, selection: Selection) -> list[str]:
    """A note if --overflow split makes a few long rows a large part of train."""
    rows = distinct(selection.splits.get("train", np.empty(0, int)))
    parts = rows[table["flags"][rows] & Flag.SPLIT > 0]
    if not len(parts):
        return []
    lines = len(distinct(table.source_keys(rows)))
    made = np.cumsum(-np.sort(-np.unique(table.source_keys(parts), return_counts=True)[1]))
    share, expected = made / len(rows), np.arange(1, len(made) + 1) / lines
    if not len(found := np.flatnonzero((share >= _DOMINANT_SHARE) & (share >= _DOMINANT_FACTOR * expected))):
        return []
    count, noun = int(found[-1]) + 1, "text" if selection.kinds["train"] is Kind.TEXT else "conversation"
    return [
        f"Splitting lets {count:,} of {plural(lines, noun)} dominate, with {made[count - 1]:,} of the {len(rows):,}"
        f" training rows ({share[count - 1]:.0%}). --overflow drop leaves long rows out instead."
    ]


def source_shares(table: RowTable, rows: Rows, measured: bool) -> list[SourceShare]:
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
        if each.spec.into == "train" or counts[number]
    ]
