"""Reads a file as UTF-8 chunks and lines, hashing, decompressing and transcoding it in bounded memory."""

import codecs
import hashlib
import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from mlx_dataprep.errors import SourceError, UsageError, first_line
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import SourceFile
from mlx_dataprep.sources.archives import EXPANSION_ALLOWANCE, MAX_EXPANSION, is_member, open_file
from mlx_dataprep.sources.blocks import changed

CHUNK = 2**20
# zstd can turn 4 bytes into 128 KiB and takes no output limit, so the input goes in by small steps.
_STEP = 1024
_GZIP = b"\x1f\x8b"
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    """Replace undecodable bytes with invalid UTF-8, so that only their row is refused later."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff" + error.object[error.start : error.end].hex(), error.end


codecs.register_error("mlx-dataprep-mark", _mark_undecodable)


class InputFile:
    """An open file, and the hash of the bytes that were read from it."""

    def __init__(self, name: str, stream: BinaryIO, progress: Progress) -> None:
        self.name, self.stream, self._progress = name, stream, progress
        self._stat = None if is_member(name) else os.fstat(stream.fileno())  # an archive has checksums
        self._hash = hashlib.sha256()
        self._size = 0

    def chunks(self) -> Iterator[bytes]:
        while chunk := self.stream.read(CHUNK):
            self._hash.update(chunk)
            self._size += len(chunk)
            self._progress.advance(len(chunk))
            yield chunk

    def finish(self) -> SourceFile:
        if (before := self._stat) and stat.S_ISREG(before.st_mode):
            now = os.fstat(self.stream.fileno())
            if (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
                raise changed(Path(self.name))
        return SourceFile(self.name, self._hash.hexdigest(), self._size)


@contextmanager
def input_file(name: str, progress: Progress) -> Iterator[InputFile]:
    try:
        with open_file(name) as stream:
            yield InputFile(name, stream, progress)
    except OSError as error:
        raise SourceError(f"Cannot read {name}: {error.strerror or first_line(error)}.") from None


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The first CHUNK bytes or more, and an iterator over all the chunks, those included."""
    head = bytearray()
    for chunk in chunks:
        head += chunk
        if len(head) >= CHUNK:
            break
    return bytes(head), chain([bytes(head)], chunks)


def is_compressed(head: bytes) -> bool:
    return head.startswith(_GZIP) or bool(_ZSTD.match(head))


def decompressed(name: str, head: bytes, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress gzip or zstd. Output that expands too fast is held back, so a bomb is refused before it is parsed."""
    held: list[bytes] = []
    waiting = credit = 0
    for used, piece in _inflate(name, head.startswith(_GZIP), chunks):
        held.append(piece)
        waiting += len(piece)
        credit = min(credit + used * MAX_EXPANSION - len(piece), EXPANSION_ALLOWANCE)
        if credit >= 0 and waiting >= CHUNK:
            yield from _released(held)
            waiting = 0
        elif waiting > EXPANSION_ALLOWANCE:
            raise SourceError(
                f"{name} expands to over {MAX_EXPANSION} times its size, as a decompression bomb does."
                " If you trust it, decompress it yourself and name the result."
            )
    yield from _released(held)


def _released(held: list[bytes]) -> Iterator[bytes]:
    data = b"".join(held)
    held.clear()
    return (data[start : start + CHUNK] for start in range(0, len(data), CHUNK))


def _inflate(name: str, gzip: bool, chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the bytes consumed and the output, step by step. zstandard's file reader would miss a truncated file."""
    import zstandard

    frame: Any = None
    try:
        for data in (chunk[start : start + _STEP] for chunk in chunks for start in range(0, len(chunk), _STEP)):
            used = len(data)
            while data := data if frame else data.lstrip(b"\0"):
                frame = frame or (zlib.decompressobj(31) if gzip else zstandard.ZstdDecompressor().decompressobj())
                yield used, frame.decompress(data)
                data, frame, used = (frame.unused_data, None, 0) if frame.eof else (b"", frame, 0)
    except (zlib.error, zstandard.ZstdError) as error:
        raise SourceError(f"Cannot decompress {name}: {first_line(error)}. Download or compress it again.") from None
    if frame:
        raise SourceError(f"Cannot decompress {name}: it is cut short. Download or compress it again.")


def find_encoding(head: bytes, stated: str | None) -> tuple[str, bytes]:
    """The codec and the byte-order mark. A mark, or the zero bytes of UTF-16 and UTF-32, override `stated`."""
    codec = _codec(stated or "utf-8")
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name, mark
    zeros = tuple(byte == 0 for byte in head[:4])
    unmarked = {(0, 1, 1, 1): "utf-32-le", (1, 1, 1, 0): "utf-32-be", (0, 1, 0, 1): "utf-16-le"}
    unmarked |= {(1, 0, 1, 0): "utf-16-be"}
    return unmarked.get(zeros, codec), b""  # type: ignore[arg-type]


def _codec(stated: str) -> str:
    try:
        name = codecs.lookup(stated).name
        codecs.getincrementaldecoder(name)("mlx-dataprep-mark").decode(b"")
        b"a".decode(name, "mlx-dataprep-mark")
    except (LookupError, ValueError, AssertionError, TypeError):
        raise UsageError(f"There is no encoding {stated!r}. Try gbk, big5, shift_jis, cp1252 or utf-16.") from None
    # Files labelled GBK or GB2312 often hold characters of GB18030, which is a superset of both.
    same = {"gbk": "gb18030", "gb2312": "gb18030", "utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
    return same.get(name, name)


def as_utf8(chunks: Iterator[bytes], codec: str, mark: bytes) -> Iterator[bytes]:
    chunks = chain([next(chunks, b"").removeprefix(mark)], chunks)
    if codec == "utf-8":
        return chunks
    return (text.encode("utf-8", "surrogatepass") for text in codecs.iterdecode(chunks, codec, "mlx-dataprep-mark"))


def split_lines(chunks: Iterable[bytes], limit: int) -> Iterator[bytes]:
    """Split into lines, keeping their ends. A line far over `limit` is truncated, but stays over it."""
    start = bytearray()
    for chunk in chunks:
        if b"\n" not in chunk and b"\r" not in chunk and not start.endswith(b"\r"):
            if len(start) <= limit:
                start += chunk
            continue
        lines = (bytes(start) + chunk).splitlines(keepends=True)
        # A final \r may be the first half of \r\n.
        start = bytearray(b"" if lines[-1].endswith(b"\n") else lines.pop())
        yield from lines
    if start:
        yield bytes(start)
