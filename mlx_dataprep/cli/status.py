"""The `status` command."""

from pathlib import Path
from typing import Annotated

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson


def status(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER_DIR", help="The run's --adapter-path.")] = "adapters",
    as_json: AsJson = False,
) -> None:
    """Show how far a run has come, or how it ended. Exits 3 if it failed or was stopped."""
    from mlx_dataprep.reports.run import run_text
    from mlx_dataprep.runs.folder import RunFolder
    from mlx_dataprep.runs.status import run_status

    folder = RunFolder(Path(adapter))
    record = folder.current_record()
    if as_json:
        console.say_json(run_status(folder, record).to_json())
    else:
        console.say(run_text(run_status(folder, record)))
    raise typer.Exit(console.PASSED if record.outcome in ("running", "finished") else console.TRAINER_FAILED)
