"""The plan's model is the one that mlx-lm would load, and a changed mlx-lm stops no check."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from plans import config_only, run

GEMMA = {"model_type": "gemma3_text", "head_dim": 16, "sliding_window_pattern": 2, "vocab_size": 50_000}
TABLE = 50_000 * 64 * 2


@pytest.mark.parametrize(
    ("names", "size", "config", "tables"),
    [
        (["model.embed_tokens.weight"], None, {}, 1),
        (["model.embed_tokens.weight", "lm_head.weight"], None, {}, 2),
        (None, TABLE + 200_000, {}, 1),
        (None, 2 * TABLE + 200_000, {}, 2),
        (None, None, {}, 1),
        (None, None, {"tie_word_embeddings": False}, 2),
    ],
)
def test_a_head_that_is_tied_on_loading_is_not_counted(names, size, config, tables):
    model = config_only(size, **GEMMA, **config)
    if names:
        index = {"weight_map": dict.fromkeys(names, "model.safetensors")}
        Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    assert run(model).plan.breakdown["weights"] // TABLE == tables


def test_a_renamed_private_function_changes_nothing(monkeypatch):
    expected = run().plan
    monkeypatch.delattr("mlx_lm.utils._get_classes")
    monkeypatch.delitem(sys.modules, "mlx_dataprep.preflight.memory.lazy_model")
    assert run().plan == expected


@pytest.mark.parametrize(
    "name", ["tuner.utils.linear_to_lora_layers", "utils.load_model", "utils.load_config", "tuner.trainer.default_loss"]
)
def test_what_mlx_lm_no_longer_has_is_not_modelled(monkeypatch, name):
    run()
    monkeypatch.delattr(f"mlx_lm.{name}")
    monkeypatch.delitem(sys.modules, "mlx_dataprep.preflight.memory.lazy_model")
    result = run(launching=True)
    assert (result.faults, result.plan.peak_bytes) == ([], None)
    assert name.rpartition(".")[2] in result.plan.not_modelled


@pytest.mark.slow
def test_mlx_lm_is_imported_before_the_device_changes():
    """Its first import binds generation to the default device for the rest of the process."""
    config_only()
    code = """
import sys, mlx.core as mx
from mlx_dataprep.model.files import resolve_model
from mlx_dataprep.preflight.memory import Estimator, Tuning
from mlx_dataprep.storage.cache import Cache
mx.set_default_device = lambda device: print("mlx_lm.generate" in sys.modules)
Estimator(resolve_model("model"), False, Cache()).blueprint(Tuning(None, 1, {}))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split()[0] == "True"
