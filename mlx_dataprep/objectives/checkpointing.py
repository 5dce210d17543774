"""Gradient checkpointing as in mlx-lm, for layers that may be given a cache.

A checkpointed function passes gradients only through its arguments and results. So what a cache holds goes in as an
argument, and what the layer leaves in it comes out as a result.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlx_dataprep.objectives.caches import caches_in
from mlx_dataprep.objectives.modes import in_modes, modes_of

Function = Callable[..., Any]


def checkpoint_layers(model: Any, transform: Callable[[Function], Function] = mx.checkpoint) -> None:
    """Run each layer again in the backward pass. As in mlx-lm, that is only those of the first layer's class."""
    plain: Any = type(model.layers[0])

    def call(layer: Any, *arguments: Any, **named: Any) -> Any:
        caches, modes = caches_in([arguments, named]), modes_of(layer)

        def run(weights: Any, contents: list[Any], arguments: Any, named: Any) -> Any:
            own = layer.trainable_parameters()
            layer.update(weights)
            _fill(caches, contents)
            with in_modes(modes):  # by the backward pass, a loss that turned dropout off has turned it on again
                output = plain.__call__(layer, *arguments, **named)
            layer.update(own)
            return output, tree_map(_distinct, _contents(caches))

        output, contents = transform(run)(layer.trainable_parameters(), _contents(caches), arguments, named)
        _fill(caches, contents)
        return output

    checkpointed = type(plain.__name__, (plain,), {"__call__": call})
    for layer in model.layers:
        if type(layer) is plain:
            object.__setattr__(layer, "__class__", checkpointed)


def _contents(caches: list[Any]) -> list[Any]:
    return [_copy(vars(cache)) for cache in caches]


def _fill(caches: list[Any], contents: list[Any]) -> None:
    for cache, own in zip(caches, contents, strict=True):
        vars(cache).update(_copy(own))


def _distinct(leaf: Any) -> Any:
    """A view of an array. A layer may return its keys itself, and MLX drops the gradient of a result's second use."""
    return mx.expand_dims(leaf, 0).squeeze(0) if isinstance(leaf, mx.array) else leaf


def _copy(tree: Any) -> Any:
    return tree_map(lambda leaf: leaf, tree)
