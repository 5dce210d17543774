"""The `ship` command."""

from pathlib import Path
from typing import Annotated

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.shipping.options import PROOF_ROWS, SETTINGS, FormatOptions
from mlx_dataprep.shipping.writers import FORMATS


@with_settings(*SETTINGS, hidden=("chat_template",))  # only for a run whose frozen copy is gone
def ship(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER_DIR", help="The run's --adapter-path.")] = "adapters",
    *,
    settings: Settings,
    format: Annotated[str, typer.Option(metavar="|".join(FORMATS), help="What to write.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")] = Path("shipped"),
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="For peft and hf: the original of a quantized base.")
    ] = None,
    bits: Annotated[
        int | None, typer.Option(metavar="N", help="For mlx: the precision; else the least that keeps the gain.")
    ] = None,
    base_gguf: Annotated[
        str | None, typer.Option(metavar="FILE", help="For gguf: the base model, or org/name:file.gguf.")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="TYPE", help="For gguf: a type of llama-quantize, such as Q8_0.")
    ] = None,
    data: Annotated[str | None, typer.Option("--data", metavar="DATA", help="Other rows for the proof.")] = None,
    samples: Annotated[int, typer.Option(metavar="N", help="Rows to compare the models on.", min=1)] = PROOF_ROWS,
    as_json: AsJson = False,
) -> None:
    """Convert an adapter for mlx-lm, PEFT, transformers or Ollama, and prove that it is the same model.

    Exits 1, and writes nothing, if it is not.
    """
    from mlx_dataprep.cli.arguments import Output
    from mlx_dataprep.cli.checked_output import print_report
    from mlx_dataprep.commands.check import DamagedCopy
    from mlx_dataprep.commands.eval_inputs import FaultyData
    from mlx_dataprep.commands.ship import ship_run
    from mlx_dataprep.reports.shipment import shipment_text

    options = FormatOptions(base, bits, base_gguf, quantize)
    try:
        result = ship_run(adapter, format, out, options, settings.with_values(data=data), samples, console.progress)
    except (DamagedCopy, FaultyData) as error:
        print_report(error.report, Output(as_json))
        raise typer.Exit(console.FAILED) from None
    if as_json:
        console.say_json(result.to_json())
    else:
        console.show(shipment_text(result, console.use_colour()))
    raise typer.Exit(console.PASSED if result.ok else console.FAILED)
