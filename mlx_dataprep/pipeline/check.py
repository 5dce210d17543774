"""A check from start to end."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from mlx_dataprep.errors import UsageError
from mlx_dataprep.findings import Fault, plural
from mlx_dataprep.model.files import ModelFiles, resolve_model
from mlx_dataprep.pipeline import summary
from mlx_dataprep.pipeline.engines import Tokenizers
from mlx_dataprep.pipeline.inputs import Input, Request
from mlx_dataprep.pipeline.report import Report
from mlx_dataprep.pipeline.scanning import Scan
from mlx_dataprep.pipeline.selection import Selection, Selector, shape_of
from mlx_dataprep.pipeline.table import Table
from mlx_dataprep.preflight.nested import setting_faults
from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import PAIRED, SPLITS
from mlx_dataprep.rules.catalog import Waivers
from mlx_dataprep.rules.contract import Contract
from mlx_dataprep.rules.splits import SplitFacts, option_faults, split_faults
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.cache import Cache
from mlx_dataprep.storage.scratch import scratch_folder


@dataclass(frozen=True)
class Purpose:
    """What the data is checked for, which decides the rules that apply beyond the rows."""

    for_trainer: bool = True  # False for a split or an export, where batches and machines are beside the point
    to_train: bool = False
    launching: bool = False
    is_frozen: bool = False  # the data is a frozen copy, and needs no room for another
    repeats_intended: bool = False
    turns_expanded: bool = False


@dataclass(frozen=True)
class Checked:
    """A check's result, with its rows still at hand."""

    settings: Settings
    report: Report
    table: Table
    selection: Selection
    waivers: Waivers
    tokenizers: Tokenizers | None

    @property
    def model(self) -> ModelFiles | None:
        return self.tokenizers.files if self.tokenizers else None


def find_model(settings: Settings, progress: Progress) -> ModelFiles | None:
    if settings.trainer.model is None:
        if settings.options.revision:
            raise UsageError("--revision is a model's. Add --model, or give a dataset's under a recipe's datasets:.")
        return None
    progress.start(f"Finding {settings.trainer.model}")
    return resolve_model(settings.trainer.model, settings.options.revision, progress)


@contextmanager
def run_check(
    request: Request,
    settings: Settings,
    model: ModelFiles | None,
    purpose: Purpose = Purpose(),
    progress: Progress = SILENT,
) -> Iterator[Checked]:
    options = settings.options
    waivers = Waivers.of(options)
    cache = Cache.open(options.cache, options.cache_size)
    contract = Contract.of(settings, model.config if model else None, purpose.turns_expanded)
    with scratch_folder() as scratch:
        tokenizers = Tokenizers(model, settings.trainer.trust_remote_code, cache, scratch, progress) if model else None
        table, engine = Scan(contract, options, tokenizers, cache, scratch, progress).run(
            request.specs, bool(waivers.drop)
        )
        inputs = table.inputs
        selection = Selector(table, settings, contract, waivers, progress).select(
            repeats_intended=purpose.repeats_intended
        )

        tally = summary.Tally(waivers, options.max_findings)
        tally.add([*settings.faults, *request.faults])
        tally.add(fault for each in inputs if each.staged for fault in each.staged.faults)
        tally.add_rows(table, selection.rejected)
        tally.add([*selection.faults, *_split_faults(table, selection, settings, tokenizers, purpose)])
        plan = None
        if purpose.for_trainer:
            tally.add([*option_faults(settings, bool(model)), *setting_faults(settings)])
            faults, plan = _preflight(table, selection, settings, model, purpose, cache)
            tally.add(faults)

        limit, changes = contract.limit if model else None, summary.changes(table, selection)
        report = Report(
            ok=not tally.errors,
            findings=tally.findings,
            counts=dict(tally.counts),
            errors=dict(tally.errors),
            model=tokenizers.info if tokenizers else None,
            splits={
                name: summary.split_report(table, rows, selection.kinds[name], limit)
                for name, rows in selection.splits.items()
            },
            plan=plan,
            max_seq_length=limit,
            mask=(options.train_on or ("stock" if contract.mask_prompt else "none")) if model else None,
            engine=engine.name if engine else None,
            fallbacks=engine.fallbacks if engine else [],
            rows_checked=selection.rows,
            changes=changes,
            dropped=summary.dropped(table, waivers.drop),
            sources=summary.source_shares(table, selection.splits.get("train", np.empty(0, int)), bool(model)),
            notes=[*request.notes, *_notes(inputs, changes)],
        )
        progress.finish()
        if plan and plan.iters:
            settings = settings.with_values(iters=plan.iters)
        yield Checked(settings, report, table, selection, waivers, tokenizers)


def _split_faults(
    table: Table, selection: Selection, settings: Settings, tokenizers: Tokenizers | None, purpose: Purpose
) -> list[Fault]:
    if not table.inputs:
        return []
    splits = {}
    for name, rows in selection.splits.items():
        files = [file for each in table.inputs if each.spec.into == name for file in each.names]
        rejected = int((selection.rejected & (selection.split_of == SPLITS.index(name))).sum())
        file = files[0] if len(files) == 1 else None
        splits[name] = SplitFacts(file, len(rows), rejected, selection.kinds[name], held_out=not files)
    faults = split_faults(splits, settings, tokenizers.facts if tokenizers else None, purpose.to_train)
    return [fault for fault in faults if purpose.for_trainer or fault.rule in ("empty-dataset", "no-template")]


def _preflight(
    table: Table, selection: Selection, settings: Settings, model: ModelFiles | None, purpose: Purpose, cache: Cache
) -> tuple[list[Fault], Plan | None]:
    if model is None or any(kind in PAIRED for kind in selection.kinds.values()):
        return [], None
    from mlx_dataprep.preflight.run import preflight

    exact = bool(settings.options.train_on)
    # Rows that cannot be rendered block the run anyway. The plan shows the rest.
    splits = {name: shape_of(table, rows[table["tokens"][rows] > 0], exact) for name, rows in selection.splits.items()}
    size = sum(
        int(table["size"][rows].sum()) + len(rows) + 5 * exact * int(table["tokens"][rows].sum())
        for rows in selection.splits.values()
    )
    needed = 0 if purpose.is_frozen else size
    result = preflight(settings, model, splits, frozen_bytes=needed, launching=purpose.launching, cache=cache)
    return result.faults, result.plan


def _notes(inputs: list[Input], changes: dict[str, int]) -> Iterator[str]:
    if count := changes.get("stop_token_added"):
        yield f"The template ends the last answer with no stop token, so one is added to {plural(count, 'row')}."
    for each in inputs:
        if each.staged and each.staged.type:
            left_out = f", leaving out {', '.join(each.staged.left_out)}" if each.staged.left_out else ""
            yield f"{each.spec.path} is read as {each.staged.type}{left_out}."
