"""Builds a tiny random model of any family in mlx-lm, by giving each config field a small value by its name.

ALL_FAMILIES=1 runs the tests that compare two ways to one gradient on every family, which takes minutes.
"""

import dataclasses
import importlib
import os
import pkgutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.models
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map
from mlx_lm.tuner.utils import linear_to_lora_layers

VOCABULARY, LAYERS = 160, 4
UNTESTED = {
    "bitnet": "its layers need Metal",
    "muse_spark": "its layers need Metal",
    "olmo": "it needs another package",
    "prism_hadamard_qwen35": "it is built only from packed weights",
    "deepseek_v41": "mlx-lm cannot take its gradient",
    "recurrent_gemma": "mlx-lm cannot freeze it",
}

_NAMES_BY_VALUE = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input num_vocab"),
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers num_transformer_layers"),
    (64, "hidden_size hidden_dim model_dim d_model n_embd block_dim dim_model_base attention_chunk_size"),
    (64, "sliding_window sliding_window_size attention_window_size window_size block_size n_ctx n_positions"),
    (512, "max_position_embeddings model_max_length original_max_position_embeddings"),
    (128, "intermediate_size intermediate_size_mlp ff_intermediate_size ffn_hidden_size n_inner block_ff_dim"),
    (64, "dense_intermediate_size moe_intermediate_size moe_hidden_size expert_ffn_hidden_size share_expert_dim"),
    (64, "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size"),
    (32, "head_dim swa_head_dim v_head_dim swa_v_head_dim global_head_dim kv_channels index_head_dim rotary_dim"),
    (32, "linear_key_head_dim linear_value_head_dim kv_lora_rank q_lora_rank o_lora_rank qk_nope_head_dim"),
    (32, "hidden_size_per_layer_input hidden_size_per_head mamba_head_dim mamba_d_head block_multiple_of"),
    (32, "ffn_dim_divisor laurel_rank a_low_rank_dim v_low_rank_dim gate_low_rank_dim decay_low_rank_dim"),
    (32, "state_size ssm_state_size mamba_d_state index_topk"),
    (16, "qk_rope_head_dim time_step_rank"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts conv_kernel conv1d_width conv_L_cache"),
    (4, "linear_conv_kernel_dim mamba_d_conv mamba_num_heads mamba_n_heads"),
    (2, "num_attention_heads num_key_value_heads n_head n_heads n_kv_heads num_heads num_kv_heads index_n_heads"),
    (2, "swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads linear_num_value_heads conv_window"),
    (2, "num_attention_groups num_experts_per_tok num_experts_per_token moe_topk mamba_expand altup_num_inputs"),
    (2, "attn_layer_period expert_layer_period layer_group_size dense_attention_every_n_layers cla_share_factor"),
    (2, "sliding_window_pattern ngram_vocab_size_ratio"),
    (0, "num_kv_shared_layers altup_active_idx"),
    (10000.0, "rope_theta swa_rope_theta rope_local_base_freq rotary_emb_base"),
    (1e-5, "rms_norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon norm_eps post_norm_eps"),
    (3.0, "final_logit_softcapping logits_soft_cap logits_scaling"),
]
_SIZES = {name: value for value, names in _NAMES_BY_VALUE for name in names.split()}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_IF_REQUIRED = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_act": "silu",
    "rope_scaling": None,
    "rope_parameters": _ROPE,
    "mlp_only_layers": [],
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "time_step_limit": (0.0, 100.0),
}

