"""A run's settings together with its rows: the batches they make, the steps they take and the memory they need."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlx_dataprep.objectives.objective import Objective, choose_objective
from mlx_dataprep.objectives.shapes import BatchShape, CheaperSteps
from mlx_dataprep.preflight.batches import BatchPlan, plan_pass
from mlx_dataprep.preflight.layout import Batching, BatchLayout, lay_out
from mlx_dataprep.preflight.machine import Budget
from mlx_dataprep.preflight.memory import Blueprint, Cost, Estimator, Step, Tuning
from mlx_dataprep.preflight.optimizer import optimizer_faults
from mlx_dataprep.preflight.row_sizes import RowSizes
from mlx_dataprep.preflight.scoring import scoring_batching
from mlx_dataprep.preflight.trainer_settings import lora_faults, uses_epochs
from mlx_dataprep.records import Kind
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.trainer import Trainer

MAX_ITERS = 2**62  # keeps the arithmetic within floats and JSON
_GAIN = 0.95  # --loss auto takes the lean loss if it needs at most this share of the memory or the arithmetic
_STOCK_VARIANTS = 3  # mlx-lm compiles an update's first, middle and last batch apart


class MemoryEstimate(NamedTuple):
    """The run's heaviest step."""

    step: Step
    cost: Cost


class LossChoice(NamedTuple):
    lean: bool
    reason: str | None = None  # why --loss auto does not take the lean loss


