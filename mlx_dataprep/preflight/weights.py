"""What the files of a model or an adapter say about its weights, read without loading any."""

import json
import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

from mlx_dataprep.model.files import WEIGHT_FILES, ModelFiles, has_weights
from mlx_dataprep.storage.atomic import is_litter

ADAPTER = "adapters.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MAX_HEADER_BYTES = 100 * 2**20


@dataclass(frozen=True)
class Stored:
    """Each field is None where the files do not tell."""

    dtype: str | None
    size: int | None
    quantized: frozenset[str] | None  # the paths of the modules that have scales


def tensor_headers(path: Path) -> dict[str, tuple[str, list[int]]] | None:
    """Each tensor's type and shape, or None if this is no safetensors file."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError), path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length <= _MAX_HEADER_BYTES:
            header = json.loads(stream.read(length))
            return {name: (about["dtype"], about["shape"]) for name, about in header.items() if name != "__metadata__"}
    return None


def weight_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(WEIGHT_FILES[0]) if path.is_file() and not is_litter(path.name))


def checkpoints(folder: Path) -> dict[int, Path]:
    """An adapter folder's numbered weights, by iteration."""
    matches = [re.fullmatch(rf"([0-9]{{7,}})_{re.escape(ADAPTER)}", path.name) for path in folder.glob(f"*_{ADAPTER}")]
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def has_adapter(folder: Path) -> bool:
    return os.path.exists(folder / ADAPTER) or bool(checkpoints(folder))


def stored_weights(model: ModelFiles) -> Stored:
    if has_weights(model.folder):
        files = weight_files(model.folder)
        tensors = {name: about for path in files for name, about in (tensor_headers(path) or {}).items()}
        elements: Counter[str] = Counter()
        for dtype, shape in tensors.values():
            if dtype in _FLOATS:
                elements[_FLOATS[dtype]] += prod(shape)
        if elements:
            size = sum(path.stat().st_size for path in files)
            return Stored(elements.most_common(1)[0][0], size, _with_scales(list(tensors)))
    return Stored(None, model.weight_bytes, _with_scales(_indexed_names(model.folder)))


def _indexed_names(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"])
    return []


def _with_scales(names: list[str]) -> frozenset[str] | None:
    return frozenset(name.removesuffix(".scales") for name in names if name.endswith(".scales")) or None
