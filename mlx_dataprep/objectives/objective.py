"""An objective: from a batch to a loss and its figures. The loop, `eval` and the memory trace all go through it.

MLX is imported only by the methods that compute, so that a cached check can name an objective without it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.errors import UsageError
from mlx_dataprep.objectives.preferences import PREFERENCES, Preference
from mlx_dataprep.objectives.shapes import BatchShape
from mlx_dataprep.records import PAIRED, Kind
from mlx_dataprep.settings.options import Options

if TYPE_CHECKING:
    from mlx_dataprep.objectives.batch import Batch, RowScores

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
    def is_exact(self) -> bool:
        """Whether it reads the frozen token ids and masks, which every cheaper step needs."""
        return self.name != "stock"

    @property
    def is_preference(self) -> bool:
        return self.name in PREFERENCES

    @property
    def needs_reference(self) -> bool:
        return self.is_preference and PREFERENCES[self.name].needs_reference

    @property
    def is_labelled(self) -> bool:
        """Whether a row has one answer and a label. Its second sequence then has the answer of the row before it."""
        return self.is_preference and PREFERENCES[self.name].is_labelled

    @property
    def sides(self) -> int:
        """The sequences that each row puts into a batch."""
        return 2 if self.is_preference else 1

    def loss(self, model: Any, batch: "Batch") -> tuple[Any, Figures]:
        """The batch's loss and figures. `nn.value_and_grad` takes this method."""
        from mlx_lm.tuner.trainer import default_loss

        from mlx_dataprep.objectives.forward import mean_loss
        from mlx_dataprep.objectives.preference_loss import batch_loss

        if self.is_preference:
            return batch_loss(self._preference, model, batch)
        loss, count = mean_loss(model, batch) if self.is_exact else default_loss(model, batch.tokens, batch.trained)
        return loss, {"tokens": count, "weight": count if batch.mean_tokens is None else batch.mean_tokens}

    def dummy_batch(self, shape: BatchShape) -> "Batch":
        """A batch of padding, for tracing a step."""
        import mlx.core as mx

        from mlx_dataprep.objectives.batch import make_batch

        batch = make_batch([], shape, self.sides)
        if not self.is_exact:
            return batch._replace(trained=mx.zeros((shape.rows, 2), mx.int32))
        if self.is_preference:
            reference = mx.zeros((shape.rows, 2)) if self.needs_reference else None
            return batch._replace(reference=reference, mean_rows=mx.array(1.0), mean_tokens=mx.array(1.0))
        return batch

    def row_figures(self, scores: "RowScores", reference: NDArray[np.float32] | None = None) -> dict[str, NDArray[Any]]:
        """Each row's `loss`, its `weight` in the mean, and its other figures, with all rows taken as one batch."""
        from mlx_dataprep.objectives.preference_loss import row_figures

        if not self.is_preference:
            counts = scores.counts[:, 0]
            return {"loss": -scores.log_probs[:, 0].astype(np.float64) / np.maximum(counts, 1), "weight": counts}
        return row_figures(self._preference, scores, reference)

    @property
    def _preference(self) -> Preference:
        return PREFERENCES[self.name]._replace(beta=self.beta, gamma=self.gamma)


def means(figures: Mapping[str, Any]) -> dict[str, float]:
    """Turn added-up figures into their means over the rows. A figure that no row had is left out."""
    totals = {name: float(value) for name, value in figures.items()}
    counts = {"tokens", "weight", *_COUNTED_BY.values()}
    divisors = {name: totals[_COUNTED_BY.get(name, "weight")] for name in totals if name not in counts}
    return {name: totals[name] / divisor for name, divisor in divisors.items() if divisor}


def choose_objective(options: Options, kind: Kind) -> Objective:
    """The objective that the options name, or else the one that suits rows of this kind."""
    suited = [name for name, preference in PREFERENCES.items() if preference.kind is kind]
    default = suited[0] if suited else "sft"
    name = options.objective or default
    if name == "sft":
        return Objective("sft" if options.train_on or kind in PAIRED else "stock")
    preference = PREFERENCES[name]
    if name not in suited:
        needs = "prompt, completion and label" if preference.is_labelled else "prompt, chosen and rejected"
        raise UsageError(
            f"--objective {name} needs rows with {needs}, and these are {kind.label} rows. "
            f"Use --objective {default}, or leave it out."
        )
    gamma = options.gamma if options.gamma is not None and preference.gamma else preference.gamma
    return Objective(name, options.beta or preference.beta, gamma)
