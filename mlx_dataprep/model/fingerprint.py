"""A cheap fingerprint of a local model's weights.

It covers every tensor's name, type and shape, and a sample of every tensor's bytes, so a fine-tune that changed one
tensor gets another fingerprint. Paths, file times and the division into shards are no part of it. Manifests and run
records store it, so the formula must not change.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mlx_dataprep.model.tensor_files import stored_tensors

_READ_WHOLE = 2**26  # a model up to this size is not sampled
_WINDOWS, _WINDOW_BYTES = 8, 2**12


class _Tensor(NamedTuple):
    label: str
    start: int
    size: int


def fingerprint(paths: list[Path]) -> str:
    """Fingerprint a model's safetensors files."""
    read_whole = sum(path.stat().st_size for path in paths) <= _READ_WHOLE
    digests = []
    for path in paths:
        with path.open("rb") as stream:
            for tensor in _tensors(stream):
                digest = hashlib.sha256(tensor.label.encode())
                for offset, size in [(0, tensor.size)] if read_whole else _windows(tensor.size):
                    digest.update(os.pread(stream.fileno(), size, tensor.start + offset))
                digests.append(digest.digest())
    return "weights-" + hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def _windows(size: int) -> list[tuple[int, int]]:
    """Evenly spaced offsets and lengths that include the tensor's first and last bytes."""
    if size <= _WINDOWS * _WINDOW_BYTES:
        return [(0, size)]
    return [(number * (size - _WINDOW_BYTES) // (_WINDOWS - 1), _WINDOW_BYTES) for number in range(_WINDOWS)]


def _tensors(stream: BinaryIO) -> list[_Tensor]:
    """The tensors that the header lists. A damaged file counts as one tensor; the check reports the damage."""
    size, tensors = os.fstat(stream.fileno()).st_size, stored_tensors(stream)
    if tensors is None or not all(0 <= each.start <= each.end <= size for each in tensors.values()):
        return [_Tensor(str(size), 0, size)]
    return [
        _Tensor(json.dumps([name, each.dtype, each.shape]), each.start, each.end - each.start)
        for name, each in tensors.items()
    ]
