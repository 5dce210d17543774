"""Builds the model that the trainer would tune, from `config.json` alone. MLX is lazy, so no weight is made."""

import inspect
import io
import json
from contextlib import nullcontext, redirect_stdout, suppress
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_config, load_model

from mlx_dataprep.errors import first_line
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.objectives.chunked_recurrence import delta_heads
from mlx_dataprep.objectives.comparison import unsupported
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight.memory.gated_delta import loop_placeholders
from mlx_dataprep.preflight.memory.graph import export
from mlx_dataprep.preflight.memory.specs import Blueprint, Tuning
from mlx_dataprep.preflight.weights import Stored, stored_weights

# From a config to the model's classes. The function is private, but it is the default of a public argument.
_find_classes = inspect.signature(load_model).parameters["get_model_classes"].default
if not callable(_find_classes):
    raise ImportError("load_model names no function that finds a model's classes")

_HALF = 2  # bytes in the smallest type that activations have
_HEAD = "lm_head"
_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "muon": "Muon", "sgd": "SGD", "adafactor": "Adafactor"}


def describe(files: ModelFiles, tuning: Tuning) -> Blueprint:
    """Describe the tuned model. The caller has checked that the model's own code may run."""
    if problem := _import_problem(files):
        return Blueprint(unsupported=problem, not_modelled="mlx-lm cannot load this architecture")
    try:
        return _describe(files, tuning)
    except (Exception, SystemExit) as error:  # a model's own code may raise anything
        return Blueprint(not_modelled=f"the model cannot be built from config.json alone ({first_line(error, 120)})")


def _import_problem(files: ModelFiles) -> str | None:
    """Why the model's module cannot be imported. Some modules print what to install, and exit."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            _classes(files, files.config)
    except SystemExit as error:
        said = printed.getvalue().strip() or repr(error.code)
        return f"its module exits with {json.dumps(said.splitlines()[0][:120])}"
    except Exception as error:
        return first_line(error, 120).rstrip(".") or type(error).__name__
    return None


def loading_error(files: ModelFiles, trust_remote_code: bool) -> str:
    """Load the weights lazily with mlx-lm's own loader, which compares their names and shapes with the model's."""
    if _foreign_quantization(files.config):  # converting such weights reads them
        return ""
    try:
        load_model(files.folder, lazy=True, trust_remote_code=trust_remote_code)
    except KeyError as error:
        return f"it lacks {first_line(error, 120)}"
    except ValueError as error:
        text = " ".join(str(error).split()).rstrip(".")
        return text if len(text) <= 200 else f"{text[:200]}..."
    except (Exception, SystemExit):  # no verdict on the weights
        return ""
    return ""


def _describe(files: ModelFiles, tuning: Tuning) -> Blueprint:
    model, weight_bytes = build(files)
    foreign = _foreign_quantization(files.config)
    embedding_rows, vocabulary = _vocabulary(model, files.config)
    found = Blueprint(
        layers=len(model.layers),
        embedding_rows=embedding_rows,
        modules=_module_names(model),
        weight_bytes=0 if foreign else weight_bytes,
        logit_bytes=_HALF * vocabulary,
        not_modelled=f"its weights are quantized by {foreign}" if foreign else None,
    )
    try:
        tune(model, tuning)
    except ValueError as error:
        return found._replace(refusal=first_line(error).rstrip("."))
    trainable = dict(tree_flatten(model.trainable_parameters()))
    if tuning.kind and not trainable:
        return found._replace(refusal="it has no module that can be tuned this way")
    if any(array.dtype == mx.uint32 for array in trainable.values()):
        return found._replace(refusal="quantized weights have no gradient")
    gated_delta = _has_gated_delta(model)
    if not foreign and _loops_over_tokens(model, gated_delta):
        reason = "it has recurrent layers, which can need several times what the weights suggest"
        found = found._replace(not_modelled=reason)
    return found._replace(
        gated_delta=gated_delta,
        nan_update=_nan_update(tuning, {array.dtype for array in trainable.values()}),
        trainable={name: list(array.shape) for name, array in trainable.items()},
        trainable_bytes=_size(trainable),
        optimizer_bytes=_size(make_optimizer(model, tuning).state),
        kept_bytes=_HALF * sum(map(_kept_width, _tuned_layers(model, tuning))),
    )


def build(files: ModelFiles) -> tuple[Any, int]:
    """Return the model with every weight frozen, and a lower bound on the weights' bytes."""
    config, stored = load_config(files.folder), stored_weights(files)
    stated = (part.get(key) for part in (config, _text_config(config)) for key in ("dtype", "torch_dtype"))
    dtype = stored.dtype or next((name for name in stated if name in ("float32", "float16", "bfloat16")), None)
    model = _as_loaded(files, config, stored, dtype or "bfloat16")
    if not stored.dtype and stored.size:
        # A converted model often keeps the original's type in its config, and old configs name none.
        share = stored.size / _size(model.parameters())
        if (dtype == "float32" and share < 0.95) or (dtype is None and share > 1.9):
            model = _as_loaded(files, config, stored, "float16" if dtype else "float32")
    size = _size(model.parameters())
    return model, min(size, stored.size or size)


