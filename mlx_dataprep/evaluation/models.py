"""Loads a model through mlx-lm, one at a time, and turns what can go wrong into errors with a way forward."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model

from mlx_dataprep.errors import ModelError, first_line
from mlx_dataprep.preflight.adapter_files import ADAPTER_CONFIG


def load(
    folder: Path, adapter: Path | None, trust_remote_code: bool, *, weights: Path | None = None, lazy: bool = False
) -> Any:
    """A model that is ready to run. `weights` is a file that takes the place of the adapter's own.

    A `lazy` load reads no weights, and only shows that they would load.
    """
    try:
        model, _ = load_model(folder, lazy=lazy, trust_remote_code=trust_remote_code)
    except Exception as error:  # a model's own code may raise anything
        hint = "Check that mlx_lm.generate can load it."
        if "trust_remote_code" in str(error):
            hint = "If you trust its code, add --trust-remote-code."
        raise ModelError(f"Cannot load {folder}: {first_line(error, 160).rstrip('.:')}. {hint}") from None
    if adapter:
        try:
            _add_adapter(model, adapter, weights)
            mx.eval([] if lazy else model.parameters())
        except Exception as error:  # a damaged config or weights file may lead to anything
            raise ModelError(
                f"Cannot load the adapter in {adapter}: {first_line(error, 160).rstrip('.:')}. "
                "Copy the folder again, or name the model that it was trained on with --model."
            ) from None
    model.freeze()
    return model.eval()


@contextmanager
def running(label: str) -> Iterator[None]:
    """Free the memory of the block's work afterwards. `label` names the model in a sentence: "the base model"."""
    try:
        yield
    except RuntimeError as error:  # MLX's own errors, running out of GPU memory among them
        raise ModelError(
            f"Cannot run {label}: {first_line(error, 160).rstrip('.')}. If memory ran out, close other programs, "
            "name a smaller --memory, or lower --max-seq-length with --overflow truncate."
        ) from None
    finally:
        gc.collect()
        mx.clear_cache()


def _add_adapter(model: Any, adapter: Path, weights: Path | None) -> None:
    if weights is None:
        load_adapters(model, str(adapter))
        return
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    if (kind := config.get("fine_tune_type", "lora")) != "full":
        linear_to_lora_layers(model, config["num_layers"], config["lora_parameters"], use_dora=kind == "dora")
    model.load_weights(list(mx.load(str(weights), format="safetensors").items()), strict=False)