# What a family needs beyond that.
_ROPE_BY_LAYER = {"rope_parameters": {"sliding_attention": _ROPE, "full_attention": _ROPE}}
_SCALED_ROPE = {"rope_parameters": _ROPE | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 512}}
_KDA = {"linear_attn_config": {"kda_layers": [1, 3], "num_heads": 2, "head_dim": 32, "short_conv_kernel_size": 4}}
_LFM = {"layer_types": ["conv", "full_attention"] * 2}
_LONGCAT = {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"}
_BLOCK = {"attention": {"n_heads_in_group": 1}, "ffn": {"ffn_mult": 1.0}}
_SPECIAL = {
    "baichuan_m1": {"sliding_window_layers": [1]},
    "bailing_moe_v3": {"n_group": 1, "topk_group": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000},
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": {"factor": 1.0}},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True] * 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n": {"activation_sparsity_pattern": [0.0] * LAYERS},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "mamba_n_groups": 1},
    "hunyuan": {"rope_scaling": {"alpha": 1.0, "factor": 1.0, "type": "dynamic"}},
    "kimi_k3": _KDA,
    "kimi_linear": _KDA,
    "lfm2": _LFM,
    "lfm2_moe": _LFM,
    "llama4": {"num_experts_per_tok": 1},
    "llama4_text": {"no_rope_layers": [1, 0] * 2},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT,
    "mellum": _ROPE_BY_LAYER,
    "mimo_v2_flash": {"moe_layer_freq": [0, 1] * 2, "hybrid_layer_pattern": [0, 1] * 2},
    "minicpm3": {"rope_scaling": {"original_max_position_embeddings": 512}},
    "ministral3": _SCALED_ROPE,
    "mistral4": _SCALED_ROPE,
    "muse_spark": {"layer_rope_theta": [10000.0, 0] * 2, "num_shared_experts": 0},
    "nemotron-nas": {"block_configs": [_BLOCK] * LAYERS},
    "nemotron_h": {"hybrid_override_pattern": list("M*-M")},
    "openelm": {"num_query_heads": [2] * LAYERS, "num_kv_heads": [2] * LAYERS, "ffn_multipliers": [1.0] * LAYERS},
    "phi3small": {"vocab_size": 100352},  # it masks fixed token ids
    "plamo": {"n_shared_head": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "spark2_5": _ROPE_BY_LAYER,
    "step3p5": {"moe_top_k": 2},
}
# Families that wrap a text model, whose config goes under `text_config`.
_WRAPS = {
    "gemma3": "gemma3_text",
    "gemma3n": "gemma3n.TextConfig",
    "gemma4": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "kimi_k3": "kimi_k3.TextArgs",
    "kimi_vl": "kimi_vl.TextArgs",
    "lfm2-vl": "lfm2",
    "llama4": "llama4.TextArgs",
    "minimax_m3_vl": "minimax_m3_vl.TextArgs",
    "mistral3": "ministral3",
    "muse_spark": "muse_spark.TextArgs",
    "pixtral": "llama",
    "qwen2_vl": "qwen2",
    "qwen3_5": "qwen3_5.TextModelArgs",
    "qwen3_5_moe": "qwen3_5.TextModelArgs",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}


def families():
    folder = Path(mlx_lm.models.__file__).parent
    names = (module.name for module in pkgutil.iter_modules([str(folder)]))
    return [name for name in names if "\nclass Model(" in (folder / f"{name}.py").read_text("utf-8")]


def all_families_or(quick):
    return families() if os.environ.get("ALL_FAMILIES") else quick


def _config(arguments, family):
    config = {}
    for field in dataclasses.fields(arguments):
        required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
        if field.name in _SIZES:
            config[field.name] = _SIZES[field.name]
        elif required:
            kind = getattr(field.type, "__name__", field.type)
            config[field.name] = _IF_REQUIRED.get(field.name, {"bool": False, "float": 1.0}.get(kind, 1))
    return config | {"model_type": family} | _SPECIAL.get(family, {})


def build(family, **changes):
    module = importlib.import_module(f"mlx_lm.models.{family}")
    config = _config(module.ModelArgs, family) | changes
    if family in _WRAPS:
        inner, _, name = _WRAPS[family].partition(".")
        text = getattr(importlib.import_module(f"mlx_lm.models.{inner}"), name or "ModelArgs")
        config["text_config"] = _config(text, inner) | changes
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config))
    assert sum(array.size for _, array in tree_flatten(model.parameters())) < 2e7, "it is not tiny"
    # Some weights start at zero, which would leave nothing to compare.
    noise = np.random.default_rng(0).normal
    return model.apply(lambda array: array + mx.array(noise(0, 0.02, array.shape), array.dtype), filter_fn=_is_float)


def _is_float(module, key, value):
    if not module.valid_parameter_filter(module, key, value):
        return False
    return not isinstance(value, mx.array) or mx.issubdtype(value.dtype, mx.floating)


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
    return module.weight.shape[0] == VOCABULARY or module.weight.shape[0] > 300


def trainable(family, *, quantized=False, head=False, **changes):
    """A tuned model of the family. The test is skipped if mlx-lm itself cannot take its gradient."""
    if family in UNTESTED:
        pytest.skip(UNTESTED[family])
    model = build(family, **changes)
    try:
        if quantized:
            nn.quantize(model, 32, 4, class_predicate=is_quantizable)
        with_gradients(tuned(model, head=head), lambda model, tokens: (model(tokens).sum(), {}), mx.array([[1, 2, 3]]))
    except (AttributeError, TypeError, ValueError) as error:
        if not os.environ.get("ALL_FAMILIES"):
            raise
        pytest.skip(f"mlx-lm cannot train it so: {error}")
    return model


def with_gradients(model, loss, batch, *, compiled=False):
    """A loss, its figures and its gradients, as plain values. Dropout draws the same masks every time."""
    mx.random.seed(1)
    state = [model.state, mx.random.state]

    def step(batch):
        return nn.value_and_grad(model, loss)(model, batch)

    (value, figures), gradients = (mx.compile(step, inputs=state, outputs=state) if compiled else step)(batch)
    figures = {name: each.item() for name, each in figures.items()}
    return value.item(), figures, {name: np.array(each) for name, each in tree_flatten(gradients)}


def assert_close(found, expected):
    """Compare two results of `with_gradients`, in the figures that the second one has."""
    (value, figures, gradients), (expected_value, expected_figures, expected_gradients) = found, expected
    assert value == pytest.approx(expected_value, rel=2e-5)
    assert {name: figures[name] for name in expected_figures} == pytest.approx(expected_figures, rel=1e-3, abs=1e-4)
    largest = max(np.abs(each).max() for each in expected_gradients.values())
    assert largest > 0 and gradients.keys() == expected_gradients.keys()
    for name, each in expected_gradients.items():
        tolerance = 1e-3 * np.abs(each).max() + 1e-5 * largest
        np.testing.assert_allclose(gradients[name], each, atol=tolerance, equal_nan=False, err_msg=name)
