"""The result of `compare`: one table with a column for each model, for a terminal, Markdown or HTML."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.compare import Comparison
from mlx_dataprep.findings import plural, size_text
from mlx_dataprep.reports import outline
from mlx_dataprep.reports.markdown import escaped, table
from mlx_dataprep.reports.outline import Grid
from mlx_dataprep.reports.plan import time_range
from mlx_dataprep.reports.terminal import grid_lines
from mlx_dataprep.reports.text import paragraphs
from mlx_dataprep.storage.atomic import atomic_file


def comparison_text(comparison: Comparison) -> str:
    context = [f"{label:<9}{text}" for label, text in _context(comparison)]
    sections = [context, grid_lines(_grid(comparison), 1), list(_remarks(comparison)), [_verdict(comparison)]]
    return "\n\n".join(paragraphs(sections))


def write_comparison(comparison: Comparison, path: Path) -> None:
    context, grid, remarks = _context(comparison), _grid(comparison), list(_remarks(comparison))
    if path.suffix.lower() in (".html", ".htm"):
        from mlx_dataprep.reports.page import render

        values = {"context": context, "grid": grid, "remarks": remarks, "verdict": _verdict(comparison)}
        text = render("comparison_page.html", ok=any(report.ok for report in comparison.reports), **values)
    else:
        blocks = ["# mlx-dataprep report: models compared", f"**{escaped(_verdict(comparison))}**"]
        blocks += ["\n".join(f"- {label}: {escaped(text)}" for label, text in context), table(grid)]
        text = "\n\n".join([*blocks, *map(escaped, remarks)]) + "\n"
    with atomic_file(path) as draft:
        draft.write_text(text, "utf-8")


def _labels(comparison: Comparison) -> list[str]:
    """The models' names without their owner or parent folder, if that still tells them apart."""
    short = [name.rstrip("/").rpartition("/")[2] or name for name in comparison.names]
    return short if len(set(short)) == len(short) else comparison.names


def _context(comparison: Comparison) -> list[tuple[str, str]]:
    """What all the columns share."""
    lines = [(label, text) for report in comparison.reports for label, text in outline.context(report)]
    shared = [line for line in lines if line[0] == "Model"] + [line for line in lines if line[0] == "Limit"][:1]
    plan = next((report.plan for report in comparison.reports if report.plan), None)
    return shared + ([("Memory", f"{size_text(plan.budget_bytes)} ({plan.budget_source})")] if plan else [])


def _grid(comparison: Comparison) -> Grid:
    reports = comparison.reports
    columns = [dict(_figures(report)) for report in reports]
    labels = dict.fromkeys(label for column in sorted(columns, key=len, reverse=True) for label in column)
    grid = [
        ["Model", *_labels(comparison)],
        *([label, *(each.get(label, "-") for each in columns)] for label in labels),
    ]
    errors = [report.errors for report in reports]
    warnings = [{rule: count - each.errors.get(rule, 0) for rule, count in each.counts.items()} for each in reports]
    for severity, counts in (("error", errors), ("warning", warnings)):
        for rule in sorted({rule for each in counts for rule, count in each.items() if count}):
            grid.append([f"{severity} {rule}", *(f"{each[rule]:,}" if each.get(rule) else "-" for each in counts)])
    return [*grid, ["Check", *("PASSED" if report.ok else "FAILED" for report in reports)]]


def _figures(report: Report) -> Iterator[tuple[str, str]]:
    """Lengths are those of the first split, and the overflow is of all. Rows that the template refuses have none."""
    for name, split in list(report.splits.items())[:1]:
        yield f"Rows in {name}", f"{split.rows:,}"
        if tokens := split.tokens:
            yield "Tokens", f"{tokens.total:,}"
            yield "Trained tokens", f"{tokens.trained:,} ({tokens.trained / tokens.total:.0%})"
            yield "Median row", f"{tokens.p50:,}"
            yield "99th percentile", f"{tokens.p99:,}"
            yield "Longest row", f"{tokens.max:,}"
            yield "Rows over the limit", f"{sum(each.overflow or 0 for each in report.splits.values()):,}"
    if left_out := report.changes.get("rejected"):
        yield "Rows left out", f"{left_out:,}"
    if plan := report.plan:
        least = f"over {size_text(plan.least_bytes)}" if plan.least_bytes else "not modelled"
        share = f" ({plan.needed_bytes / plan.budget_bytes:.0%})" if plan.needed_bytes and plan.budget_bytes else ""
        yield "Peak memory", least if plan.needed_bytes is None else f"{size_text(plan.needed_bytes)}{share}"
        if plan.seconds:
            yield "Time", time_range(*plan.seconds)


def _remarks(comparison: Comparison) -> Iterator[str]:
    """The notes, and the first error of each rule with its hint. What holds for every model is said once."""
    remarks = []
    for report in comparison.reports:
        first = {each.rule: each for each in reversed(report.findings) if each.severity == "error"}
        own = [*report.notes, *(f"{rule}: {first[rule].message} {first[rule].hint}" for rule in sorted(first))]
        if report.plan and report.plan.not_modelled:
            own.append(f"Memory is not modelled: {report.plan.not_modelled}")
        elif report.plan and report.plan.seconds:
            own.append(f"Time: {report.plan.seconds_source}.")
        elif report.plan and report.plan.recurrence == "token-by-token":
            own.append("Its gated-delta layers run token by token, which has no known speed. Add --train-on.")
        elif report.plan:
            own.append("For the time of a run, name a Mac with its chip, as in --machine m4-16gb.")
        if report.suggestion:
            kept = plural(report.suggestion.rows_kept, "row")
            own.append(f"It passes with {shlex.join(report.suggestion.args)}, which keeps {kept}.")
        remarks.append(own)
    common = [text for text in remarks[0] if all(text in own for own in remarks)]
    yield from common
    for label, own in zip(_labels(comparison), remarks, strict=True):
        yield from (f"{label}: {text}" for text in own if text not in common)


def _verdict(comparison: Comparison) -> str:
    passed, total = sum(report.ok for report in comparison.reports), len(comparison.reports)
    return f"The data passes for {passed} of {plural(total, 'model')}. For every finding, run check with one --model."
