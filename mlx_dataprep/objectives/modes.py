"""Puts a model's modules into training or evaluation mode for a while, and each one back after."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import mlx.nn as nn

Modes = list[tuple[Any, bool]]  # modules, each with whether it is in training mode


def modes_of(model: Any) -> Modes:
    return [(module, module.training) for module in model.modules()]


@contextmanager
def in_modes(modes: Modes) -> Iterator[None]:
    before = [(module, module.training) for module, _ in modes]
    try:
        _set(modes)
        yield
    finally:
        _set(before)


def without_dropout(model: Any, *, training: bool) -> AbstractContextManager[None]:
    """Dropout is off, and every other module is in the mode that is asked for."""
    return in_modes([(module, training and not isinstance(module, nn.Dropout)) for module in model.modules()])


def _set(modes: Modes) -> None:
    for module, training in modes:
        module._set_training_mode(training)
