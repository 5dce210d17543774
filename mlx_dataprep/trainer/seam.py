"""Runs `mlx_lm.lora`'s own entry point, replacing the few names that it offers no argument for."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
from mlx_lm import lora
from mlx_lm.cli_ui import rprint
from mlx_lm.tuner import datasets, trainer

from mlx_dataprep.frozen.manifest import token_files
from mlx_dataprep.objectives import lean_loss
from mlx_dataprep.records import SPLITS, Json
from mlx_dataprep.settings.command_line import recipe_only, trainer_flags
from mlx_dataprep.trainer import batches as exact
from mlx_dataprep.trainer.guard import Guard, Refused
from mlx_dataprep.trainer.job import Job
from mlx_dataprep.trainer.loop import Loop
from mlx_dataprep.trainer.ranks import gather_numbers


def run_trainer(job: Job, guard: Guard | None) -> None:
    """Train or test as the job says. Only rank 0 has a guard; the other ranks write nothing."""
    objective = _Objective(job, guard)
    loop = Loop(job, guard)
    build_schedule, save_config, print_header = lora.build_schedule, lora.save_config, lora.print_lora_run_header

    def train(*, model: Any, **arguments: Any) -> None:
        objective.choose_loss(model)
        loop.run(model=model, objective=objective, **arguments)

    def test(*, model: Any, **options: Any) -> float:
        if not job.trainer.train:
            objective.choose_loss(model.freeze())
        threshold = job.trainer.clear_cache_threshold
        value: float = trainer.evaluate(
            model, loss=objective.loss, iterate_batches=objective.batches, clear_cache_threshold=threshold, **options
        )
        if guard:
            guard.record_test(value, loop.done)
        return value

    def continued_schedule(config: Json) -> Any:
        schedule = build_schedule(config)
        return lambda update: schedule(update + loop.update_offset)

    def defer_config(config: Json, _path: Path) -> None:
        if guard:
            guard.defer_config(partial(save_config, config))

    def header_with_tokens(console: Any, args: Any) -> None:
        print_header(console, SimpleNamespace(**vars(args) | {"batch_size": f"{job.batch_tokens:,} tokens"}))

    _hook_data(job)
    lora.train, lora.evaluate, lora.save_config = train, test, defer_config
    if job.batch_tokens:
        lora.print_lora_run_header = header_with_tokens
    if loop.update_offset:
        lora.build_schedule = continued_schedule
    # No YAML file is needed, on this machine or any other: the defaults fill in whatever has no flag.
    lora.CONFIG_DEFAULTS.update(recipe_only(job.trainer))
    sys.argv = ["mlx_lm.lora", *trainer_flags(job.trainer)]
    lora.main()


def _hook_data(job: Job) -> None:
    def token_rows(folder: Path, *_: Any) -> list[Any]:
        if job.is_trial:
            return [exact.TokenRows(folder, "train", None if job.batch_tokens else job.trial_rows), [], []]
        return [exact.TokenRows(folder, name) if (folder / token_files(name)[0]).exists() else [] for name in SPLITS]

    def trial_rows(folder: Path, tokenizer: Any, config: Any) -> list[Any]:
        wanted = set(job.trial_rows or ())
        with (folder / "train.jsonl").open("rb") as stream:
            rows = [json.loads(line) for number, line in enumerate(stream) if number in wanted]
        return [datasets.create_dataset(rows, tokenizer, config), [], []]

    if job.exact:
        datasets.load_local_dataset = token_rows
        lora.CacheDataset = lambda rows: rows
    elif job.is_trial:
        datasets.load_local_dataset = trial_rows


class _Objective:
    """The job's loss function, and the batches that it takes."""

    def __init__(self, job: Job, guard: Guard | None) -> None:
        self._job, self._guard = job, guard
        self.loss: Any = exact.loss if job.exact else trainer.default_loss
        self._batchers: dict[int, exact.Batcher] = {}

    def choose_loss(self, model: Any) -> None:
        """Take the lean loss if the job wants it and it equals the full loss on every rank's device."""
        if self._job.loss != "full":
            reason = lean_loss.mismatch(model)
            mx.clear_cache()
            if not any(differs for (differs,) in gather_numbers(reason is not None)):
                self.loss = lean_loss.loss
            else:
                reason = reason or "it differs from the full loss on another host"
                if self._job.loss == "lean":
                    raise Refused(f"--loss lean cannot be used: {reason}. Use --loss full.")
                rprint(f"The lean loss is not used: {reason}.")
        if self._guard:
            self._guard.report.loss = "lean" if self.loss is lean_loss.loss else "full"
            self._guard.publish()

    def batches(self, *, dataset: Any, loop: bool = False, comm_group: Any = None, **sizes: int) -> Iterator[Any]:
        if self._job.exact:
            return self._batcher(dataset)(loop=loop, comm_group=comm_group)
        return trainer.iterate_batches(dataset, loop=loop, comm_group=comm_group, **sizes)

    def steps(self, dataset: Any) -> int:
        """The batches in one pass over `dataset`."""
        return len(self._batcher(dataset)) if self._job.exact else len(dataset) // self._job.trainer.batch_size

    def _batcher(self, rows: exact.TokenRows) -> exact.Batcher:
        if id(rows) not in self._batchers:
            self._batchers[id(rows)] = exact.Batcher(rows, self._job, lean=self.loss is lean_loss.loss)
        return self._batchers[id(rows)]
