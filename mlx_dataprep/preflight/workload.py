"""A run's settings together with its rows: the batches they make, the loss they use and the memory they need."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from mlx_dataprep.preflight.batches import BatchPlan, lean_positions, plan_batches, plan_token_batches
from mlx_dataprep.preflight.machine import Budget
from mlx_dataprep.preflight.memory import Blueprint, Cost, Estimator, Step, Tuning
from mlx_dataprep.preflight.optimizer import optimizer_faults
from mlx_dataprep.preflight.token_batches import Counts
from mlx_dataprep.preflight.trainer_settings import lora_faults, uses_epochs
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.trainer import Trainer

MAX_ITERS = 2**62  # keeps the arithmetic within floats and JSON
_GAIN = 0.95  # --loss auto takes the lean loss if it needs at most this share of the memory or the arithmetic


class SplitCounts(NamedTuple):
    """Numbers for each row of a split, in the frozen copy's order."""

    lengths: Counts  # tokens before truncation
    keys: Counts  # top-level JSON keys, by which mlx-lm sorts
    trained: Counts  # trained targets after truncation


class Estimate(NamedTuple):
    """The run's heaviest step."""

    step: Step
    cost: Cost


class LossChoice(NamedTuple):
    lean: bool
    reason: str | None = None  # why --loss auto does not take the lean loss


@dataclass(frozen=True)
class Workload:
    settings: Settings
    splits: dict[str, SplitCounts]
    ranks: int
    estimator: Estimator
    budget: Budget
    _batches: dict[str, BatchPlan] = field(default_factory=dict, init=False, repr=False)

    def changed(self, **values: object) -> "Workload":
        """The same rows under other settings. With --epochs, `iters` follows from them."""
        work = replace(self, settings=self.settings.with_values(**values))
        epochs = work.settings.options.epochs
        if epochs and uses_epochs(work.settings) and "train" in work.used:
            iters = math.ceil(round(min(epochs * work.batches("train").batches, MAX_ITERS), 6))
            work = replace(work, settings=work.settings.with_values(iters=max(iters, 1)))
        return work

    @property
    def batch_tokens(self) -> int | None:
        options = self.settings.options
        return options.batch_tokens if options.train_on else None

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
        """The tokens of the longest row that the run reads, after truncation."""
        longest = max((int(self.splits[name].lengths.max()) for name in self.used), default=0)
        return min(longest, self.settings.trainer.max_seq_length)

    def batches(self, name: str) -> BatchPlan:
        if name not in self._batches:
            trainer, (lengths, keys, trained) = self.settings.trainer, self.splits[name]
            if self.batch_tokens:
                plan = plan_token_batches(lengths, trained, self.batch_tokens, trainer.max_seq_length, self.ranks)
            else:
                batching = trainer.batch_size, trainer.max_seq_length, self.ranks
                plan = plan_batches(lengths, keys, *batching)
                if self.settings.options.train_on:
                    plan = replace(plan, lean_positions=lean_positions(lengths, trained, *batching))
            self._batches[name] = plan
        return self._batches[name]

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

    @cached_property
    def loss(self) -> LossChoice:
        options = self.settings.options
        if not options.train_on or options.loss == "full":
            return LossChoice(False)
        if reason := self.blueprint.no_lean:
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
    def estimate(self) -> Estimate | str:
        """The step with the highest peak, or why that is not known."""
        return self._estimate(lean=self.loss.lean)

    @property
    def peak(self) -> int | None:
        return None if isinstance(self.estimate, str) else self.estimate.cost.peak

    @cached_property
    def least_bytes(self) -> int:
        """What must be alive at one moment however kernels are fused, for a batch that is certain to come up."""
        trainer, blueprint = self.settings.trainer, self.blueprint
        draws = {"train": trainer.iters, "valid": trainer.val_batches, "test": trainer.test_batches}
        logits = 0 if self.loss.lean else blueprint.logit_bytes
        needs = [blueprint.optimizer_bytes]
        for name in self.used:
            kept = blueprint.kept_bytes if name == "train" and not trainer.grad_checkpoint else 0
            needs.append(self.batches(name).inputs_reached(draws[name]) * (logits + kept))
        adapter = 0 if trainer.fine_tune_type == "full" else blueprint.trainable_bytes
        return blueprint.weight_bytes + adapter + max(needs)

    def heaviest(self, name: str, *, lean: bool) -> list[Step]:
        """The steps over a split that can need the most memory."""
        trainer, batches = self.settings.trainer, self.batches(name)
        steps = []
        for rows, width in batches.heaviest:
            step = Step(rows, max(width, 2), False, metal=self.budget.metal)
            if lean:
                step = step._replace(lean_positions=batches.lean_positions[width])
            if name == "train":
                accumulates, clips = trainer.grad_accumulation_steps > 1, bool(self.settings.options.grad_clip)
                step = step._replace(
                    trains=True, checkpoint=trainer.grad_checkpoint, accumulates=accumulates, clips=clips
                )
            steps.append(step)
        return steps

    def _estimate(self, *, lean: bool) -> Estimate | str:
        if reason := self.blueprint.not_modelled or (self.blueprint.refusal and "the model cannot be tuned this way"):
            return reason
        steps = self.heaviest(self.main, lean=lean)
        for name in self.used:
            # An evaluation needs less than a training step of its size, so only a larger one is traced.
            steps += [step for step in self.heaviest(name, lean=lean) if not any(_covers(x, step) for x in steps)]
        estimates = []
        for step in steps:
            cost = self.estimator.cost(self.tuning, step)
            if isinstance(cost, str):
                return cost
            estimates.append(Estimate(step, cost))
        return max(estimates, key=lambda estimate: estimate.cost.peak)


def _covers(large: Step, small: Step) -> bool:
    return all(large.rows * large.width**power >= small.rows * small.width**power for power in (1, 2))
