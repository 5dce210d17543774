"""The content of a report, which the terminal, Markdown and HTML forms share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlx_dataprep.checking.report import Lengths, Report, SplitReport, Suggestion
from mlx_dataprep.findings import Finding, Severity, place, plural
from mlx_dataprep.records import PAIRED
from mlx_dataprep.reports.text import shell_line
from mlx_dataprep.rules.registry import Level, Reads, rules
from mlx_dataprep.settings.command_line import with_flags

Grid = list[list[str]]  # the first row is the header
Excerpts = dict[tuple[str | None, int | None], str]  # rows' text, by file and line
_LABELS_SHOWN = 12
LISTED = 20  # findings per rule in a written report
_MASKS = {
    "none": "no mask, so prompts are trained too",
    "stock": "stock mask (--mask-prompt)",
    "all": "exact mask, on everything",
    "last": "exact mask, on the last answer",
    "assistant": "exact mask, on every answer",
}
_CHANGES = {
    "truncated": "{truncated} truncated",
    "split": "{split} split into {split_into}",
    "expanded": "{expanded} expanded into {expanded_into}, one for each turn",
    "arguments_rewritten": "{arguments_rewritten} with tool arguments rewritten",
    "fixed": "{fixed} changed",
    "repeated": "{repeated} added by weights",
    "unsampled": "{unsampled} not in the sample",
    "rejected": "{rejected} left out",
}


@dataclass(frozen=True)
class Group:
    """One rule's findings of one severity."""

    rule: str
    severity: Severity
    count: int
    findings: list[Finding]
    of_template: bool  # it hits every row alike, so its cause is the template

    @property
    def is_left_out(self) -> bool:
        return self.findings[0].left_out

    @property
    def is_harmless(self) -> bool:
        return self.severity == "warning" and (rules()[self.rule].level is Level.HARMLESS or self.is_left_out)

    @property
    def hints(self) -> list[str]:
        return list(dict.fromkeys(finding.hint for finding in self.findings))[:10]

    @property
    def listed(self) -> list[Finding]:
        return list(dict.fromkeys(self.findings))[: 1 if self.of_template else LISTED]

    @property
    def extent(self) -> str:
        if self.of_template:
            return "every row, with this model's template"
        return plural(self.count, "finding") if self.count > 1 else ""


def groups(report: Report) -> list[Group]:
    """The findings by rule, worst first: errors, warnings that can spoil a model, and harmless ones."""
    listed: dict[tuple[str, Severity], list[Finding]] = {}
    for finding in sorted(report.findings, key=lambda each: each.left_out):
        listed.setdefault((finding.rule, finding.severity), []).append(finding)
    found = []
    for (name, severity), own in listed.items():
        errors = report.errors.get(name, 0)
        count = errors if severity == "error" else report.counts[name] - errors
        alike = count >= report.rows_checked > 1 and len({each.message for each in own}) == 1
        of_template = alike and rules()[name].reads is Reads.TEMPLATE and name != "untrained-turns"
        found.append(Group(name, severity, count, own, of_template))
    order = list(rules())
    # A warning that the user chose with --allow, or a lesser case of an error, comes after the warnings proper.
    return sorted(
        found,
        key=lambda g: (
            g.severity,
            g.is_harmless,
            not rules()[g.rule].redact,
            not rules()[g.rule].warning and g.severity == "warning",
            order.index(g.rule),
        ),
    )


def context(report: Report) -> list[tuple[str, str]]:
    """The model, template, limit and mask that the figures apply to."""
    if not report.model:
        return []
    model, mask = report.model, _MASKS[report.mask or "none"]
    if not report.mask or report.mask == "none":
        is_paired = any(split.format in {kind.label for kind in PAIRED} for split in report.splits.values())
        mask = "only the answers are trained" if is_paired else mask
    return [
        ("Model", f"{model.id} at commit {model.revision}" if model.revision else f"{model.id} (a local folder)"),
        ("Template", f"sha256 {model.template_sha256}" if model.template_sha256 else "none"),
        ("Limit", f"{report.max_seq_length:,} tokens; {mask}"),
        ("Engine", report.engine or ""),
    ]


def split_grid(report: Report) -> Grid:
    grid = [
        ["Split", "Format", "Rows"]
        + (["Tokens", "Trained", "Min", "p50", "p90", "p99", "Max", "Over"] * bool(report.model))
    ]
    for name, split in report.splits.items():
        figures = [*vars(split.tokens).values(), split.overflow] if split.tokens else []
        row = [name, split.format or "-", *(f"{number:,}" for number in (split.rows, *figures))]
        grid.append(row + ["-"] * (len(grid[0]) - len(row)))
    return grid


def source_grid(report: Report) -> Grid:
    """Empty unless there is a mix."""
    if len(report.sources) < 2:
        return []
    rows, trained = (max(sum(getattr(each, key) or 0 for each in report.sources), 1) for key in ("rows", "trained"))
    return [["Source", "Type", "Weight", "Rows", "Trained tokens"]] + [
        [
            *(each.path, each.type or "-", f"{each.weight:g}", f"{each.rows:,} ({each.rows / rows:.0%})"),
            "-" if each.trained is None else f"{each.trained:,} ({each.trained / trained:.0%})",
        ]
        for each in report.sources
    ]


