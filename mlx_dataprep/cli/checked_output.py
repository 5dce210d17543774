"""The output that `check`, `freeze` and `train` share: the report, its files and the exit status."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.checking.report import Report
from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import Output
from mlx_dataprep.cli.next_command import after_check
from mlx_dataprep.commands.check import DamagedCopy, check_data, resolve_data
from mlx_dataprep.commands.freeze import FreezeResult
from mlx_dataprep.commands.outputs import refuse_overwrite
from mlx_dataprep.errors import UsageError
from mlx_dataprep.records import FrozenCopy
from mlx_dataprep.reports.files import refuse_unknown_format, write_report, write_rows
from mlx_dataprep.reports.terminal import report_text
from mlx_dataprep.reports.text import shell_line
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.paths import output_path, real_path


def print_report(
    report: Report, output: Output, frozen: FrozenCopy | None = None, following: Sequence[str] = ()
) -> None:
    """The text ends with the command `following`."""
    console.progress.finish()
    if output.as_json:
        console.say_json(FreezeResult(report, frozen).to_json())
    else:
        outcome = f"Frozen copy: {frozen.path}" if frozen else ""
        text = report_text(report, console.use_colour(), outcome, ["mlx-dataprep", *sys.argv[1:]])
        if report.ok and sys.argv[1:2] == ["check"]:
            following = after_check(report, sys.argv[1:])
        console.show(f"{text}\n\nNext:\n  {shell_line(following)}" if following else text)


def refuse_bad_output(output: Output) -> None:
    if output.report:
        refuse_unknown_format(output.report)
    elif output.excerpts:
        raise UsageError("--excerpts go into a report. Add --report FILE.")


@contextmanager
def check_or_exit(
    paths: list[str], settings: Settings, output: Output, *, training: bool = False, launching: bool = False
) -> Iterator[tuple[ResolvedData, Checked]]:
    """Run the check. If it fails, print the report and exit 1."""
    refuse_bad_output(output)
    try:
        needs_model = "--rows" if output.rows else "train" if training else None
        resolved = resolve_data(paths, settings, console.progress, needs_model=needs_model)
        with check_data(resolved, training=training, launching=launching) as checked:
            write_files(resolved, checked, output)
            if checked.report.ok:
                yield resolved, checked
                return
            report = checked.report
    except DamagedCopy as error:
        report = error.report
    print_report(report, output)
    raise typer.Exit(console.FAILED)


def write_files(resolved: ResolvedData, checked: Checked, output: Output) -> None:
    rows, report = (path and output_path(path) for path in (output.rows, output.report))
    if rows and report and real_path(rows) == real_path(report):
        raise UsageError(f"--rows and --report both name {report}. Give each its own file.")
    for path in filter(None, (rows, report)):
        refuse_overwrite(path, checked.table.files, resolved.settings, resolved.model)
    if rows:
        write_rows(checked, rows)
    if report:
        write_report(checked, report, output.excerpts)
