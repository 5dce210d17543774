"""Traces one step of mlx-lm's trainer on a lazy model into a graph of shapes. Nothing is computed."""

from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import clip_grad_norm
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from mlx_lm.tuner.trainer import default_loss

from mlx_dataprep.errors import first_line
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.objectives import lean_loss
from mlx_dataprep.preflight.memory.gated_delta import add_recurrence_memory, gated_delta_placeholders
from mlx_dataprep.preflight.memory.graph import MARKED_RANK, Array, Graph, Operation, Shape, export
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
        with (
            metal_kernels(step.trains) if step.metal else nullcontext(),
            gated_delta_placeholders(),
            patch.object(mx, "gather_mm", partial(_gather_mm, mx.gather_mm)),
            patch.object(mx, "contiguous", lambda array, *_, **__: array),  # it cannot be exported
        ):
            graph = _trace(model, make_optimizer(model, tuning), step, vocabulary)
        _rewire_checkpoints(graph.operations)
        recurrences = [kernel for kernel in collapse(graph) if kernel.forward.name == "GatedDelta"]
        for kernel in recurrences:
            add_recurrence_memory(kernel, step)
        held = [array for array in graph.inputs if array.part == "weights" or not step.trains]
        cost = replay(graph, held=held, compiled=step.trains, metal=step.metal)
    except (Exception, SystemExit) as error:  # a model's own code may raise anything
        return f"a step of it cannot be traced ({first_line(error, 120)})"
    return cost._replace(token_by_token=bool(recurrences))


def _trace(model: Any, optimizer: Any, step: Step, vocabulary: int) -> Graph:
    model.train(step.trains)
    mx.random.seed(0)  # or dropout would trace every draw that built the model
    if step.checkpoint:
        _checkpoint_layers(model)
    trainable = model.trainable_parameters()
    tuned = {name for name, _ in tree_flatten(trainable)}
    weights = [(name, array) for name, array in tree_flatten(model.parameters()) if name not in tuned]
    # The exact mask's full loss differs from mlx-lm's only in a flag per token.
    loss = lean_loss.loss if step.lean_positions else default_loss
    mask = mx.zeros(step.lean_positions or (step.rows, 2), mx.int32)
    state = {
        "batch": [mx.zeros((step.rows, step.width), mx.int32), mask],
        "trainable": trainable,
        "optimizer": optimizer.state,
        "gradients": tree_map(mx.zeros_like, trainable) if step.accumulates else {},
    }

    def run(*arrays: Any) -> list[Any]:
        model.update(tree_unflatten([(name, array) for (name, _), array in zip(weights, arrays, strict=False)]))
        given = _refill(state, arrays[len(weights) :])
        model.update(given["trainable"])
        if not step.trains:
            return list(loss(model, *given["batch"]))
        optimizer.state = given["optimizer"]
        result, gradients = nn.value_and_grad(model, loss)(model, *given["batch"])
        if step.accumulates:
            gradients = tree_map(lambda new, old: (new + old) / 2, gradients, given["gradients"])
        if step.clips:
            gradients, _ = clip_grad_norm(gradients, 1.0)
        optimizer.update(model, gradients)
        return _arrays([model.trainable_parameters(), optimizer.state, result])

    part_of = partial(_part, step.width - 1, vocabulary, {array.shape for array in _arrays(trainable)})
    graph = export(run, [*(array for _, array in weights), *_arrays(state)], part_of)
    for array in graph.inputs[len(weights) :]:
        array.part = "training_state"
    return graph


def _gather_mm(real: Any, tokens: Any, experts: Any, *indices: Any, **named: Any) -> Any:
    """The gradient over sorted experts cannot be exported. One expert for all tokens makes arrays of the same sizes."""
    if named.get("sorted_indices") and tokens.ndim == experts.ndim == 3:
        return tokens @ experts[0]
    return real(tokens, experts, *indices, **named)


def _part(tokens: int, vocabulary: int, trainable: set[Shape], shape: Shape) -> str:
    """Tell from an array's shape which part of the breakdown it belongs to."""
    if shape in trainable or shape[::-1] in trainable:
        return "training_state"
    if 3 < len(shape) < MARKED_RANK and shape[-2:] == (tokens, tokens):
        return "attention"
    return "logits" if shape[-1:] == (vocabulary,) else "activations"


def _checkpoint_layers(model: Any) -> None:
    """Imitate `mx.checkpoint`, which cannot be exported: run each layer once for its value and once for its gradient.

    The node that joins the two runs is marked by a rank of its own, which its gradient then has too.
    As in mlx-lm, only layers of the first layer's class are checkpointed.
    """
    plain: Any = type(model.layers[0])
    marks = count(FIRST_FREE_RANK)

    def call(layer: Any, *arguments: Any, **named: Any) -> Any:
        def run(given: Any) -> Any:
            layer.update(given[0])
            return plain.__call__(layer, *given[1], **given[2])

        given, mark = [layer.trainable_parameters(), arguments, named], next(marks)
        values = [mx.stop_gradient(array) for array in _arrays(run(given))]
        again = run(_refill(given, mx.depends(_arrays(given), values)))
        added = [tuple(range(mark - array.ndim)) for array in values]
        marked = list(map(mx.expand_dims, _arrays(again), added))
        joined = mx.depends(marked, [*map(mx.stop_gradient, _arrays(given)), *values])
        return _refill(again, map(mx.squeeze, joined, added))

    checkpointed = type(plain.__name__, (plain,), {"__call__": call})
    for layer in model.layers:
        if type(layer) is plain:
            object.__setattr__(layer, "__class__", checkpointed)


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


def _arrays(tree: Any) -> list[Any]:
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]


def _refill(tree: Any, arrays: Any) -> Any:
    """The tree with its arrays replaced, in the order of `_arrays`."""
    supply = iter(arrays)
    return tree_map(lambda leaf: next(supply) if isinstance(leaf, mx.array) else leaf, tree)
