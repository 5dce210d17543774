"""`mlx-dataprep init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from mlx_dataprep.cli import console

_JOBS = "classifier, chat, tools, documents or preferences."


def init(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder to write in; by default this one.")
    ] = Path(),
    job: Annotated[str | None, typer.Option("--for", metavar="JOB", help=_JOBS)] = None,
    data: Annotated[str | None, typer.Option("--data", metavar="DATA", help="Your data, in place of a sample.")] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help="The model to tune.")] = None,
) -> None:
    """Write a recipe with the settings that suit a job, and sample data."""
    from mlx_dataprep.commands.init import RECIPE, write_starter
    from mlx_dataprep.storage.paths import output_path

    folder = output_path(folder)
    for path in write_starter(folder, job, model, data):
        console.say(f"Wrote {path}")
    move = "" if folder == Path() else f"cd -- {shlex.quote(str(folder))} && "
    console.say(f"Next: {move}mlx-dataprep {'check' if job or data else 'train'} -c {RECIPE}")
