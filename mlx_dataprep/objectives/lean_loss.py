"""Cross-entropy from logits that are computed only for trained tokens, one chunk at a time.

In training, each chunk's gradient is taken at once, so no logits are kept for the backward pass. Only plain operations
are used, which `mx.compile` and `mx.export_function` both accept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten
from numpy.typing import NDArray

from mlx_dataprep.objectives.head import Head

CHUNK = 64  # positions whose logits exist at one time


def trained_positions(trained: NDArray[np.bool_], size: int | None = None) -> NDArray[np.int32]:
    """Turn a (lines, width) mask of trained tokens into flat indices into `tokens[:, 1:]`, padded with -1 to `size`.

    A compiled step is traced again for each size, so callers round it up.
    """
    found = np.flatnonzero(trained[:, 1:])
    positions = np.full(max(len(found) if size is None else size, 1), -1, np.int32)
    positions[: len(found)] = found
    return positions


@dataclass(frozen=True)
class LeanLosses:
    """The losses at a batch's trained positions, from the hidden states there."""

    head: Head
    hidden: Any
    targets: Any
    used: Any  # False where a position is padding
    precise: bool = False  # take the softmax in float32, where mlx-lm takes it in the model's type

    def mean(self, divisor: Any) -> Any:
        """Their sum over `divisor`."""
        if not self.head.model.training:
            return self.each().sum() / divisor
        return self._summed(lambda losses, _: losses.sum() / divisor)

    def reduced(self, formula: Callable[[Any], tuple[Any, Any]]) -> tuple[Any, Any]:
        """Apply a formula from the positions' losses to one loss and its figures."""
        if not self.head.model.training:
            return formula(self.each())
        if not self.head.trainable_weights():
            return formula(self._each_with_gradient())
        # A tuned head's gradient is a sum over positions, so their weights must be known before it is taken.
        (value, figures), weights = mx.value_and_grad(formula)(mx.stop_gradient(self.each()))
        weighted = self._summed(lambda losses, part: (losses * mx.stop_gradient(weights[part])).sum())
        return _with_gradient_of(weighted, value), figures

    def each(self) -> Any:
        """The float32 loss at each position, and 0 at padding. Not for use inside a gradient."""
        losses: list[Any] = []
        for part in self._chunks():
            losses.append(
                self._losses(mx.depends(self.hidden[part], losses[-1:]) if losses else self.hidden[part], part)
            )
        return mx.concatenate(losses)

    def _each_with_gradient(self) -> Any:
        """A position's loss depends on its own hidden state alone, so its gradient can be scaled afterwards."""

        def chunk_loss(hidden: Any, part: slice) -> tuple[Any, Any]:
            losses = self._losses(hidden, part)
            return losses.sum(), losses

        values: list[Any] = []
        gradients: list[Any] = []
        for part in self._chunks():
            hidden = mx.stop_gradient(self.hidden[part])
            if values:  # wait for the previous chunk, or MLX would compute many at once
                hidden = mx.depends(hidden, [values[-1], gradients[-1]])
            (_, losses), gradient = mx.value_and_grad(chunk_loss)(hidden, part)
            values.append(losses)
            gradients.append(gradient)
        linear = (self.hidden * mx.stop_gradient(mx.concatenate(gradients))).astype(mx.float32).sum(axis=-1)
        return _with_gradient_of(linear, mx.concatenate(values))

    def _summed(self, share: Callable[[Any, slice], Any]) -> Any:
        """Add up each chunk's share of the loss, with the gradients of the hidden states and the head's weights."""
        weights = self.head.trainable_weights()

        def chunk_loss(inputs: list[Any], part: slice) -> Any:
            hidden, chunk_weights = inputs
            self._set_weights(chunk_weights)
            return share(self._losses(hidden, part), part)

        total = mx.array(0.0)
        hidden_gradients: list[Any] = []
        weight_gradients = {name: mx.zeros_like(weight) for name, weight in weights.items()}
        constants = {name: mx.stop_gradient(weight) for name, weight in weights.items()}
        try:
            for part in self._chunks():
                hidden = mx.stop_gradient(self.hidden[part])
                if hidden_gradients:  # wait for the previous chunk, or MLX would compute many at once
                    hidden = mx.depends(hidden, [total, hidden_gradients[-1], *weight_gradients.values()])
                value, (for_hidden, for_weights) = mx.value_and_grad(chunk_loss)([hidden, constants], part)
                total = total + value
                hidden_gradients.append(for_hidden)
                weight_gradients = {name: old + for_weights[name] for name, old in weight_gradients.items()}
        finally:
            self._set_weights(weights)
        pairs = [(self.hidden, mx.concatenate(hidden_gradients))]
        pairs += [(weights[name], gradient) for name, gradient in weight_gradients.items()]
        linear = sum((array * mx.stop_gradient(gradient)).astype(mx.float32).sum() for array, gradient in pairs)
        return _with_gradient_of(linear, total)

    def _losses(self, hidden: Any, part: slice) -> Any:
        losses = cross_entropy(self.head.logits(hidden), self.targets[part], precise=self.precise)
        return mx.where(self.used[part], losses, 0).astype(mx.float32)

    def _chunks(self) -> list[slice]:
        return [slice(start, start + CHUNK) for start in range(0, self.used.size, CHUNK)]

    def _set_weights(self, weights: dict[str, Any]) -> None:
        if weights:
            self.head.model.update(tree_unflatten(weights))


def cross_entropy(logits: Any, targets: Any, *, precise: bool) -> Any:
    return nn.losses.cross_entropy(logits.astype(mx.float32) if precise else logits, targets)


def _with_gradient_of(carrier: Any, value: Any) -> Any:
    """An array that equals `value` and has the gradient of `carrier`."""
    return mx.stop_gradient(value) + (carrier - mx.stop_gradient(carrier))
