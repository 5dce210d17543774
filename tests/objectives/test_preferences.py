"""Each preference objective equals its formula, written out row by row with a second model as the reference."""

import json
import os
import subprocess
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model
from model_families import assert_close, tuned, with_gradients

from mlx_dataprep.errors import UsageError
from mlx_dataprep.frozen.sequences import MaskedSequence, Sequences
from mlx_dataprep.objectives.checkpointing import checkpoint_layers
from mlx_dataprep.objectives.objective import Objective, choose_objective, means
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight.layout import Batching
from mlx_dataprep.records import Kind
from mlx_dataprep.settings.options import Options
from mlx_dataprep.trainer.batches import Batcher

PEERS = os.environ.get("MLX_DATAPREP_PEERS")
OBJECTIVES = [Objective("dpo", 0.3), Objective("orpo", 0.3), Objective("simpo", 2.0, 0.5), Objective("kto", 0.3)]
EVERY_STEP = CheaperSteps(lean=True, shared_start=True, shared_prompt=True)
each_objective = pytest.mark.parametrize("objective", OBJECTIVES, ids=lambda objective: objective.name)

_RANDOM = np.random.default_rng(3)
_START = _RANDOM.integers(5, 300, 40).tolist()
PROMPTS = [_START + _RANDOM.integers(5, 300, size).tolist() for size in (9, 3, 14, 6)]
CHOSEN, REJECTED = ([_RANDOM.integers(5, 300, n).tolist() for n in sizes] for sizes in ((2, 7, 4, 5), (6, 1, 4, 3)))
REJECTED[2][:2] = CHOSEN[2][:2]  # two answers may start alike
LABELS = [True, False, True, True]


def sequence(prompt, answer, is_good):
    return MaskedSequence(np.array(prompt + answer), np.arange(len(prompt + answer)) >= len(prompt), is_good)


def rows_for(objective):
    if objective.is_labelled:
        return Sequences.of([sequence(*row)] for row in zip(PROMPTS, CHOSEN, LABELS, strict=True))
    pairs = zip(PROMPTS, CHOSEN, REJECTED, strict=True)
    return Sequences.of([sequence(prompt, good, True), sequence(prompt, bad, False)] for prompt, good, bad in pairs)


def sums(model, answers):
    def one(prompt, answer):
        logits = model(mx.array([prompt + answer[:-1]]))[0, -len(answer) :]
        return nn.log_softmax(logits)[mx.arange(len(answer)), mx.array(answer)].sum()

    return mx.stack([one(*row) for row in zip(PROMPTS, answers, strict=True)])


def z_of(model, reference):
    previous = CHOSEN[-1:] + CHOSEN[:-1]
    return mx.stop_gradient(sums(model, previous) - sums(reference, previous)).mean()


def plain_loss(objective, model, reference):
    beta, (chosen, rejected) = objective.beta, (sums(model, answers) for answers in (CHOSEN, REJECTED))
    lengths = [mx.array([len(answer) for answer in answers]) for answers in (CHOSEN, REJECTED)]
    mc, mr = chosen / lengths[0], rejected / lengths[1]
    rc, rr = chosen - sums(reference, CHOSEN), rejected - sums(reference, REJECTED)
    if objective.name == "kto":
        z = mx.maximum(z_of(model, reference), 0)
        gains = mx.where(mx.array(LABELS), rc - z, z - rc)
        return (1 - mx.sigmoid(beta * gains)).mean(), {"reward_accuracy": (gains > 0).sum()}
    good, bad = (beta * rc, beta * rr) if objective.name == "dpo" else (beta * mc, beta * mr)
    if objective.name == "orpo":
        odds = mc - mr - mx.log(1 - mx.exp(mc)) + mx.log(1 - mx.exp(mr))
        loss = -chosen.sum() / lengths[0].sum() - beta * mx.log(mx.sigmoid(odds)).mean()
    else:
        loss = -mx.log(mx.sigmoid(good - bad - objective.gamma)).mean()
    figures = {"chosen_reward": good, "rejected_reward": bad, "reward_margin": good - bad, "chosen_log_prob": mc}
    return loss, {name: each.sum() for name, each in (figures | {"reward_accuracy": good > bad}).items()}


def policy_and_reference(folder, *, z_sign=1, **tuning):
    reference = load_model(folder)[0].freeze()
    for seed in range(20):
        mx.random.seed(seed)
        policy = tuned(load_model(folder)[0], **tuning)
        if z_sign * z_of(policy.eval(), reference).item() > 0.02:
            return policy.train(), reference
    raise AssertionError("No adapter gives z that sign.")


def batcher_for(objective, reference, **batching):
    batcher = Batcher(rows_for(objective), objective, Batching(4, 2048, steps=EVERY_STEP)._replace(**batching))
    batcher.reference = batcher.log_probs(reference).log_probs
    return batcher


def assert_formula(objective, policy, reference, **batching):
    batch = next(batcher_for(objective, reference, **batching).training())
    found = with_gradients(policy, objective.loss, batch)
    assert_close(found, with_gradients(policy.eval(), lambda model, _: plain_loss(objective, model, reference), None))
    return batch


@each_objective
@pytest.mark.parametrize("steps", [CheaperSteps(), EVERY_STEP], ids=["plain", "cheaper"])
def test_the_loss_its_figures_and_its_gradients(model, objective, steps):
    batch = assert_formula(objective, *policy_and_reference(model, dropout=0.5), steps=steps)
    assert (bool(batch.start), batch.tails is not None) == (steps.shared_start, steps.shared_prompt)


def test_z_is_never_below_zero(model):
    assert_formula(Objective("kto", 0.3), *policy_and_reference(model, z_sign=-1))


