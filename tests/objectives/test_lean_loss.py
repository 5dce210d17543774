"""The lean loss equals the full one. ALL_FAMILIES=1 compares them on every family in mlx-lm, which takes minutes."""

import os
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.trainer import grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers
from model_families import VOCABULARY, build, families

from mlx_dataprep.objectives import lean_loss

pytestmark = pytest.mark.parity

# A soft cap, scaled logits, a nested text model with recurrent layers, a head inside the backbone, and experts.
QUICK = ["llama", "gemma2", "granite", "qwen3_5", "gpt_neox", "qwen3_moe"]
UNTESTED = {
    "bitnet": "its layers need Metal",
    "muse_spark": "its layers need Metal",
    "olmo": "it needs another package",
    "prism_hadamard_qwen35": "it is built only from packed weights",
    "deepseek_v41": "mlx-lm cannot take its gradient",
    "recurrent_gemma": "mlx-lm cannot freeze it",
}
TOKENS = mx.array(np.random.default_rng(0).integers(0, VOCABULARY, (2, 10), np.int32))
TRAINED = np.array([[0, 0, 0, 1, 1, 0, 0, 1, 1, 1], [0, 1, 1, 1, 0, 0, 0, 0, 0, 0]], bool)
POSITIONS = mx.array(lean_loss.trained_positions(TRAINED, 11))
lean = partial(lean_loss.loss, tokens=TOKENS, positions=POSITIONS, chunk=4)


def full(model):
    each = nn.losses.cross_entropy(model(TOKENS[:, :-1]), TOKENS[:, 1:]) * mx.array(TRAINED[:, 1:])
    return each.astype(mx.float32).sum() / int(TRAINED.sum()), mx.array(TRAINED.sum())


def tuned(model, *, head=False, dropout=0.0, dora=False):
    """Add LoRA layers whose matrices are both non-zero. `head` tunes the head and the embedding too."""
    model.freeze()
    kinds = nn.Linear | nn.QuantizedLinear | nn.Embedding | nn.QuantizedEmbedding
    # Gemma 3n reads the weights of its altup layers directly, so mlx-lm cannot tune those.
    keys = {name for layer in model.layers for name, each in layer.named_modules() if isinstance(each, kinds)}
    keys = {name for name in keys if "altup" not in name}
    if head:
        keys |= {name for name, each in model.named_modules() if isinstance(each, kinds) and is_vocabulary_sized(each)}
    linear_to_lora_layers(model, 2, {"rank": 2, "scale": 2.0, "dropout": dropout, "keys": keys}, use_dora=dora)
    for module in model.modules():
        if "lora_b" in module:
            module.lora_b = tree_map(lambda zeros: 0.05 * mx.random.normal(zeros.shape), module.lora_b)
    return model.train()


def is_quantizable(_, module):
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0


def is_vocabulary_sized(module):
    return module.weight.shape[0] in (VOCABULARY, 100352)


def assert_same(model, wrap=lambda function: function):
    results = []
    for function in (lean, full):
        mx.random.seed(1)
        (value, count), gradients = wrap(partial(nn.value_and_grad(model, function), model))()
        results.append((value.item(), count.item(), {name: np.array(each) for name, each in tree_flatten(gradients)}))
    (value, count, gradients), (full_value, full_count, full_gradients) = results
    assert (value, count) == (pytest.approx(full_value, rel=1e-5), full_count)
    largest = max(np.abs(each).max() for each in full_gradients.values())
    assert largest > 0 and gradients.keys() == full_gradients.keys()
    for name, expected in full_gradients.items():
        tolerance = 1e-3 * np.abs(expected).max() + 1e-6 * largest
        np.testing.assert_allclose(gradients[name], expected, atol=tolerance, equal_nan=False, err_msg=name)


@pytest.mark.parametrize("family", families() if os.environ.get("ALL_FAMILIES") else QUICK)
@pytest.mark.parametrize("variant", ["plain", "quantized", "tuned-head"])
def test_a_family(family, variant):
    if family in UNTESTED:
        pytest.skip(UNTESTED[family])
    model = build(family)
    try:
        if variant == "quantized":
            nn.quantize(model, 32, 4, class_predicate=is_quantizable)
        mx.eval(nn.value_and_grad(model, full)(tuned(model, head=variant == "tuned-head")))
    except (AttributeError, TypeError, ValueError) as error:
        assert family not in QUICK
        pytest.skip(f"mlx-lm cannot train it so: {error}")
    assert_same(model)
    assert lean_loss.mismatch(model) is None


@pytest.mark.parametrize("tied", [True, False])
def test_every_weight_tuned(tied):
    assert_same(build("llama", tie_word_embeddings=tied).train())


def test_dora():
    assert_same(tuned(build("llama", tie_word_embeddings=False), head=True, dora=True))


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_compiled_with_checkpointing_and_dropout(family, monkeypatch):
    model = tuned(build(family), dropout=0.3)
    layer = type(model.layers[0])
    monkeypatch.setattr(layer, "__call__", layer.__call__)  # grad_checkpoint changes the class for good
    grad_checkpoint(model.layers[0])
    state = [model.state, mx.random.state]
    assert_same(model, partial(mx.compile, inputs=state, outputs=state))


def test_validation():
    model = tuned(build("gemma2"), head=True).eval()
    assert lean(model)[0].item() == pytest.approx(full(model)[0].item(), rel=1e-5)


def test_no_trained_token_gives_zero():
    model = tuned(build("llama"))
    positions = mx.array(lean_loss.trained_positions(np.zeros_like(TRAINED)))
    (value, count), gradients = nn.value_and_grad(model, lean_loss.loss)(model, TOKENS, positions)
    assert (value.item(), count.item()) == (0, 0)
    assert not any(each.any().item() for _, each in tree_flatten(gradients))


def test_no_logits_wider_than_a_chunk_are_in_the_graph():
    model, events = tuned(build("llama")), []
    mx.eval(model.parameters())

    def step(tokens):
        (value, _), gradients = nn.value_and_grad(model, lean_loss.loss)(model, tokens, POSITIONS, 4)
        return [value, *(each for _, each in tree_flatten(gradients))]

    mx.export_function(events.append, step, TOKENS)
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
    assert lean_loss.mismatch(model) is None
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
    assert lean_loss.mismatch(model) is None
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
    assert reason in lean_loss.mismatch(Wrapped(call))
