"""`mlx-dataprep show`."""

from typing import Annotated

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import Data
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.options import PLANNING, RUNNING, SPEED
from mlx_dataprep.settings.trainer import TRAINER

_ABOUT_THE_SET = (
    *("batch_size", "drop", "near_duplicates", "max_findings", "valid_size", "test_size", "group_by", "splits_from"),
    *("order", "data_seed", "out"),
)


@with_settings(hidden=[PLANNING, RUNNING, SPEED, TRAINER, *_ABOUT_THE_SET])
def show(
    paths: Data = None,
    *,
    settings: Settings,
    line: Annotated[int, typer.Option(min=1, metavar="N", help="The line, as a finding names it.")] = 1,
    split: Annotated[str, typer.Option(metavar="train|valid|test", help="The file that the line is in.")] = "train",
    tokens: Annotated[bool, typer.Option("--tokens", help="List every token with its id.")] = False,
) -> None:
    """Show one row as the trainer sees it: masked, trained and cut-off parts.

    Takes the same flags and recipe as train. Of an export, it decodes the document that --line counts to.
    """
    if paths and len(paths) == 1 and _shown_as_export(paths[0], settings, split, line, tokens):
        return
    from mlx_dataprep.commands.check import DamagedCopy, resolve_data
    from mlx_dataprep.commands.show import preview
    from mlx_dataprep.judging.policy import RulePolicy
    from mlx_dataprep.reports.preview import preview_lines

    try:
        resolved = resolve_data(paths or [], settings, console.progress, needs_model="show")
    except DamagedCopy as error:
        console.progress.note(f"error: {error}")
        raise typer.Exit(console.FAILED) from None
    assert resolved.model
    previews = preview(resolved.request, resolved.model, resolved.settings, split, line, console.progress)
    policy, colour = RulePolicy.of(resolved.settings.options), console.use_colour()
    console.show("\n\n".join("\n".join(preview_lines(p, policy, colour=colour, list_tokens=tokens)) for p in previews))
    raise typer.Exit(console.PASSED if all(each.tokens for each in previews) else console.FAILED)


def _shown_as_export(path: str, settings: Settings, split: str, line: int, tokens: bool) -> bool:
    import json
    from pathlib import Path

    from mlx_dataprep.exports.reading import Export
    from mlx_dataprep.reports.export import sequence_text

    if (export := Export.at(Path(path))) is None:
        return False
    document = export.document(split, line)
    if isinstance(document, dict):
        console.say(json.dumps(document, indent=2, ensure_ascii=False))
    else:
        engine, colour = export.engine(settings, console.progress), console.use_colour()
        console.show("\n\n".join(sequence_text(each, engine, colour=colour, list_tokens=tokens) for each in document))
    return True
