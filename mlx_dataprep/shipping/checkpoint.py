"""Reads and writes a model's weights one tensor at a time.

Every array here is lazy. It takes memory from when it is evaluated until it is dropped, so callers take the entries
out of a dictionary as they use them.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_dataprep.evaluation.models import load
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.weights import weight_files
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Json

Tensors = dict[str, Any]  # lazy arrays by name

_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    **{f"{sign}int{bits}": f"{letter}{bits}" for sign, letter in (("", "I"), ("u", "U")) for bits in (8, 16, 32, 64)},
}
_QUANTIZED_PARTS = ("weight", "scales", "biases")
# The names of a plain transformers decoder. mlx-lm keeps such matrices and vectors as they are.
_PLAIN_NAME = re.compile(r"(lm_head|model\.(embed_tokens|norm|layers\.\d+\.[\w.]+))\.(weight|bias)")


class Quantization(NamedTuple):
    group_size: int
    bits: int
    mode: str = "affine"


@dataclass(frozen=True)
class Weight:
    """One parameter, as mlx-lm holds it once the model is loaded."""

    parts: Tensors  # by the last word of the name: the parameter itself, and scales and biases if it is quantized
    shape: tuple[int, ...]
    dtype: Any
    layer: type  # the class of the module that has it
    quantization: Quantization | None = None
    quantizes: bool | Json = False  # whether mlx_lm.convert would, or the settings that the model wants for it

    @property
    def is_embedding(self) -> bool:
        return issubclass(self.layer, nn.Embedding | nn.QuantizedEmbedding)

    @property
    def bits(self) -> int:
        return self.quantization.bits if self.quantization else 8 * self.dtype.size

    @property
    def storage(self) -> tuple[Quantization | None, Any]:
        return self.quantization, self.dtype

    def stored_as(self, name: str, quantization: Quantization | None, dtype: Any, change: Any = None) -> Tensors:
        """The tensors that hold this parameter, plus any `change`, by their full names."""
        path, _, last = name.rpartition(".")
        parts = self.parts
        if change is not None or (quantization, dtype) != self.storage:
            parts = {last: (self.values() if change is None else self.values() + change).astype(dtype)}
            if quantization:
                parts = dict(zip(_QUANTIZED_PARTS, mx.quantize(parts[last], **quantization._asdict()), strict=False))
        return {f"{path}.{part}".lstrip("."): array for part, array in parts.items()}

    def values(self, rows: Any = None) -> Any:
        """The parameter in float32: all of it, or these rows of it as a matrix."""
        parts = list(self.parts.values())
        if rows is not None:
            parts = [part.reshape(-1, part.shape[-1])[mx.array(rows)] for part in parts]
        if self.quantization:
            parts = [mx.dequantize(*parts, **self.quantization._asdict(), dtype=mx.float32)]
        return parts[0].astype(mx.float32)

    def rounded(self, values: Any) -> Any:
        """What this parameter's quantization would leave of `values`."""
        if not self.quantization:
            return values
        settings = self.quantization._asdict()
        return mx.dequantize(*mx.quantize(values.astype(self.dtype), **settings), **settings, dtype=mx.float32)


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder, seen as its files store it and as mlx-lm loads it. The two can differ."""

    files: ModelFiles
    trust_remote_code: bool = False

    def load(self, adapter: Path | None = None) -> Any:
        return load(self.files.folder, adapter, self.trust_remote_code, lazy=True)

    def weights(self) -> dict[str, Weight]:
        """The parameters under mlx-lm's names."""
        model = self.load()
        wanted = getattr(model, "quant_predicate", None) or (lambda *_: True)
        modules, parameters, found = dict(model.named_modules()), dict(tree_flatten(model.parameters())), {}
        for name, array in sorted(parameters.items()):
            path, _, last = name.rpartition(".")
            module = modules.get(path)
            if not (hasattr(module, "bits") and f"{path}.scales" in parameters and last in _QUANTIZED_PARTS):
                can_be = last == "weight" and hasattr(module, "to_quantized") and not self.is_quantized
                quantizes = can_be and wanted(path, module)
                found[name] = Weight({last: array}, array.shape, array.dtype, type(module), None, quantizes)
            elif last == "weight":
                found[name] = _quantized_weight(module, wanted(path, module) or True)
        return found

    def shards(self) -> dict[str, Tensors]:
        """The stored tensors, by the name of their file."""
        return {path.name: dict(sorted(mx.load(str(path)).items())) for path in weight_files(self.files.folder)}

    def stored(self) -> Tensors:
        return {name: array for shard in self.shards().values() for name, array in shard.items()}

    @cached_property
    def size(self) -> int:
        return sum(path.stat().st_size for path in weight_files(self.files.folder))

    @cached_property
    def dtype(self) -> str:
        """The type in which it computes."""
        return dtype_name(max(self.weights().values(), key=lambda weight: int(np.prod(weight.shape))).dtype)

    @property
    def is_quantized(self) -> bool:
        sections = (self.files.config, self.files.config.get("text_config") or {})
        return any(section.get(key) for section in sections for key in ("quantization", "quantization_config"))

    @cached_property
    def is_converted(self) -> bool:
        """Whether mlx-lm saved it in a layout of its own, which other runtimes misread, often with no error."""
        if mx.load(str(weight_files(self.files.folder)[0]), return_metadata=True)[1].get("format") == "pt":
            return False
        stored = self.stored()
        is_plain = all(_PLAIN_NAME.fullmatch(name) and array.ndim <= 2 for name, array in stored.items())
        return not is_plain and self.stored_names == {name: name for name in stored}

    @cached_property
    def stored_names(self) -> dict[str, str]:
        """For each parameter that mlx-lm loads unchanged, its name in the files."""
        stored = self.stored()
        names = {id(array): name for name, array in stored.items()}
        return {name: names[id(array)] for name, array in self._sanitize(stored).items() if id(array) in names}

    def as_stored(self, changes: Tensors) -> Tensors:
        """Turn changes to mlx-lm's parameters into changes to the stored tensors.

        On loading, mlx-lm may transpose, split or stack a tensor, or add a constant to it. The gradient of such a step
        undoes it for a change, so no model needs code of its own here.
        """
        found = {self.stored_names[name]: change for name, change in changes.items() if name in self.stored_names}
        if rest := {name: change for name, change in changes.items() if name not in self.stored_names}:
            stored, direct = self.stored(), set(self.stored_names.values())
            others = [name for name in stored if name not in direct and mx.issubdtype(stored[name].dtype, mx.floating)]

            def loaded(*arrays: Any) -> list[Any]:
                parameters = self._sanitize(stored | dict(zip(others, arrays, strict=True)))
                return [parameters[name] for name in rest]

            _, undone = mx.vjp(loaded, [mx.zeros(stored[name].shape) for name in others], list(rest.values()))
            found |= zip(others, undone, strict=True)
        return found

    def _sanitize(self, stored: Tensors) -> Tensors:
        model = self.load()
        if not hasattr(model, "sanitize"):
            return stored
        # `sanitize` may change its model, so it gets one that has loaded nothing.
        return type(model)(model.args if hasattr(model, "args") else model.config).sanitize(dict(stored))


