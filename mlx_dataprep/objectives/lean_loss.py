"""A cross-entropy loss that computes logits only for trained tokens, one chunk at a time.

The model runs once, and MLX's laziness means that its full logits are never computed. The output of its backbone is
kept. For each chunk of trained positions the model is then called again, with the backbone made to return just those
hidden states, so whatever follows the backbone (tied weights, scaling, a soft cap) is the model's own code.

In training, each chunk's gradient is taken at once, so no logits are kept for the backward pass. Only plain operations
are used, which `mx.compile` and `mx.export_function` both accept.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from numpy.typing import NDArray

from mlx_dataprep.errors import first_line

CHUNK = 64  # positions whose logits exist at one time


class NoSeparateHead(Exception):
    """The model has no module whose output is the hidden states that its head reads."""


def trained_positions(trained: NDArray[np.bool_], size: int | None = None) -> NDArray[np.int32]:
    """Turn a (rows, width) mask of trained tokens into the `positions` that `loss` takes.

    These are flat indices into `tokens[:, 1:]`, padded with -1 to `size`. A compiled step is traced again for each
    size, so callers round it up.
    """
    found = np.flatnonzero(trained[:, 1:])
    positions = np.full(max(len(found) if size is None else size, 1), -1, np.int32)
    positions[: len(found)] = found
    return positions


def loss(model: Any, tokens: Any, positions: Any, chunk: int = CHUNK) -> tuple[Any, Any]:
    """Return the mean loss over the trained tokens, and their number. With none, the loss is 0, not NaN."""
    count = (positions >= 0).sum()
    divisor = mx.maximum(count, 1)
    if not model.training:
        return token_losses(model, tokens, positions, chunk).sum() / divisor, count

    head = _Head(model, tokens, positions)
    weights = head.trainable_weights()

    def chunk_loss(inputs: list[Any], part: slice) -> Any:
        hidden, chunk_weights = inputs
        _set_weights(model, chunk_weights)
        return head.losses(hidden, part).sum() / divisor

    total = mx.array(0.0)
    hidden_gradients: list[Any] = []
    weight_gradients = {name: mx.zeros_like(weight) for name, weight in weights.items()}
    constants = {name: mx.stop_gradient(weight) for name, weight in weights.items()}
    try:
        for part in _chunks(positions.size, chunk):
            hidden = mx.stop_gradient(head.hidden[part])
            if hidden_gradients:  # wait for the previous chunk, or MLX would compute many at once
                hidden = mx.depends(hidden, [total, hidden_gradients[-1], *weight_gradients.values()])
            value, (for_hidden, for_weights) = mx.value_and_grad(chunk_loss)([hidden, constants], part)
            total = total + value
            hidden_gradients.append(for_hidden)
            weight_gradients = {name: old + for_weights[name] for name, old in weight_gradients.items()}
    finally:
        _set_weights(model, weights)
    pairs = [(weights[name], gradient) for name, gradient in weight_gradients.items()]
    return _with_gradients(total, [(head.hidden, mx.concatenate(hidden_gradients)), *pairs]), count


def token_losses(model: Any, tokens: Any, positions: Any, chunk: int = CHUNK) -> Any:
    """Return the float32 loss at each of `positions`, and 0 where that is padding."""
    head = _Head(model, tokens, positions)
    losses: list[Any] = []
    for part in _chunks(positions.size, chunk):
        hidden = mx.depends(head.hidden[part], losses[-1:]) if losses else head.hidden[part]
        losses.append(head.losses(hidden, part))
    return mx.concatenate(losses)


def mismatch(model: Any) -> str | None:
    """Compare the lean and the full loss on a few tokens. Return why lean cannot be used, or None if it can.

    Gradients are compared too if the model has trainable weights. The model and the random state are left unchanged.
    """
    tokens = mx.array(np.arange(14, dtype=np.int32).reshape(2, 7) * 3 + 5)
    trained = np.array([[0, 0, 1, 1, 0, 1, 1], [0, 1, 0, 1, 1, 0, 0]], bool)
    positions = mx.array(trained_positions(trained, 8))

    def full_loss(model: Any, tokens: Any) -> Any:
        each = nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
        return mx.where(mx.array(trained[:, 1:]), each, 0).astype(mx.float32).sum() / int(trained.sum())

    def measure(function: Callable[[Any, Any], Any]) -> tuple[float, dict[str, Any]]:
        # The model and tokens are arguments, as in mlx-lm's step. Were they captured, MLX 0.32 would trace shapeless
        # functions such as gelu_approx inside the gradient, and those would then return wrong shapes for good.
        with _without_dropout(model):
            if model.training:
                value, gradients = nn.value_and_grad(model, function)(model, tokens)
            else:
                value, gradients = function(model, tokens), {}
            mx.eval(value, gradients)
        return value.item(), dict(tree_flatten(gradients))

    try:
        lean, lean_gradients = measure(lambda model, tokens: loss(model, tokens, positions, chunk=4)[0])
        full, full_gradients = measure(full_loss)
    except NoSeparateHead as error:
        return str(error)
    except Exception as error:  # a model's own code may raise anything
        return f"it fails on this model ({first_line(error, 120)})"

    dtypes = {array.dtype for _, array in tree_flatten(model.parameters())}
    # 16-bit results depend on the kernel, which MLX chooses by the number of rows.
    loss_tolerance, gradient_tolerance = (0.02, 0.1) if dtypes & {mx.float16, mx.bfloat16} else (1e-3, 0.01)
    if not abs(lean - full) <= loss_tolerance * max(abs(full), 1):
        return f"it gives a loss of {lean:.4g} where the full loss is {full:.4g}"
    outside = set(_outside_layers(model, full_gradients))
    for names in (outside, full_gradients.keys() - outside):  # apart, so that a tuned head's error is not drowned
        error_norm = _norm(lean_gradients[name] - full_gradients[name] for name in names)
        if not error_norm <= gradient_tolerance * _norm(full_gradients[name] for name in names):
            return "its gradients differ from those of the full loss"
    return None


class _Head:
    """The part of a model that follows its backbone, with the hidden states and targets at the given positions."""

    def __init__(self, model: Any, tokens: Any, positions: Any) -> None:
        self._model, self._inputs = model, tokens[:, :-1]
        named = dict(model.named_modules())
        layers = _layer_names(model)
        watched = {name: named[name] for name in [*_outside_layers(model, named), *layers] if name}
        outputs: dict[str, Any] = {}

        def record(name: str, call: Callable[[], Any]) -> Any:
            output = call()
            outputs.pop(name, None)  # keep the order in which the calls end
            outputs[name] = output
            return output

        with _intercepted([(module, partial(record, name)) for name, module in watched.items()]):
            logits = model(self._inputs)
        backbone = _find_backbone(outputs, layers, logits.shape)
        self._backbone = watched[backbone]
        self._layer_outputs = [(watched[name], outputs[name]) for name in layers if name in outputs]

        self._used = positions >= 0
        # Padding reads distinct rows: its zero gradients would otherwise all be added to one address.
        index = mx.where(self._used, positions, mx.arange(positions.size) % self._inputs.size)
        self._targets = tokens[:, 1:].reshape(-1)[index]
        self.hidden = outputs[backbone].flatten(0, 1)[index]

    def trainable_weights(self) -> dict[str, Any]:
        """The trainable weights that the head may read. A tied embedding is among them."""
        weights = dict(tree_flatten(self._model.trainable_parameters()))
        return {name: weights[name] for name in _outside_layers(self._model, weights)}

    def losses(self, hidden: Any, part: slice) -> Any:
        """Run the head on one chunk of hidden states, and return each position's loss."""
        # The layers are reached only if the "backbone" is the final norm. They must not draw dropout masks again.
        fixed = [*self._layer_outputs, (self._backbone, hidden[None])]
        with _intercepted([(module, partial(_constant, output)) for module, output in fixed]):
            logits = self._model(self._inputs)[0]
        return mx.where(self._used[part], nn.losses.cross_entropy(logits, self._targets[part]), 0).astype(mx.float32)


