"""Ranks several runs that were measured on the same rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, get_args

import numpy as np

from mlx_dataprep.evaluation.exam import Losses
from mlx_dataprep.evaluation.results import Evaluation, Lead, Verdict
from mlx_dataprep.evaluation.statistics import Groups, Values, is_clearly_positive, mean_estimate


class RankedRun(NamedTuple):
    result: Evaluation
    loss: Losses
    metric: str | None  # one that says whether answers are right, and so counts before the loss
    scores: Values  # on that metric, for each row; NaN where there is none


def rank(runs: Sequence[RankedRun], groups: Groups) -> Evaluation:
    """The best run's result, with all the runs as `candidates`. A verdict counts first, then the task, then the loss.

    Losses are compared as sums over the same text, since another tokenizer cuts it into more or fewer tokens.
    """
    shared = np.asarray(~np.isnan([run.scores for run in runs]).any(axis=0))

    def order(run: RankedRun) -> tuple[float, ...]:
        score = float(run.scores[shared].mean()) if shared.any() else 0
        loss = np.inf if run.loss.mean is None else float(run.loss.totals.sum())
        return get_args(Verdict).index(run.result.verdict), -round(score, 12), loss

    best, second, *_ = sorted(runs, key=order)
    ahead = np.where(shared, best.scores - second.scores, np.nan)
    if best.metric and np.nansum(ahead):
        name, weights = best.metric, shared.astype(np.float64)
    else:
        name, ahead, weights = "loss", second.loss.totals - best.loss.totals, best.loss.weights
    within_chance = not is_clearly_positive(np.where(np.isfinite(ahead), ahead, np.nan), groups)
    lead = Lead(second.result.adapter_path, name, mean_estimate(ahead, weights, groups), within_chance)
    return replace(best.result, candidates=[run.result for run in runs], lead=lead)