def _share(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{part * 1000 // max(whole, 1) / 10:g}%"


def limit_grid(split: SplitReport, lengths: Lengths, limit: int | None) -> Grid:
    rows, total = lengths.limits[-1]["rows"], split.tokens.total if split.tokens else 0
    grid = [["Limit", "Rows whole", "Tokens kept", ""]]
    for entry in lengths.limits:
        marks = (("now", limit), ("keeps 99%", lengths.keeps_99), ("keeps all", lengths.keeps_all))
        remark = ", ".join(text for text, value in marks if value == entry["limit"])
        kept = f"{entry['rows']:,} ({_share(entry['rows'], rows)})"
        grid.append([f"{entry['limit']:,}", kept, _share(entry["tokens"], total), remark])
    return grid


def longest_grid(lengths: Lengths) -> Grid:
    return [["Longest rows", "Tokens"], *([place(r["file"], r["line"]), f"{r['tokens']:,}"] for r in lengths.longest)]


def overflow_sentence(split: SplitReport, lengths: Lengths) -> str:
    if not split.overflow:
        return "No row is over the limit."
    text = f"{split.overflow:,} of {plural(split.rows, 'row')} over the limit"
    if split.format in ("text", "segments"):
        return text + "."
    return (
        f"{text}: {plural(lengths.answers_partly_lost, 'answer')} partly lost, {lengths.answers_wholly_lost:,} wholly."
    )


def measured_splits(report: Report) -> Iterator[tuple[str, SplitReport, Lengths]]:
    return ((name, split, split.lengths) for name, split in report.splits.items() if split.lengths)


def _counted(counts: dict[str, int]) -> str:
    colon = ":" * any(name[-1:].isdigit() for name in counts)  # or the label 2 with 260 rows would read as 2 260
    return ", ".join(f"{name}{colon} {count:,}" for name, count in counts.items())


def remarks(report: Report) -> Iterator[str]:
    yield from dict.fromkeys(report.notes)
    for name, split in report.splits.items():
        if labels := list((split.labels or {}).items()):
            more = f", and {len(labels) - _LABELS_SHOWN:,} more" * (len(labels) > _LABELS_SHOWN)
            yield f"Labels in {name}: {_counted(dict(labels[:_LABELS_SHOWN]))}{more}."
    counts = {name: f"{count:,}" for name, count in report.changes.items()}
    details = {}
    for name, by_rule in (("fixed", report.fixed), ("rejected", report.dropped)):
        details[name] = f" ({_counted(by_rule)})" if by_rule else ""
    if done := [text.format_map(counts) + details.get(name, "") for name, text in _CHANGES.items() if name in counts]:
        yield f"Rows in the frozen copy: {'; '.join(done)}."


def verdict(report: Report) -> str:
    errors = sum(report.errors.values())
    warnings = plural(sum(report.counts.values()) - errors, "warning")
    counts = f"{plural(errors, 'error')}, {warnings}"
    if report.rows_checked:
        counts += f" in {plural(report.rows_checked, 'row')}"
    warned = [group.rule for group in groups(report) if group.severity == "warning" and not group.is_harmless]
    harmful = [name for name in warned if rules()[name].may_harm]
    named = f" May harm the model: {', '.join(harmful)}." if harmful else ""
    unchecked = "" if report.model or not report.splits else " Lengths and masks went unchecked: add --model."
    return f"{'PASSED' if report.ok else 'FAILED'}: {counts}.{named}{unchecked}"


def way_forward(report: Report, command: Sequence[str] = ()) -> list[str]:
    """What the suggestion does, and last the whole `command` with its flags, or the flags alone."""
    if not (suggestion := report.suggestion):
        return []
    kept, checked = suggestion.rows_kept, report.rows_checked
    # Splitting long rows and weights make more rows, and joining a transcript's messages makes fewer.
    is_subset = kept <= checked and suggestion.rows_checked == checked
    rows = f"keeps {kept:,} of {plural(checked, 'row')}" if is_subset else f"gives {plural(kept, 'row')}"
    sentence = f"The command below passes, and {rows}." if command else f"With the flags below it passes, and {rows}."
    return [sentence, *_effects(suggestion), shell_line(with_flags(command, suggestion.args))]


def _effects(suggestion: Suggestion) -> Iterator[str]:
    counts: list[tuple[int, str, dict[str, int]]] = [
        (suggestion.rows_fixed, "fixed", suggestion.fixed),
        (suggestion.rows_dropped, "dropped", suggestion.dropped),
        (suggestion.rows_split, "split", {}),
        (suggestion.rows_truncated, "truncated", {}),
        (suggestion.rows_moved, "moved to another split", {}),
    ]
    done = [f"{count:,} {verb}" + f" ({_counted(by_rule)})" * bool(by_rule) for count, verb, by_rule in counts if count]
    yield f"Rows: {'; '.join(done) or 'none fixed, dropped, split or moved'}."
    yield from suggestion.notes
    if suggestion.warnings:
        yield f"These warnings remain, and may harm the model: {_counted(suggestion.warnings)}."
