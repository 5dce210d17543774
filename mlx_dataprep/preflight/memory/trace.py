"""Traces one step of the trainer on a lazy model into a graph of shapes. Nothing is computed."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import clip_grad_norm
from mlx.utils import tree_flatten, tree_map, tree_unflatten

from mlx_dataprep.errors import first_line
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.objectives.batch import Batch
from mlx_dataprep.objectives.checkpointing import checkpoint_layers
from mlx_dataprep.objectives.chunked_recurrence import delta_heads
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.shapes import BatchShape
from mlx_dataprep.preflight.memory.gated_delta import add_recurrence_costs, recurrence_of
from mlx_dataprep.preflight.memory.graph import MARKED_RANK, Array, ArrayShape, Graph, Operation, export
from mlx_dataprep.preflight.memory.kernels import FIRST_FREE_RANK, collapse, metal_kernels
from mlx_dataprep.preflight.memory.lazy_model import build, make_optimizer, tune
from mlx_dataprep.preflight.memory.replay import replay
from mlx_dataprep.preflight.memory.specs import Cost, Step, Tuning


def step_cost(files: ModelFiles, tuning: Tuning, step: Step) -> Cost | str:
    """The step's memory and arithmetic, or why it cannot be traced."""
    try:
        model, _ = build(files)
        tune(model, tuning)
        # Outside the replacements: a compiled function that is called on real arrays would keep them in its cache.
        vocabulary = model(mx.zeros((1, 2), mx.int32)).shape[-1]
        heads = delta_heads(model)
        with (
            metal_kernels(step.trains) if step.metal else nullcontext(),
            recurrence_of(step, heads),
            patch.object(mx, "gather_mm", partial(_gather_mm, mx.gather_mm)),
            patch.object(mx, "contiguous", lambda array, *_, **__: array),  # it cannot be exported
        ):
            graph = _trace(model, make_optimizer(model, tuning), step, vocabulary)
        _rewire_checkpoints(graph.operations)
        token_by_token = add_recurrence_costs(collapse(graph), step)
        held = [array for array in graph.inputs if array.part == "weights" or not step.trains]
        cost = replay(graph, held=held, compiled=step.trains, metal=step.metal)
    except (Exception, SystemExit) as error:  # a model's own code may raise anything
        return f"a step of it cannot be traced ({first_line(error, 120)})"
    return cost._replace(token_by_token=token_by_token)


def _trace(model: Any, optimizer: Any, step: Step, vocabulary: int) -> Graph:
    model.train(step.trains)
    mx.random.seed(0)  # or dropout would trace every draw that built the model
    if step.checkpoint:
        checkpoint_layers(model, partial(_checkpointed, count(FIRST_FREE_RANK)))
    trainable = model.trainable_parameters()
    tuned = {name for name, _ in tree_flatten(trainable)}
    weights = [(name, array) for name, array in tree_flatten(model.parameters()) if name not in tuned]
    objective = Objective(step.objective, beta=0.1)
    batch = objective.dummy_batch(step.shape)
    state = {
        "batch": list(batch),
        "trainable": trainable,
        "optimizer": optimizer.state,
        "gradients": tree_map(mx.zeros_like, trainable) if step.accumulates else {},
    }

    def run(*arrays: Any) -> list[Any]:
        model.update(tree_unflatten([(name, array) for (name, _), array in zip(weights, arrays, strict=False)]))
        given = _refill(state, arrays[len(weights) :])
        model.update(given["trainable"])
        if not step.trains:
            return _arrays(objective.loss(model, Batch(*given["batch"])))
        optimizer.state = given["optimizer"]
        result, gradients = nn.value_and_grad(model, objective.loss)(model, Batch(*given["batch"]))
        if step.accumulates:
            gradients = tree_map(lambda new, old: (new + old) / 2, gradients, given["gradients"])
        if step.clips:
            gradients, _ = clip_grad_norm(gradients, 1.0)
        optimizer.update(model, gradients)
        return _arrays([model.trainable_parameters(), optimizer.state, result])

    part_of = partial(_part, _score_shapes(step.shape), vocabulary, {array.shape for array in _arrays(trainable)})
    graph = export(run, [*(array for _, array in weights), *_arrays(state)], part_of)
    for array in graph.inputs[len(weights) :]:
        array.part = "training_state"
    return graph


