"""A fused model for mlx-lm.

Rounding a tuned matrix to the base's 4 bits again erases small changes. So unless `--bits` is given, the tuned matrices
get the fewest bits that keep the adapter's gain, and all others stay exactly as they are.
"""

import shlex
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import make_shards

from mlx_dataprep.errors import UsageError, program
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.records import Json
from mlx_dataprep.shipping.checkpoint import (
    Checkpoint,
    Quantization,
    Tensors,
    Weight,
    size_of,
    write_json,
    write_shards,
)
from mlx_dataprep.shipping.proof import MismatchCause, Precision
from mlx_dataprep.shipping.readback import FolderRuntime, read_model
from mlx_dataprep.shipping.readings import LogProbs, ProofRow, Runtime
from mlx_dataprep.shipping.writer import Writer

_BITS = (2, 3, 4, 5, 6, 8, 16, 32)
_GROUP_SIZES = (64, 32)


class MlxWriter(Writer):
    name = library = "mlx"
    takes = ("bits",)
    judge = "mlx-lm, reading the written files back"

    def precisions(self) -> list[Precision]:
        if (bits := self.options.bits) is not None:
            if bits not in _BITS:
                raise UsageError(f"--bits takes {', '.join(map(str, _BITS))}, not {bits}.")
            return [self._precision(bits)]
        weights = self.base.weights()
        least = min(weights[name].bits for name in self.cargo.adapter.tuned)
        return [self._precision(bits) for bits in _BITS if bits >= least]

    def _precision(self, bits: int) -> Precision:
        if bits < 16:
            return Precision(f"{bits} bits", bits, is_quantized=True)
        return Precision("float32" if bits == 32 else self.base.dtype.replace("32", "16"), bits)

    def bytes_needed(self, precision: Precision) -> int:
        return size_of(self._model(precision)[0])

    def write(self, folder: Path, precision: Precision) -> None:
        self._write_model(folder, precision)
        self.cargo.chat.write(folder, self.base.files)

    def control(self, scratch: Path, precision: Precision, rows: list[ProofRow]) -> LogProbs | None:
        if self.options.bits is None:
            return None
        self._write_model(scratch, precision, tuned=False)
        for code in self.base.files.folder.glob("*.py"):
            (scratch / code.name).symlink_to(code)
        return read_model(self._written(scratch).load, rows, f"the base model at {precision.name}", self.progress)

    def open(self, folder: Path, precision: Precision, rows: list[ProofRow]) -> AbstractContextManager[Runtime]:
        load, trust = self._written(folder).load, self.base.trust_remote_code
        return nullcontext(FolderRuntime(folder, load, trust, self.progress, as_mlx_lm=True))

    def usage(self, folder: str, precision: Precision) -> tuple[str, str]:
        return "sh", shlex.join(["mlx_lm.generate", "--model", folder, "--prompt", "Hello"])

    def next_commands(self, folder: Path, precision: Precision) -> list[list[str]]:
        generate = [program("mlx_lm.generate"), "--model", str(folder), "--prompt", "Hello"]
        return [generate, *super().next_commands(folder, precision)]

    def hint(self, cause: MismatchCause, precision: Precision) -> str:
        if self.options.bits and precision.bits < 32 and cause in ("too-coarse", "lost-adapter", "wrong-weights"):
            return "Raise --bits, or leave it out to get the fewest that keep the gain."
        return super().hint(cause, precision)

    def _written(self, folder: Path) -> Checkpoint:
        return Checkpoint(ModelFiles("the shipped model", None, folder), self.base.trust_remote_code)

    def _write_model(self, folder: Path, precision: Precision, *, tuned: bool = True) -> None:
        shards, config = self._model(precision, tuned=tuned)
        write_shards(folder, shards, "mlx", self.progress)
        write_json(folder / "config.json", self.cargo.chat.with_stops(config))

    def _model(self, precision: Precision, *, tuned: bool = True) -> tuple[dict[str, Tensors], Json]:
        """The lazy tensors by file, and `config.json`."""
        weights = self.base.weights()
        changes = self.cargo.adapter.changes(weights) if tuned else {}
        tensors: Tensors = {}
        quantized: dict[str, Quantization] = {}
        for name, weight in weights.items():
            quantization, dtype = self._storage(weight, precision, is_tuned=name in changes)
            tensors |= weight.stored_as(name, quantization, dtype, changes.get(name))
            if quantization:
                quantized[name.rpartition(".")[0]] = quantization
        shards = make_shards(tensors)
        names = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
        files = dict(zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True))
        return files, _config(self.base.files.config, quantized)

    def _storage(self, weight: Weight, precision: Precision, *, is_tuned: bool) -> tuple[Quantization | None, Any]:
        """How to store a parameter: its quantization, and its type."""
        if not self.options.bits and not (is_tuned and precision.bits > weight.bits):
            return weight.storage
        if precision.is_quantized:
            return _quantization(weight, precision.bits), weight.dtype
        # A model may keep a few small parameters in float32 on purpose.
        is_usual = weight.dtype == getattr(mx, self.base.dtype)
        return None, getattr(mx, precision.name) if is_usual else weight.dtype


def _quantization(weight: Weight, bits: int) -> Quantization | None:
    if not weight.quantizes:
        return None
    if isinstance(weight.quantizes, dict):  # such as a router, which the model wants finer than the rest
        bits = max(bits, weight.quantizes.get("bits", 0))
    if (own := weight.quantization) and (own.bits == bits or own.mode == "affine"):
        return own._replace(bits=bits)
    return next((Quantization(size, bits) for size in _GROUP_SIZES if weight.shape[-1] % size == 0), None)


def _config(config: Json, quantized: dict[str, Quantization]) -> Json:
    """`config` with the commonest quantization as its default, and each other one under its layer's name."""
    config = {key: value for key, value in config.items() if key not in ("quantization", "quantization_config")}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = _config(text, {})
    if not quantized:
        return config
    usual = max(dict.fromkeys(quantized.values()), key=list(quantized.values()).count)
    section = usual._asdict() | {path: own._asdict() for path, own in quantized.items() if own != usual}
    return config | {"quantization": section, "quantization_config": section}


WRITER = MlxWriter
