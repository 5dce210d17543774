"""An objective: from a batch to a loss and its figures. The loop, `eval` and the memory trace all go through it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.errors import UsageError
from mlx_dataprep.objectives.batch import Batch, Scores, make_batch
from mlx_dataprep.objectives.forward import from_log_probs, mean_loss, without_dropout
from mlx_dataprep.objectives.preferences import PREFERENCES, Answers
from mlx_dataprep.objectives.shapes import BatchShape
from mlx_dataprep.records import PAIRED, Kind
from mlx_dataprep.settings.options import Options

# Scalars that add up over batches and ranks. `tokens` counts the trained tokens, and `weight` is what the loss is a
# mean over. A preference objective adds sums over its rows, which `means` turns into what is reported.
Figures = dict[str, Any]

# The figures that only some rows have, each with the figure that counts those rows.
_COUNTED_BY = {"chosen_reward": "chosen", "chosen_log_prob": "chosen", "rejected_reward": "rejected"}


@dataclass(frozen=True)
class Objective:
    name: str = "sft"  # or a key of PREFERENCES, or "stock" for mlx-lm's own loss and mask
    beta: float = 0.0
    gamma: float = 0.0

    @property
    def is_preference(self) -> bool:
        return self.name in PREFERENCES

    @property
    def needs_reference(self) -> bool:
        return self.is_preference and PREFERENCES[self.name].needs_reference

    @property
    def is_labelled(self) -> bool:
        """Whether a row has one answer and a label. Its second sequence then has the answer of the row before it."""
        return self.is_preference and PREFERENCES[self.name].kind is Kind.KTO

    @property
    def sides(self) -> int:
        """The sequences that each row puts into a batch."""
        return 2 if self.is_preference else 1

    def loss(self, model: Any, batch: Batch) -> tuple[Any, Figures]:
        """The batch's loss and figures. `nn.value_and_grad` takes this method."""
        if self.is_preference:
            with without_dropout(model):  # its noise would count as a preference
                return from_log_probs(
                    model, batch, lambda sums: self._preference(sums, batch), trains_tail=not self.is_labelled
                )
        if self.name == "stock":
            from mlx_lm.tuner.trainer import default_loss

            loss, count = default_loss(model, batch.tokens, batch.trained)
        else:
            loss, count = mean_loss(model, batch)
        return loss, {"tokens": count, "weight": count if batch.mean_tokens is None else batch.mean_tokens}

    def dummy_batch(self, shape: BatchShape) -> Batch:
        """A batch of padding, for tracing a step."""
        batch = make_batch([], shape, self.sides)
        if self.name == "stock":
            return batch._replace(trained=mx.zeros((shape.rows, 2), mx.int32))
        if self.is_preference:
            reference = mx.zeros((shape.rows, 2)) if self.needs_reference else None
            return batch._replace(reference=reference, mean_rows=mx.array(1.0), mean_tokens=mx.array(1.0))
        return batch

    def row_figures(self, scores: Scores, reference: NDArray[np.float32] | None = None) -> dict[str, NDArray[Any]]:
        """Each row's `loss`, its `weight` in the mean, and its other figures, with all rows taken as one batch."""
        if not self.is_preference:
            counts = scores.counts[:, 0]
            return {"loss": -scores.log_probs[:, 0].astype(np.float64) / np.maximum(counts, 1), "weight": counts}
        answers = Answers(
            mx.array(scores.log_probs),
            mx.array(scores.counts),
            None if reference is None else mx.array(reference),
            mx.array(scores.good),
            max(float(scores.counts[:, 0].mean()), 1),
            mx.mean,
            self.beta,
            self.gamma,
        )
        figures = {name: np.array(values, np.float64) for name, values in self._each_row(answers).items()}
        return figures | {"weight": np.ones(len(scores.good), np.int64)}

    def _preference(self, sums: Any, batch: Batch) -> tuple[Any, Figures]:
        counts = batch.trained[:, 1:].sum(axis=1).reshape(2, -1).T
        is_row = counts.sum(axis=1) > 0

        def mean(values: Any) -> Any:
            total = mx.distributed.all_sum(mx.where(is_row, values, 0).sum())
            return total / (batch.mean_rows * mx.distributed.init().size())

        per_row = batch.mean_tokens / batch.mean_rows
        answers = Answers(
            sums.reshape(2, -1).T, counts, batch.reference, batch.good, per_row, mean, self.beta, self.gamma
        )
        figures = {name: mx.where(is_row, values, 0).sum() for name, values in self._each_row(answers).items()}
        tokens = counts[:, 0].sum() if self.is_labelled else counts.sum()
        return figures.pop("loss") / batch.mean_rows, figures | {"tokens": tokens, "weight": batch.mean_rows}

    def _each_row(self, answers: Answers) -> Figures:
        losses, rewards = PREFERENCES[self.name].formula(answers)
        first, second = rewards[:, 0], rewards[:, 1]
        chosen = answers.good if self.is_labelled else mx.ones(first.shape, mx.bool_)
        rejected = ~chosen if self.is_labelled else chosen
        margin = mx.where(chosen, first - second, second - first)
        return {
            "loss": losses,
            "chosen": chosen.astype(mx.float32),
            "rejected": rejected.astype(mx.float32),
            "chosen_reward": first * chosen,
            "rejected_reward": (first if self.is_labelled else second) * rejected,
            "reward_margin": margin,
            "reward_accuracy": (mx.sign(margin) + 1) / 2,  # a tie is half right
            "chosen_log_prob": answers.per_token[:, 0] * chosen,
        }


def means(figures: Mapping[str, Any]) -> dict[str, float]:
    """Turn added-up figures into their means over the rows. A figure that no row had is left out."""
    totals = {name: float(value) for name, value in figures.items()}
    counts = {"tokens", "weight", *_COUNTED_BY.values()}
    divisors = {name: totals[_COUNTED_BY.get(name, "weight")] for name in totals if name not in counts}
    return {name: totals[name] / divisor for name, divisor in divisors.items() if divisor}


def choose_objective(options: Options, kind: Kind) -> Objective:
    """The objective that the options name, or else the one that suits rows of this kind."""
    suited = [name for name, preference in PREFERENCES.items() if preference.kind is kind]
    name = options.objective or next(iter(suited), "sft")
    if name == "sft":
        return Objective("sft" if options.train_on or kind in PAIRED else "stock")
    preference = PREFERENCES[name]
    if name not in suited:
        needs = "prompt, completion and label" if preference.kind is Kind.KTO else "prompt, chosen and rejected"
        raise UsageError(
            f"--objective {name} needs rows with {needs}, and these are {kind.label} rows. "
            f"Use --objective {next(iter(suited), 'sft')}, or leave it out."
        )
    gamma = options.gamma if options.gamma is not None and preference.gamma is not None else preference.gamma
    return Objective(name, options.beta or preference.beta, gamma or 0.0)
