"""Builds the model that the trainer would tune, from `config.json` alone. MLX is lazy, so no weight is made."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import _get_classes, load_config

from mlx_dataprep.errors import first_line
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.blueprint import Blueprint, Tuning
from mlx_dataprep.preflight.weights import Stored, stored_weights

_HALF = 2  # bytes in the smallest type that activations have
_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "muon": "Muon", "sgd": "SGD", "adafactor": "Adafactor"}


def describe(files: ModelFiles, tuning: Tuning) -> Blueprint:
    if files.config.get("model_file") is None:
        try:
            _get_classes(files.config)
        except (Exception, SystemExit):  # a model's module exits if a package that it needs is missing
            return Blueprint(unsupported=True, unmodelled="mlx-lm cannot load this architecture")
    try:
        return _measure(files, tuning)
    except Exception as error:  # a model's own code may raise anything
        return Blueprint(unmodelled=f"the model cannot be built from config.json alone ({first_line(error, 120)})")


def _measure(files: ModelFiles, tuning: Tuning) -> Blueprint:
    model, weight_bytes = build(files)
    foreign = _foreign_quantization(files.config)
    found = Blueprint(
        layers=len(model.layers),
        modules=_module_names(model),
        weight_bytes=0 if foreign else weight_bytes,
        logit_bytes=_HALF * _vocabulary(model, files.config),
        unmodelled=f"its weights are quantized by {foreign}" if foreign else _recurrence(model),
    )
    try:
        tune(model, tuning)
    except ValueError as error:
        return found._replace(refusal=first_line(error).rstrip("."))
    trainable = dict(tree_flatten(model.trainable_parameters()))
    if tuning.kind and not trainable:
        return found._replace(refusal="it has no module that can be tuned so")
    if any(array.dtype == mx.uint32 for array in trainable.values()):
        return found._replace(refusal="quantized weights have no gradient")
    return found._replace(
        trainable={name: list(array.shape) for name, array in trainable.items()},
        trainable_bytes=_size(trainable),
        optimizer_bytes=_size(make_optimizer(model, tuning).state),
        kept_bytes=_HALF * sum(map(_kept_width, _tuned_layers(model, tuning))),
    )


def build(files: ModelFiles) -> tuple[Any, int]:
    """The frozen model, and bytes that its weights certainly take. The caller has checked that its code may run."""
    config, stored = load_config(files.folder), stored_weights(files)
    text = config.get("text_config") or {}
    stated = (part.get(key) for part in (config, text) for key in ("dtype", "torch_dtype"))
    dtype = stored.dtype or next((name for name in stated if name in ("float32", "float16", "bfloat16")), None)
    model = _instance(files, config, stored, dtype or "bfloat16")
    if not stored.dtype and stored.size:
        # A converted model often keeps the original's type in its config, and old configs name none.
        share = stored.size / _size(model.parameters())
        if (dtype == "float32" and share < 0.95) or (dtype is None and share > 1.9):
            model = _instance(files, config, stored, "float16" if dtype else "float32")
    size = _size(model.parameters())
    return model, min(size, stored.size or size)


def _instance(files: ModelFiles, config: dict[str, Any], stored: Stored, dtype: str) -> Any:
    model_class, arguments_class = _classes(files, config)
    model = model_class(arguments_class.from_dict(config))
    model.set_dtype(getattr(mx, dtype))
    if settings := config.get("quantization"):
        paths = {path for path, _ in model.named_modules()}
        # Some models rename their weights on loading, and then the stored names say nothing.
        named = stored.quantized if stored.quantized and stored.quantized <= paths else None

        def chosen(path: str, module: Any) -> Any:
            if path in settings:
                return settings[path]
            possible = hasattr(module, "to_quantized") and module.weight.shape[-1] % settings["group_size"] == 0
            return possible and (named is None or path in named)

        mode = settings.get("mode", "affine")
        nn.quantize(model, settings["group_size"], settings["bits"], mode=mode, class_predicate=chosen)
    model.freeze()
    return model


def _classes(files: ModelFiles, config: dict[str, Any]) -> tuple[Any, Any]:
    if config.get("model_file") is None:
        return _get_classes(config)
    from importlib import util

    spec: Any = util.spec_from_file_location("custom_model", files.folder / config["model_file"])
    module = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Model, module.ModelArgs


def _tuned_layers(model: Any, tuning: Tuning) -> list[Any]:
    return list(model.layers[-max(tuning.num_layers, 0) :])


def tune(model: Any, tuning: Tuning) -> None:
    if tuning.kind == "full":
        for layer in _tuned_layers(model, tuning):
            layer.unfreeze()
    elif tuning.kind:
        linear_to_lora_layers(model, tuning.num_layers, tuning.lora, use_dora=tuning.kind == "dora")


def make_optimizer(model: Any, tuning: Tuning) -> Any:
    optimizer = getattr(optimizers, _OPTIMIZERS[tuning.optimizer])(learning_rate=1e-5, **tuning.optimizer_config)
    optimizer.init(model.trainable_parameters())
    return optimizer


def _size(tree: Any) -> int:
    return sum(array.nbytes for _, array in tree_flatten(tree))


def _module_names(model: Any) -> list[list[str]]:
    """What a LoRA key can name: the modules of each layer, and last those of the whole model."""

    def names(parent: Any) -> list[str]:
        kinds = ("Linear", "Embedding")
        return [
            path
            for path, module in parent.named_modules()
            if hasattr(module, "to_lora") or any(kind.__name__.endswith(kinds) for kind in type(module).__mro__)
        ]

    return [*map(names, model.layers), names(model)]


def _foreign_quantization(config: dict[str, Any]) -> str | None:
    foreign = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if config.get("quantization") or not isinstance(foreign, dict):
        return None
    return str(foreign.get("quant_method", "another tool"))[:40]


def _recurrence(model: Any) -> str | None:
    """Such layers train token by token, which makes a graph too large to trace."""
    caches = model.make_cache() if hasattr(model, "make_cache") else []
    kinds = {type(part).__name__ for cache in caches for part in getattr(cache, "caches", [cache])}
    if "ArraysCache" in kinds:
        return "it has recurrent layers, which can need several times what the weights suggest"
    return None


def _vocabulary(model: Any, config: dict[str, Any]) -> int:
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.QuantizedEmbedding))
    rows = max((table.weight.shape[0] for table in tables), default=0)
    return min(rows, (config.get("text_config") or config).get("vocab_size") or rows)


def _kept_width(layer: Any) -> int:
    """A tuned linear layer's input must last until its gradient; equal widths may be one array."""
    widths = set()
    for module in layer.modules():
        if "lora_a" in module and module.lora_a.ndim == 2 and "linear" in module:
            widths.add(module.lora_a.shape[0])
        elif isinstance(module, nn.Linear) and module.trainable_parameters():
            widths.add(module.weight.shape[1])
    return sum(widths)
