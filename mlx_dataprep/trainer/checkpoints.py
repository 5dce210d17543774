"""Saves and restores a run's weights together with its resume state. Every rank calls both."""

from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map_with_path

from mlx_dataprep.errors import UsageError
from mlx_dataprep.runs.state import BestSoFar, State, read_state, read_tensors
from mlx_dataprep.storage.scratch import scratch_folder
from mlx_dataprep.trainer.batch_order import BatchOrder
from mlx_dataprep.trainer.job import SAME_BATCHES, SAME_UPDATES, Job
from mlx_dataprep.trainer.ranks import barrier, gather, load_shared_weights, share_file
from mlx_dataprep.trainer.reporter import Reporter
from mlx_dataprep.trainer.step import TrainingStep


class Checkpoints:
    def __init__(
        self, job: Job, step: TrainingStep, order: BatchOrder, selection: BestSoFar, reporter: Reporter
    ) -> None:
        self._job, self._step, self._order, self._selection, self._reporter = job, step, order, selection, reporter

    def save(self, iteration: int, *names: str) -> None:
        """Save the weights of `iteration` under each name."""
        tensors = dict(tree_flatten({"optimizer": self._step.optimizer.state})) | self._each_ranks_gradients()
        state = State(
            iteration=iteration,
            settings=self._job.state_settings,
            position=self._order.position,
            random_key=mx.random.state[0].tolist(),
            selection=self._selection,
        )
        self._reporter.save(names, dict(tree_flatten(self._step.model.trainable_parameters())), state, tensors)
        barrier()  # the other ranks must not wait for rank 0 on the GPU

    def _each_ranks_gradients(self) -> dict[str, Any]:
        """The accumulated gradients. They differ between ranks until the next update averages them."""
        tensors: dict[str, Any] = {}
        for name, gradient in tree_flatten(self._step.accumulated or {}):
            each_rank = gather(gradient) if self._job.ranks > 1 else [gradient]
            tensors |= {f"gradients.{rank}.{name}": each for rank, each in enumerate(each_rank)}
        return tensors

    def restore(self) -> None:
        """Bring the weights, the optimizer, the batches and the random numbers to the job's resume point."""
        job, state = self._job, None
        if job.resume:
            load_shared_weights(self._step.model, job.resume.weights)
            if job.resume.state_file:
                state = self._restore_tensors(job.resume.state_file)
            else:  # the optimizer starts afresh, but its schedule carries on
                self._step.optimizer.state["step"] += job.start // job.trainer.grad_accumulation_steps
        if state and state.agrees(job.state_settings, *SAME_BATCHES):
            self._order.restore(state.position)
            high, low = state.random_key
            mx.random.seed(high << 32 | low)  # a seed's two halves become the key
        else:
            self._order.skip(job.start)
        barrier()  # loading and skipping take longer on some hosts

    def _restore_tensors(self, state_file: str) -> State:
        """Load the optimizer's state and this rank's accumulated gradients."""
        step, optimizer = self._step, self._step.optimizer
        with scratch_folder() as scratch:
            path = Path(share_file(state_file, scratch))
            if (state := read_state(path)) is None:
                raise UsageError(f"{state_file} changed after it was checked. Run the command again.")
            tensors = read_tensors(path)
            mx.eval(tensors)
        if not self._job.trainer.lr_schedule:
            del tensors["optimizer.learning_rate"]  # --learning-rate may have changed
        saved = tree_map_with_path(lambda name, fresh: tensors.get(f"optimizer.{name}", fresh), optimizer.state)
        optimizer.state.update(saved, step=saved["step"] + state.update_offset)
        prefix = f"gradients.{mx.distributed.init().rank()}."
        if state.agrees(self._job.state_settings, *SAME_UPDATES) and any(name.startswith(prefix) for name in tensors):
            parameters = step.model.trainable_parameters()
            step.accumulated = tree_map_with_path(lambda name, _: tensors[prefix + name], parameters)
        return state
