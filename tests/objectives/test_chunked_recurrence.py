"""Gated-delta layers in chunks, against mlx-lm's own token-by-token recurrence."""

from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.models
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta as stock
from model_families import build

from mlx_dataprep.objectives import chunked_recurrence
from mlx_dataprep.objectives.chunked_recurrence import RecurrenceVerdict, compare, used
from mlx_dataprep.objectives.gated_delta import in_chunks, with_kernel

pytestmark = pytest.mark.parity
FAMILIES = ["bailing_moe_v3", "kimi_k3", "kimi_linear", "olmo_hybrid", "qwen3_5", "qwen3_5_moe", "qwen3_next"]
QUICK = ("kimi_linear", "qwen3_5")  # a gate for each channel, and one for each head


def inputs(length, *, per_channel=False, decay=0.05, repeated=False, dtype=mx.float32):
    """Two rows, with two key heads and four value heads. The gates are logarithms, and the rates go up to 2."""
    random = np.random.default_rng(0)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in random.normal(size=(2, 2, length, 2, 8)))
    k = np.repeat(k[:, :1], length, axis=1) if repeated else k
    v, beta = random.normal(size=(2, length, 4, 12)), random.uniform(0, 2, (2, length, 4))
    log_gates = -decay * random.exponential(size=(2, length, 4, 8)[: 3 + per_channel])
    state = random.normal(size=(2, 4, 12, 8))
    types = (dtype, dtype, dtype, mx.float32, dtype, mx.float32)
    return [mx.array(x).astype(kind) for x, kind in zip((q, k, v, log_gates, beta, state), types, strict=True)]


def results(recurrence, arrays):
    outputs, gradients = mx.vjp(
        lambda q, k, v, g, beta, state: recurrence(q, k, v, mx.exp(g), beta, state), arrays, [arrays[2], arrays[5]]
    )
    return [np.array(each.astype(mx.float32)) for each in (*outputs, *gradients)]


def assert_close(ours, theirs, tolerance):
    for mine, plain in zip(ours, theirs, strict=True):
        assert np.linalg.norm(mine - plain) <= tolerance * np.linalg.norm(plain) + 1e-7


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("length", "case"),
    [(2, {}), (64, {}), (131, {}), (70, {"decay": 150}), (70, {"decay": 0, "repeated": True})],
    ids=str,
)
def test_chunks_give_the_outputs_the_state_and_every_gradient(length, case, per_channel):
    arrays = inputs(length, per_channel=per_channel, **case)
    assert_close(results(in_chunks, arrays), results(stock.gated_delta_ops, arrays), 5e-3)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize("recurrence", [in_chunks, partial(with_kernel, size=32)], ids=["chunks", "kernel"])
def test_16_bit_inputs_lose_only_their_own_rounding(recurrence, dtype):
    """These gates would round to 1 in bfloat16."""
    arrays = inputs(100, decay=1e-3, dtype=dtype)
    exact = results(stock.gated_delta_ops, [array.astype(mx.float32) for array in arrays])
    assert_close(results(recurrence, arrays), exact, 0.01)


def test_many_pieces_keep_their_order():
    arrays = inputs(43)
    plain = results(stock.gated_delta_ops, arrays)
    assert_close(results(partial(in_chunks, size=2), arrays), plain, 5e-3)
    assert_close(results(partial(with_kernel, size=2), arrays), plain, 5e-3)


def test_the_graph_and_the_memory_grow_no_faster_than_the_row():
    def needs(length):
        arrays, events = inputs(length), []

        def gradients(q, k, v, g, beta, state):
            return mx.vjp(lambda *given: in_chunks(*given, state)[0], [q, k, v, mx.exp(g), beta], [v])[1]

        mx.export_function(events.append, gradients, *arrays)
        made = [output for event in events if event["type"] == "primitive" for output in event["outputs"]]
        return len(events), sum(np.prod(shape) for _, shape, _ in made)

    short, long = needs(512), needs(2048)
    assert long[0] < 2 * 2048  # token by token, it is over 70 operations for each
    assert long[1] < 4.5 * short[1]


def test_the_families_are_all_that_use_the_recurrence():
    sources = {path.stem: path.read_text("utf-8") for path in Path(mlx_lm.models.__file__).parent.glob("*.py")}
    assert {name for name, text in sources.items() if "from .gated_delta import" in text} <= set(FAMILIES)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FAMILIES]
)
def test_a_family_gets_the_same_loss_and_gradients(family):
    model, tokens = build(family), mx.arange(7)[None] * 3
    model.train()

    def measure():
        def loss(model, tokens):
            return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean()

        value, gradients = nn.value_and_grad(model, loss)(model, tokens)
        return [np.array(value), np.concatenate([np.array(each).ravel() for _, each in tree_flatten(gradients)])]

    verdict, plain = compare(model), measure()
    with used(verdict.form):
        ours = measure()
    assert verdict == RecurrenceVerdict("chunks")
    assert not np.array_equal(ours[1], plain[1])
    assert_close(ours, plain, 5e-3)


def test_other_models_are_left_alone_and_comparing_changes_nothing():
    assert compare(build("llama")) == RecurrenceVerdict()
    model, plain = build("qwen3_5").eval(), stock.gated_delta_ops
    mx.random.seed(1)
    compare(model)
    drawn = mx.random.uniform().item()
    mx.random.seed(1)
    assert (drawn, stock.gated_delta_ops) == (mx.random.uniform().item(), plain)
    assert not any(module.training for module in model.modules())


def forgets_the_state(q, k, v, g, beta, state):
    return in_chunks(q, k, v, g, beta, 0 * state)


def ignores_the_gates_gradient(q, k, v, g, beta, state, size=None):
    return in_chunks(q, k, v, mx.stop_gradient(g), beta, state)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [(forgets_the_state, "outputs differ"), (ignores_the_gates_gradient, "gradients differ"), (None, "it fails")],
)
def test_a_wrong_form_steps_aside(monkeypatch, wrong, words):
    monkeypatch.setattr(chunked_recurrence, "in_chunks", wrong)
    verdict = compare(build("qwen3_5"))
    assert verdict.form is None
    assert words in verdict.reason


def test_the_kernel_is_taken_where_there_is_one_and_it_is_right(monkeypatch):
    monkeypatch.setattr(chunked_recurrence, "_has_kernel", lambda _: True)
    assert compare(build("qwen3_5")).form == "kernel"
    monkeypatch.setattr(chunked_recurrence, "with_kernel", ignores_the_gates_gradient)
    assert compare(build("qwen3_5")).form == "chunks"
