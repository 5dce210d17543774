"""Reads a zip archive in place, as a folder. Its files have names such as export.zip/conversations.json."""

import os
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import BinaryIO, NamedTuple, cast

from mlx_dataprep.errors import SourceError, first_line
from mlx_dataprep.findings import size_text

MAX_EXPANSION = 200
EXPANSION_ALLOWANCE = 64 * 2**20
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError)


class _Archive(NamedTuple):
    file: zipfile.ZipFile
    members: dict[str, zipfile.ZipInfo]  # by their names as files


def _archive(path: str) -> _Archive | None:
    """The archive at this path. A workbook or an office document is a zip file too, and is none."""
    try:
        status = os.stat(path)
        return _opened(path, status.st_ino, status.st_mtime_ns, status.st_size) if os.path.isfile(path) else None
    except (OSError, ValueError):
        return None


@lru_cache(maxsize=1)  # an export can have tens of thousands of files, and opening it lists them all
def _opened(path: str, *identity: int) -> _Archive | None:
    with open(path, "rb") as stream:
        if stream.read(2) != b"PK":
            return None
    try:
        file = zipfile.ZipFile(path)
    except _DAMAGE:
        return None
    members: dict[str, zipfile.ZipInfo] = {}
    for info in file.infolist():
        name = posixpath.normpath("/" + info.filename.replace("\\", "/")).lstrip("/")
        if name.lower().startswith(("[content_types].xml", "xl/", "word/", "content.xml")) or name.endswith(".iwa"):
            return None
        if name and not info.is_dir() and members.setdefault(os.path.join(path, name), info) is not info:
            raise SourceError(f"{path} holds two files named {name!r}. Unpack it, and name the folder.")
    return _Archive(file, members)


def is_archive(path: str) -> bool:
    return _archive(path) is not None


def members_of(path: str) -> list[str]:
    """The archive's files, without hidden ones."""
    archive = _archive(path)
    names = archive.members if archive else ()
    return [
        name for name in names if not any(part.startswith((".", "__MACOSX")) for part in name[len(path) :].split("/"))
    ]


def file_on_disk(name: str) -> str:
    """The archive that holds a file, or else the name itself."""
    path = name
    while path and not os.path.lexists(path) and path != (path := os.path.dirname(path)):
        if os.path.isfile(path):
            return path
    return name


def _member(name: str) -> tuple[_Archive, zipfile.ZipInfo] | None:
    archive = _archive(path) if (path := file_on_disk(name)) != name else None
    return (archive, archive.members[name]) if archive and name in archive.members else None


def is_member(name: str) -> bool:
    return _member(name) is not None


def size_of(name: str) -> int:
    """The size of a file, in an archive or not. A pipe has none."""
    return found[1].file_size if (found := _member(name)) else os.path.getsize(name) if os.path.isfile(name) else 0


def refuse_bombs(names: list[str]) -> None:
    """Refuse files that expand too far, alone or together. zipfile never gives more than their stated sizes."""
    totals: dict[str, tuple[int, int]] = {}
    for name in names:
        if found := _member(name):
            path, info = file_on_disk(name), found[1]
            packed, size = totals.get(path, (0, 0))
            totals[path] = (min(packed + info.compress_size, os.path.getsize(path)), size + info.file_size)
            totals[name] = (info.compress_size, info.file_size)
    for name, (packed, size) in totals.items():
        if size > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * packed):
            raise SourceError(
                f"{name} expands from {size_text(packed)} to {size_text(size)}, as a decompression bomb does."
                " If you trust it, unpack it yourself and name the folder."
            )


def is_packed_twice(name: str) -> bool:
    """Whether the archive has shrunk a file that is compressed itself. The two expansions would multiply."""
    return (found := _member(name)) is not None and found[1].file_size > 2 * found[1].compress_size + 2**10


@contextmanager
def open_file(name: str) -> Iterator[BinaryIO]:
    """Open a file, in an archive or not."""
    if not (found := _member(name)):
        with open(name, "rb") as stream:
            yield stream
        return
    archive, info = found
    if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        why = "has a password" if info.flag_bits & 1 else "is not compressed in zip's usual way"
        raise SourceError(f"{name} {why}. Unpack the archive, and name the folder.")
    try:
        with archive.file.open(info) as member:
            yield cast(BinaryIO, member)
    except _DAMAGE as error:
        raise SourceError(f"Cannot unpack {name}: {first_line(error).rstrip('.')}. Download it again.") from None