def _as_loaded(files: ModelFiles, config: dict[str, Any], stored: Stored, dtype: str) -> Any:
    """The model with or without its output head. Some, such as Gemma 3, tie it on loading if the weights have none."""
    instance = partial(_instance, files, config, stored, dtype)
    if stored.names:
        return instance(has_head=any(_HEAD in name.split(".") for name in stored.names))
    if stored.size:
        models = (instance(has_head=True), instance(has_head=False))
        return min(models, key=lambda model: abs(_size(model.parameters()) - (stored.size or 0)))
    return instance(has_head=any(part.get("tie_word_embeddings") is False for part in (config, _text_config(config))))


def _instance(files: ModelFiles, config: dict[str, Any], stored: Stored, dtype: str, *, has_head: bool) -> Any:
    model_class, arguments_class = _classes(files, config)
    model = model_class(arguments_class.from_dict(config))
    if not has_head:
        names = [name for name, _ in tree_flatten(model.parameters())]
        with suppress(Exception):  # most models have nothing to tie, and may miss their layers' weights here
            model.sanitize({name: mx.zeros((1, 1)) for name in names if not {_HEAD, "layers"} & {*name.split(".")}})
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
        return _find_classes(config=config)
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
    optimizer = _optimizer(tuning)
    optimizer.init(model.trainable_parameters())
    return optimizer


def _optimizer(tuning: Tuning) -> Any:
    return getattr(optimizers, _OPTIMIZERS[tuning.optimizer])(learning_rate=1e-5, **(tuning.optimizer_config or {}))


def _nan_update(tuning: Tuning, dtypes: set[Any]) -> str | None:
    """Run two updates on a few numbers. Return the name of a type in which they are not finite.

    LoRA starts one matrix at zero, so the other's first gradient is exactly zero. Any model has some tiny gradients.
    """
    for dtype in sorted(dtypes, key=str):
        small = mx.array([[1e-2, -2e-2], [1e-4, -1e-4]], dtype)
        weights, gradients = {"any": small + 0.02}, {"any": small}
        if tuning.kind != "full":
            weights |= {"lora_a": small + 0.02, "lora_b": mx.zeros_like(small)}
            gradients |= {"lora_a": mx.zeros_like(small), "lora_b": small}
        optimizer = _optimizer(tuning)
        for _ in range(2):
            weights = optimizer.apply_gradients(gradients, weights)
        if not all(np.isfinite(np.array(array.astype(mx.float32))).all() for array in weights.values()):
            return str(dtype).rpartition(".")[2]
    return None


def unsupported_steps(files: ModelFiles, tuning: Tuning, objective: str) -> dict[str, str]:
    model, _ = build(files)
    tune(model, tuning)
    return unsupported(model, Objective(objective), CheaperSteps(lean=True, shared_start=True, shared_prompt=True))


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("text_config") or {}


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
    """The method's name, if a tool other than MLX quantized the weights."""
    foreign = config.get("quantization_config") or _text_config(config).get("quantization_config")
    if config.get("quantization") or not isinstance(foreign, dict):
        return None
    return str(foreign.get("quant_method", "another tool"))[:40]


def _has_gated_delta(model: Any) -> bool:
    try:
        return bool(delta_heads(model))
    except Exception:  # the trace will say what is wrong
        return False


def _loops_over_tokens(model: Any, gated_delta: bool) -> bool:
    """Whether the model has recurrent layers that add operations for every token. Their graph is too large to trace."""
    caches = model.make_cache() if hasattr(model, "make_cache") else []
    if not any(type(part).__name__ == "ArraysCache" for cache in caches for part in getattr(cache, "caches", [cache])):
        return False
    weights = tree_flatten(model.parameters())

    def forward(tokens: Any, *arrays: Any) -> list[Any]:
        model.update(tree_unflatten([(name, array) for (name, _), array in zip(weights, arrays, strict=True)]))
        return [model(tokens)]

    def operations(length: int) -> int:
        arguments = [mx.zeros((1, length), mx.int32), *(array for _, array in weights)]
        return len(export(forward, arguments, lambda _: "activations").operations)

    model.eval()  # no dropout
    try:
        with loop_placeholders() if gated_delta else nullcontext():
            return operations(6) > operations(5)
    except Exception:  # a model's own code may raise anything
        return True
    finally:
        model.update(tree_unflatten(weights))
        model.train()


def _vocabulary(model: Any, config: dict[str, Any]) -> tuple[int, int]:
    """Return the rows of the token embedding, and a lower bound on the logits of one token."""
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.QuantizedEmbedding))
    sizes = sorted(table.weight.shape[0] for table in tables) or [0]
    stated = (config.get("text_config") or config).get("vocab_size") or sizes[-1]
    # The token embedding may be padded, and other tables, such as one of positions, may be larger still.
    rows = next((size for size in sizes if size >= stated), sizes[-1])
    return rows, min(rows, stated)


def _kept_width(layer: Any) -> int:
    """The numbers per token that a layer keeps for its gradients: tuned linear layers' inputs, each width once."""
    widths = set()
    for module in layer.modules():
        if getattr(module.get("lora_a"), "ndim", 0) == 2 and "linear" in module:
            widths.add(module.lora_a.shape[0])
        elif isinstance(module, nn.Linear) and module.trainable_parameters():
            widths.add(module.weight.shape[1])
    return sum(widths)
