"""Lists the tensors of a safetensors file, without reading any."""

import json
from contextlib import suppress
from typing import BinaryIO, NamedTuple

_MAX_HEADER_BYTES = 100 * 2**20


class StoredTensor(NamedTuple):
    dtype: str
    shape: list[int]
    start: int  # offsets in the file
    end: int


def stored_tensors(stream: BinaryIO) -> dict[str, StoredTensor] | None:
    """Read the header at the stream's start. None if there is none."""
    length = int.from_bytes(stream.read(8), "little")
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        header = json.loads(stream.read(min(length, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        return {
            name: StoredTensor(each["dtype"], each["shape"], *(8 + length + int(at) for at in each["data_offsets"]))
            for name, each in header.items()
        }
    return None
