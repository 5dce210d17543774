"""Plans the training run from the checked rows' lengths."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from mlx_dataprep.checking.hash_index import Rows, distinct
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.checking.selection import Selection
from mlx_dataprep.findings import Fault, Remedy, plural
from mlx_dataprep.objectives.objective import choose_objective
from mlx_dataprep.preflight.layout import trainer_order
from mlx_dataprep.preflight.objective_faults import objective_faults, unsuited_objective
from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.preflight.trainer_settings import epoch_faults, setting_faults, uses_epochs, validation_faults
from mlx_dataprep.records import PAIRED, Kind
from mlx_dataprep.rules.splits import option_faults
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.cache import Cache

if TYPE_CHECKING:
    from mlx_dataprep.preflight.run import Preflight
    from mlx_dataprep.preflight.workload import Workload


@dataclass(frozen=True)
class RunPlan:
    """The plan and its findings. It can be planned again with other batch sizes after the rows are closed."""

    settings: Settings  # with --epochs and --fit applied
    faults: list[Fault] = field(default_factory=list)
    plan: Plan | None = None
    notes: list[str] = field(default_factory=list)
    preflight: "Preflight | None" = None

    @property
    def widest_rows(self) -> list[int]:
        """The lines of the frozen train.jsonl, from 0, that make the widest batch of --batch-size rows."""
        if not self.preflight or self.preflight.chosen.batch_tokens or "train" not in self.preflight.chosen.used:
            return []
        (lengths, keys, *_), size = self.preflight.chosen.splits["train"], self.settings.trainer.batch_size
        batches = trainer_order(keys)[: len(keys) - len(keys) % size].reshape(-1, size)
        return [int(row) for row in batches[lengths[batches].max(axis=1).argmax()]]

    def step_down(self) -> "RunPlan | None":
        """--fit's next lighter run. None if only fewer rows or layers would help."""
        lighter = self.preflight.step_down() if self.preflight else None
        return _run_plan(lighter, []) if lighter else None

    def with_fitted(self, values: Mapping[str, int]) -> "RunPlan":
        """The run with an earlier `plan.fitted`. Its length still follows the present --iters or --epochs."""
        return _run_plan(self.preflight.with_fitted(values), []) if self.preflight else self

    def without(self, steps: Collection[str]) -> "RunPlan":
        """The run without these fields of CheaperSteps, or "chunked_recurrence". Under --fit it is fitted again."""
        return _run_plan(self.preflight.without(steps), []) if self.preflight else self


def plan_run(
    resolved: ResolvedData, table: RowTable, selection: Selection, cache: Cache, *, training: bool, launching: bool
) -> RunPlan:
    """Judge the settings and, with a model, plan batches, memory and disk."""
    settings, model = resolved.settings, resolved.model
    kinds = set(selection.kinds.values())
    paired = not kinds.isdisjoint(PAIRED)
    faults = [*option_faults(settings, bool(model)), *setting_faults(settings, paired=paired)]
    if (paired and len(kinds) > 1) or (not kinds and settings.options.objective):
        return RunPlan(settings, faults)  # the check has failed, and there is no objective for such rows
    kind = min(kinds, default=Kind.CHAT)
    if unsuited := unsuited_objective(settings, kind):
        return RunPlan(settings, [*faults, unsuited])
    objective = choose_objective(settings.options, kind)
    faults += objective_faults(settings, objective)
    # If no row could be held out, another error says why.
    has_valid = "valid" in selection.splits or bool(settings.options.valid_size)
    if model is None:
        faults += [*validation_faults(settings, has_valid), *_faults_without_a_model(settings, selection)]
        return RunPlan(settings, faults)
    from mlx_dataprep.checking.row_sizes import sizes_of, trained_rows
    from mlx_dataprep.checking.start_advice import start_faults
    from mlx_dataprep.preflight.run import preflight

    exact = objective.is_exact
    # Rows that cannot be rendered block the run anyway. The plan shows the rest.
    rendered = {
        name: trained_rows(table, rows[(table.stored_tokens(rows) if exact else table["tokens"][rows]) > 0], objective)
        for name, rows in selection.splits.items()
    }
    splits = {
        name: sizes_of(table, rows, objective, settings.trainer.max_seq_length) for name, rows in rendered.items()
    }
    size = sum(
        int(table["size"][rows].sum()) + len(rows) + 5 * exact * int(table.stored_tokens(rows).sum())
        for rows in selection.splits.values()
    )
    result = preflight(
        settings, model, splits, frozen_bytes=0 if resolved.copy else size, launching=launching, cache=cache, kind=kind
    )
    faults += validation_faults(result.chosen.settings, has_valid, length_known=result.plan is not None)
    if used := [rendered[name] for name in result.chosen.used]:
        faults += _row_faults(result.chosen, table, distinct(np.concatenate(used)))
    if "train" in (work := result.chosen).used:
        faults += start_faults(table, rendered["train"], splits["train"], work.batching(), objective, work.settings)
    planned = _run_plan(result, faults)
    if paired and not training and settings.given.isdisjoint(("objective", "machine", "memory", "fit")):
        # Nothing says that these pairs are for our trainer, so what would stop its run is only a warning.
        return replace(planned, faults=[*faults, *(fault._replace(soft=True) for fault in result.faults)])
    return planned


