"""The tokens that every model is measured on, and what it gives on them."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.evaluation.held_out import HeldOut, sequences_of, spread
from mlx_dataprep.evaluation.statistics import Values
from mlx_dataprep.frozen.sequences import MaskedSequence, Sequences
from mlx_dataprep.model.engine import Engine, RenderError
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.records import Example, Kind
from mlx_dataprep.rules.row_settings import RowSettings

_PROBED_ROWS, _PROBED_TOKENS = 32, 12  # a whole distribution is kept for each, which takes up to half a megabyte


class Losses(NamedTuple):
    """Each row's loss, summed over what it is a mean of: its trained tokens, or itself for a preference."""

    totals: Values
    weights: Values

    @property
    def mean(self) -> float | None:
        """None if it is NaN or infinite."""
        total, weight = float(self.totals.sum()), float(self.weights.sum())
        return total / weight if weight and np.isfinite(total) else None

    @property
    def each(self) -> Values:
        """NaN for a row without a trained token."""
        return self.totals / np.where(self.weights > 0, self.weights, np.nan)


@dataclass(frozen=True)
class Exam:
    objective: Objective
    rows: Sequences
    settings: RowSettings
    answer_tokens: list[NDArray[np.bool_]] | None  # which tokens are answers, where the loss also covers prompts
    probes: list[MaskedSequence]  # the whole distribution is kept at their trained tokens
    others: dict[str, list[MaskedSequence]] = field(default_factory=dict)  # "trained" and "general" rows

    @classmethod
    def of(cls, held_out: HeldOut, engine: Engine, objective: Objective, *, stored: bool) -> "Exam":
        rows, settings = held_out.sequences(engine, stored=stored), held_out.settings
        trains_prompts = settings.train_on == "all" or not (settings.train_on or settings.mask_prompt)
        answer_tokens = None
        if trains_prompts and held_out.kind in (Kind.CHAT, Kind.COMPLETION):
            masked = replace(held_out, settings=replace(settings, train_on="assistant")).sequences(engine, stored=False)
            answer_tokens = [each.trained for (each,) in masked]
        probes = [_thinned(rows[row][0]) for row in spread(len(rows), _PROBED_ROWS)]
        return cls(objective, rows, settings, answer_tokens, [each for each in probes if each.trained.any()])

    def is_padded(self, row: MaskedSequence) -> bool:
        """Whether mlx-lm's own loss also counts a padding token after this row."""
        return self.objective.name == "stock" and len(row.ids) < self.settings.limit


@dataclass(frozen=True)
class Measured:
    """What one model gave on an exam."""

    loss: Losses  # the objective's
    likelihood: Losses  # per token of each row's first sequence; for supervised rows the same as `loss`
    padding: Losses | None = None
    answer_loss: Losses | None = None
    reward_accuracy: Values | None = None
    log_probs: Any = None  # each side's, for the objective of a model that has this one as its reference
    distributions: list[NDArray[np.float16]] = field(default_factory=list)  # by probe: (tokens, vocabulary)
    others: dict[str, Losses] = field(default_factory=dict)


def first_sequences(examples: Iterable[Example], engine: Engine, settings: RowSettings) -> list[MaskedSequence]:
    """The tokens of rows that no frozen copy holds so. A row that the template refuses is skipped."""
    found = []
    for example in examples:
        with suppress(RenderError):
            ids, trained, _ = sequences_of(example, engine, settings)[0]
            found.append(MaskedSequence(ids[: settings.limit], trained[: settings.limit]))
    return [each for each in found if each.trained[1:].any()]


def _thinned(row: MaskedSequence) -> MaskedSequence:
    """The row with only a few of its trained tokens marked."""
    places, trained = np.flatnonzero(row.trained[1:]) + 1, np.zeros(len(row.ids), bool)
    trained[places[spread(len(places), _PROBED_TOKENS)]] = True
    return MaskedSequence(row.ids, trained)
