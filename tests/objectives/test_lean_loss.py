"""The lean loss equals the full one. ALL_FAMILIES=1 compares them on every family in mlx-lm, which takes minutes."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from model_families import VOCABULARY, all_families_or, assert_close, build, trainable, tuned, with_gradients

from mlx_dataprep.objectives import lean_loss
from mlx_dataprep.objectives.batch import make_batch
from mlx_dataprep.objectives.checkpointing import checkpoint_layers
from mlx_dataprep.objectives.comparison import refusals
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.sequences import MaskedSequence
from mlx_dataprep.objectives.shapes import BatchShape, CheaperSteps

pytestmark = pytest.mark.parity

# A soft cap, scaled logits, a nested text model with recurrent layers, a head inside the backbone, and experts.
QUICK = ["llama", "gemma2", "granite", "qwen3_5", "gpt_neox", "qwen3_moe"]
RANDOM = np.random.default_rng(0)
ROWS = [
    [MaskedSequence(RANDOM.integers(0, VOCABULARY, 10), np.array(trained, bool))]
    for trained in ([0, 0, 0, 1, 1, 0, 0, 1, 1, 1], [0, 1, 1, 1, 0, 0, 0, 0, 0, 0])
]
FULL, LEAN = (make_batch(ROWS, BatchShape(2, 10, positions)) for positions in (0, 11))
SFT = Objective("sft")


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(lean_loss, "CHUNK", 4)


def assert_same(model, compiled=False):
    assert_close(*(with_gradients(model, SFT.loss, batch, compiled=compiled) for batch in (LEAN, FULL)))


def refusal(model):
    return refusals(model, SFT, CheaperSteps(lean=True)).get("lean")


@pytest.mark.parametrize("family", all_families_or(QUICK))
@pytest.mark.parametrize("variant", ["plain", "quantized", "tuned-head"])
def test_a_family(family, variant):
    model = trainable(family, quantized=variant == "quantized", head=variant == "tuned-head")
    assert_same(model)
    assert refusal(model) is None


@pytest.mark.parametrize("tied", [True, False])
def test_every_weight_tuned(tied):
    assert_same(build("llama", tie_word_embeddings=tied).train())


def test_dora():
    assert_same(tuned(build("llama", tie_word_embeddings=False), head=True, dora=True))


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_compiled_with_checkpointing_and_dropout(family):
    model = tuned(build(family), dropout=0.3)
    checkpoint_layers(model)
    assert_same(model, compiled=True)


def test_validation():
    model = tuned(build("gemma2"), head=True).eval()
    assert SFT.loss(model, LEAN)[0].item() == pytest.approx(SFT.loss(model, FULL)[0].item(), rel=1e-5)


@pytest.mark.parametrize("positions", [0, 1])
def test_no_trained_token_gives_zero(positions):
    model = tuned(build("llama"))
    (value, figures), gradients = nn.value_and_grad(model, SFT.loss)(
        model, SFT.dummy_batch(BatchShape(2, 9, positions))
    )
    assert (value.item(), figures["tokens"].item()) == (0, 0)
    assert not any(each.any().item() for _, each in tree_flatten(gradients))


@pytest.mark.parametrize("objective", [SFT, Objective("dpo", 0.1)])
def test_no_logits_wider_than_a_chunk_are_in_the_graph(objective):
    batch = objective.dummy_batch(BatchShape(2, 20, 11, start=6, tail=7 * objective.is_preference))
    model, events = tuned(build("llama")), []
    mx.eval(model.parameters())

    def step(tokens):
        (value, _), gradients = nn.value_and_grad(model, objective.loss)(model, batch._replace(tokens=tokens))
        return [value, *(each for _, each in tree_flatten(gradients))]

    mx.export_function(events.append, step, batch.tokens)
    shapes = [shape for event in events if event["type"] == "primitive" for _, shape, _ in event["outputs"]]
    logits = [shape for shape in shapes if shape[-1:] == (VOCABULARY,) and shape[-2] != 64]
    assert max(map(np.prod, logits)) == 4 * VOCABULARY


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_the_comparison_passes_in_16_bits_and_changes_nothing(dtype):
    model = build("llama")
    model.set_dtype(dtype)
    tuned(model, head=True, dropout=0.5).layers[0].eval()
    before = [(type(module), module.training) for module in model.modules()]
    weights, state = tree_flatten(model.parameters()), mx.random.state[0].tolist()
    assert refusal(model) is None
    assert [(type(module), module.training) for module in model.modules()] == before
    assert all(mx.array_equal(a, b) for (_, a), (_, b) in zip(weights, tree_flatten(model.parameters()), strict=True))
    assert mx.random.state[0].tolist() == state


class Wrapped(nn.Module):
    """A model whose own `__call__` is `call(self, tokens)`."""

    def __init__(self, call):
        super().__init__()
        inner = tuned(build("llama", tie_word_embeddings=False))
        self.model, self.lm_head, self.call = inner.model, inner.lm_head, call

    layers = property(lambda self: self.model.layers)

    def __call__(self, tokens):
        return self.call(self, tokens)


def test_the_comparison_leaves_shapeless_functions_sound():
    gelu = mx.compile(lambda x: nn.gelu_approx(x), shapeless=True)
    model = Wrapped(lambda self, tokens: self.lm_head(self.model(tokens)))
    embed = model.model.embed_tokens
    model.model.embed_tokens = lambda tokens: gelu(embed(tokens))
    assert refusal(model) is None
    assert gelu(mx.ones((1, 3, 64))).shape == (1, 3, 64)


def mixes_positions(self, tokens):
    return self.lm_head(mx.cumsum(self.model(tokens), axis=1))


def runs_its_layers_itself(self, tokens):
    hidden = self.model.embed_tokens(tokens)
    for layer in self.layers:
        hidden = layer(hidden, "causal")
    return self.lm_head(hidden)


def reads_the_tokens_again(self, tokens):
    return self.lm_head(self.model(tokens) + self.model.embed_tokens(tokens))


def hides_a_gradient(self, tokens):
    extra = self.layers[-1].self_attn.q_proj.lora_b.sum()
    return self.lm_head(self.model(tokens) * (1 + extra - mx.stop_gradient(extra)))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (mixes_positions, "where the full loss is"),
        (runs_its_layers_itself, "cannot be run apart"),
        (reads_the_tokens_again, "fails on this model"),
        (hides_a_gradient, "gradients differ"),
    ],
)
def test_the_comparison_says_why_not(call, reason):
    assert reason in refusal(Wrapped(call))
