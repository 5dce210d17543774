"""What the trainer does with a loaded model: choose the steps, open the splits, train and test."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_dataprep.frozen.sequences import Sequences, has_sequences
from mlx_dataprep.objectives import chunked_recurrence
from mlx_dataprep.objectives.checkpointing import checkpoint_layers
from mlx_dataprep.objectives.comparison import refusals
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.preflight.layout import Batching
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.trainer.batches import Batcher, StockBatcher
from mlx_dataprep.trainer.guard import Refused
from mlx_dataprep.trainer.job import Job
from mlx_dataprep.trainer.loop import train
from mlx_dataprep.trainer.ranks import gather_numbers, load_shared_weights
from mlx_dataprep.trainer.reference import attach_reference
from mlx_dataprep.trainer.reporter import Reporter
from mlx_dataprep.trainer.validation import Batches, Validator

_ELSEWHERE = "it differs from the plain step on another host"
_STEP_NAMES = {"lean": "The lean loss", "shared_start": "The shared start", "shared_prompt": "The shared prompt"}


def run_session(job: Job, model: Any, tokenizer: Any, optimizer: Any, reporter: Reporter) -> None:
    """`model` holds the weights that the run started from, also on a resume. Without an optimizer it only tests."""
    trainer, options = job.trainer, job.options
    objective = Objective(job.objective, options.beta or 0.0, options.gamma or 0.0)
    if working_set := mx.device_info().get("max_recommended_working_set_size"):
        mx.set_wired_limit(working_set)
    with ExitStack() as stack:
        recurrence = _choose_recurrence(job, model, reporter, stack)
        if trainer.train and trainer.grad_checkpoint:
            checkpoint_layers(model)
        steps, exact = _exact_splits(job, model, objective, reporter) if job.exact else (CheaperSteps(), {})
        splits: dict[str, Batches] = dict(exact) or _stock_splits(job, tokenizer)
        main = splits["train" if trainer.train else "test"]
        reporter.steps_taken(CheaperSteps(steps.lean, main.shares, main.shares_prompts), recurrence)
        if objective.needs_reference:
            attach_reference(job, model, exact, reporter)

        if job.is_trial and exact:
            trainer = replace(trainer, iters=trainer.iters * len(exact["train"].heaviest()))
            job = replace(job, trainer=trainer)

        validator, done = Validator(job, model, objective, reporter), 0
        if trainer.train:
            done, selection = train(job, model, optimizer, objective, splits, validator, reporter)
            if done < trainer.iters and not selection.is_exhausted(options.early_stop):
                return  # a sweep's candidate, which may be resumed
            if trainer.test and selection.best:  # the test is of the weights that are kept
                load_shared_weights(model, str(Path(trainer.adapter_path, ADAPTER)))
        if "test" in splits and trainer.test_batches:
            reporter.tested(done, validator.test(splits["test"]))


def _choose_recurrence(job: Job, model: Any, reporter: Reporter, stack: ExitStack) -> str | None:
    """Train gated-delta layers in a cheaper form until `stack` closes, if every rank can. Name the form."""
    if not (job.exact and job.options.chunked_recurrence):
        return None
    form, reason = chunked_recurrence.compare(model)
    if any(fails for (fails,) in gather_numbers(reason is not None)):
        reporter.note(f"Gated-delta layers are trained token by token, not in chunks: {reason or _ELSEWHERE}.")
        return "token-by-token"
    stack.enter_context(chunked_recurrence.used(form))
    return form


def _exact_splits(
    job: Job, model: Any, objective: Objective, reporter: Reporter
) -> tuple[CheaperSteps, dict[str, Batcher]]:
    """The frozen sequences in batches, with each cheaper step that saves something and passes its comparison."""
    splits = _frozen_splits(job, objective, job.steps)
    shares = any(batcher.shares for batcher in splits.values())
    shares_prompts = any(batcher.shares_prompts for batcher in splits.values())
    steps = _equal_steps(job, model, objective, CheaperSteps(job.steps.lean, shares, shares_prompts), reporter)
    return steps, splits if steps == job.steps else _frozen_splits(job, objective, steps)


def _equal_steps(job: Job, model: Any, objective: Objective, wanted: CheaperSteps, reporter: Reporter) -> CheaperSteps:
    """The wanted steps that equal the plain step on every rank's device."""
    if not any(wanted):
        return wanted
    reasons = refusals(model, objective, wanted)
    mx.clear_cache()
    each_rank = gather_numbers(*(name in reasons for name in CheaperSteps._fields))
    refused = [name for name, *ranks in zip(CheaperSteps._fields, *each_rank, strict=True) if any(ranks)]
    for name in refused:
        reason = reasons.get(name, _ELSEWHERE)
        if name == "lean" and job.options.loss == "lean":
            raise Refused(f"--loss lean cannot be used: {reason}. Use --loss full.")
        reporter.note(f"{_STEP_NAMES[name]} is not used: {reason}.")
    return wanted.without(refused)


def _used_splits(job: Job) -> list[str]:
    trainer = job.trainer
    validates = trainer.train and trainer.val_batches and not job.is_trial
    return [name for name, used in (("train", trainer.train), ("valid", validates), ("test", trainer.test)) if used]


def _frozen_splits(job: Job, objective: Objective, steps: CheaperSteps) -> dict[str, Batcher]:
    folder, trainer = Path(job.trainer.data or ""), job.trainer
    batching = Batching.of(Settings(trainer, job.options), job.ranks, steps)
    return {
        name: Batcher(Sequences.open(folder, name, trainer.max_seq_length), objective, batching, trainer.seed)
        for name in _used_splits(job)
        if name != "valid" or has_sequences(folder, name)
    }


def _stock_splits(job: Job, tokenizer: Any) -> dict[str, Batches]:
    """The splits as mlx-lm's own dataset classes render them."""
    from mlx_lm.tuner.datasets import CacheDataset, create_dataset

    splits: dict[str, Batches] = {}
    wanted, batching = set(job.trial_rows or ()), Batching(job.trainer.batch_size, job.trainer.max_seq_length)
    for name in _used_splits(job):
        if (path := Path(job.trainer.data or "", f"{name}.jsonl")).exists():
            with path.open("rb") as lines:
                rows = [json.loads(line) for number, line in enumerate(lines) if not wanted or number in wanted]
            splits[name] = StockBatcher(CacheDataset(create_dataset(rows, tokenizer, job.trainer)), batching)
    return splits