def test_a_tuned_head(model):
    policy, reference = policy_and_reference(model, head=True)
    assert any(name.startswith("lm_head") for name, _ in tree_flatten(policy.trainable_parameters()))
    assert_formula(Objective("dpo", 0.3), policy, reference)


@each_objective
def test_the_rows_of_eval_add_up_to_the_loss(model, objective):
    policy, reference = policy_and_reference(model)
    batcher = batcher_for(objective, reference, batch_size=3)  # no row is left over
    rows = objective.row_figures(batcher.log_probs(policy), batcher.reference)
    loss, figures = plain_loss(objective, policy, reference)
    assert np.average(rows["loss"], weights=rows["weight"]) == pytest.approx(loss.item(), rel=1e-5)
    assert rows["reward_accuracy"].sum() == figures["reward_accuracy"].item()
    assert policy.training


@pytest.mark.parametrize("objective", [Objective("sft"), Objective("orpo", 0.3)], ids=["sft", "orpo"])
@pytest.mark.parametrize("batch_tokens", [None, 1000])
def test_the_mean_of_unequal_ranks_is_one_batch(model, objective, batch_tokens):
    policy, reference = policy_and_reference(model)
    whole = with_gradients(policy, objective.loss, next(batcher_for(objective, reference).training()))
    ranks = 3 if batch_tokens else 2
    batcher = Batcher(rows_for(objective), objective, Batching(4, 2048, batch_tokens, ranks, EVERY_STEP))
    parts = [with_gradients(policy, objective.loss, next(batcher.training(rank))) for rank in range(ranks)]
    figures = {name: sum(part[1][name] for part in parts) for name in whole[1]}
    gradients = {name: np.mean([part[2][name] for part in parts], axis=0) for name in whole[2]}
    assert_close((np.mean([part[0] for part in parts]), figures, gradients), whole)


def test_log_probabilities_of_a_16_bit_model_are_summed_in_float32(model):
    network = load_model(model)[0]
    network.set_dtype(mx.bfloat16)
    ids = np.random.default_rng(0).integers(5, 300, 300)
    rows = Sequences.of([[MaskedSequence(ids, np.ones(300, bool))]])
    found = Batcher(rows, Objective(), Batching(1, 2048, steps=EVERY_STEP)).log_probs(network).log_probs
    logits = network(mx.array(ids[None, :-1])).astype(mx.float32)
    assert found.item() == pytest.approx(
        -nn.losses.cross_entropy(logits, mx.array(ids[None, 1:])).sum().item(), abs=0.01
    )


def test_a_model_that_has_not_moved_is_right_half_the_time(model):
    reference, objective = load_model(model)[0], Objective("dpo", 0.1)
    batcher = batcher_for(objective, reference)
    rows = objective.row_figures(batcher.log_probs(reference), batcher.reference)
    assert (rows["reward_accuracy"].tolist(), rows["loss"]) == ([0.5] * 4, pytest.approx(np.log(2)))


def test_means_leave_out_a_reward_that_no_row_had():
    figures = {"tokens": 9, "weight": 2, "chosen": 2, "rejected": 0, "chosen_reward": 3, "rejected_reward": 0}
    assert means(figures | {"reward_accuracy": 1}) == {"chosen_reward": 1.5, "reward_accuracy": 0.5}


@pytest.mark.parametrize(
    ("options", "kind", "expected"),
    [
        ({}, Kind.CHAT, Objective("stock")),
        ({"train_on": "last"}, Kind.CHAT, Objective("sft")),
        ({"objective": "sft"}, Kind.PREFERENCE, Objective("sft")),
        ({"gamma": 1.0}, Kind.PREFERENCE, Objective("dpo", 0.1)),
        ({"beta": 0.5}, Kind.KTO, Objective("kto", 0.5)),
        ({"objective": "simpo"}, Kind.PREFERENCE, Objective("simpo", 2.0, 0.5)),
        ({"objective": "simpo", "gamma": 0.0}, Kind.PREFERENCE, Objective("simpo", 2.0, 0.0)),
    ],
)
def test_the_default_follows_the_data(options, kind, expected):
    assert choose_objective(Options(**options), kind) == expected


def test_an_objective_that_does_not_suit_the_rows_is_refused():
    with pytest.raises(UsageError, match="Use --objective kto"):
        choose_objective(Options(objective="dpo"), Kind.KTO)


@pytest.mark.peers
@pytest.mark.skipif(not PEERS, reason="MLX_DATAPREP_PEERS does not name the folder of scripts/install_peers.sh")
def test_trl_gives_the_same_losses_and_gradients(model):
    policy, reference = policy_and_reference(model)
    assert z_of(policy, reference).item() > 0
    mx.save_safetensors("adapter.safetensors", dict(tree_flatten(policy.trainable_parameters())))
    rows = {"prompts": PROMPTS, "chosen": CHOSEN, "rejected": REJECTED, "labels": LABELS}
    given = json.dumps(rows | {"model": str(model), "objectives": [vars(each) for each in OBJECTIVES]})
    subprocess.run([Path(PEERS, "venv/bin/python"), Path(__file__).with_name("run_trl.py"), given], check=True)
    for objective in OBJECTIVES:
        gradients = dict(np.load(f"{objective.name}.npz"))
        expected = gradients.pop("loss").item(), {}, gradients
        assert_close(
            with_gradients(policy, objective.loss, next(batcher_for(objective, reference).training())), expected
        )


def test_dropout_stays_off_when_checkpointed_layers_run_again(model):
    policy, reference = policy_and_reference(model, dropout=0.5)
    checkpoint_layers(policy)
    assert_formula(Objective("dpo", 0.3), policy, reference)
