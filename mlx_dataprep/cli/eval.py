"""The `eval` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.errors import UsageError
from mlx_dataprep.settings.merge import Settings

# The model, the memory, and the flags that a finding about --data may ask for.
_FLAGS = (
    *("model", "revision", "trust_remote_code", "chat_template", "max_seq_length", "train_on", "machine", "memory"),
    *("answer_schema", "group_by", "near_duplicates", "type", "map", "encoding", "sheet", "gap", "drop", "fix"),
    *("overflow", "truncate", "tool_arguments", "max_line_bytes"),
)
_OTHERS, _OUTPUT = "Other models and data", "Output"


def _option(metavar: str, help: str, panel: str | None = None, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, rich_help_panel=panel)


@with_settings(*_FLAGS)
def eval(
    adapters: Annotated[
        list[str] | None,
        typer.Argument(metavar="ADAPTER_DIR...", help="A run's --adapter-path, or several.", show_default=False),
    ] = None,
    *,
    settings: Settings,
    data: Annotated[
        str | None, _option("DATA", "Other rows: a file, a folder or a frozen copy.", None, "--data")
    ] = None,
    task: Annotated[
        str, _option("TASK", "label, number, json, calls or text. Default: auto.", None, "--task")
    ] = "auto",
    samples: Annotated[str | None, _option("N|all", "Rows to answer. Default: 500, or 20 for text.")] = None,
    max_tokens: Annotated[
        int | None, _option("N", "The most tokens in one answer. Default: by the references.")
    ] = None,
    require: Annotated[list[str] | None, _option("TEST", "Fail unless this holds: 'accuracy>=0.9'. Repeats.")] = None,
    scorer: Annotated[list[str] | None, _option("FILE.py:FUNCTION", "Add your own metric. Repeats.")] = None,
    few_shot: Annotated[int, _option("N", "Also test the base model with N training rows in its prompt.", _OTHERS)] = 0,
    fused: Annotated[str | None, _option("DIR", "Test that this fused model is the adapter.", _OTHERS)] = None,
    answers: Annotated[str | None, _option("FILE", 'Also score these {"answer": TEXT} lines.', _OTHERS)] = None,
    endpoint: Annotated[str | None, _option("URL", "Also score an OpenAI-compatible server.", _OTHERS)] = None,
    endpoint_model: Annotated[str | None, _option("NAME", "Its model, if it has several.", _OTHERS)] = None,
    endpoint_timeout: Annotated[float, _option("SECONDS", "The wait for one answer. Default: 120.", _OTHERS)] = 120,
    general: Annotated[str | None, _option("FILE", "Measure forgetting on these rows.", _OTHERS)] = None,
    general_tolerance: Annotated[
        float, _option("SHARE", "Warn if their loss rises more. Default: 0.1.", _OTHERS)
    ] = 0.1,
    save_answers: Annotated[str | None, _option("FILE", "Write the answers as JSONL.", _OUTPUT)] = None,
    report: Annotated[Path | None, _option("FILE", "Write an .html page. It quotes rows.", _OUTPUT)] = None,
    as_json: AsJson = False,
) -> None:
    """Decide whether an adapter is better than its base model, on held-out rows. Exits 1 unless it is.

    The model, mask and rows are the run's: its test split, else its validation split.
    """
    from mlx_dataprep.cli.arguments import Output
    from mlx_dataprep.cli.checked_output import print_report
    from mlx_dataprep.commands.check import DamagedCopy
    from mlx_dataprep.commands.eval import evaluate_runs, refuse_output
    from mlx_dataprep.commands.eval_inputs import FaultyData
    from mlx_dataprep.evaluation.request import EvalRequest
    from mlx_dataprep.reports.evaluation import evaluation_text
    from mlx_dataprep.reports.evaluation_page import write_page
    from mlx_dataprep.storage.paths import real_path

    own: dict[str, Any] = {"task": task.lower(), "samples": samples and _count(samples), "max_tokens": max_tokens}
    own |= {"require": require or (), "scorer": scorer or (), "few_shot": few_shot, "fused": fused}
    own |= {"endpoint": endpoint, "endpoint_model": endpoint_model, "endpoint_timeout": endpoint_timeout}
    own |= {
        "answers": answers,
        "save_answers": save_answers,
        "general": general,
        "general_tolerance": general_tolerance,
    }
    request, settings = EvalRequest(**own), settings.with_values(data=data)
    if report:
        if report.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--report writes a web page. Name a file that ends in .html, not {report}.")
        if save_answers and real_path(Path(save_answers)) == real_path(report):
            raise UsageError("--report and --save-answers name the same file. Change one.")
        refuse_output(report, settings, request)
    try:
        result = evaluate_runs(adapters or ["adapters"], settings, request, console.progress)
    except (DamagedCopy, FaultyData) as error:
        print_report(error.report, Output(as_json))
        raise typer.Exit(console.FAILED) from None
    if save_answers:
        console.note(f"Wrote {save_answers}")
    try:
        if report:
            write_page(result, report)
            console.note(f"Wrote {report}")
    finally:  # a page that cannot be written must not cost the result
        if as_json:
            console.say_json(result.to_json())
        else:
            console.show(evaluation_text(result, console.use_colour()))
    raise typer.Exit(console.PASSED if result.ok else console.FAILED)


def _count(text: str) -> int | str:
    return int(text) if text.isdecimal() else text.lower()
