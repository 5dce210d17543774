"""Reads an export's arrays through a memory map, so that their size does not matter."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlx_dataprep.exports.documents import BadIndex, Numbers

_STEP = 2**22


def mapped(path: Path, dtype: str, offset: int = 0, count: int | None = None) -> Numbers:
    """Little-endian numbers: `count` of them, or the whole file."""
    kind, size = np.dtype(dtype).newbyteorder("<"), path.stat().st_size
    if count is None:
        count, rest = divmod(size, kind.itemsize)
        if rest:
            raise BadIndex(path.name, f"Its size is no whole number of {dtype} values.")
    return np.memmap(path, kind, "r", offset, (count,)) if count else np.empty(0, kind)


def steps(count: int) -> Iterator[slice]:
    """Slices that overlap by one, to compare neighbours in bounded memory."""
    return (slice(start, start + _STEP + 1) for start in range(0, count, _STEP))


def runs_up_to(values: Numbers, last: int) -> bool:
    """Do the values go from 0 to `last` without ever falling?"""
    ordered = all((values[part][1:] >= values[part][:-1]).all() for part in steps(len(values)))
    return bool(len(values) and values[0] == 0 and values[-1] == last and ordered)
