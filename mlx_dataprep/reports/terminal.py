"""A report for a terminal: figures, findings by harm, the verdict, and after a failure a command that passes."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from mlx_dataprep.checking.report import Lengths, Report
from mlx_dataprep.findings import place
from mlx_dataprep.reports import outline
from mlx_dataprep.reports.outline import Grid, Group
from mlx_dataprep.reports.plan import plan_lines
from mlx_dataprep.reports.text import one_line, paint, paragraphs

_SHOWN, _SETTINGS_SHOWN, _BAR = 5, 60, 40


def report_text(report: Report, colour: bool, outcome: str = "", command: Sequence[str] = ()) -> str:
    """`outcome` stands just above the verdict. `command` is the one that ran, for the suggestion to repeat."""
    sections = [[f"{label:<9}{text}" for label, text in outline.context(report)]]
    sections += [
        grid_lines(outline.split_grid(report), 2) if report.splits else [],
        grid_lines(outline.source_grid(report), 2),
    ]
    sections += list(_length_sections(report))
    sections += [plan_lines(report.plan) if report.plan else [], list(outline.remarks(report))]
    blocks = paragraphs(sections)
    blocks += finding_blocks(report, colour)
    verdict = paint(outline.verdict(report), "green" if report.ok else "red", colour)
    blocks.append(f"{one_line(outcome)}\n{verdict}".lstrip())
    if way := outline.way_forward(report, command):
        blocks.append("\n".join([*map(one_line, way[:-1]), "", "Next:", f"  {paint(way[-1], 'bold', colour)}"]))
    return "\n\n".join(blocks)


def finding_blocks(report: Report, colour: bool) -> list[str]:
    """A paragraph for each error and harmful warning, then one with a line for each harmless warning."""
    groups = outline.groups(report)
    blocks = ["\n".join(group_lines(group, colour)) for group in groups if not group.is_harmless]
    harmless = [_harmless_line(group, colour) for group in groups if group.is_harmless]
    return [*blocks, "\n".join(harmless)] if harmless else blocks


def _harmless_line(group: Group, colour: bool) -> str:
    first = group.findings[0]
    where = place(first.file, first.line)
    more = f" and {group.count - 1:,} more" if group.count > 1 else ""
    ending = "Left out." if group.is_left_out else first.hint
    text = f"{f'{where}{more}: ' if where else ''}{first.message} {ending}"
    return f"{paint(f'warning {group.rule}', 'dim', colour)}: {one_line(text)}"


def grid_lines(grid: Grid, left: int) -> list[str]:
    """The first `left` columns, and any without a heading, are text. The others are figures."""
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]

    def cell(text: str, column: int) -> str:
        return text.ljust(widths[column]) if column < left or not grid[0][column] else text.rjust(widths[column])

    return ["  ".join(map(cell, row, range(len(row)))).rstrip() for row in grid]


def _length_sections(report: Report) -> Iterator[list[str]]:
    """The first split's histogram, and the details of each split that overflows."""
    for number, (name, split, lengths) in enumerate(outline.measured_splits(report)):
        if number == 0 or split.overflow:
            yield [f"Tokens per row in {name}", *histogram_lines(lengths, report.max_seq_length or 0)]
        if split.overflow:
            longest = ", ".join(f"{where} ({tokens})" for where, tokens in outline.longest_grid(lengths)[1:4])
            table = grid_lines(outline.limit_grid(split, lengths, report.max_seq_length), 0)
            yield [outline.overflow_sentence(split, lengths), f"Longest: {longest}", *(f"  {line}" for line in table)]


def histogram_lines(lengths: Lengths, limit: int) -> list[str]:
    bins = lengths.histogram
    most, width = max(each["rows"] for each in bins), len(f"{bins[-1]['up_to']:,}")
    lines = []
    for each in bins:
        bar = "█" * math.ceil(each["rows"] * _BAR / most)
        lines.append(f"  {each['above'] + 1:>{width},}-{each['up_to']:<{width},} {bar} {each['rows']:,}")
    lines.insert(sum(each["up_to"] <= limit for each in bins), f"  {f' limit {limit:,} ':-^{2 * width + 2 + _BAR}}")
    return lines


def group_lines(group: Group, colour: bool) -> Iterator[str]:
    title = paint(f"{group.severity} {group.rule}", "red" if group.severity == "error" else "yellow", colour)
    yield f"{title}: {group.extent}" if group.extent else title
    if all(finding.line is None for finding in group.findings) and len(group.hints) > 1:
        # Settings are few, and each has its own remedy.
        for finding in list(dict.fromkeys(group.findings))[:_SETTINGS_SHOWN]:
            text = f"{finding.file}: {finding.message}" if finding.file else finding.message
            yield from (f"  {one_line(text)}", paint(f"    hint: {one_line(finding.hint)}", "cyan", colour))
        yield from [f"  ... and {group.count - _SETTINGS_SHOWN:,} more"] * (group.count > _SETTINGS_SHOWN)
        return
    findings = [each for each in group.findings if not each.left_out] or group.findings
    shown = list(dict.fromkeys(findings))[: 1 if group.of_template else _SHOWN]
    # A rare cause must not hide behind a common one.
    hints = {finding.hint for finding in shown}
    shown += list({each.hint: each for each in reversed(findings) if each.hint not in hints}.values())[:2]
    for (file, message), alike in groupby(shown, lambda finding: (finding.file, finding.message)):
        first, *others = dict.fromkeys(finding.line for finding in alike)
        where = ", ".join([place(file, first), *(str(line) for line in others if line)])
        line = f"{message} First at {where}." if group.of_template else f"{where}{': ' * bool(where)}{message}"
        yield f"  {one_line(line)}"
    if not group.of_template and group.count > len(shown):
        left_out = len(group.findings) - len(findings)
        yield (
            f"  ... and {group.count - len(shown):,} more"
            + f", {left_out:,} of them in rows that are left out" * bool(left_out)
        )
    for hint in dict.fromkeys(finding.hint for finding in shown):
        yield paint(f"  hint: {one_line(hint)}", "cyan", colour)
