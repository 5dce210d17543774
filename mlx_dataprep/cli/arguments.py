"""The arguments that several commands share, beyond the settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

_OUTPUT = "Output"
_DATA = "The files TRAIN [VALID [TEST]], a folder, a frozen copy or a Hub name."

Data = Annotated[list[str] | None, typer.Argument(metavar="DATA", help=_DATA.replace("[", "\\["), show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.", rich_help_panel=_OUTPUT)]
RowsFile = Annotated[
    Path | None,
    typer.Option("--rows", metavar="FILE", help="Write each row's token count and offset.", rich_help_panel=_OUTPUT),
]
ReportFile = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE", help="Write a report, as .md or .html.", rich_help_panel=_OUTPUT),
]
Excerpts = Annotated[
    bool, typer.Option("--excerpts", help="Quote the faulty rows in that report.", rich_help_panel=_OUTPUT)
]


@dataclass(frozen=True)
class Output:
    as_json: bool = False
    rows: Path | None = None
    report: Path | None = None
    excerpts: bool = False
