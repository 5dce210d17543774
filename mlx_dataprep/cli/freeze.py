"""`mlx-dataprep freeze`."""

import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson, Data, Excerpts, Output, ReportFile, RowsFile
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.records import PAIRED, FrozenCopy
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.options import RUNNING

if TYPE_CHECKING:
    from mlx_dataprep.checking.check import Checked


@with_settings(hidden=[RUNNING])
def freeze(
    paths: Data = None,
    *,
    settings: Settings,
    as_json: AsJson = False,
    rows: RowsFile = None,
    report: ReportFile = None,
    excerpts: Excerpts = False,
) -> None:
    """Check, then write a read-only copy with a SHA-256 manifest."""
    from mlx_dataprep.cli.checked_output import check_or_exit, print_report
    from mlx_dataprep.commands.freeze import freeze_checked

    output = Output(as_json, rows, report, excerpts)
    with check_or_exit(paths or [], settings, output) as (resolved, checked):
        copy = freeze_checked(resolved, checked)
        if checked.selection.kinds.get("train") in PAIRED:
            _print_with_command(checked, copy, output)
        else:
            print_report(checked.report, output, copy, resolved.settings)


def _print_with_command(checked: "Checked", copy: FrozenCopy, output: Output) -> None:
    """Print the report of preference or KTO data, and how to train on it."""
    from mlx_dataprep.commands.freeze import FreezeResult
    from mlx_dataprep.commands.preferences import training_command
    from mlx_dataprep.reports.terminal import report_text

    found = training_command(checked, copy)
    report = replace(checked.report, notes=[*checked.report.notes, *found.notes])
    console.progress.finish()
    if output.as_json:
        console.say_json(FreezeResult(report, copy).to_json() | {"command": found.command, "download": found.download})
    else:
        console.show(report_text(report, console.use_colour(), f"Frozen copy: {copy.path}"))
        console.say(f"\nTo train on it:\n{shlex.join(found.command)}")
