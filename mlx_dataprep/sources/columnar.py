"""Parquet and Arrow files, and their values as JSON."""

import base64
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

from mlx_dataprep.errors import SourceError, first_line, import_extra
from mlx_dataprep.sources.raw import RawRow

BATCH_ROWS = 128


def read_columnar(name: str, stream: BinaryIO, container: str) -> Iterator[RawRow]:
    arrow = import_extra("pyarrow", "parquet", f"Reading {name}")
    number = 0
    try:
        for batch in _parquet(stream) if container == "parquet" else _arrow(stream):
            batch.validate(full=True)  # the IPC reader trusts a file's offsets
            for start in range(0, len(batch), BATCH_ROWS):
                for value in batch.slice(start, BATCH_ROWS).to_pylist():
                    number += 1
                    yield RawRow(name, number, as_json(value))
    except (arrow.ArrowException, OSError, ValueError, OverflowError, KeyError, RecursionError) as error:
        after = f" after row {number:,}" if number else ""
        raise SourceError(
            f"Cannot read {name} as {container}{after}: {first_line(error).rstrip('.')}. Download or export it again."
        ) from None


def _parquet(stream: BinaryIO) -> Iterator[Any]:
    from pyarrow import parquet

    file = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    return file.iter_batches(BATCH_ROWS, use_threads=False)


def _arrow(stream: BinaryIO) -> Iterator[Any]:
    from pyarrow import ipc

    stream.seek(0)
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not is_file:
        return iter(ipc.open_stream(stream))
    file = ipc.open_file(stream)
    return map(file.get_batch, range(file.num_record_batches))


def as_json(value: Any) -> Any:
    """A table gives each row and message every key that any has, as null. Those go; a null `content` is meant."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        pairs = ((str(key), as_json(item)) for key, item in value.items())
        return {key: item for key, item in pairs if item is not None or key == "content"}
    if isinstance(value, list):
        if value and all(type(item) is tuple for item in value):  # a map
            return {str(key): as_json(item) for key, item in value}
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # pandas writes NaN for an empty cell
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"base64": base64.b64encode(value).decode()}
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
