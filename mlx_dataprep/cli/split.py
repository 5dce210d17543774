"""`mlx-dataprep split`."""

from pathlib import Path
from typing import Annotated

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.paths import output_path

_ABOUT_THE_SPLIT = ("ignored-setting", "missing-label")


@with_settings(
    *("valid_size", "test_size", "group_by", "stratify", "max_rows", "splits_from", "data_seed"),
    *("type", "map", "encoding", "sheet", "gap", "drop", "max_line_bytes"),
)
def split(
    sources: Annotated[list[str], typer.Argument(metavar="SRC...", help="Files, folders, globs or Hub datasets.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="DIR", help="The folder to write.")],
    settings: Settings,
    as_json: AsJson = False,
) -> None:
    """Split rows into train, valid and test, with no prompt in two of them.

    Without a size or --splits-from, a tenth goes to valid. The result depends on the seed, not on the rows' order.
    """
    from collections import Counter
    from dataclasses import replace

    from mlx_dataprep.commands.split import split_sources
    from mlx_dataprep.findings import plural
    from mlx_dataprep.reports import outline
    from mlx_dataprep.reports.terminal import report_text
    from mlx_dataprep.reports.text import one_line, shell_line

    report = split_sources(sources, output_path(out), settings, console.progress)
    if as_json:
        console.say_json(report.to_json())
    elif report.ok:
        counts = ", ".join(f"{name} {plural(each.rows, 'row')}" for name, each in report.splits.items())
        ignored = [f"{each.message} {each.hint}" for each in report.findings if each.rule in _ABOUT_THE_SPLIT]
        following = shell_line(["mlx-dataprep", "check", str(out), "--model", "MODEL"])
        lines = [*outline.remarks(report), *ignored, f"Wrote {out}: {counts}.", "", "Next:", f"  {following}"]
        console.say("\n".join(map(one_line, lines)))
    else:
        places = {(each.file, each.line) for each in report.findings if each.severity == "error"}
        relevant = [each for each in report.findings if (each.file, each.line) in places]
        tally = Counter(each.rule for each in relevant if each.severity == "warning") + Counter(report.errors)
        blocking = replace(report, findings=relevant, counts=dict(tally), splits={})
        console.show(report_text(blocking, console.use_colour(), "Nothing was written."))
    raise typer.Exit(console.PASSED if report.ok else console.FAILED)
