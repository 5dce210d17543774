"""The `ship` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.shipping.writers import FORMATS

# The model, and the flags that a finding about --data may ask for.
_FLAGS = ("model", "revision", "trust_remote_code", "chat_template", "type", "map", "encoding", "sheet", "drop", "fix")


def _option(metavar: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, **more)


@with_settings(*_FLAGS)
def ship(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER_DIR", help="The run's --adapter-path.")] = "adapters",
    *,
    settings: Settings,
    format: Annotated[str, _option("|".join(FORMATS), "What to write.")],
    out: Annotated[Path, _option("DIR", "A new or empty folder.")] = Path("shipped"),
    base: Annotated[str | None, _option("MODEL", "For peft and hf: the original of a quantized base.")] = None,
    bits: Annotated[int | None, _option("N", "For mlx: the precision; else the least that keeps the gain.")] = None,
    base_gguf: Annotated[str | None, _option("FILE", "For gguf: the base model, or org/name:file.gguf.")] = None,
    quantize: Annotated[str | None, _option("TYPE", "For gguf: a type of llama-quantize, such as Q8_0.")] = None,
    data: Annotated[str | None, _option("DATA", "Other rows for the proof.", "--data")] = None,
    samples: Annotated[int, _option("N", "Rows to compare the models on.", min=1)] = 16,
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
    from mlx_dataprep.shipping.writer import FormatOptions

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
