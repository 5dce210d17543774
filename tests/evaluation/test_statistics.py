"""The intervals, and how often a verdict passes what has no true gain."""

import numpy as np
import pytest
from evaluating import sheet

from mlx_dataprep.evaluation import verdict
from mlx_dataprep.evaluation.exam import Losses
from mlx_dataprep.evaluation.statistics import is_clearly_positive, mean_estimate, share_estimate

# Each row's fall in loss per token. All have a mean of zero; the skewed one improves most rows, and ruins a few.
NOISE = {
    "normal": lambda random, rows: random.normal(0, 0.5, rows),
    "heavy tails": lambda random, rows: 0.3 * random.standard_t(3, rows),
    "skewed": lambda random, rows: 0.5 - random.gamma(2, 0.25, rows),
}


def judged(falls, tokens, groups=None):
    base = Losses(2.0 * tokens, 1.0 * tokens)
    adapter = Losses(base.totals - falls * tokens, base.weights)
    gain = verdict.gain_of(base, adapter, np.arange(len(falls)) if groups is None else groups)
    return *verdict.decide(verdict.loss_objections(base.mean, adapter.mean, gain)), gain


def pass_rate(noise, rows, trials, gain=0.0):
    random = np.random.default_rng(rows)
    verdicts = [judged(gain + NOISE[noise](random, rows), random.integers(5, 200, rows))[0] for _ in range(trials)]
    return verdicts.count("better") / trials


@pytest.mark.parametrize("noise", NOISE)
@pytest.mark.parametrize(("rows", "trials"), [(10, 400), (30, 300), pytest.param(300, 200, marks=pytest.mark.slow)])
def test_an_adapter_with_no_true_gain_passes_at_most_one_time_in_twenty(noise, rows, trials):
    assert pass_rate(noise, rows, trials) <= 0.05


def test_a_true_gain_passes():
    assert pass_rate("normal", 30, 40, gain=0.5) >= 0.9


def test_copies_of_a_row_are_no_further_evidence():
    falls, groups = np.repeat(np.tile([0.5, -0.3], 6), 20), np.repeat(np.arange(12), 20)
    assert judged(falls, np.ones(240))[0] == "better"
    name, _, gain = judged(falls, np.ones(240), groups)
    assert (name, gain.independent_rows) == ("not-proven", 12)


@pytest.mark.parametrize(
    ("falls", "expected"),
    [
        ([0.5] * 4, "better"),
        ([0.5] * 8 + [-0.01], "not-proven"),  # below ten rows, each must improve
        ([0.5] * 19 + [-0.01], "better"),
        ([0.019] * 300, "not-proven"),  # certain, but under 1%
        ([0.021] * 300, "better"),
        ([-0.001] * 30, "not-proven"),
        ([-0.5] * 30, "worse"),
        ([np.nan] + [0.5] * 30, "broken"),
    ],
)
def test_the_verdict_on_the_loss(falls, expected):
    assert judged(np.array(falls), np.ones(len(falls)))[0] == expected


def test_the_rows_that_would_settle_it_do():
    falls = np.tile([0.6, -0.4], 10)
    name, (failure,), gain = judged(falls, np.ones(20))
    assert name == "not-proven" and f"{gain.rows_needed} rows" in failure
    assert judged(np.resize(falls, gain.rows_needed), np.ones(gain.rows_needed))[0] == "better"
    assert judged(np.resize(falls, gain.rows_needed // 4), np.ones(gain.rows_needed // 4))[0] == "not-proven"


def test_intervals():
    half = share_estimate(0.5, np.arange(20))
    assert (half.low, half.high) == pytest.approx((0.2993, 0.7007), abs=1e-4)
    assert share_estimate(0.5, np.arange(200) // 10).low == pytest.approx(half.low)
    values = np.random.default_rng(0).normal(1, 2, 6000)
    large = mean_estimate(values, np.ones(6000), np.arange(6000))
    assert large.high - large.value == pytest.approx(1.96 * values.std() / 6000**0.5, rel=0.01)
    assert len({mean_estimate(values[:50], np.ones(50), np.arange(50)) for _ in range(2)}) == 1
    assert is_clearly_positive(np.ones(7), np.arange(7)) and not is_clearly_positive(np.ones(4), np.arange(4))


@pytest.mark.parametrize("rows", [10, 30, pytest.param(300, marks=pytest.mark.slow)])
def test_guessed_labels_pass_at_most_one_time_in_twenty(rows):
    random, references, passes = np.random.default_rng(rows), ["a", "b"] * (rows // 2), 0
    base = sheet("label", references, ["?"] * rows)
    for _ in range(100):
        guesses = sheet("label", references, random.choice(["a", "b"], rows).tolist())
        passes += not any(verdict.task_objections(guesses, base))
    assert passes <= 5
