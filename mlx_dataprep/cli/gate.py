"""What `check`, `freeze` and `train` have in common: check, tell, and freeze."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import Output
from mlx_dataprep.errors import OutputError, UsageError
from mlx_dataprep.frozen.opened import Opened, Tampered
from mlx_dataprep.frozen.writer import FrozenCopy
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.pipeline.check import Checked, Purpose
from mlx_dataprep.pipeline.report import Report
from mlx_dataprep.pipeline.selection import shape_of
from mlx_dataprep.preflight.batches import trainer_order
from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.reports.files import refuse_unknown_format, write_report, write_rows
from mlx_dataprep.reports.terminal import report_text
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.atomic import refuse_inputs


@dataclass(frozen=True)
class Passed:
    settings: Settings
    model: ModelFiles
    plan: Plan | None
    frozen: FrozenCopy
    widest: list[int]  # the lines of the frozen train.jsonl, from 0, that make the widest batch
    document: dict[str, Any]


def document(report: Report, frozen: FrozenCopy | None = None) -> dict[str, Any]:
    copy = frozen and {"path": str(frozen.path), "id": frozen.id, "manifest_sha256": frozen.manifest_sha256}
    return report.to_json() | ({"frozen": copy} if copy else {})


def tell(report: Report, output: Output, frozen: FrozenCopy | None = None) -> None:
    console.progress.finish()
    if output.as_json:
        console.say_json(document(report, frozen))
    else:
        console.show(report_text(report, console.use_colour(), f"Frozen copy: {frozen.path}" if frozen else ""))


@contextmanager
def passing(
    paths: list[str], settings: Settings, output: Output, purpose: Purpose, needs_model: str | None = None
) -> Iterator[tuple[Opened, Checked]]:
    """The block runs only for a check that passed. Any other is told, and ends the command."""
    if output.report:
        refuse_unknown_format(output.report)
    elif output.excerpts:
        raise UsageError("--excerpts go into a report. Add --report FILE.")
    try:
        opened = Opened.open(paths, settings, console.progress, needs_model="--rows" if output.rows else needs_model)
        with opened.check(purpose) as checked:
            _write_files(opened, checked, output)
            if checked.report.ok:
                yield opened, checked
                return
            report = checked.report
    except Tampered as error:
        report = error.report
    tell(report, output)
    raise typer.Exit(console.FAILED)


def _write_files(opened: Opened, checked: Checked, output: Output) -> None:
    inputs = [*checked.table.files, *filter(None, [opened.settings.recipe])]
    for path in filter(None, (output.rows, output.report)):
        refuse_inputs(path, inputs)
        if opened.copy and Path(path).resolve().parent == opened.copy.path.resolve():
            raise OutputError(f"{path} would change the frozen copy. Write it elsewhere.")
    if output.rows:
        write_rows(checked, output.rows)
    if output.report:
        write_report(checked, output.report, output.excerpts)


def gate(paths: list[str], settings: Settings, *, launching: bool, output: Output) -> Passed:
    """All that comes before a launch. With --json, printing a pass is left to the caller."""
    with passing(paths, settings, output, Purpose(to_train=True, launching=launching), "train") as (opened, checked):
        frozen, report = opened.freeze(checked), checked.report
        if not output.as_json:
            tell(report, output, frozen)
        assert opened.model
        return Passed(checked.settings, opened.model, report.plan, frozen, _widest(checked), document(report, frozen))


def _widest(checked: Checked) -> list[int]:
    rows, size = checked.selection.splits.get("train"), checked.settings.trainer.batch_size
    if rows is None or len(rows) < size:
        return []
    lengths, keys = shape_of(checked.table, rows, bool(checked.settings.options.train_on))
    batches = trainer_order(keys)[: len(rows) - len(rows) % size].reshape(-1, size)
    return batches[lengths[batches].max(axis=1).argmax()].tolist()
