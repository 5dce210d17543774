"""Runs a check: check the blocks, select the rows, plan the run and build the report."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mlx_dataprep.checking import summary
from mlx_dataprep.checking.conversion_advice import with_speakers_in_hints
from mlx_dataprep.checking.demands import Demands
from mlx_dataprep.checking.engines import Tokenizers
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.incurable import incurable
from mlx_dataprep.checking.inputs import Input, ResolvedData
from mlx_dataprep.checking.parsed_row import Flag
from mlx_dataprep.checking.planning import RunPlan, plan_run
from mlx_dataprep.checking.report import Report
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.checking.scheduler import Scheduler
from mlx_dataprep.checking.selection import Selection, Selector
from mlx_dataprep.checking.source_rows import SECRET, rows_with_secrets
from mlx_dataprep.checking.tally import Tally
from mlx_dataprep.checking.workers import Pool
from mlx_dataprep.errors import UsageError
from mlx_dataprep.findings import Fault, plural
from mlx_dataprep.judging.policy import RulePolicy, RuleSet
from mlx_dataprep.model.files import ModelFiles, resolve_model
from mlx_dataprep.progress import Progress
from mlx_dataprep.rules.registry import edit_names, rules
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.sources.blocks import changed
from mlx_dataprep.storage.cache import Cache
from mlx_dataprep.storage.scratch import scratch_folder


@dataclass(frozen=True)
class Checked:
    """A check's result, whose rows can still be read."""

    settings: Settings
    report: Report
    table: RowTable
    selection: Selection
    policy: RulePolicy
    tokenizers: Tokenizers | None
    run: RunPlan
    row_settings: RowSettings
    pool: Pool
    demands: Demands
    faults: list[Fault]  # those that the table does not hold: of settings, files, splits and the run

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
    resolved: ResolvedData,
    rule_set: RuleSet,
    *,
    training: bool = False,
    launching: bool = False,
    planning: bool = True,
    after: Checked | None = None,
) -> Iterator[Checked]:
    """Apply `rule_set`. `training` means that `mlx_lm.lora` is to read the data, and `launching` that it starts now.

    `after` is an open check of the same model under other settings. Rows that these cannot change keep its verdict,
    and the result can then be reported but not frozen.
    """
    request, settings, model, progress = resolved.request, resolved.settings, resolved.model, resolved.progress
    options, earlier = settings.options, resolved.earlier
    policy = RulePolicy.for_check(settings, rule_set)
    demands = after.demands if after else Demands(resolved)
    cache = Cache.open(options.cache, options.cache_size)
    turns_expanded = (earlier.get("policies") or {}).get("turns") == "each"
    skipped = rules().keys() - rule_set.names
    row_settings = RowSettings.of(settings, model.config if model else None, turns_expanded, skipped, policy.fix)
    with scratch_folder() as scratch, nullcontext(after.pool) if after else Pool(0) as pool:
        tokenizers = after.tokenizers if after else None
        if model and not tokenizers:
            trust = settings.trainer.trust_remote_code
            tokenizers = Tokenizers(model, trust, cache, scratch, progress, options.template_arguments)
        scheduler = Scheduler(row_settings, options, tokenizers, cache, scratch, progress, pool)
        if after and resolved.inputs is after.table.inputs and (rows := _affected(after, row_settings)) is not None:
            table, engine = scheduler.run_again(after.table, rows)
        else:
            table, engine = scheduler.run(request.specs, policy.may_leave_out, resolved.inputs)
        inputs = table.inputs
        _refuse_changed_copy(resolved, inputs)
        before = earlier.get("changes") or {}
        repeats, was_truncated = bool(before.get("repeated")), bool(resolved.copy and before.get("truncated"))
        tokenizer = tokenizers.info if tokenizers else None
        selector = Selector(
            table, settings, row_settings, policy, tokenizer, progress, demands, pool, training, repeats, was_truncated
        )
        selection = selector.select(reads_rejected=planning or not after)  # of the trials, only the last needs it

        run = RunPlan(settings)
        if planning and "invalid-setting" in rule_set.names:
            run = plan_run(resolved, table, selection, cache, training=training, launching=launching)
        settings = run.settings
        staged = (fault for each in inputs if each.staged for fault in each.staged.faults)
        early = [*settings.faults, *request.faults, *staged]
        late = [*selection.faults, *selector.split_faults(settings), *run.faults]
        tally = Tally(policy, options.max_findings)
        tally.add(early)
        tries_fixes = None if after else partial(incurable, table, settings=row_settings, tokenizers=tokenizers)
        tally.add_rows(table, selection.rejected, tries_fixes)
        tally.add(late)

        limit, changes = row_settings.limit if model else None, summary.changes(table, selection)
        report = Report(
            ok=not tally.errors,
            findings=with_speakers_in_hints(tally.findings, table, policy),
            counts=dict(tally.counts),
            errors=dict(tally.errors),
            model=tokenizers.model_info if tokenizers else None,
            splits=summary.split_reports(table, selection, limit),
            plan=run.plan,
            max_seq_length=limit,
            mask=(options.train_on or ("stock" if row_settings.mask_prompt else "none")) if model else None,
            engine=engine.name if engine else None,
            fallbacks=engine.fallbacks if engine else [],
            rows_checked=selection.rows,
            changes=changes,
            fixed=summary.fixed(table, selection),
            dropped=summary.dropped(table, policy),
            sources=summary.source_shares(table, selection.splits.get("train", np.empty(0, int)), bool(model)),
            notes=[
                *request.notes,
                *demands.notes,
                *run.notes,
                *map(policy.redact, _notes(inputs, changes)),
                *summary.dominance_notes(table, selection),
                *_secret_notes(table, selection, policy),
            ],
        )
        progress.finish()
        if report.ok and not after:
            pool.close()  # only a failed check's trials use the workers again, and training needs their memory
        yield Checked(
            settings, report, table, selection, policy, tokenizers, run, row_settings, pool, demands, [*early, *late]
        )


