"""Runs a model's head apart from its layers, with no code for any one family.

The model runs once, and MLX's laziness means that its logits are never computed. The output of its backbone is kept.
For logits the model is called again, with the backbone made to return just the hidden states that are wanted. So
whatever follows the backbone (tied weights, scaling, a soft cap) is the model's own code.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from mlx.utils import tree_flatten


class NoSeparateHead(Exception):
    """The model has no module whose output is the hidden states that its head reads."""


class Head:
    """The part of a model that follows its backbone. Call `hidden_states` first, and then `logits`."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def hidden_states(self, inputs: Any, **named: Any) -> Any:
        """Call the model, and return what its head would read."""
        modules, layers = dict(self.model.named_modules()), _layer_names(self.model)
        watched = {name: modules[name] for name in [*outside_layers(self.model, modules), *layers] if name}
        outputs: dict[str, Any] = {}

        def record(name: str, call: Callable[[], Any]) -> Any:
            output = call()
            outputs.pop(name, None)  # keep the order in which the calls end
            outputs[name] = output
            return output

        with _intercepted([(module, partial(record, name)) for name, module in watched.items()]):
            logits = self.model(inputs, **named)
        backbone = _find_backbone(outputs, layers, logits.shape)
        self._inputs, self._backbone = inputs, watched[backbone]
        self._layer_outputs = [(watched[name], outputs[name]) for name in layers if name in outputs]
        return outputs[backbone]

    def logits(self, hidden: Any) -> Any:
        """The logits for a flat list of hidden states."""
        # The layers are reached only if the "backbone" is the final norm. They must not draw dropout masks again.
        fixed = [*self._layer_outputs, (self._backbone, hidden[None])]
        with _intercepted([(module, partial(_constant, output)) for module, output in fixed]):
            return self.model(self._inputs)[0]

    def trainable_weights(self) -> dict[str, Any]:
        """The trainable weights that the head may read. A tied embedding is among them."""
        weights = dict(tree_flatten(self.model.trainable_parameters()))
        return {name: weights[name] for name in outside_layers(self.model, weights)}


def outside_layers(model: Any, names: Iterable[str]) -> list[str]:
    """Those names of modules or weights that belong to none of the model's layers."""
    prefixes = tuple(f"{name}." for name in _layer_names(model))
    return [name for name in names if not f"{name}.".startswith(prefixes)]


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
