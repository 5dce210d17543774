"""What else the adapter changed: drift from the base model, forgetting of other data, and memorised training rows."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlx_dataprep.evaluation.exam import Losses, Measured
from mlx_dataprep.evaluation.held_out import lines_of
from mlx_dataprep.evaluation.results import Forgetting, Memorisation, SideEffects
from mlx_dataprep.evaluation.statistics import Values, mean_estimate
from mlx_dataprep.formats.native import Features, to_example
from mlx_dataprep.records import Example, Kind

BUILT_IN = "built-in, model-written prompts"
_LARGE_DRIFT = 2.0  # per token: the adapter gives what the base model would write a seventh of its probability
_MEMORISED_AUC, _MEMORISED_SHARE, _MEMORISED_GAP = 0.9, 0.5, 0.1


def built_in_rows(has_template: bool) -> list[Example]:
    """Everyday questions and their answers, which a language model wrote for this purpose."""
    rows = map(json.loads, lines_of(Path(__file__).with_name("general.jsonl")))
    if has_template:
        return [to_example(row, Kind.COMPLETION, Features()) for row in rows]
    return [to_example({"text": f"{row['prompt']}\n{row['completion']}"}, Kind.TEXT, Features()) for row in rows]


def side_effects_of(base: Measured, adapter: Measured, general: str, tolerance: float) -> SideEffects:
    """`general` names the source of the other data."""
    forgetting = None
    if "general" in base.others:
        forgetting = _forgetting(base.others["general"], adapter.others["general"], general, tolerance)
    return SideEffects(_drift(base, adapter), forgetting, _memorisation(base, adapter))


def side_effect_warnings(effects: SideEffects) -> Iterator[str]:
    if (lost := effects.forgetting) and (lost.rise.value or 0) > lost.tolerance and (lost.rise.low or 0) > 0:
        more = " Measure it on your own data with --general FILE." if lost.source == BUILT_IN else ""
        yield (
            f"Forgetting: on {lost.source} the loss rose by {lost.rise.value:.0%}, from {lost.base:.3f} to "
            f"{lost.adapter:.3f}. If that matters, lower --learning-rate or mix in general rows.{more}"
        )
    if effects.drift is not None and effects.drift > _LARGE_DRIFT:
        yield (
            f"Large drift: the KL divergence from the base model is {effects.drift:.2f} per held-out token. That "
            "suits a model for this task alone. For one that does others too, measure forgetting with --general FILE."
        )
    if (known := effects.memorisation) and known.auc >= _MEMORISED_AUC:
        gap = known.held_out_loss - known.training_loss
        if gap > max(_MEMORISED_GAP, _MEMORISED_SHARE * known.held_out_loss):
            yield (
                f"The training rows seem memorised: their loss is {known.training_loss:.3f}, against "
                f"{known.held_out_loss:.3f} on held-out rows, so the model may recite them. Train for fewer --epochs."
            )


def _drift(base: Measured, adapter: Measured) -> float | None:
    def exact(rounded: Values) -> Values:
        """Log-probabilities that sum to 1 again after being stored in 16 bits."""
        return rounded - np.log(np.exp(rounded).sum(-1, keepdims=True))

    if not all(np.isfinite(each).all() for each in (*base.distributions, *adapter.distributions)):
        return None
    divergences: list[float] = []
    for pair in zip(base.distributions, adapter.distributions, strict=True):
        before, after = (exact(each.astype(np.float64)) for each in pair)
        divergences += (np.exp(before) * (before - after)).sum(-1).tolist()
    return max(float(np.mean(divergences)), 0) if divergences else None


def _forgetting(base: Losses, adapter: Losses, source: str, tolerance: float) -> Forgetting | None:
    if not base.mean or adapter.mean is None:
        return None
    rise = mean_estimate((adapter.totals - base.totals) / base.mean, base.weights, np.arange(len(base.weights)))
    return Forgetting(source, base.mean, adapter.mean, rise, tolerance)


def _memorisation(base: Measured, adapter: Measured) -> Memorisation | None:
    """The ratio of the two models' losses allows for rows that are simply easy."""
    trained = adapter.others.get("trained")
    if trained is None or trained.mean is None or adapter.likelihood.mean is None:
        return None
    seen = trained.each / np.maximum(base.others["trained"].each, 1e-9)
    unseen = (adapter.likelihood.each / np.maximum(base.likelihood.each, 1e-9))[adapter.likelihood.weights > 0]
    auc = float((np.sign(unseen[None] - seen[:, None]).mean() + 1) / 2)
    return Memorisation(trained.mean, adapter.likelihood.mean, auc, len(seen)) if np.isfinite(auc) else None
