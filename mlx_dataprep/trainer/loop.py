"""Runs mlx-lm's own training loop, adding a true resume, keep-best, early stopping and gradient clipping.

`mlx_lm.tuner.trainer.train` keeps its counter and its accumulated gradients in local variables. So its code is run
with a few of its global names replaced: `range` starts the counter where a resumed run stopped, `mx.compile` hands us
the compiled step, and `mx.save_safetensors` leads to the guard. Every rank runs this, and reaches the same decisions.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from mlx.optimizers import clip_grad_norm
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_lm.cli_ui import rprint
from mlx_lm.tuner import trainer

from mlx_dataprep.errors import UsageError
from mlx_dataprep.preflight.weights import ADAPTER
from mlx_dataprep.records import Json
from mlx_dataprep.runs.folder import checkpoint_name
from mlx_dataprep.runs.state import Best, Position, State, read_state, read_tensors
from mlx_dataprep.storage.scratch import scratch_folder
from mlx_dataprep.trainer.guard import Guard
from mlx_dataprep.trainer.job import SAME_BATCHES, SAME_UPDATES, Job
from mlx_dataprep.trainer.ranks import barrier, gather, share_file
from mlx_dataprep.version import NEWEST_TESTED_MLX_LM


class Objective(Protocol):
    loss: Any

    def batches(self, *, dataset: Any, loop: bool = False, comm_group: Any = None, **sizes: int) -> Iterator[Any]: ...

    def steps(self, dataset: Any) -> int: ...


class _StopEarly(Exception):
    """Leaves mlx-lm's loop when --early-stop has run out of patience."""


