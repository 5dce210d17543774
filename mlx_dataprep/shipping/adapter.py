"""Reads an mlx-lm adapter as the changes that it makes to its base model's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_dataprep.errors import SourceError
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.adapter_files import ADAPTER, ADAPTER_CONFIG
from mlx_dataprep.preflight.weights import damage
from mlx_dataprep.shipping.checkpoint import Checkpoint, Tensors, Weight


@dataclass(frozen=True)
class LowRank:
    """LoRA's change to a matrix, `scale * b @ a`, in the matrix's own orientation."""

    a: Any  # (rank, columns); experts have one more axis in front
    b: Any  # (rows, rank)
    magnitude: Any = None  # under DoRA, the norm that each row is given

    def change(self, weight: Weight, scale: float) -> Any:
        change = (scale * self.b) @ self.a
        if self.magnitude is None:
            return change
        adapted = weight.values() + change
        return adapted * (self.magnitude / mx.linalg.norm(adapted, axis=1))[:, None] - weight.values()


@dataclass(frozen=True)
class Adapter:
    folder: Path
    kind: str  # lora, dora or full
    rank: int
    scale: float
    factors: dict[str, LowRank]  # by mlx-lm's name of the matrix; empty for a full fine-tune
    tuned: frozenset[str]  # the names of the parameters that it changes

    @classmethod
    def open(cls, folder: Path, base: Checkpoint) -> "Adapter":
        if fault := damage(folder / ADAPTER):
            raise SourceError(f"{folder / ADAPTER} {fault}. Copy the adapter's folder again.")
        base.load(folder)  # refuses a damaged configuration
        config = ModelFiles(str(folder), None, folder).read_json(ADAPTER_CONFIG)
        kind, tensors = config.get("fine_tune_type", "lora"), mx.load(str(folder / ADAPTER))
        weights = base.weights()
        if kind == "full":
            if foreign := sorted(name for name in tensors if name not in weights):
                raise SourceError(f"The adapter tunes {foreign[0]}, which {base.files.id} lacks. Check --model.")
            return cls(folder, kind, 0, 1.0, {}, frozenset(tensors))
        settings = config["lora_parameters"]
        paths = sorted({name.rpartition(".")[0] for name in tensors})
        if not paths or any(f"{path}.lora_{half}" not in tensors for path in paths for half in "ab"):
            raise SourceError(f"{folder / ADAPTER} lacks some of LoRA's tensors. Copy the adapter's folder again.")
        factors = {f"{path}.weight": _factors(tensors, path, weights.get(f"{path}.weight")) for path in paths}
        return cls(folder, kind, settings["rank"], float(settings["scale"]), factors, frozenset(factors))

    @property
    def has_experts(self) -> bool:
        return any(factors.a.ndim > 2 for factors in self.factors.values())

    def changes(self, weights: Mapping[str, Weight]) -> Tensors:
        """What it adds to each parameter that it tunes, in float32."""
        if self.kind != "full":
            return {name: factors.change(weights[name], self.scale) for name, factors in self.factors.items()}
        tuned = mx.load(str(self.folder / ADAPTER))
        return {name: array.astype(mx.float32) - weights[name].values() for name, array in tuned.items()}


def _factors(tensors: Tensors, path: str, weight: Weight | None) -> LowRank:
    if weight is None:
        raise SourceError(f"The adapter tunes {path}, which is no plain matrix. Fuse it with mlx_lm.fuse instead.")
    first, second = (tensors[f"{path}.lora_{half}"].astype(mx.float32) for half in "ab")
    magnitude = tensors.get(f"{path}.m")
    if first.ndim > 2:
        return LowRank(first, second)
    return LowRank(second, first, magnitude) if weight.is_embedding else LowRank(first.T, second.T, magnitude)
