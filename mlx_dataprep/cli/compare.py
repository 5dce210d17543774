"""`mlx-dataprep compare`."""

from typing import Annotated

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson, Data, ReportFile
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.settings.fields import about
from mlx_dataprep.settings.merge import OPTION_FIELDS, TRAINER_FIELDS, Settings
from mlx_dataprep.settings.options import RUNNING
from mlx_dataprep.storage.paths import output_path

_SETTINGS = [
    name
    for name, declared in (OPTION_FIELDS | TRAINER_FIELDS).items()
    if about(declared).flag and name not in ("model", "revision", "out")
]
_MODEL = "A model on the Hub or a local folder. Give one for each candidate."


@with_settings(*_SETTINGS, hidden=[RUNNING])
def compare(
    paths: Data = None,
    *,
    models: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="MODEL[@REVISION]", help=_MODEL, show_default=False),
    ] = None,
    config: Annotated[  # `with_settings` takes this one
        str | None, typer.Option("--config", "-c", help="A recipe: mlx_lm.lora's YAML file.")
    ] = None,
    settings: Settings,
    as_json: AsJson = False,
    report: ReportFile = None,
) -> None:
    """Compare models on your data: lengths, trained tokens, template faults, memory and hours.

    Downloads no weights. Exits 0 if it could run, whatever the checks found.
    """
    from mlx_dataprep.commands.compare import compare_models
    from mlx_dataprep.reports.comparison import comparison_text, write_comparison
    from mlx_dataprep.reports.files import refuse_unknown_format

    if report:
        report = output_path(report)
        refuse_unknown_format(report)
    result = compare_models(paths or [], models or [], settings, console.progress, report_file=report)
    console.progress.finish()
    if report:
        write_comparison(result, report)
    if as_json:
        console.say_json(result.to_json())
    else:
        console.say(comparison_text(result))