class Loop:
    def __init__(self, job: Job, guard: Guard | None) -> None:
        self._job, self._guard = job, guard
        self._state = state = read_state(Path(job.state_file)) if job.state_file else None
        if job.state_file and state is None:
            raise UsageError(f"{job.state_file} changed after it was checked. Run the command again.")
        # Without a state, mlx-lm's loop and the optimizer count from zero, and the offsets make up the difference.
        self._offset = state.iteration_offset if state else job.start
        self.update_offset = state.update_offset if state else job.start // job.trainer.grad_accumulation_steps
        self._selection = job.selection
        self.done = job.start  # iterations completed
        self._saved = -1  # the iteration that mlx-lm last asked to save
        self._gradients: Any = None  # this rank's, accumulated since the last update
        self._gathered: dict[str, Any] = {}  # every rank's, while a save is due
        self._order = _BatchOrder()
        self._position: Position | None = None  # as of the end of iteration `done`
        self._counts_on = self._offset == job.start  # whether the loop's counter starts where it should

    def run(
        self, *, objective: Objective, model: Any, optimizer: Any, args: Any, training_callback: Any, **datasets: Any
    ) -> None:
        """Take the place of `train` in `mlx_lm.lora`."""
        job = self._job
        self._objective, self._model, self._optimizer, self._services = objective, model, optimizer, training_callback
        if self._state:
            self._restore(self._state)
        if job.grad_clip:
            update = optimizer.update
            optimizer.update = lambda model, gradients: update(model, clip_grad_norm(gradients, job.grad_clip)[0])
        threshold = job.trainer.clear_cache_threshold  # mlx_lm.lora parses it, and passes it nowhere
        valid = datasets["val_dataset"]
        replaced = {
            "range": self._range,
            "mx": SimpleNamespace(**vars(mx) | {"compile": self._compile, "save_safetensors": self._save_requested}),
            "evaluate": partial(trainer.evaluate, clear_cache_threshold=threshold),
            "TrainUI": _display(job, self._offset, objective.steps(valid) if valid else 0),
        }
        train = FunctionType(trainer.train.__code__, vars(trainer) | replaced, argdefs=trainer.train.__defaults__)
        try:
            train(
                model=model,
                optimizer=optimizer,
                args=replace(args, iters=args.iters - self._offset, clear_cache_threshold=threshold),
                loss=objective.loss,
                iterate_batches=self._batches,
                training_callback=self,
                **datasets,
            )
        except _StopEarly:
            rprint(f"Stopping early after iteration {self.done:,}.")
            if self._guard:
                self._guard.report.stopped_early = True
        if job.trainer.test and self._selection.best:
            with scratch_folder() as scratch:  # the test is of the weights that are kept
                model.load_weights(share_file(str(Path(job.trainer.adapter_path, ADAPTER)), scratch), strict=False)
                mx.eval(model.trainable_parameters())

    def _restore(self, state: State) -> None:
        """Load the optimizer's state and this rank's accumulated gradients."""
        tensors = read_tensors(Path(self._job.state_file or ""))
        parameters, optimizer = self._model.trainable_parameters(), self._optimizer
        if tensors["optimizer.step"].item():
            optimizer.init(parameters)
        if not self._job.trainer.lr_schedule:
            tensors["optimizer.learning_rate"] = optimizer.learning_rate  # --learning-rate may have changed
        optimizer.state.update(tree_map_with_path(lambda path, _: tensors[f"optimizer.{path}"], optimizer.state))
        prefix = f"gradients.{mx.distributed.init().rank()}."
        if state.agrees(self._job.state_settings, *SAME_UPDATES) and any(name.startswith(prefix) for name in tensors):
            self._gradients = tree_map_with_path(lambda path, _: tensors[prefix + path], parameters)
        mx.eval(optimizer.state, self._gradients)

    def _range(self, *bounds: int) -> range:
        if bounds != (1, self._job.trainer.iters - self._offset + 1):
            return range(*bounds)
        self._counts_on = True
        return range(self.done - self._offset + 1, bounds[1])

    def _batches(self, *, loop: bool = False, **options: Any) -> Iterator[Any]:
        make = partial(self._objective.batches, loop=loop, **options)
        if loop:
            return self._training_batches(make())
        is_sample = 0 < self._job.trainer.val_batches < self._objective.steps(options["dataset"])
        return _fixed_sample(make, self._job.trainer.seed) if self._job.keep_best and is_sample else make()

    def _training_batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        if self._state and self._state.agrees(self._job.state_settings, *SAME_BATCHES):
            self._order.restore(batches, self._state.position)
            high, low = self._state.random_key
            mx.random.seed(high << 32 | low)  # a seed's two halves become the key
        else:
            self._order.skip(batches, self.done)
        self._position = self._order.position()
        barrier()  # loading and skipping take longer on some hosts
        for expected in range(self.done, self._job.trainer.iters):
            self._require_known_loop(self._counts_on and self.done == expected)
            if self._save_is_due():
                barrier()  # rank 0 may still be writing
            batch = self._order.draw(batches)
            if self._guard:
                self._guard.before_step(self._model, batch[0])
            yield batch

    def _require_known_loop(self, holds: bool) -> None:
        if not holds:
            raise UsageError(f"This mlx-lm has an unknown training loop. Install mlx-lm=={NEWEST_TESTED_MLX_LM}.")

    def _compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        compiled = mx.compile(function, **options)

        def step(batch: Any, _gradients: Any, do_update: bool) -> Any:
            loss, tokens, self._gradients = compiled(batch, self._gradients, do_update)
            # The trainer's extra validation at the last iteration must not shift the batches of a longer run.
            self._position = self._order.position(as_drawn=not self._validation_is_scheduled())
            self.done += 1
            if self._save_is_due() and self._job.ranks > 1 and self._gradients:
                mx.eval(loss, tokens, self._gradients)
                self._gather_gradients()
            return loss, tokens, self._gradients

        return step

    def _validation_is_scheduled(self) -> bool:
        """Whether a longer run would also validate before the step that is under way."""
        number = self.done - self._offset + 1
        return number == 1 or number % self._job.trainer.steps_per_eval == 0

    def _checkpoint_is_due(self) -> bool:
        return (self.done - self._offset) % self._job.trainer.save_every == 0

    def _save_is_due(self) -> bool:
        return self._checkpoint_is_due() or self.done == self._job.trainer.iters

    def on_train_loss_report(self, values: Json) -> None:
        self._report("on_train_loss_report", values)

    def on_val_loss_report(self, values: Json) -> None:
        self._report("on_val_loss_report", values)
        job, selection = self._job, self._selection
        if not job.keep_best:
            return
        last_update = self.done - (self.done - self._offset) % job.trainer.grad_accumulation_steps
        candidate = Best(ADAPTER, self.done, values["val_loss"])
        is_best = selection.judge(candidate, last_update, scheduled=self._validation_is_scheduled())
        stops = job.early_stop is not None and selection.misses >= job.early_stop
        if is_best or stops:
            if job.ranks > 1 and self._gradients:
                self._gather_gradients()
            self._save([ADAPTER if is_best else checkpoint_name(self.done)])
            barrier()
        if stops:
            raise _StopEarly

    def _report(self, method: str, values: Json) -> None:
        """Pass a report to the services of `report_to`, and then to the guard."""
        if self._guard:
            values = values | {"iteration": values["iteration"] + self._offset}
            if self._services:
                getattr(self._services, method)(values)
            self._guard.record(values)

    def _save_requested(self, _file: str, _weights: Any) -> None:
        """Handle mlx-lm's saves on rank 0. It asks up to three times for one iteration, and the first serves all."""
        if self._saved == self.done:
            return
        self._require_known_loop(self.done > self._job.start)
        self._saved, checkpoint = self.done, checkpoint_name(self.done)
        if self._selection.best:
            self._save([checkpoint])
        else:
            self._save([ADAPTER, checkpoint] if self._checkpoint_is_due() else [ADAPTER])

    def _gather_gradients(self) -> None:
        """Collect each rank's accumulated gradients. They differ until the next update averages them."""
        for name, gradient in tree_flatten(self._gradients):
            stacked = gather(gradient)
            if self._guard:
                self._gathered |= {f"gradients.{rank}.{name}": each for rank, each in enumerate(stacked)}

    def _save(self, names: list[str]) -> None:
        if not self._guard:
            return
        assert self._position
        tensors = dict(tree_flatten({"optimizer": self._optimizer.state}))
        tensors |= self._gathered or dict(tree_flatten({"gradients": [self._gradients or {}]}))
        self._gathered = {}
        state = State(
            iteration=self.done,
            settings=self._job.state_settings,
            position=self._position,
            random_key=mx.random.state[0].tolist(),
            selection=self._selection,
            iteration_offset=self._offset,
            update_offset=self.update_offset,
        )
        self._guard.save(names, dict(tree_flatten(self._model.trainable_parameters())), state, tensors)


