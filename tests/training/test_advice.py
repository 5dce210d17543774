import math
import random

import pytest
from runs import make_record

from mlx_dataprep.runs.advice import advice
from mlx_dataprep.runs.record import Candidate


def advised(trained, validated=(), noise=0.0, seed=0, **fields):
    """`trained` gives the loss at each share of a run of 400 iterations; the validations are evenly spaced."""
    generator, record = random.Random(seed), make_record(outcome="finished", settings={"iters": 400}, **fields)
    metrics = [{"iteration": n, "train_loss": trained(n / 400) + generator.gauss(0, noise)} for n in range(10, 401, 10)]
    metrics += [{"iteration": n * 399 // (len(validated) - 1), "val_loss": loss} for n, loss in enumerate(validated)]
    return advice(record, metrics)


def settled(share):
    return 1 + 3 * math.exp(-12 * share)


def test_a_loss_that_still_falls_gets_a_longer_run_and_a_sweep():
    text = advised(lambda share: 6 - 0.8 * share, [6, 5.22], noise=0.05)["still-falling"]
    assert "--resume --iters 800" in text
    assert "--sweep learning_rate" in text


@pytest.mark.parametrize("curve", [settled, lambda _: 2.0, lambda share: 0.04 * (1 - share)])
def test_a_settled_loss_gets_no_advice_from_its_noise(curve):
    assert sum(bool(advised(curve, noise=0.1 * curve(1), seed=seed)) for seed in range(50)) <= 1


def test_one_lucky_sample_of_validation_rows_is_no_trend():
    assert not advised(settled, [6.2, 6.2, 6.3, 6.2, 6.3, 5.4])
    assert "still-falling" in advised(settled, [6.2, 5.8, 5.4, 5.1, 4.8, 4.5])


def test_overfitting_needs_a_lasting_rise_while_training_loss_falls():
    def falling(share):
        return 3 - 2.5 * share

    assert list(advised(falling, [3, 2, 2.2, 2.5, 2.9])) == ["overfitted"]
    assert not advised(falling, [3, 2, 2.02, 2.01, 2.03])
    assert not advised(lambda share: 2 + share, [3, 2, 2.2, 2.5, 2.9])  # it diverged


def test_a_rate_that_wins_at_the_edge_points_beyond_it():
    def sweep(winner):
        return [
            Candidate({"learning_rate": rate}, "won" if rate == winner else "beaten") for rate in (1e-5, 1e-4, 1e-3)
        ]

    assert "learning_rate=0.001,0.003,0.009" in advised(settled, sweep=sweep(1e-3))["sweep-edge"]
    assert not advised(settled, sweep=sweep(1e-4))


@pytest.mark.parametrize(
    ("log_prob", "reward", "warns"), [(-2.5, -3.0, True), (-1.05, -0.1, False), (-2.5, 0.2, False)]
)
def test_chosen_answers_that_become_much_less_likely(log_prob, reward, warns):
    """In the last case only the sample of rows differs, which the reference shows."""
    metrics = [
        {"iteration": 0, "val_chosen_log_prob": -1.0, "val_chosen_reward": 0.0},
        {"iteration": 50, "val_chosen_log_prob": log_prob, "val_chosen_reward": reward},
    ]
    assert ("chosen-less-likely" in advice(make_record(objective="dpo"), metrics)) == warns
