"""`mlx-dataprep verify`."""

from pathlib import Path
from typing import Annotated

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson


def verify(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A frozen copy, a split, an export or a shipped model.")],
    as_json: AsJson = False,
) -> None:
    """Hash a folder that this tool wrote again, and name each changed, missing or added file."""
    from mlx_dataprep.commands.verify import verify as verify_folder
    from mlx_dataprep.findings import plural

    result = verify_folder(path)
    if as_json:
        console.say_json(result.to_json())
    elif result.ok:
        console.say(f"VERIFIED: {path} has id {result.id} and {plural(len(result.manifest['files']), 'intact file')}.")
    else:
        for problem in result.problems:
            console.say(f"{problem.file}: {problem.rule}: {problem.message}")
        for hint in dict.fromkeys(problem.hint for problem in result.problems):
            console.say(f"  hint: {hint}")
        console.say(f"FAILED: {path} has {plural(len(result.problems), 'problem')}.")
    raise typer.Exit(console.PASSED if result.ok else console.FAILED)