def _affected(before: Checked, settings: RowSettings) -> Rows | None:
    """The rows whose result can differ under `settings`, or None if any row's can."""
    old, table = before.row_settings, before.table
    if replace(old, fix=settings.fix, overflow=settings.overflow) != settings:
        return None
    added, removed = set(settings.fix) - set(old.fix), set(old.fix) - set(settings.fix)
    # A new fix can change how the others apply, and what is left to cut.
    is_new = bool(added) or old.overflow != settings.overflow
    bits = sum(1 << edit_names().index(name) for name in (old.fix if added else removed))
    flags = Flag.TRUNCATED | Flag.SPLIT if is_new else 0
    names = added | ({"too-long"} if is_new else set())
    faulty = table.row_faults.rows_with(lambda fault: fault.rule in names, len(table))
    return np.flatnonzero(faulty | (table["fixes"] & bits > 0) | (table["flags"] & flags > 0))


def _refuse_changed_copy(resolved: ResolvedData, inputs: list[Input]) -> None:
    """The check reads a frozen copy after it was verified, so make sure that it read the same bytes."""
    if copy := resolved.copy:
        hashes = {entry["sha256"] for entry in copy.manifest["files"].values()}
        if any(file.sha256 not in hashes for each in inputs for file in each.files):
            raise changed(copy.path)


def _notes(inputs: list[Input], changes: dict[str, int]) -> Iterator[str]:
    if count := changes.get("stop_token_added"):
        yield f"The template ends the last answer with no stop token, so one is added to {plural(count, 'row')}."
    for each in inputs:
        if each.staged and each.staged.type:
            left_out = f", leaving out {', '.join(each.staged.left_out)}" if each.staged.left_out else ""
            yield f"{each.spec.path} is read as {each.staged.type}{left_out}."
        yield from each.staged.notes if each.staged else ()


def _secret_notes(table: RowTable, selection: Selection, policy: RulePolicy) -> Iterator[str]:
    if SECRET not in policy.fix and (count := int((rows_with_secrets(table) & selection.rejected).sum())):
        yield f"rejected.jsonl keeps rows whole, {count:,} of them with a secret. Add --fix secret to redact it there."