class _BatchOrder:
    """Follows a batch iterator that shuffles each pass with NumPy's global generator, so that it can be replayed."""

    def __init__(self) -> None:
        self._shuffle: list[int] = []
        self._batches = 0
        self._after_draw: list[int] = []

    def draw(self, batches: Iterator[Any]) -> Any:
        before = _numpy_state()
        batch = next(batches)
        self._after_draw = _numpy_state()
        if self._after_draw != before or not self._shuffle:  # a new pass was shuffled
            self._shuffle, self._batches = before, 0
        self._batches += 1
        return batch

    def skip(self, batches: Iterator[Any], count: int) -> None:
        for _ in range(count):
            self.draw(batches)

    def position(self, *, as_drawn: bool = False) -> Position:
        """`as_drawn` leaves out the random numbers that were used since the last batch was drawn."""
        numpy = self._after_draw if as_drawn else _numpy_state()
        return Position(self._shuffle, self._batches, numpy)

    def restore(self, batches: Iterator[Any], position: Position) -> None:
        _set_numpy_state(position.shuffle)
        self.skip(batches, position.batches)
        _set_numpy_state(position.numpy)


def _numpy_state() -> list[int]:
    state: Any = np.random.get_state()
    return [*state[1].tolist(), state[2]]


def _set_numpy_state(state: list[int]) -> None:
    np.random.set_state(("MT19937", np.array(state[:-1], np.uint32), state[-1], 0, 0.0))


def _fixed_sample(make: Callable[[], Iterator[Any]], seed: int) -> Iterator[Any]:
    """Validation batches in the same order every time, since losses on different samples cannot be compared.

    The global generator moves on as it would otherwise, so the training batches stay those of a plain run.
    """
    next(make())
    afterwards = _numpy_state()
    np.random.seed(seed)
    batches = make()
    first = next(batches)
    _set_numpy_state(afterwards)
    return chain([first], batches)


def _display(job: Job, offset: int, valid_steps: int) -> type:
    """mlx-lm's progress display, counting the iterations of the whole run."""

    class Display(trainer.TrainUI):  # type: ignore[misc]
        def __init__(self, _total: int, **options: Any) -> None:
            super().__init__(job.trainer.iters, **options)
            for _ in range(job.start):
                self.advance()

        def val_task(self, _total: int) -> Any:
            limit = job.trainer.val_batches
            return super().val_task(valid_steps if limit < 0 else min(limit, valid_steps))

        def report_train(self, iteration: int, *rest: Any) -> None:
            super().report_train(iteration + offset, *rest)

        def report_val(self, iteration: int, *rest: Any) -> None:
            super().report_val(iteration + offset, *rest)

        def report_save(self, checkpoint: Path) -> None:
            super().report_save(Path(checkpoint_name(int(checkpoint.name.partition("_")[0]) + offset)))

    return Display
