"""Plans a run from its settings, its model's config and its rows' lengths, and finds what would go wrong in it."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec

from mlx_dataprep.findings import Fault, Remedy, plural
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight import fit
from mlx_dataprep.preflight.batches import arrange, plan_batches
from mlx_dataprep.preflight.disk import adapter_faults, disk_faults
from mlx_dataprep.preflight.duration import duration, mean_step_share
from mlx_dataprep.preflight.machine import find_budget
from mlx_dataprep.preflight.memory import Estimator
from mlx_dataprep.preflight.model_faults import model_faults
from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.preflight.row_sizes import RowSizes
from mlx_dataprep.preflight.trainer_settings import (
    REPORTERS,
    epoch_faults,
    length_faults,
    located,
    reporters,
    uses_epochs,
)
from mlx_dataprep.preflight.workload import MAX_ITERS, Workload
from mlx_dataprep.records import Kind
from mlx_dataprep.settings.hosts import ranks
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.cache import Cache
from mlx_dataprep.version import NEWEST_TESTED_MLX_LM, installed

_WORTH_SORTING = 1.2  # times fewer padded tokens
_VALIDATIONS_PER_PASS = 4


@dataclass(frozen=True)
class Preflight:
    """A planned run. `faults` repeats none of `setting_faults`. There is no plan without one whole batch."""

    given: Workload  # as the user set it, with --epochs applied
    chosen: Workload  # with --fit applied too
    frozen_bytes: int
    launching: bool
    plan: Plan | None
    faults: list[Fault]

    def step_down(self) -> "Preflight | None":
        """The next lighter run that --fit may choose, if there is one."""
        lighter = self._from_here()[1:]
        return self._replanned(self.given, lighter[0]) if lighter else None

    def with_fitted(self, values: Mapping[str, int]) -> "Preflight":
        """The run with the batch sizes and the number of shapes that were chosen earlier."""
        if not self.plan:
            return self
        if not self.given.settings.options.fit and values.keys() == {"max_shapes"}:
            return self._replanned(self.given, self.given.changed(**values))
        return self._replanned(self.given, fit.resized(self.given, values))

    def without(self, steps: Collection[str]) -> "Preflight":
        """The run without these cheaper steps. With --fit it steps down as far as that needs."""
        fields = frozenset(steps).intersection(CheaperSteps._fields)
        values: dict[str, object] = {"loss": "full"} if "lean" in steps else {}
        values |= {"chunked_recurrence": False} if "chunked_recurrence" in steps else {}

        def plainer(work: Workload) -> Workload:
            return replace(work, ruled_out=work.ruled_out | fields).changed(**values)

        chosen = plainer(self.chosen)
        if self.plan and chosen.settings.options.fit:
            chosen = fit.first_that_fits([plainer(work) for work in self._from_here()])
        return self._replanned(plainer(self.given), chosen)

    def _from_here(self) -> list[Workload]:
        """The chosen run, and the steps of --fit's ladder below it."""

        def weight(work: Workload) -> tuple[int, bool]:
            return work.batch_tokens or work.settings.trainer.batch_size, not work.settings.trainer.grad_checkpoint

        steps = fit.ladder(self.given, self.chosen.settings.options.max_shapes) if self.plan else []
        return [self.chosen, *(work for work in steps if weight(work) < weight(self.chosen))]

    def _replanned(self, given: Workload, chosen: Workload) -> "Preflight":
        return _planned(given, chosen, self.frozen_bytes, self.launching)


def preflight(
    settings: Settings,
    model: ModelFiles,
    splits: dict[str, RowSizes],
    *,
    frozen_bytes: int,
    launching: bool,
    cache: Cache,
    kind: Kind = Kind.CHAT,
) -> Preflight:
    """`frozen_bytes` is what the frozen copy will still take on disk. `launching` means that training starts now."""
    estimator = Estimator(model, settings.trainer.trust_remote_code, cache)
    budget = find_budget(settings.options, cache, launching=launching)
    given = Workload(settings, splits, ranks(settings.options), estimator, budget, kind)
    chosen = given = given.changed(iters=min(settings.trainer.iters, MAX_ITERS))
    if given.main in given.used:
        chosen = given = _with_enough_validations(given)
        max_shapes = fit.affordable_shapes(given)
        if settings.options.fit:
            chosen = fit.first_that_fits(fit.ladder(given, max_shapes))
        elif max_shapes:
            chosen = given.changed(max_shapes=max_shapes)
    return _planned(given, chosen, frozen_bytes, launching)


