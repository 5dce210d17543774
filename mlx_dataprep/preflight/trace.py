"""Traces one step of mlx-lm's trainer on a lazy model into a graph of shapes. Nothing is computed."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from mlx_lm.tuner.trainer import default_loss

from mlx_dataprep.errors import first_line
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.blueprint import Step, Tuning
from mlx_dataprep.preflight.lazy_model import build, make_optimizer, tune
from mlx_dataprep.preflight.replay import Array, Graph, Operation, peak_parts

_MARKED = 12  # more dimensions than any array of a model has


def traced_peak(files: ModelFiles, tuning: Tuning, step: Step) -> dict[str, int] | str:
    try:
        model, _ = build(files)
        tune(model, tuning)
        graph = _trace(model, make_optimizer(model, tuning), step)
    except Exception as error:  # a model's own code may raise anything
        return f"a step of it cannot be traced ({first_line(error, 120)})"
    return peak_parts(graph, metal=step.metal)


def _trace(model: Any, optimizer: Any, step: Step) -> Graph:
    model.train(step.trains)
    mx.random.seed(0)  # or dropout would trace every draw that built the model
    if step.checkpoint:
        _checkpoint_layers(model)
    trainable = model.trainable_parameters()
    tuned = {name for name, _ in tree_flatten(trainable)}
    weights = [(name, array) for name, array in tree_flatten(model.parameters()) if name not in tuned]
    state = {
        "batch": [mx.zeros((step.rows, step.width), mx.int32), mx.zeros((step.rows, 2), mx.int32)],
        "trainable": trainable,
        "optimizer": optimizer.state,
        "gradients": tree_map(mx.zeros_like, trainable) if step.accumulates else {},
    }
    logits_width: list[int] = []

    def forward(tokens: Any) -> Any:
        logits = model(tokens)
        logits_width.append(logits.shape[-1])
        return logits

    def run(*arrays: Any) -> list[Any]:
        model.update(tree_unflatten([(name, array) for (name, _), array in zip(weights, arrays, strict=False)]))
        given = _refill(state, arrays[len(weights) :])
        model.update(given["trainable"])
        if not step.trains:
            return list(default_loss(forward, *given["batch"]))
        optimizer.state = given["optimizer"]
        result, gradients = nn.value_and_grad(model, partial(default_loss, forward))(*given["batch"])
        if step.accumulates:
            gradients = tree_map(lambda new, old: (new + old) / 2, gradients, given["gradients"])
        optimizer.update(model, gradients)
        return _arrays([model.trainable_parameters(), optimizer.state, result])

    events: list[dict[str, Any]] = []
    with patch.object(mx, "gather_mm", partial(_gather_mm, mx.gather_mm)):
        mx.export_function(events.append, run, *(array for _, array in weights), *_arrays(state))
    shapes = {array.shape for array in _arrays(trainable)}
    inputs, outputs = _read(events, partial(_part, step.width - 1, logits_width[0], shapes))
    for index, array in enumerate(inputs):
        array.part = "weights" if index < len(weights) else "training_state"
    return Graph(inputs, inputs[: len(weights)] if step.trains else inputs, outputs, compiled=step.trains)


def _gather_mm(real: Any, tokens: Any, experts: Any, *indices: Any, **named: Any) -> Any:
    """The gradient over sorted experts cannot be exported. One expert for all tokens makes arrays of the same sizes."""
    if named.get("sorted_indices") and tokens.ndim == experts.ndim == 3:
        return tokens @ experts[0]
    return real(tokens, experts, *indices, **named)


def _part(tokens: int, vocabulary: int, trainable: set[tuple[int, ...]], shape: tuple[int, ...]) -> str:
    if shape in trainable or shape[::-1] in trainable:
        return "training_state"
    if 3 < len(shape) < _MARKED and shape[-2:] == (tokens, tokens):
        return "attention"
    return "logits" if shape[-1:] == (vocabulary,) else "activations"


def _read(events: list[dict[str, Any]], part: Callable[[tuple[int, ...]], str]) -> tuple[list[Array], list[Array]]:
    arrays: dict[str, Array] = {}
    ends: dict[str, list[str]] = {}
    operations = []
    for event in events:
        kind = event["type"]
        if kind == "primitive":
            operation = Operation(event["name"], [arrays[name] for name, _, _ in event["inputs"]])
            operations.append(operation)
            for name, shape, dtype in event["outputs"]:
                arrays[name] = Array(shape, dtype.size, part(shape), operation)
                operation.outputs.append(arrays[name])
        elif kind == "constants":
            arrays |= {name: Array(value.shape, value.itemsize, "weights") for name, value in event[kind]}
        elif kind in ("inputs", "outputs"):
            ends[kind] = [name for name, _, _ in event[kind]]
            if kind == "inputs":
                arrays |= {name: Array(shape, dtype.size, "weights") for name, shape, dtype in event[kind]}
    _rewire_checkpoints(operations)
    return [arrays[name] for name in ends["inputs"]], [arrays[name] for name in ends["outputs"]]


def _checkpoint_layers(model: Any) -> None:
    """`mx.checkpoint` cannot be exported, so each layer runs twice here: once for its value, once for its gradient.

    The node that joins the two runs is marked by a number of dimensions of its own, which its gradient then has too.
    As in mlx-lm, only layers of the first layer's class are checkpointed.
    """
    plain: Any = type(model.layers[0])
    marks = count(_MARKED)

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
        if operation.name == "Depends" and mark < _MARKED:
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
