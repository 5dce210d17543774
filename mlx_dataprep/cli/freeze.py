"""`mlx-dataprep freeze`."""

from mlx_dataprep.cli.arguments import AsJson, Data, Excerpts, Output, ReportFile, RowsFile
from mlx_dataprep.cli.flags import with_settings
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
    from mlx_dataprep.cli.gate import passing, tell
    from mlx_dataprep.pipeline.check import Purpose

    output = Output(as_json, rows, report, excerpts)
    with passing(paths or [], settings, output, Purpose()) as (opened, checked):
        tell(checked.report, output, opened.freeze(checked))
