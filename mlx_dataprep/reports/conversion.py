"""The terminal output of `convert`: how each source was read, the findings, and the outcome."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from mlx_dataprep.commands.convert import Conversion, is_stream, rejected_path
from mlx_dataprep.findings import plural
from mlx_dataprep.judging.policy import READING_RULES
from mlx_dataprep.reports.terminal import finding_blocks
from mlx_dataprep.reports.text import one_line


def conversion_text(result: Conversion, out: Path, *, detected: bool, colour: bool) -> str:
    """`detected` means that the user named no type."""
    sources = "\n".join(map(one_line, _source_lines(result, detected)))
    findings = finding_blocks(result.report, colour)
    outcome = "\n".join(map(one_line, _written(result, out) if result.ok else _refused(result, out)))
    return ("\n\n" if findings else "\n").join(filter(None, [sources, *findings, outcome]))


def _source_lines(result: Conversion, detected: bool) -> Iterator[str]:
    for source in result.sources:
        if source.type:
            at = f" at commit {source.revision}" if source.revision else ""
            how = " (detected)" if detected else ""
            yield f"{source.name}{at}: {plural(source.rows, 'row')} read as {source.type}{how}"
        if source.left_out and result.ok:
            yield f"  fields left out: {', '.join(source.left_out)}"
        yield from (f"  {note}" for note in source.notes)


def _written(result: Conversion, out: Path) -> Iterator[str]:
    if result.dropped:
        rules = ", ".join(f"{rule} {count:,}" for rule, count in result.dropped.items())
        yield f"Dropped {plural(result.dropped.total(), 'row')} ({rules}), listed in {rejected_path(out)}"
    yield f"Wrote {plural(result.rows, f'{result.kind.label} row' if result.kind else 'row')} to {out}"
    if not is_stream(out):
        path = f"./{out}" if str(out).startswith("-") else str(out)
        yield f"Next: {shlex.join(['mlx-dataprep', 'check', path])}"


def _refused(result: Conversion, out: Path) -> Iterator[str]:
    errors = result.tally.errors
    rules = [rule for rule in errors if rule in READING_RULES]
    failed = f"{plural(errors.total(), 'row')} cannot be converted. " if rules else ""
    was_streamed = result.rows and (out.is_fifo() or out.is_char_device())
    yield failed + (f"The output on {out} is incomplete." if was_streamed else f"Nothing was written to {out}.")
    if rules and result.rows:
        flags = " ".join(f"--drop {rule}" for rule in rules)
        yield f"To convert the other {result.rows:,}, {'name a file with --out and ' * is_stream(out)}add: {flags}"
