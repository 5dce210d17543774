"""Compares each cheaper step with the plain one on a few tokens, on the device that is about to run it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_dataprep.errors import first_line
from mlx_dataprep.objectives.batch import Batch, make_batch
from mlx_dataprep.objectives.caches import NoSharing
from mlx_dataprep.objectives.forward import from_log_probs, mean_loss
from mlx_dataprep.objectives.head import NoSeparateHead, outside_layers
from mlx_dataprep.objectives.modes import without_dropout
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.sequences import MaskedSequence
from mlx_dataprep.objectives.shapes import BatchShape, CheaperSteps

_DROPOUT = "with dropout, each row draws its own mask"
_Result = tuple[float, dict[str, Any]]  # a loss and its gradients


def refusals(model: Any, objective: Objective, wanted: CheaperSteps) -> dict[str, str]:
    """Name the wanted steps that cannot be used, each with its reason. Those that remain were compared together.

    Gradients are compared too if the model has trainable weights. The model and the random state are left unchanged.
    """
    plain = cache(partial(_measure, model, objective))
    return _first_faults(
        model, objective, wanted, lambda cheap, full: _difference(model, _measure(model, objective, cheap), plain(full))
    )


def unsupported(model: Any, objective: Objective, wanted: CheaperSteps) -> dict[str, str]:
    """The refusals that show without computing anything, as on a model that has no weights."""

    def trace(shape: BatchShape, _plain: BatchShape) -> None:
        _loss(model, _probe(shape, objective.sides), objective)

    return _first_faults(model, objective, wanted, trace)


def _first_faults(
    model: Any, objective: Objective, wanted: CheaperSteps, attempt: Callable[[BatchShape, BatchShape], str | None]
) -> dict[str, str]:
    """Add the wanted steps one at a time, and leave out each one with which `attempt` finds a fault."""
    # Each call of the model gets over 8 tokens, since Metal has another attention kernel for fewer.
    shape = plain = BatchShape(2, 22 if wanted.shared_start or wanted.shared_prompt else 7)
    changes = {"lean": {"positions": 2 * objective.sides * plain.width}, "shared_start": {"start": 9}}
    changes |= {"shared_prompt": {"tail": 11}} if objective.is_preference else {}
    faults = {}
    for name in filter(partial(getattr, wanted), changes):
        try:
            with _as_in_a_run(model):
                if name == "shared_start" and not objective.is_preference and _has_dropout(model):
                    raise NoSharing(_DROPOUT)
                fault = attempt(shape._replace(**changes[name]), plain)
        except (NoSeparateHead, NoSharing) as error:
            fault = str(error)
        except Exception as error:  # a model's own code may raise anything
            fault = f"it fails on this model ({first_line(error, 120)})"
        if fault:
            faults[name] = fault
        else:
            shape = shape._replace(**changes[name])
    return faults


def _probe(shape: BatchShape, sides: int) -> Batch:
    """Rows that share 10 tokens if they are long enough, and whose two sequences fork at different places."""
    places, rows = np.arange(shape.width), []
    for row in range(shape.rows):
        sequences = []
        for side in range(sides):
            ids = 5 + 3 * places + (row + 1) * (places >= 10 * (shape.width > 10)) + 7 * side * (places >= 11 + 2 * row)
            length = shape.width - row
            sequences.append(MaskedSequence(ids[:length], ((places + row) % 3 > 0)[:length]))
        rows.append(sequences)
    return make_batch(rows, shape, sides)


def _loss(model: Any, batch: Batch, objective: Objective) -> Any:
    if not objective.is_preference:
        return mean_loss(model, batch)[0]
    # Every formula starts from the lines' log-probabilities. Unequal weights show it if lines are mixed up.
    weights = mx.arange(1, len(batch.tokens) + 1) / batch.trained.size
    return from_log_probs(model, batch, lambda sums: (-(sums * weights).sum(), {}))[0]


def _measure(model: Any, objective: Objective, shape: BatchShape) -> _Result:
    # The model and the batch are arguments, as in mlx-lm's step. Were they captured, MLX 0.32 would trace shapeless
    # functions such as gelu_approx inside the gradient, and those would then return wrong shapes for good.
    arguments, weights = (model, _probe(shape, objective.sides), objective), model.trainable_parameters()
    value, gradients = nn.value_and_grad(model, _loss)(*arguments) if model.training else (_loss(*arguments), {})
    model.update(weights)
    mx.eval(value, gradients)
    return value.item(), dict(tree_flatten(gradients))


def _difference(model: Any, cheaper: _Result, plain: _Result) -> str | None:
    (loss, gradients), (plain_loss, plain_gradients) = cheaper, plain
    dtypes = {array.dtype for _, array in tree_flatten(model.parameters())}
    # 16-bit results depend on the kernel, which MLX chooses by the number of rows.
    loss_tolerance, gradient_tolerance = (0.02, 0.1) if dtypes & {mx.float16, mx.bfloat16} else (1e-3, 0.01)
    if not abs(loss - plain_loss) <= loss_tolerance * max(abs(plain_loss), 1):
        return f"it gives a loss of {loss:.4g} where the full loss is {plain_loss:.4g}"
    outside = set(outside_layers(model, plain_gradients))
    for names in (outside, plain_gradients.keys() - outside):  # apart, so that a tuned head's error is not drowned
        error = _norm(gradients[name] - plain_gradients[name] for name in names)
        if not error <= gradient_tolerance * _norm(plain_gradients[name] for name in names):
            return "its gradients differ from those of the full loss"
    return None


def _norm(arrays: Iterable[Any]) -> float:
    return float(sum(mx.square(array.astype(mx.float32)).sum().item() for array in arrays)) ** 0.5


def _has_dropout(model: Any) -> bool:
    """Whether training drops anything. A module keeps only the share that it lets through."""
    return model.training and any(isinstance(module, nn.Dropout) and module._p_1 < 1 for module in model.modules())


@contextmanager
def _as_in_a_run(model: Any) -> Iterator[None]:
    """Put the model in training mode if it has trainable weights, but with dropout off. Restore everything after."""
    weights = model.trainable_parameters()
    try:
        with without_dropout(model, training=bool(tree_flatten(weights))):
            yield
    finally:
        model.update(weights)
