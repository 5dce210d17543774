"""The `train` command. Run as a module, it is the background half of `--detach`."""

import os
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson, Data, Excerpts, Output, ReportFile, RowsFile
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.errors import DataprepError
from mlx_dataprep.settings.merge import Settings

if TYPE_CHECKING:
    from mlx_dataprep.commands.train_inputs import Prepared
    from mlx_dataprep.commands.train_result import TrainResult


@with_settings()
def train(
    paths: Data = None,
    *,
    settings: Settings,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Stop before the launch, and print the command.")] = False,
    as_json: AsJson = False,
    rows: RowsFile = None,
    report: ReportFile = None,
    excerpts: Excerpts = False,
) -> None:
    """Check the data, freeze it, and train an adapter under guard. Takes every flag of mlx_lm.lora."""
    from mlx_dataprep.cli.checked_output import print_report, refuse_bad_output, write_files
    from mlx_dataprep.commands.train import TrainListener, train_on
    from mlx_dataprep.reports.run import result_text
    from mlx_dataprep.reports.sweep import sweep_plan_text

    output = Output(as_json, rows, report, excerpts)
    refuse_bad_output(output)

    def on_frozen(prepared: "Prepared") -> None:
        console.progress.finish()
        if not as_json:
            print_report(prepared.report, output, prepared.frozen)
        if sweep := prepared.sweep:
            (console.note if as_json else console.say)(sweep_plan_text(sweep))

    listener = TrainListener(console.progress, _echo, _is_terminal(), partial(write_files, output=output), on_frozen)
    result = train_on(paths or [], settings, listener, dry_run=dry_run)
    if result.kind == "check-failed":
        print_report(result.report, output)
    elif as_json:
        console.say_json(result.to_json())
    else:
        console.say(result_text(result))
    raise typer.Exit(_exit_status(result))


def _is_terminal() -> bool:
    return os.isatty(2) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _echo(output: bytes) -> None:
    """Pass on the trainer's output. A closed stderr does not stop the run."""
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.buffer.write(output)
        sys.stderr.buffer.flush()


def _exit_status(result: "TrainResult") -> int:
    if result.ok:
        return console.PASSED
    if result.interrupt:
        return 128 + result.interrupt
    return console.FAILED if result.refused or result.kind == "check-failed" else console.TRAINER_FAILED


def _in_background(encoded_run: str) -> None:
    """Nobody reads this process's exit status: `status` goes by the record."""
    from mlx_dataprep.commands.train import run_detached
    from mlx_dataprep.reports.run import run_text
    from mlx_dataprep.training.supervisor import Listener

    try:
        console.say(run_text(run_detached(encoded_run, Listener(console.progress, _echo))))
    except (DataprepError, OSError) as error:
        console.say(f"error: {error}")
    except KeyboardInterrupt:
        console.say("Interrupted.")


if __name__ == "__main__":
    _in_background(sys.argv[1])
