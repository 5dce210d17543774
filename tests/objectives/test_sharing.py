"""Running a shared start or a pair's prompt once gives the loss and gradients of running every sequence whole."""

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.trainer import grad_checkpoint
from model_families import VOCABULARY, all_families_or, assert_close, build, trainable, tuned, with_gradients

from mlx_dataprep.objectives.batch import make_batch
from mlx_dataprep.objectives.checkpointing import checkpoint_layers
from mlx_dataprep.objectives.comparison import refusals, unsupported
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.sequences import MaskedSequence
from mlx_dataprep.objectives.shapes import BatchShape, CheaperSteps

pytestmark = pytest.mark.parity

SFT, SIMPO = Objective("sft"), Objective("simpo", 2.0, 0.5)
EVERY_STEP = CheaperSteps(lean=True, shared_start=True, shared_prompt=True)
# Learned positions, a sliding window, layers that hand on their keys, and a recurrence.
QUICK = ["gpt2", "gemma3_text", "gemma4_text", "qwen3_5"]
# The comparison before a run is shorter than a real window. So is it here, and the rows below are longer.
WINDOWS = dict.fromkeys(("sliding_window", "sliding_window_size", "attention_chunk_size", "window_size"), 24)


def batch_of(objective, **shape):
    """Two rows and a line of padding. They share 28 tokens, some of them trained, and their answers fork apart."""
    random = np.random.default_rng(0)
    start, rows = random.integers(0, VOCABULARY, 28), []
    for own, answers in ((2, (3, 7)), (6, (4, 2))):
        prompt = np.append(start, random.integers(0, VOCABULARY, own))
        sides = [np.append(prompt, random.integers(0, VOCABULARY, size)) for size in answers[: objective.sides]]
        places = np.arange(40)
        rows.append([MaskedSequence(ids, ((places >= len(prompt)) | (places % 13 == 1))[: len(ids)]) for ids in sides])
    batch = make_batch([*rows, []], BatchShape(3, 38, **shape), objective.sides)
    return batch._replace(mean_rows=mx.array(2.0), mean_tokens=mx.array(9.0)) if objective.is_preference else batch


def assert_same(model, objective, **shape):
    plain = with_gradients(model, objective.loss, batch_of(objective))
    assert_close(with_gradients(model, objective.loss, batch_of(objective, **shape)), plain)


@pytest.mark.parametrize("family", all_families_or(QUICK))
@pytest.mark.parametrize("step", ["shared_start", "shared_prompt"])
def test_a_family_that_passes_the_comparison_agrees_beyond_its_window(family, step):
    model = trainable(family, **WINDOWS)
    checkpoint_layers(model)
    objective, shape = (SFT, {"start": 27}) if step == "shared_start" else (SIMPO, {"tail": 8})
    if reason := refusals(model, objective, CheaperSteps(lean=True, **{step: True})).get(step):
        assert family not in QUICK or (family, step) == ("qwen3_5", "shared_prompt")
        pytest.skip(f"it steps aside: {reason}")
    assert_same(model, objective, positions=30, **shape)


@pytest.mark.parametrize("positions", [0, 30])
def test_both_at_once_on_quantized_weights_with_checkpointing(positions):
    model = trainable("gemma3_text", quantized=True, head=True, **WINDOWS)
    checkpoint_layers(model)
    assert_same(model, SIMPO, positions=positions, start=20, tail=9)


def test_every_weight_tuned():
    assert_same(build("llama").train(), SFT, start=27)


def test_checkpointing_equals_that_of_mlx_lm_to_the_bit(monkeypatch):
    ours, theirs = (tuned(build("llama"), dropout=0.3) for _ in range(2))
    checkpoint_layers(ours)
    found = with_gradients(ours, SFT.loss, batch_of(SFT))
    layer = type(theirs.layers[0])
    monkeypatch.setattr(layer, "__call__", layer.__call__)  # grad_checkpoint changes the class for good
    grad_checkpoint(theirs.layers[0])
    np.testing.assert_equal(found, with_gradients(theirs, SFT.loss, batch_of(SFT)))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_the_comparison_passes_in_16_bits_and_changes_nothing(dtype):
    model = build("llama")
    model.set_dtype(dtype)
    weights, state = tree_flatten(tuned(model, dropout=0.5).parameters()), mx.random.state[0].tolist()
    assert refusals(model, SIMPO, EVERY_STEP) == {}
    assert all(mx.array_equal(a, b) for (_, a), (_, b) in zip(weights, tree_flatten(model.parameters()), strict=True))
    assert mx.random.state[0].tolist() == state


def test_dropout_rules_out_a_shared_start_in_training_only():
    model = tuned(build("llama"), dropout=0.1)
    assert list(unsupported(model, SFT, EVERY_STEP)) == list(refusals(model, SFT, EVERY_STEP)) == ["shared_start"]
    assert refusals(model.freeze().eval(), SFT, EVERY_STEP) == {}


def forgets_the_cache(model, tokens, cache=None):
    return model.model.embed_tokens.as_linear(model.model(tokens))


def cuts_the_gradient(model, tokens, cache=None):
    hidden = model.model(tokens, cache)
    for each in cache or ():
        each.parts = [(keys, mx.stop_gradient(values)) for keys, values in each.parts]
    return model.model.embed_tokens.as_linear(hidden)


def takes_no_cache(model, tokens):
    return forgets_the_cache(model, tokens)


@pytest.mark.parametrize(
    ("call", "reason"),
    [(forgets_the_cache, "a loss of"), (cuts_the_gradient, "gradients differ"), (takes_no_cache, "fails on this")],
)
def test_the_comparison_says_why_not(call, reason):
    model = tuned(build("llama"))
    object.__setattr__(model, "__class__", type("Odd", (type(model),), {"__call__": call}))
    found = refusals(model, SIMPO, EVERY_STEP)
    assert list(found) == ["shared_start", "shared_prompt"]
    assert all(reason in each for each in found.values())
