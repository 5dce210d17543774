"""Plans runs from a config and row lengths alone, for the tests of preflight."""

import json
from pathlib import Path

import numpy as np

from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.row_sizes import RowSizes
from mlx_dataprep.preflight.run import preflight
from mlx_dataprep.records import Kind
from mlx_dataprep.settings.merge import load_settings
from mlx_dataprep.storage.cache import Cache

LORA = {"rank": 8, "scale": 1, "dropout": 0}
FOUR_BIT = {"quantization": {"bits": 4, "group_size": 32}}
SMALL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 1000,
    "rms_norm_eps": 1e-5,
    "torch_dtype": "bfloat16",
}
DELTA = {
    "model_type": "qwen3_5",
    "num_hidden_layers": 4,
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "head_dim": 16,
}
QWEN3_4B = {
    "model_type": "qwen3",
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "quantization": {"bits": 4, "group_size": 64},
}
QWEN35_4B = QWEN3_4B | {
    "model_type": "qwen3_5",
    "vocab_size": 248320,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def shape(lengths):
    """A split in which a quarter of each row is trained."""
    lengths = np.array(lengths, int)
    return RowSizes(lengths, np.ones(len(lengths), int), lengths // 4)


def config_only(weight_bytes=None, **changes):
    Path("model").mkdir(exist_ok=True)
    config = {key: value for key, value in (SMALL | changes).items() if value is not None}
    Path("model/config.json").write_text(json.dumps(config))
    return ModelFiles("model", None, Path("model"), weight_bytes)


def run(model=None, train=(30,) * 8, *, splits=None, launching=False, frozen_bytes=0, kind=Kind.CHAT, **flags):
    settings = load_settings({"num_layers": 2} | ({} if "epochs" in flags else {"iters": 4}) | flags)
    splits = {"train": shape(train)} | (splits or {})
    model = model or config_only()
    return preflight(settings, model, splits, frozen_bytes=frozen_bytes, launching=launching, cache=Cache(), kind=kind)


def verdicts(result):
    return [(fault.rule, fault.soft) for fault in result.faults]