def _find_backbone(outputs: dict[str, Any], layers: list[str], logits_shape: tuple[int, ...]) -> str:
    """Name the outermost module that holds the layers and returns hidden states.

    Where one module holds both the layers and the head, name its last step before the head: the final norm.
    """
    called = list(outputs)
    last_layer = max((called.index(name) for name in layers if name in outputs), default=-1)
    after = called[last_layer + 1 :]
    holders = [name for name in after if layers[0].startswith(f"{name}.")]
    inside_a_step = tuple(f"{name}." for name in called if name not in holders)
    steps = [name for name in after if name not in holders and not name.startswith(inside_a_step)]
    for name in reversed(steps + holders):
        shape = getattr(outputs[name], "shape", ())
        if len(shape) == 3 and shape[:2] == logits_shape[:2] and shape != logits_shape:
            return name
    raise NoSeparateHead("the model's head cannot be run apart from its layers")


def _layer_names(model: Any) -> list[str]:
    layers = {id(layer) for layer in model.layers}
    return [name for name, module in model.named_modules() if id(module) in layers]


def _outside_layers(model: Any, names: Iterable[str]) -> list[str]:
    prefixes = tuple(f"{name}." for name in _layer_names(model))
    return [name for name in names if not f"{name}.".startswith(prefixes)]


