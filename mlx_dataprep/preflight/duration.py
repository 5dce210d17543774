"""Guesses how long a run takes: from its arithmetic and the chip's throughput, or from a measured speed."""

import math
from typing import NamedTuple

import numpy as np

from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.preflight.shape_choice import Shapes
from mlx_dataprep.preflight.workload import Workload

# Published FP32 TFLOPS of each chip's GPU, with its fewest and its most cores. The M5's upper figures are four times
# the M4's, which is Apple's claim for its neural accelerators.
_TFLOPS = {
    "m1": (2.3, 2.6), "m1-pro": (4.6, 5.2), "m1-max": (7.8, 10.4), "m1-ultra": (15.6, 20.8),
    "m2": (2.9, 3.6), "m2-pro": (5.7, 6.8), "m2-max": (10.7, 13.6), "m2-ultra": (21.4, 27.2),
    "m3": (2.8, 3.5), "m3-pro": (5.0, 6.4), "m3-max": (10.6, 14.2), "m3-ultra": (21.3, 28.4),
    "m4": (3.4, 4.3), "m4-pro": (6.8, 8.6), "m4-max": (13.6, 17.2),
    "m5": (3.4, 17.2), "m5-pro": (6.8, 34.4), "m5-max": (13.6, 68.8),
}  # fmt: skip
_EFFICIENCY = (0.25, 0.6)  # the share of that throughput which training reaches
_STEP_POSITIONS, _STEP_SECONDS = 128, 0.03  # a step's fixed cost, in the high guess only
_EVALUATION_COST = (0.3, 0.7)  # of a position's cost in training


class Duration(NamedTuple):
    seconds: list[int] | None = None  # low and high
    source: str | None = None


def duration(work: Workload) -> Duration:
    options, trainer, batches = work.settings.options, work.settings.trainer, work.batches(work.main)
    steps = trainer.iters if trainer.trains else _drawn(trainer.test_batches, batches.batches)
    passes = steps / batches.batches
    if options.tokens_per_second:
        # The trainer's figure counts trained tokens, on all hosts together.
        trained = work.splits[work.main].trained
        per_pass = int(trained.sum()) - int(trained[batches.left_over].sum())
        per_pass //= 2 if work.objective.is_labelled else 1  # a KTO row's second answer is not counted
        low = high = passes * per_pass / options.tokens_per_second
        source = f"at {options.tokens_per_second:,g} trained tokens a second"
    else:
        chip, flops = work.budget.chip, _flops_per_pass(work)
        if not chip or chip not in _TFLOPS or flops is None:
            return Duration()
        slowest, fastest = (1e12 * tflops * share for tflops, share in zip(_TFLOPS[chip], _EFFICIENCY, strict=True))
        fixed = 1 + _STEP_POSITIONS * batches.batches * work.ranks / batches.computed_tokens
        low, high = passes * flops / fastest, passes * flops * fixed / slowest + steps * _STEP_SECONDS
        source = f"a guess from the {chip.title().replace('-', ' ')}'s published throughput, not measured"
    evaluated = _evaluated_positions(work) / (passes * batches.computed_tokens or 1)
    low, high = (seconds * (1 + cost * evaluated) for seconds, cost in zip((low, high), _EVALUATION_COST, strict=True))
    return Duration([max(math.floor(low), 1), max(math.ceil(high), 1)], source)


def scaled(plan: Plan, iterations: int) -> list[int] | None:
    """The low and the high seconds of so many iterations of the planned run, such as all those of a sweep."""
    if not (plan.seconds and plan.iters):
        return None
    return [max(round(seconds * iterations / plan.iters), 1) for seconds in plan.seconds]


def mean_step_share(work: Workload) -> float:
    """The positions that the mean step computes, as a share of those of the heaviest step."""
    batches = work.batches(work.main, lean=work.loss.lean)
    most = max(shape.computed(work.objective.sides) for shape in batches.heaviest_shapes)
    return min(batches.computed_tokens / (batches.batches * work.ranks * most), 1)


def _flops_per_pass(work: Workload) -> float | None:
    """One host's arithmetic in a pass, scaled from the heaviest step. None where arithmetic does not set the pace."""
    if isinstance(work.estimate, str):
        return None
    step = work.heaviest(work.main, lean=work.loss.lean)[0]
    cost = work.estimator.cost(work.tuning, step)
    if isinstance(cost, str) or cost.token_by_token:
        return None
    sides, heaviest = work.objective.sides, Shapes(*np.array(step.shape))
    shapes = Shapes(*np.moveaxis(work.batches(work.main, lean=work.loss.lean).layout.shapes, -1, 0))
    flops = cost.linear_flops * (shapes.computed(sides) / heaviest.computed(sides))
    flops += cost.attention_flops * (shapes.scores(sides) / heaviest.scores(sides))
    return float(flops.max(axis=1).sum())  # a step takes as long as its slowest host


def _evaluated_positions(work: Workload) -> float:
    """The positions that run without a gradient: the reference's one pass over each split, validations and the test."""
    trainer, total = work.settings.trainer, 0.0
    validations = 1 + math.ceil(trainer.iters / trainer.steps_per_eval)
    for name, times, wanted in (("valid", validations, trainer.val_batches), ("test", 1, trainer.test_batches)):
        if name in work.used and name != work.main:
            batches = work.batches(name)
            total += times * batches.computed_tokens * _drawn(wanted, batches.batches) / batches.batches
    if work.objective.needs_reference:
        total += sum(work.batches(name).computed_tokens for name in work.used)
    return total


def _drawn(wanted: int, batches: int) -> int:
    return batches if wanted < 0 else min(wanted, batches)
