"""Measures how closely a shipped model's log-probabilities follow the adapter's.

Four models are read on the same tokens: the base and the adapter in MLX, the shipped model, and a control, which is the
same export without the adapter. The control shows how much of a gap is only the export's rounding.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.shipping.readings import LogProbs, ProofRow

Floats = NDArray[np.float64]

_COMPARED = 5  # of each model's likeliest tokens
_LOWEST = -30.0  # log-probabilities below this are all "never"


@dataclass(frozen=True)
class Agreement:
    """Distances are root mean squares of differences in log-probability."""

    positions: int
    gap: float  # from the shipped model to the adapter
    effect: float  # from the adapter to the base
    rounding: float  # from the control to the base
    change: float  # from the shipped model to the control
    kept: float  # the share of the adapter's effect that the export shows against its control
    kept_error: float  # that share's standard error
    losses: dict[str, float]  # on the answers' tokens: of the base, the adapter and the shipped model

    @classmethod
    def of(
        cls, rows: list[ProofRow], base: LogProbs, adapter: LogProbs, control: LogProbs, shipped: LogProbs
    ) -> "Agreement":
        whole = np.array([position.is_whole for row in rows for position in row.positions])
        before, after, plain, tuned = _aligned(whole, base, adapter, control, shipped)
        effect, shown = after - before, tuned - plain
        weight = max(float(np.square(effect).sum()), 1e-30)
        kept = float((effect * shown).sum()) / weight
        # The tokens of one position err together, so each position counts as one observation.
        kept_error = float(np.linalg.norm((effect * (shown - kept * effect)).sum(axis=1))) / weight
        named = {"base": base, "adapter": adapter, "shipped": shipped}
        return cls(
            positions=len(whole),
            gap=_distance(whole, adapter, shipped),
            effect=_distance(whole, base, adapter),
            rounding=_distance(whole, base, control),
            change=_distance(whole, control, shipped),
            kept=kept,
            kept_error=kept_error,
            losses={name: -float(_answers(whole, each).sum()) / max(whole.sum(), 1) for name, each in named.items()},
        )

    @property
    def has_effect(self) -> bool:
        """Whether the adapter changes enough for `kept` to mean anything."""
        return self.effect >= 1e-3

    @property
    def gain(self) -> float:
        """The adapter's fall in loss. A preference run need have none."""
        return max(self.losses["base"] - self.losses["adapter"], 0.0)

    @property
    def loss_added(self) -> float:
        return self.losses["shipped"] - self.losses["adapter"]


def _distance(whole: NDArray[np.bool_], first: LogProbs, second: LogProbs) -> float:
    one, other = _aligned(whole, first, second)
    return float(np.sqrt(np.square(one - other).mean()))


def _aligned(whole: NDArray[np.bool_], *readings: LogProbs) -> list[Floats]:
    """Each reading's log-probabilities of the answer's token, and of the tokens that the first two find likeliest.

    A runtime lists only so many tokens. So all values are raised to the least that every reading lists.
    """
    tokens = np.hstack([each.ids[:, :_COMPARED] for each in readings[:2]])
    floor = np.max([each.logprobs[:, -1:] for each in readings], axis=0).clip(_LOWEST)
    tables = []
    for each in readings:
        listed = np.where(tokens[:, :, None] == each.ids[:, None, :], each.logprobs[:, None, :], -np.inf).max(axis=2)
        tables.append(np.column_stack([np.maximum(listed, floor), _answers(whole, each)]))
    return tables


def _answers(whole: NDArray[np.bool_], reading: LogProbs) -> Floats:
    return np.where(whole, reading.answer.clip(_LOWEST), 0.0)