def _with_enough_validations(work: Workload) -> Workload:
    """Under --epochs, give --keep-best several validations in each pass, unless the user has set their interval.

    The interval does not depend on the number of passes, so a run that is resumed for longer keeps it.
    """
    settings, options = work.settings, work.settings.options
    is_open = "steps_per_eval" not in settings.given and settings.trainer.trains and uses_epochs(settings)
    if not (is_open and options.keep_best) or options.early_stop:
        return work
    interval = max(work.batches("train").batches // _VALIDATIONS_PER_PASS, 1)
    return work.changed(steps_per_eval=min(interval, settings.trainer.steps_per_eval))


def _planned(given: Workload, work: Workload, frozen_bytes: int, launching: bool) -> Preflight:
    settings, blueprint, plan = work.settings, work.blueprint, None
    faults = [*model_faults(work, launching=launching), *_empty_evaluations(work)]
    if work.main in work.used:
        plan = replace(_plan(work), fitted=fit.changes(given, work))
        if settings.trainer.trains:
            faults += length_faults(settings, plan.iters) if uses_epochs(settings) else []
            faults += [*epoch_faults(given.settings, plan.epochs), *_batch_faults(work)]
        if not (blueprint.refusal or blueprint.unsupported):
            faults += fit.memory_faults(work, plan, launching=launching)
    faults += located(settings, "adapter_path", adapter_faults(settings, launching=launching))
    faults += disk_faults(work, frozen_bytes=frozen_bytes, launching=launching)
    faults += _software_faults(settings, launching)
    return Preflight(given, work, frozen_bytes, launching, plan, faults)


def _plan(work: Workload) -> Plan:
    trainer, batches, estimate = work.settings.trainer, work.batches(work.main, lean=work.loss.lean), work.estimate
    iters = trainer.iters if trainer.trains else 0
    seconds, seconds_source = duration(work)
    return Plan(
        batches=batches.batches,
        real_tokens=batches.real_tokens,
        padded_tokens=batches.padded_tokens,
        widest_batch=list(batches.widest),
        distinct_widths=batches.distinct_widths,
        distinct_shapes=len(batches.shapes),
        trace_bytes=work.trace_bytes,
        objective=work.objective.name if work.exact else "sft",
        computed_tokens=batches.computed_tokens,
        shared_start=max(shape.start for shape in batches.shapes),
        shared_prompt=any(shape.tail for shape in batches.shapes),
        sharing_reason=_sharing_reason(work),
        recurrence=("chunks" if work.in_chunks else "token-by-token") if work.blueprint.gated_delta else None,
        mean_step_share=mean_step_share(work),
        rows_never_trained=len(batches.left_over) if trainer.trains else 0,
        iters=iters,
        epochs=round(iters / batches.batches, 6),
        peak_bytes=work.peak,
        breakdown={} if isinstance(estimate, str) else estimate.cost.parts,
        least_bytes=work.least_bytes,
        budget_bytes=work.budget.size,
        budget_source=work.budget.source,
        not_modelled=estimate if isinstance(estimate, str) else None,
        advice=fit.advice(work),
        loss="lean" if work.loss.lean else "full",
        loss_reason=work.loss.reason,
        seconds=seconds,
        seconds_source=seconds_source,
    )


def _sharing_reason(work: Workload) -> str | None:
    """Why the model computes again what its rows have in common."""
    if not work.settings.options.shared_start:
        return None
    start = work.refusals.get("shared_start") if work.splits[work.main].starts else None
    return start or work.refusals.get("shared_prompt")


def _batch_faults(work: Workload) -> Iterator[Fault]:
    """Rows that mlx-lm's batching leaves out, and padding that sorting would save."""
    if work.batch_tokens:
        return
    trainer, options, batches = work.settings.trainer, work.settings.options, work.batches("train")
    lengths, keys = work.splits["train"][:2]
    size = trainer.batch_size
    if spare := len(batches.left_over):
        message = f"Batches of {size:,} leave {spare:,} of {len(keys):,} training rows untrained."
        even = next((n for n in range(size - work.ranks, 0, -work.ranks) if len(keys) % n == 0), None)
        fault, more = Fault("rows-never-trained", message), f"Add {plural(size - spare, 'row')}"
        yield (
            fault.offering(Remedy.safe(batch_size=even), hint=more + ", or use {}.")
            if even
            else fault.offering(hint=f"{more}.")
        )
    if (
        options.order not in ("length", "prefix")
        and not any(x.start for x in batches.shapes)
        and not work.splits["train"].sides
    ):
        order = arrange(lengths, keys, "length", size, options.data_seed)
        tight = plan_batches(lengths[order], keys[order], size, trainer.max_seq_length, work.ranks)
        # Compared per real token, since the two orders leave different rows over.
        saving = batches.padded_tokens * tight.real_tokens / max(tight.padded_tokens * batches.real_tokens, 1)
        if saving >= _WORTH_SORTING:
            share = 1 - batches.real_tokens / batches.padded_tokens
            message = f"Padding is {share:.0%} of the {batches.padded_tokens:,} tokens in a pass over train."
            hint = f"--order length makes that {tight.padded_tokens:,} tokens, {saving:.1f} times fewer."
            yield Fault("padding", message, hint)


def _empty_evaluations(work: Workload) -> Iterator[Fault]:
    settings, trainer = work.settings, work.settings.trainer
    for name, split, runs in (("val_batches", "valid", trainer.trains), ("test_batches", "test", trainer.test)):
        if runs and split in work.splits and settings.value(name) == 0:
            message = f"{name} is 0, so the trainer reports a {split} loss of NaN."
            hint = f"Use -1 for all batches, or leave the {split} split out."
            yield Fault("invalid-setting", message, hint, soft=True, file=settings.origin(name))


def _software_faults(settings: Settings, launching: bool) -> Iterator[Fault]:
    for name in reporters(settings):
        if name in REPORTERS and not find_spec(name):
            message, hint = f"report_to names {name}, which is not installed.", f"Install {name}, or remove report_to."
            yield Fault("invalid-setting", message, hint, soft=not launching, file=settings.origin("report_to"))
    if fault := version_fault(installed("mlx-lm")):
        yield fault


def version_fault(version: str | None) -> Fault | None:
    """A warning if this version of mlx-lm is newer than any that the checks were tested with."""

    def release(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:3]]

    if version and release(version) > release(NEWEST_TESTED_MLX_LM):
        message = f"mlx-lm {version} is newer than {NEWEST_TESTED_MLX_LM}, the last that these checks were tested with."
        return Fault("untested-version", message, f"Upgrade mlx-dataprep, or install mlx-lm=={NEWEST_TESTED_MLX_LM}.")
    return None
