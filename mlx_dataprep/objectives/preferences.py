"""The preference objectives. Each is one function, from the rows' log-probabilities to their losses and rewards.

A cached check reads this table and must not wait for MLX, so the formulas import it themselves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from mlx_dataprep.records import Kind


class Answers(NamedTuple):
    """What a formula reads. Arrays have a line for each row, and a column for each of its two sequences.

    A pair's are its chosen and its rejected answer. A KTO row's are its own answer, and that of the row before it.
    """

    log_probs: Any  # summed over the trained tokens
    counts: Any  # of those tokens
    reference: Any  # the reference model's `log_probs`, for a formula that has one
    good: Any  # one label for each KTO row
    tokens_per_row: Any  # the mean count of the first sequences, over the whole batch
    mean: Callable[[Any], Any]  # the mean of a value for each row, over the whole batch on all ranks

    @property
    def per_token(self) -> Any:
        import mlx.core as mx

        return self.log_probs / mx.maximum(self.counts, 1)


class Preference(NamedTuple):
    formula: Callable[[Answers, "Preference"], tuple[Any, Any]]  # to each row's loss, and each sequence's reward
    kind: Kind  # the rows that it trains on
    beta: float = 0.1
    gamma: float = 0.0  # the margin, for a formula that has one
    needs_reference: bool = False

    @property
    def is_labelled(self) -> bool:
        return self.kind is Kind.KTO


def dpo(answers: Answers, given: Preference) -> tuple[Any, Any]:
    rewards = given.beta * (answers.log_probs - answers.reference)
    return _logistic_loss(rewards[:, 0] - rewards[:, 1]), rewards


def orpo(answers: Answers, given: Preference) -> tuple[Any, Any]:
    import mlx.core as mx

    # An answer that is certain has infinite odds.
    log_odds = answers.per_token - mx.log(-mx.expm1(mx.minimum(answers.per_token, -1e-7)))
    likelihood = -answers.log_probs[:, 0] / answers.tokens_per_row
    odds_ratio = _logistic_loss(log_odds[:, 0] - log_odds[:, 1])
    return likelihood + given.beta * odds_ratio, given.beta * answers.per_token


def simpo(answers: Answers, given: Preference) -> tuple[Any, Any]:
    rewards = given.beta * answers.per_token
    return _logistic_loss(rewards[:, 0] - rewards[:, 1] - given.gamma), rewards


def kto(answers: Answers, given: Preference) -> tuple[Any, Any]:
    """A row's reward is measured against z, which answers to other prompts get on average."""
    import mlx.core as mx

    rewards = given.beta * (answers.log_probs - answers.reference)
    z = mx.maximum(answers.mean(mx.stop_gradient(rewards[:, 1])), 0)
    gain = rewards[:, 0] - mx.stop_gradient(z)
    return mx.sigmoid(mx.where(answers.good, -gain, gain)), mx.stack([rewards[:, 0], mx.full(gain.shape, z)], axis=1)


def _logistic_loss(margin: Any) -> Any:
    import mlx.core as mx

    return mx.logaddexp(0, -margin)


# The first one for a kind of row is its default.
PREFERENCES = {
    "dpo": Preference(dpo, Kind.PREFERENCE, needs_reference=True),
    "orpo": Preference(orpo, Kind.PREFERENCE),
    "simpo": Preference(simpo, Kind.PREFERENCE, beta=2.0, gamma=0.5),
    "kto": Preference(kto, Kind.KTO, needs_reference=True),
}
