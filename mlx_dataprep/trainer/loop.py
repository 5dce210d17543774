"""The training loop. Every rank runs it, and reaches the same decisions.

It draws batches, validates, reports and saves at the same iterations as mlx-lm's loop, and draws random numbers in the
same order. So without our own options it gives the adapter of `mlx_lm.lora`, byte for byte.
"""

import time
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_dataprep.objectives.batch import Batch
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.runs.folder import checkpoint_name
from mlx_dataprep.runs.state import Best, BestSoFar
from mlx_dataprep.trainer.batch_order import BatchOrder
from mlx_dataprep.trainer.batches import Batcher
from mlx_dataprep.trainer.checkpoints import Checkpoints
from mlx_dataprep.trainer.job import Job
from mlx_dataprep.trainer.reporter import Reporter
from mlx_dataprep.trainer.step import TrainingStep, release_cache
from mlx_dataprep.trainer.validation import Batches, Totals, Validator


def train(
    job: Job,
    model: Any,
    optimizer: Any,
    objective: Objective,
    splits: dict[str, Batches],
    validator: Validator,
    reporter: Reporter,
) -> tuple[int, BestSoFar]:
    """Train up to `job.end`. Return the iterations done, and what --keep-best has kept."""
    trainer, options, valid = job.trainer, job.options, splits.get("valid")
    accumulation = trainer.grad_accumulation_steps
    step = TrainingStep(model, optimizer, objective, accumulation, options.grad_clip)
    order = BatchOrder(_training_batches(job, splits["train"]))
    selection = job.resume.selection if job.resume else BestSoFar()
    checkpoints = Checkpoints(job, step, order, selection, reporter)
    checkpoints.restore()

    model.train()
    done, totals, seconds = job.start, Totals(), 0.0
    while done < job.end:
        iteration, batch = done + 1, order.draw()
        reporter.begin_iteration(iteration, model, batch)

        # A longer run would make the scheduled validations too, but not the one before the last iteration.
        is_scheduled = iteration == 1 or iteration % trainer.steps_per_eval == 0
        if valid and (is_scheduled or iteration == trainer.iters):
            val_loss = validator.validate(valid, done)
            if job.keep_best:
                last_update = done - done % accumulation
                if selection.judge(Best(ADAPTER, done, val_loss), last_update, scheduled=is_scheduled):
                    checkpoints.save(done, ADAPTER)
                elif selection.is_exhausted(options.early_stop):
                    checkpoints.save(done, checkpoint_name(done))
                if selection.is_exhausted(options.early_stop):
                    reporter.stopped_early(done)
                    break

        began = time.perf_counter()
        loss, figures = step(batch, update=iteration % accumulation == 0)
        totals.add(loss, figures)
        mx.eval(step.state, totals.sums)
        release_cache(trainer.clear_cache_threshold)
        seconds += time.perf_counter() - began
        order.end_iteration(keep_validation=is_scheduled)
        done = iteration

        if done % trainer.steps_per_report == 0 or done == job.end:
            reporter.trained(done, totals.over_ranks(), seconds, optimizer.learning_rate.item())
            totals, seconds = Totals(), 0.0

        is_checkpoint = done % trainer.save_every == 0
        if is_checkpoint or done == job.end:
            if selection.best:  # the adapter's own file holds the best weights
                checkpoints.save(done, checkpoint_name(done))
            else:
                checkpoints.save(done, ADAPTER, *[checkpoint_name(done)] * is_checkpoint)

    if valid and job.pause_at:
        reporter.end_round(validator.on_fixed_sample(valid))
    return done, selection


def _training_batches(job: Job, batches: Batches) -> Iterator[Batch]:
    rank = mx.distributed.init().rank()
    if not (job.is_trial and isinstance(batches, Batcher)):
        return batches.training(rank)
    heaviest, steps = batches.heaviest(rank), job.trainer.iters
    return (heaviest[done * len(heaviest) // steps] for done in range(steps))