@dataclass(frozen=True)
class Workload:
    settings: Settings
    splits: dict[str, RowSizes]
    ranks: int
    estimator: Estimator
    budget: Budget
    kind: Kind = Kind.CHAT
    ruled_out: frozenset[str] = frozenset()  # fields of CheaperSteps that differed on the real device
    _batches: dict[tuple[str, bool], BatchPlan] = field(default_factory=dict, init=False, repr=False)

    def changed(self, **values: object) -> "Workload":
        """The same rows under other settings. With --epochs, `iters` follows from them."""
        work = replace(self, settings=self.settings.with_values(**values))
        epochs = work.settings.options.epochs
        if epochs and uses_epochs(work.settings) and "train" in work.used:
            iters = math.ceil(round(min(epochs * work.batches("train").batches, MAX_ITERS), 6))
            work = replace(work, settings=work.settings.with_values(iters=max(iters, 1)))
        return work

    @cached_property
    def objective(self) -> Objective:
        return choose_objective(self.settings.options, self.kind)

    @property
    def exact(self) -> bool:
        return self.objective.is_exact

    @property
    def batch_tokens(self) -> int | None:
        return self.settings.options.batch_tokens if self.exact else None

    @property
    def main(self) -> str:
        """The split that the plan describes."""
        return "train" if self.settings.trainer.trains else "test"

    @property
    def used(self) -> list[str]:
        """The splits that the run reads and that make at least one batch."""
        trainer = self.settings.trainer
        if not self.batch_tokens and trainer.batch_size % self.ranks:
            return []
        read = {"train": trainer.trains, "valid": trainer.trains and trainer.val_batches, "test": trainer.test}
        fewest = 1 if self.batch_tokens else trainer.batch_size
        return [name for name, split in self.splits.items() if read.get(name) and len(split.lengths) >= fewest]

    @property
    def longest(self) -> int:
        """The tokens of the longest sequence that the run reads, after truncation."""
        longest = max((int(self.splits[name].lengths.max()) for name in self.used), default=0)
        return min(longest, self.settings.trainer.max_seq_length)

    def batches(self, name: str, *, lean: bool = False) -> BatchPlan:
        """One pass over a split. The loss changes the batches' shapes, but never their rows or their number."""
        if (name, lean) not in self._batches:
            self._batches[name, lean] = plan_pass(self.splits[name], self.batching(lean))
        return self._batches[name, lean]

    def batching(self, lean: bool = False) -> Batching:
        batching = Batching.of(self.settings, self.ranks, self._sharing._replace(lean=lean))
        return batching._replace(batch_tokens=self.batch_tokens)

    @cached_property
    def tuning(self) -> Tuning:
        """Invalid settings give way to the defaults, so that the rest of the run can still be planned."""
        trainer = self.settings.trainer
        lora, optimizer = trainer.lora_parameters, trainer.optimizer_config.get(trainer.optimizer, {})
        if any(fault.rule == "invalid-setting" for fault in lora_faults(self.settings)):
            lora = Trainer().lora_parameters
        if any(fault.rule == "invalid-setting" for fault in optimizer_faults(self.settings)):
            optimizer = {}
        kind = trainer.fine_tune_type if trainer.trains else None
        return Tuning(kind, trainer.num_layers, lora, trainer.optimizer, optimizer)

    @property
    def blueprint(self) -> Blueprint:
        return self.estimator.blueprint(self.tuning)

    @property
    def refusals(self) -> dict[str, str]:
        """The fields of CheaperSteps that this run cannot take, each with its reason."""
        if not self.exact or self.blueprint.trainable is None:
            return {}
        found = self.estimator.refusals(self.tuning, self.objective.name)
        return dict.fromkeys(self.ruled_out, "it differs from the plain step on this device") | found

    @cached_property
    def _sharing(self) -> CheaperSteps:
        shares = self.exact and self.settings.options.shared_start
        return CheaperSteps(False, shares, shares and self.objective.is_preference).without(self.refusals)

    @property
    def steps(self) -> CheaperSteps:
        return self._sharing._replace(lean=self.loss.lean)

    @property
    def in_chunks(self) -> bool:
        """Whether the model has gated-delta layers, and trains them in chunks."""
        return self.exact and self.settings.options.chunked_recurrence and self.blueprint.gated_delta

    @cached_property
    def loss(self) -> LossChoice:
        options = self.settings.options
        if not self.exact or options.loss == "full":
            return LossChoice(False)
        if reason := self.refusals.get("lean"):
            return LossChoice(False, reason)
        if options.loss == "lean":
            return LossChoice(True)
        lean, full = self._estimate(lean=True), self._estimate(lean=False)
        if isinstance(lean, str) or isinstance(full, str):
            return LossChoice(False, "its gain cannot be estimated; --loss lean uses it anyway")
        smaller = lean.cost.peak <= _GAIN * full.cost.peak
        faster = lean.cost.flops <= _GAIN * full.cost.flops and _GAIN * lean.cost.peak <= full.cost.peak
        if smaller or faster:
            return LossChoice(True)
        return LossChoice(False, f"it would save under {1 - _GAIN:.0%} of the memory and of the arithmetic")

    @cached_property
    def estimate(self) -> MemoryEstimate | str:
        """The step with the highest peak, or why that is not known."""
        return self._estimate(lean=self.loss.lean)

    @property
    def peak(self) -> int | None:
        """The most that MLX's arrays take at one time."""
        return None if isinstance(self.estimate, str) else self.estimate.cost.peak

    @property
    def needed(self) -> int | None:
        """The peak and the compiled steps together."""
        return None if self.peak is None else self.peak + self.trace_bytes

    @cached_property
    def trace_bytes(self) -> int:
        """What the compiled steps take. MLX keeps one for each shape that the run reaches, outside its own count."""
        trainer = self.settings.trainer
        if not trainer.trains or self.peak is None:
            return 0
        shapes = self.batches("train", lean=self.loss.lean).shapes
        heaviest = self.heaviest("train", lean=self.loss.lean)[0]
        costs = {heaviest.shape.width: self.estimator.cost(self.tuning, heaviest)}
        if self.blueprint.gated_delta:  # only these layers have many more operations in a wider batch
            narrowest = min(shapes, key=lambda shape: shape.width)
            costs.setdefault(narrowest.width, self.estimator.cost(self.tuning, heaviest._replace(shape=narrowest)))
        known = {width: cost.trace_bytes for width, cost in costs.items() if isinstance(cost, Cost)}
        each = np.interp([shape.width for shape in shapes], sorted(known), [known[x] for x in sorted(known)]).mean()
        variants = min(trainer.grad_accumulation_steps, _STOCK_VARIANTS) if self.settings.options.stock else 1
        return int(each * min(len(shapes) * variants, trainer.iters))

    @cached_property
    def least_bytes(self) -> int:
        """What must be alive at one moment however kernels are fused, for a batch that is certain to come up."""
        trainer, blueprint = self.settings.trainer, self.blueprint
        draws = {"train": trainer.iters, "valid": trainer.val_batches, "test": trainer.test_batches}
        logits = 0 if self.loss.lean else blueprint.logit_bytes
        needs = [blueprint.optimizer_bytes]
        for name in self.used:
            kept = blueprint.kept_bytes if name == "train" and not trainer.grad_checkpoint else 0
            # A batch's two or three calls of the model need not be alive at once where they have no gradient.
            calls = 3 if self.objective.is_labelled or (name != "train" and any(self._sharing)) else 1
            needs.append(self.batches(name).inputs_reached(draws[name]) * (logits + kept) // calls)
        adapter = 0 if trainer.fine_tune_type == "full" else blueprint.trainable_bytes
        return blueprint.weight_bytes + adapter + max(needs)

    def heaviest(self, name: str, *, lean: bool) -> list[Step]:
        """The steps over a split that can need the most memory."""
        return self._steps_of(self.batches(name, lean=lean).layout, trains=name == "train")

    def _steps_of(self, layout: BatchLayout, *, trains: bool) -> list[Step]:
        trainer = self.settings.trainer
        step = Step(BatchShape(0, 0), trains, self.objective.name, metal=self.budget.metal, in_chunks=self.in_chunks)
        if trains:
            accumulates, clips = trainer.grad_accumulation_steps > 1, bool(self.settings.options.grad_clip)
            step = step._replace(checkpoint=trainer.grad_checkpoint, accumulates=accumulates, clips=clips)
        return [step._replace(shape=layout.shape(*batch, compiled=trains)) for batch in layout.heaviest()]

    def _estimate(self, *, lean: bool) -> MemoryEstimate | str:
        if reason := self.blueprint.not_modelled or (self.blueprint.refusal and "the model cannot be tuned this way"):
            return reason
        steps, others = self.heaviest(self.main, lean=lean), []
        for name in self.used:
            others += self.heaviest(name, lean=lean)
            if self.objective.needs_reference:
                sizes = self.splits[name]
                others += self._steps_of(lay_out(sizes, scoring_batching(sizes, self.batching(lean))), trains=False)
        for step in others:
            # An evaluation needs less than a training step of its size, so only a larger one is traced.
            if not any(_covers(large.shape, step.shape, self.objective.sides) for large in steps):
                steps.append(step)
        estimates = []
        for step in steps:
            cost = self.estimator.cost(self.tuning, step)
            if isinstance(cost, str):
                return cost
            estimates.append(MemoryEstimate(step, cost))
        return max(estimates, key=lambda estimate: estimate.cost.peak)


def _covers(large: BatchShape, small: BatchShape, sides: int) -> bool:
    return all(large.computed(sides) * large.width**n >= small.computed(sides) * small.width**n for n in (0, 1))
