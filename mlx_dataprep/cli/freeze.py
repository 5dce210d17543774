"""`mlx-dataprep freeze`."""

from dataclasses import replace

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson, Data, Excerpts, Output, ReportFile, RowsFile
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.errors import program
from mlx_dataprep.records import PAIRED
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.options import RUNNING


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
    from mlx_dataprep.cli.next_command import after_freeze, changes_for_pairs
    from mlx_dataprep.commands.freeze import FreezeResult, freeze_checked

    output = Output(as_json, rows, report, excerpts)
    with check_or_exit(paths or [], settings, output) as (resolved, checked):
        copy, is_paired = freeze_checked(resolved, checked), checked.selection.kinds.get("train") in PAIRED
        changes, notes = changes_for_pairs(checked, resolved.settings) if is_paired else ({}, [])
        result = FreezeResult(replace(checked.report, notes=[*checked.report.notes, *notes]), copy)
        command = after_freeze(copy, resolved.settings, changes)
        if not (as_json and is_paired):
            print_report(result.report, output, copy, command)
            return
        from mlx_dataprep.training.commands import download_command

        download = checked.model and download_command(checked.model)
        console.progress.finish()
        console.say_json(result.to_json() | {"command": [program(command[0]), *command[1:]], "download": download})