def _gather_mm(real: Any, tokens: Any, experts: Any, *indices: Any, **named: Any) -> Any:
    """The gradient over sorted experts cannot be exported. One expert for all tokens makes arrays of the same sizes."""
    if named.get("sorted_indices") and tokens.ndim == experts.ndim == 3:
        return tokens @ experts[0]
    return real(tokens, experts, *indices, **named)


def _score_shapes(shape: BatchShape) -> set[ArrayShape]:
    """The queries and keys of each call of the model."""
    inputs = shape.width - 1
    return {(shape.start, shape.start), (inputs - shape.start, inputs), (shape.tail, inputs + shape.tail)}


def _part(scores: set[ArrayShape], vocabulary: int, trainable: set[ArrayShape], shape: ArrayShape) -> str:
    """Tell from an array's shape which part of the breakdown it belongs to."""
    if shape in trainable or shape[::-1] in trainable:
        return "training_state"
    if len(shape) in (4, 5) and shape[-2:] in scores:
        return "attention"
    return "logits" if shape[-1:] == (vocabulary,) else "activations"


def _checkpointed(marks: Iterator[int], function: Callable[..., Any]) -> Callable[..., Any]:
    """Imitate `mx.checkpoint`, which cannot be exported: run a function once for its value and once for its gradient.

    The node that joins the two runs is marked by a rank of its own, which its gradient then has too.
    """

    def call(*given: Any) -> Any:
        mark, first = next(marks), function(*given)
        # The layer's output comes first in `first`. It goes last here, where it tells this call from all others.
        values = [mx.stop_gradient(array) for array in _arrays(first, mx.floating)[::-1]]
        again = function(*_refill(given, mx.depends(_arrays(given), values)))
        added = [tuple(range(mark - array.ndim)) for array in values]
        marked = list(map(mx.expand_dims, _arrays(again, mx.floating)[::-1], added))
        joined = mx.depends(marked, [*map(mx.stop_gradient, _arrays(given)), *values])
        return _refill(first, list(map(mx.squeeze, joined, added))[::-1], mx.floating)

    return call


def _rewire_checkpoints(operations: list[Operation]) -> None:
    """Give the graph MLX's own form: the first run feeds the next layer, and the second waits for the gradient."""
    reruns: dict[Array, Operation] = {}
    waiting: dict[int, Operation] = {}
    for operation in operations:
        mark = len(operation.outputs[0].shape)
        if operation.name == "Depends" and mark < MARKED_RANK:
            reruns[operation.inputs[-1]] = operation
        elif operation.name == "Depends":
            waiting[mark] = rerun = reruns[operation.inputs[-1]]
            rerun.inputs[len(rerun.outputs) :] = operation.outputs
            operation.name, operation.inputs = "CustomTransforms", operation.inputs[len(operation.outputs) :]
        elif operation.name == "ExpandDims" and mark in waiting:
            waiting[mark].inputs += operation.inputs


def _arrays(tree: Any, kind: Any = mx.generic) -> list[Any]:
    return [leaf for _, leaf in tree_flatten(tree) if _is_array(leaf, kind)]


def _refill(tree: Any, arrays: Any, kind: Any = mx.generic) -> Any:
    """The tree with its arrays replaced, in the order of `_arrays`."""
    supply = iter(arrays)
    return tree_map(lambda leaf: next(supply) if _is_array(leaf, kind) else leaf, tree)


def _is_array(leaf: Any, kind: Any) -> bool:
    return isinstance(leaf, mx.array) and mx.issubdtype(leaf.dtype, kind)
