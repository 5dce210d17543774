"""Lists the tensors of a safetensors file, without reading any."""

import json
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

_MAX_HEADER_BYTES = 100 * 2**20


class StoredTensor(NamedTuple):
    dtype: str
    shape: list[int]
    start: int  # offsets in the file
    end: int


def read_header(stream: BinaryIO) -> tuple[Any, int]:
    """The JSON at the stream's start, and the offset at which it ends. Raises ValueError if there is none."""
    length = int.from_bytes(stream.read(8), "little")
    return json.loads(stream.read(min(length, _MAX_HEADER_BYTES))), 8 + length


def stored_tensors(stream: BinaryIO) -> dict[str, StoredTensor] | None:
    """Read the header at the stream's start. None if there is none."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        header, start = read_header(stream)
        header.pop("__metadata__", None)
        return {
            name: StoredTensor(each["dtype"], each["shape"], *(start + int(at) for at in each["data_offsets"]))
            for name, each in header.items()
        }
    return None
