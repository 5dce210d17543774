"""From a batch to the model's losses on its trained tokens, by whichever cheaper steps the batch is laid out for."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_dataprep.objectives.batch import Batch
from mlx_dataprep.objectives.head import Head
from mlx_dataprep.objectives.lean_loss import LeanLosses, cross_entropy
from mlx_dataprep.objectives.sharing import run_batch


def mean_loss(model: Any, batch: Batch) -> tuple[Any, Any]:
    """The mean loss over the trained tokens, and their number. With none, the loss is 0, not NaN."""
    lean = batch.positions is not None
    count = (batch.positions >= 0).sum() if lean else batch.trained[:, 1:].sum()
    divisor = mx.maximum(count, 1) if batch.mean_tokens is None else batch.mean_tokens
    return _lean(model, batch).mean(divisor) if lean else _full(model, batch).sum() / divisor, count


def from_log_probs(
    model: Any, batch: Batch, formula: Callable[[Any], tuple[Any, Any]], *, trains_tail: bool = True
) -> tuple[Any, Any]:
    """Apply a formula from each line's log-probability, summed in float32, to a loss and its figures."""
    if batch.positions is None:
        return formula(-_full(model, batch, precise=True, trains_tail=trains_tail).sum(axis=1))
    # A mask, where a scatter would add in an order that differs from run to run on a GPU.
    in_line = batch.lines == mx.arange(len(batch.tokens))[:, None]
    losses = _lean(model, batch, precise=True, trains_tail=trains_tail)
    return losses.reduced(lambda each: formula(-mx.where(in_line, each, 0).sum(axis=1)))


def log_probs(model: Any, batch: Batch) -> Any:
    """Each line's log-probability, from a model that is not in training mode."""
    return from_log_probs(model, batch, lambda sums: (sums, None))[0]


def logits_at(model: Any, tokens: Any, positions: Any, *, lean: bool = True) -> Any:
    """The logits that predict `tokens[:, 1:]` at these flat positions. `lean` computes no others."""
    if not lean:
        return model(tokens[:, :-1]).flatten(0, 1)[positions]
    head = Head(model)
    return head.logits(head.hidden_states(tokens[:, :-1]).flatten(0, 1)[positions])


def token_losses(model: Any, tokens: Any, positions: Any, *, lean: bool = True) -> Any:
    """The float32 loss at these flat positions of `tokens[:, 1:]`, from a model that is not in training mode."""
    if lean:
        return _lean(model, Batch(tokens, None, positions, index=positions)).each()
    return _full(model, Batch(tokens, mx.ones(tokens.shape, mx.bool_))).reshape(-1)[positions]


def _full(model: Any, batch: Batch, *, precise: bool = False, trains_tail: bool = True) -> Any:
    """The float32 loss at each position of `tokens[:, 1:]`, and 0 where it is not trained."""

    def run(tokens: Any, named: dict[str, Any]) -> Any:
        return cross_entropy(model(tokens[:, :-1], **named), tokens[:, 1:], precise=precise)

    trained = batch.trained[:, 1:]
    losses = run_batch(model, batch, run, trains_tail=trains_tail)
    losses = losses if batch.index is None else losses[batch.index]
    return (losses.reshape(trained.shape) * trained).astype(mx.float32)


def _lean(model: Any, batch: Batch, *, precise: bool = False, trains_tail: bool = True) -> LeanLosses:
    head = Head(model)

    def run(tokens: Any, named: dict[str, Any]) -> Any:
        return head.hidden_states(tokens[:, :-1], **named)

    hidden = run_batch(model, batch, run, trains_tail=trains_tail)[batch.index]
    return LeanLosses(head, hidden, batch.tokens[:, 1:].reshape(-1)[batch.positions], batch.positions >= 0, precise)