def _run_plan(result: "Preflight", faults: list[Fault]) -> RunPlan:
    from mlx_dataprep.preflight.fit import fitted_text

    settings, plan, notes = result.chosen.settings, result.plan, []
    if plan and plan.fitted and not settings.options.fit:
        notes.append(f"Compiled steps are large for this model, so it gets --max-shapes {settings.options.max_shapes}.")
    elif plan and plan.fitted:
        about = "about " * bool(result.chosen.batch_tokens)
        kept = f" Rows per update and passes over the data stay {about}the same." * bool(plan.iters)
        flags = {name: value for name, value in plan.fitted.items() if not (name == "iters" and uses_epochs(settings))}
        notes.append(f"--fit chose {fitted_text(flags)}.{kept}")
    elif plan and settings.options.fit:
        why = "" if plan.peak_bytes else " The memory is not modelled, so only the trial can make it step down."
        notes.append(f"--fit changed nothing.{why}")
    return RunPlan(settings, faults + result.faults, plan, notes, result)


def _faults_without_a_model(settings: Settings, selection: Selection) -> Iterator[Fault]:
    trainer, options = settings.trainer, settings.options
    if options.fit:
        yield Fault("ignored-setting", "--fit needs a model to plan for.", "Add --model.", file=settings.origin("fit"))
    # Data that is checked alone may never meet the trainer's default length, so only a stated one is judged.
    batches = len(selection.splits.get("train", ())) // trainer.batch_size
    if batches and trainer.trains:
        if options.epochs and uses_epochs(settings):
            yield from epoch_faults(settings, options.epochs)
        elif "iters" in settings.given and not options.batch_tokens:
            yield from epoch_faults(settings, min(trainer.iters, 2**62) / batches)


def _row_faults(work: "Workload", table: RowTable, rows: Rows) -> Iterator[Fault]:
    """Rows that do not suit the batches or the model. Each finding points at the first such row."""
    limit, budget = work.settings.trainer.max_seq_length, work.batch_tokens
    if budget and work.longest > budget:
        long = rows[table["tokens"][rows] > budget]
        message = f"--batch-tokens {budget:,} is too small for {plural(len(long), 'row')}."
        message += f" The longest has {work.longest:,} tokens{' after truncation' * (work.longest == limit)}."
        hint = f"Use {{}}, or --max-seq-length {budget} with --overflow drop."
        fault = Fault("invalid-setting", message).offering(Remedy.safe(batch_tokens=work.longest), hint=hint)
        yield fault.at(*table.place(long[0]))
    size = work.blueprint.embedding_rows
    if size and len(beyond := rows[table["max_id"][rows] >= size]):
        message = (
            f"The model's embedding has {size:,} rows, but the tokenizer gives ids up to "
            f"{int(table['max_id'][beyond].max()):,} in {plural(len(beyond), 'row')}."
        )
        hint = "Name a --model whose tokenizer and weights belong together. Added tokens need a resized embedding."
        yield Fault("invalid-setting", message, hint).at(*table.place(beyond[0]))