def _chunks(size: int, chunk: int) -> list[slice]:
    return [slice(start, start + chunk) for start in range(0, size, chunk)]


def _set_weights(model: Any, weights: dict[str, Any]) -> None:
    if weights:
        model.update(tree_unflatten(weights))


def _with_gradients(value: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """Return `value` as an array whose gradient with respect to each pair's first array is its second."""
    linear = sum((array * mx.stop_gradient(gradient)).astype(mx.float32).sum() for array, gradient in pairs)
    return mx.stop_gradient(value) + (linear - mx.stop_gradient(linear))


def _norm(arrays: Iterable[Any]) -> float:
    return float(sum(mx.square(array.astype(mx.float32)).sum().item() for array in arrays)) ** 0.5


def _constant(output: Any, _call: Callable[[], Any]) -> Any:
    return output


@contextmanager
def _intercepted(handlers: list[tuple[Any, Callable[[Callable[[], Any]], Any]]]) -> Iterator[None]:
    """Send each module's calls to its handler, which gets the real call as a function without arguments.

    The module's class is swapped, not the module, so its weights keep their names and other modules still reach them.
    """
    classes: list[Any] = [type(module) for module, _ in handlers]
    try:
        for (module, handler), original in zip(handlers, classes, strict=True):
            vars(module)["_handler"] = handler
            object.__setattr__(module, "__class__", _intercepting_class(original))
        yield
    finally:
        for (module, _), original in zip(handlers, classes, strict=True):
            object.__setattr__(module, "__class__", original)
            vars(module).pop("_handler", None)


@cache
def _intercepting_class(original: Any) -> type:
    def call(module: Any, *arguments: Any, **named: Any) -> Any:
        return module._handler(partial(original.__call__, module, *arguments, **named))

    return type(original.__name__, (original,), {"__call__": call})


@contextmanager
def _without_dropout(model: Any) -> Iterator[None]:
    """Put the model in training mode if it has trainable weights, but with dropout off. Restore everything after."""
    modes = [(module, module.training) for module in model.modules()]
    weights = model.trainable_parameters()
    try:
        model.train(bool(tree_flatten(weights)))
        for module, _ in modes:
            if isinstance(module, nn.Dropout):
                module.eval()
        yield
    finally:
        model.update(weights)
        for module, training in modes:
            module._set_training_mode(training)
