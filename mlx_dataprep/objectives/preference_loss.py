"""Applies a preference formula: to a batch inside the gradient, or to the scores of a whole split."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.objectives.batch import Batch, RowScores
from mlx_dataprep.objectives.forward import from_log_probs
from mlx_dataprep.objectives.modes import without_dropout
from mlx_dataprep.objectives.preferences import Answers, Preference


def batch_loss(preference: Preference, model: Any, batch: Batch) -> tuple[Any, dict[str, Any]]:
    counts = batch.trained[:, 1:].sum(axis=1).reshape(2, -1).T
    is_row = counts.sum(axis=1) > 0

    def total(values: Any) -> Any:
        return mx.where(is_row, values, 0).sum()

    def mean(values: Any) -> Any:
        return mx.distributed.all_sum(total(values)) / (batch.mean_rows * mx.distributed.init().size())

    def formula(log_probs: Any) -> tuple[Any, dict[str, Any]]:
        tokens_per_row = batch.mean_tokens / batch.mean_rows
        answers = Answers(log_probs.reshape(2, -1).T, counts, batch.reference, batch.good, tokens_per_row, mean)
        figures = {name: total(values) for name, values in _each_row(preference, answers).items()}
        return figures.pop("loss") / batch.mean_rows, figures

    with without_dropout(model, training=model.training):  # its noise would count as a preference
        loss, figures = from_log_probs(model, batch, formula, trains_tail=not preference.is_labelled)
    tokens = counts[:, 0].sum() if preference.is_labelled else counts.sum()
    return loss, figures | {"tokens": tokens, "weight": batch.mean_rows}


def row_figures(preference: Preference, scores: RowScores, reference: Any) -> dict[str, NDArray[Any]]:
    log_probs, counts, good = map(mx.array, scores)
    tokens_per_row = max(float(scores.counts[:, 0].mean()), 1)
    reference = None if reference is None else mx.array(reference)
    figures = _each_row(preference, Answers(log_probs, counts, reference, good, tokens_per_row, mx.mean))
    weights = np.ones(len(scores.good), np.int64)
    return {name: np.array(values, np.float64) for name, values in figures.items()} | {"weight": weights}


def _each_row(preference: Preference, answers: Answers) -> dict[str, Any]:
    """A labelled row counts as chosen or as rejected, and its margin is its distance from z in the right direction."""
    losses, rewards = preference.formula(answers, preference)
    first, second = rewards[:, 0], rewards[:, 1]
    chosen = answers.good if preference.is_labelled else mx.ones(first.shape, mx.bool_)
    rejected = ~chosen if preference.is_labelled else chosen
    margin = mx.where(chosen, first - second, second - first)
    return {
        "loss": losses,
        "chosen": chosen.astype(mx.float32),
        "rejected": rejected.astype(mx.float32),
        "chosen_reward": first * chosen,
        "rejected_reward": (first if preference.is_labelled else second) * rejected,
        "reward_margin": margin,
        "reward_accuracy": (mx.sign(margin) + 1) / 2,  # a tie is half right
        "chosen_log_prob": answers.per_token[:, 0] * chosen,
    }