def _quantized_weight(module: Any, quantizes: bool | Json) -> Weight:
    parts = {name: module[name] for name in _QUANTIZED_PARTS if module.get(name) is not None}
    shape = (*module.weight.shape[:-1], module.weight.shape[-1] * 32 // module.bits)
    dtype = module.scales.dtype if module.mode == "affine" else mx.bfloat16
    quantization = Quantization(module.group_size, module.bits, module.mode)
    return Weight(parts, shape, dtype, type(module), quantization, quantizes)


def dtype_name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def size_of(shards: Mapping[str, Tensors]) -> int:
    return sum(array.nbytes for shard in shards.values() for array in shard.values())


def write_shards(folder: Path, shards: dict[str, Tensors], layout: str, progress: Progress) -> None:
    """Write safetensors files, with an index if there are several. `layout` is "pt" or "mlx". Empties `shards`."""
    progress.start("Writing the weights", size_of(shards))
    if len(shards) > 1:
        places = {name: file for file, shard in shards.items() for name in shard}
        index = {"metadata": {"total_size": size_of(shards)}, "weight_map": places}
        write_json(folder / "model.safetensors.index.json", index)
    for file, shard in shards.items():
        _write_tensors(folder / file, shard, layout, progress)


def _write_tensors(path: Path, tensors: Tensors, layout: str, progress: Progress) -> None:
    """MLX's own writer would evaluate all of a file's tensors at once."""
    header: Json = {"__metadata__": {"format": layout}}
    end = 0
    for name in tensors:
        dtype, shape, start = _DTYPES[dtype_name(tensors[name].dtype)], tensors[name].shape, end
        end += tensors[name].nbytes
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in list(tensors):
            progress.advance(stream.write(memoryview(mx.contiguous(tensors.pop(name).reshape(-1)).view(mx.uint8))))
            mx.clear_cache()


def write_json(path: Path, content: Json) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
