"""One batch's step: its gradients, their accumulation, and the optimizer's update.

mlx-lm compiles all three as one function, and so compiles each batch shape again for every phase of the accumulation
and once more when the optimizer has its state. Here they are compiled apart, and a shape only once. Compiled functions
are lazy, so together they still make the same graph.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.utils import average_gradients
from mlx.optimizers import clip_grad_norm
from mlx.utils import tree_map

from mlx_dataprep.objectives.batch import Batch
from mlx_dataprep.objectives.objective import Figures, Objective


class TrainingStep:
    def __init__(
        self, model: Any, optimizer: Any, objective: Objective, accumulation: int, clip_norm: float | None
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self.accumulated: Any = None  # this rank's gradients since the last update
        optimizer.init(model.trainable_parameters())
        loss_and_gradients = nn.value_and_grad(model, objective.loss)

        def update(gradients: Any, accumulated: Any) -> None:
            gradients = average_gradients(_added(gradients, accumulated))
            if accumulation > 1:
                gradients = tree_map(lambda gradient: gradient / accumulation, gradients)
            if clip_norm:
                gradients, _ = clip_grad_norm(gradients, clip_norm)
            optimizer.update(model, gradients)

        forward, updated = [model.state, mx.random.state], [model.state, optimizer.state]
        self._gradients = mx.compile(lambda batch: loss_and_gradients(model, batch), inputs=forward, outputs=forward)
        self._update = mx.compile(update, inputs=updated, outputs=updated)

    @property
    def state(self) -> list[Any]:
        """All that a step changes. Evaluating it runs the step."""
        return [self.model.state, self.optimizer.state, mx.random.state, self.accumulated]

    def __call__(self, batch: Batch, *, update: bool) -> tuple[Any, Figures]:
        (loss, figures), gradients = self._gradients(batch)
        if update:
            self._update(gradients, self.accumulated)
        self.accumulated = None if update else _added(gradients, self.accumulated)
        return loss, figures


def _added(gradients: Any, accumulated: Any) -> Any:
    return gradients if accumulated is None else tree_map(mx.add, gradients, accumulated)


def release_cache(threshold: int) -> None:
    if mx.get_cache_memory() > threshold:
        mx.clear_cache()
