"""`mlx-dataprep convert`."""

from pathlib import Path
from typing import Annotated

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.settings.merge import Settings

_HUB = "Hub datasets"


@with_settings("type", "map", "encoding", "sheet", "gap", "max_line_bytes", "drop", "fix")
def convert(
    sources: Annotated[list[str], typer.Argument(metavar="SRC", help="Files, folders, globs or Hub datasets.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The JSONL file to write, or - for stdout.")],
    settings: Settings,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this column into the rows, such as an id. Repeats.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", "--config", metavar="CONFIG", help="The config.", rich_help_panel=_HUB)
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="The split, such as test or train[:1000]. Default: train.", rich_help_panel=_HUB)
    ] = None,
    commit: Annotated[
        str | None, typer.Option("--revision", metavar="REV", help="A branch, tag or commit.", rich_help_panel=_HUB)
    ] = None,
) -> None:
    """Convert tables, workbooks, JSON, chat exports or Hub datasets to the JSONL that mlx-lm reads.

    The type is detected unless --type names it. If a row cannot be converted, nothing is written.
    """
    from dataclasses import replace

    from mlx_dataprep.commands.convert import convert_sources
    from mlx_dataprep.reports.conversion import conversion_text
    from mlx_dataprep.settings.mix import flag_spec
    from mlx_dataprep.storage.paths import descriptor_of, output_path

    out = Path("/dev/stdout") if str(out) == "-" else output_path(out)
    to_stdout = descriptor_of(out) == 1
    if out.is_symlink() and descriptor_of(out) is None and out.is_file():
        out = out.resolve()  # so that dropped rows are listed beside the real file
    options = replace(settings.options, type=settings.options.type or "auto")
    specs = [flag_spec(source, "train", options) for source in sources]
    result = convert_sources(
        [replace(spec, hub_config=name, hub_split=split, revision=commit) for spec in specs],
        out,
        drop=options.drop,
        fix=options.fix,
        keep=tuple(keep or ()),
        max_line_bytes=options.max_line_bytes,
        progress=console.progress,
    )
    text = conversion_text(result, out, detected=options.type == "auto", colour=not to_stdout and console.use_colour())
    (console.note if to_stdout else console.show)(text)
    raise typer.Exit(console.PASSED if result.ok else console.FAILED)
