"""Reads what the files of a model or an adapter say about its weights, without loading any."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

from mlx_dataprep.model.files import WEIGHT_FILES, ModelFiles, has_weights
from mlx_dataprep.model.tensor_files import StoredTensor, stored_tensors
from mlx_dataprep.storage.atomic import is_litter

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Stored:
    """The weights as stored. A field is None or empty where the files do not tell."""

    dtype: str | None
    size: int | None
    names: list[str]

    @property
    def quantized(self) -> frozenset[str]:
        """The paths of the modules that have scales."""
        return frozenset(name.removesuffix(".scales") for name in self.names if name.endswith(".scales"))


def tensor_headers(path: Path) -> dict[str, StoredTensor] | None:
    """Read a safetensors file's header. None if the file has none."""
    with suppress(OSError), path.open("rb") as stream:
        return stored_tensors(stream)
    return None


def damage(path: Path) -> str | None:
    """What is wrong with a safetensors file, as the end of a sentence about it."""
    tensors = tensor_headers(path)
    if tensors is None:
        return "is damaged, or is no safetensors file"
    size, needed = path.stat().st_size, max((tensor.end for tensor in tensors.values()), default=0)
    return f"is cut short: it has {size:,} of {needed:,} bytes" if size < needed else None


def is_lfs_pointer(path: Path) -> bool:
    """Whether the file is the stub that git leaves where it has not fetched a large file."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(64).startswith(b"version https://git-lfs")
    return False


def weight_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob(WEIGHT_FILES[0]) if path.is_file() and not is_litter(path.name))


def stored_weights(model: ModelFiles) -> Stored:
    if has_weights(model.folder):
        files = weight_files(model.folder)
        tensors = {name: tensor for path in files for name, tensor in (tensor_headers(path) or {}).items()}
        elements: Counter[str] = Counter()
        for dtype, shape, *_ in tensors.values():
            if dtype in _FLOATS:
                elements[_FLOATS[dtype]] += prod(shape)
        if elements:
            size = sum(path.stat().st_size for path in files)
            return Stored(elements.most_common(1)[0][0], size, list(tensors))
    return Stored(None, model.weight_bytes, _indexed_names(model.folder))


def _indexed_names(folder: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"])
    return []
