"""Runs `mlx_lm.lora`'s own entry point, with the few names replaced that it offers no argument for."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm import lora
from mlx_lm.tuner import datasets, trainer

from mlx_dataprep.frozen.manifest import token_files
from mlx_dataprep.records import SPLITS, Json
from mlx_dataprep.training import exact
from mlx_dataprep.training.commands import recipe_only, trainer_flags
from mlx_dataprep.training.folder import checkpoint_name
from mlx_dataprep.training.guard import Guard
from mlx_dataprep.training.job import Job


def run_trainer(job: Job, guard: Guard | None) -> None:
    """Only rank 0 has a guard. The other ranks write nothing."""
    _hook_data(job)
    _hook_training(job, guard)
    _hook_test(job, guard)
    if job.start:
        _hook_resume(job)
    if guard:
        save_config = lora.save_config
        lora.save_config = lambda config, _: guard.hold_config(partial(save_config, config))
        mx.save_safetensors = guard.save
    else:
        lora.save_config = lambda config, _: None
    # No YAML file is needed, on this machine or any other: the defaults fill in whatever has no flag.
    lora.CONFIG_DEFAULTS.update(recipe_only(job.trainer))
    sys.argv = ["mlx_lm.lora", *trainer_flags(job.trainer)]
    lora.main()


def _mask(job: Job) -> tuple[Any, Any]:
    return (exact.loss, exact.iterate_batches) if job.exact else (trainer.default_loss, trainer.iterate_batches)


def _hook_data(job: Job) -> None:
    def token_rows(folder: Path, *_: Any) -> list[Any]:
        if job.trial_rows is not None:
            return [exact.TokenRows(folder, "train", job.trial_rows), [], []]
        return [exact.TokenRows(folder, name) if (folder / token_files(name)[0]).exists() else [] for name in SPLITS]

    def trial_rows(folder: Path, tokenizer: Any, config: Any) -> list[Any]:
        wanted = set(job.trial_rows or ())
        with (folder / "train.jsonl").open("rb") as stream:
            rows = [json.loads(line) for number, line in enumerate(stream) if number in wanted]
        return [datasets.create_dataset(rows, tokenizer, config), [], []]

    if job.exact:
        datasets.load_local_dataset = token_rows
        lora.CacheDataset = lambda rows: rows
    elif job.trial_rows is not None:
        datasets.load_local_dataset = trial_rows


def _hook_training(job: Job, guard: Guard | None) -> None:
    loss, iterate_batches = _mask(job)
    threshold = job.trainer.clear_cache_threshold  # mlx_lm.lora parses it, and passes it nowhere

    def train(*, model: Any, args: Any, training_callback: Any, **rest: Any) -> None:
        def training_batches(batches: Iterator[Any]) -> Iterator[Any]:
            for batch in islice(batches, job.start, None):
                if guard:
                    guard.before_step(model, batch[0])
                yield batch

        def batches(*, loop: bool = False, **options: Any) -> Iterator[Any]:
            found = iterate_batches(loop=loop, **options)
            return training_batches(found) if loop else found

        trainer.train(
            model=model,
            args=replace(args, iters=args.iters - job.start, clear_cache_threshold=threshold),
            loss=loss,
            iterate_batches=batches,
            training_callback=guard and _Callback(guard, training_callback),
            **rest,
        )

    lora.train = train
    trainer.evaluate = partial(trainer.evaluate, clear_cache_threshold=threshold)


def _hook_test(job: Job, guard: Guard | None) -> None:
    loss, iterate_batches = _mask(job)

    def evaluate(**options: Any) -> float:
        value = trainer.evaluate(loss=loss, iterate_batches=iterate_batches, **options)
        if guard:
            guard.record_test(value)
        return value

    lora.evaluate = evaluate


def _hook_resume(job: Job) -> None:
    """The loop counts from one again, so the schedule and the display are moved along."""
    build_schedule, start = lora.build_schedule, job.start

    def shifted_schedule(config: Json) -> Any:
        schedule = build_schedule(config)
        return lambda update: schedule(update + start // job.trainer.grad_accumulation_steps)

    class ShiftedUI(trainer.TrainUI):  # type: ignore[misc]
        def report_train(self, iteration: int, *rest: Any) -> None:
            super().report_train(iteration + start, *rest)

        def report_val(self, iteration: int, *rest: Any) -> None:
            super().report_val(iteration + start, *rest)

        def report_save(self, checkpoint: Path) -> None:
            super().report_save(Path(checkpoint_name(int(checkpoint.name.partition("_")[0]) + start)))

    lora.build_schedule = shifted_schedule
    trainer.TrainUI = ShiftedUI


class _Callback:
    """Passes each report to the services of `report_to`, and then to the guard."""

    def __init__(self, guard: Guard, services: Any) -> None:
        self._guard, self._services = guard, services

    def on_train_loss_report(self, values: Json) -> None:
        self._pass_on("on_train_loss_report", values)

    def on_val_loss_report(self, values: Json) -> None:
        self._pass_on("on_val_loss_report", values)

    def _pass_on(self, method: str, values: Json) -> None:
        values = values | {"iteration": values["iteration"] + self._guard.job.start}
        if self._services:
            getattr(self._services, method)(values)
        self._guard.record(values)
