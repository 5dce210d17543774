"""Reads one sheet of an xlsx, xls or ods workbook as a table.

calamine holds a whole sheet in memory, as a rectangle of cells. A small file can ask it for gigabytes, through
compression, a repeated string or one far-away cell. So it runs in a process of its own, which is stopped as soon as it
takes more memory than the file's size explains.
"""

import json
import os
import select
import subprocess
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from mlx_dataprep.errors import SourceError, UsageError, did_you_mean
from mlx_dataprep.findings import plural, quoted, size_text
from mlx_dataprep.records import Json
from mlx_dataprep.sources.archives import EXPANSION_ALLOWANCE, MAX_EXPANSION
from mlx_dataprep.sources.raw import Cells, FileContext, RawRow
from mlx_dataprep.sources.tables import HEADER_SAMPLE_ROWS, column_names, find_header

MEMORY_ALLOWANCE = 256 * 2**20  # for any workbook, beside MAX_EXPANSION times its size
_CPU_SECONDS = 20  # for any workbook, and as much again for each MiB
_POLL_SECONDS = 0.005
_LOADER = Path(__file__).with_name("workbook_loader.py")
_AS_CSV = "save the sheet as CSV"
_FAR_CELLS = f"Delete any cells far outside the table (Ctrl+End finds the last one), or {_AS_CSV}."

SheetRow = tuple[int, list[str]]


def read_workbook(file: FileContext, stream: BinaryIO) -> Iterator[RawRow]:
    size = os.fstat(stream.fileno()).st_size
    _validate_archive(file.name, stream, size)
    os.lseek(stream.fileno(), 0, os.SEEK_SET)
    sheet = [] if file.spec.sheet is None else [file.spec.sheet.replace("\0", "")]
    command = [sys.executable, "-P", str(_LOADER), *sheet]
    with subprocess.Popen(command, stdin=stream, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as loader:
        try:
            assert loader.stdout
            _wait_until_loaded(file.name, loader, size)
            messages = (_message(file.name, line) for line in loader.stdout if line.endswith(b"\n"))
            if about := next(messages, None):
                _report(file, about)
                yield from _table(file, messages)
            if loader.wait() or not about:
                raise SourceError(f"Cannot read {file.name}: it is damaged, or too large to load. {_FAR_CELLS}")
        finally:
            loader.kill()


def _validate_archive(name: str, stream: BinaryIO, size: int) -> None:
    """Refuse a zip archive that is no workbook, or whose stated sizes are those of a decompression bomb."""
    stream.seek(0)
    if stream.read(2) != b"PK":
        return
    try:
        with zipfile.ZipFile(stream) as archive:
            parts = {part.filename.lower().replace("\\", "/"): part.file_size for part in archive.infolist()}
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise SourceError(f"{name} is a damaged workbook or zip archive. Download it again, or {_AS_CSV}.") from None
    if "word/document.xml" in parts:
        raise SourceError(f"{name} is a Word document. Save it as plain text or Markdown.")
    if any(part.endswith(".iwa") for part in parts):
        raise SourceError(f"{name} is a Numbers or Pages file. Export it as Excel, CSV or plain text.")
    if not any(part.startswith("xl/") or part == "content.xml" for part in parts):
        raise SourceError(f"{name} is a zip archive, which cannot be read from a pipe. Save it, or unpack it.")
    if (unpacked := sum(parts.values())) > max(EXPANSION_ALLOWANCE, MAX_EXPANSION * size):
        raise SourceError(
            f"{name} expands from {size_text(size)} to {size_text(unpacked)}, as a decompression bomb does."
            f" If you trust it, {_AS_CSV}."
        )


def _wait_until_loaded(name: str, loader: "subprocess.Popen[bytes]", size: int) -> None:
    """Watch the loader until it prints. macOS does not enforce a limit on a process's memory, so this polls."""
    most_bytes = min(MEMORY_ALLOWANCE + MAX_EXPANSION * size, psutil.virtual_memory().total // 2)
    assert loader.stdout
    with suppress(psutil.Error):  # it has ended
        process = psutil.Process(loader.pid)
        while not select.select([loader.stdout], [], [], _POLL_SECONDS)[0]:
            if process.memory_info().rss > most_bytes:
                raise SourceError(
                    f"{name} expands from {size_text(size)} to over {size_text(most_bytes)}. {_FAR_CELLS}"
                )
            if sum(process.cpu_times()[:2]) > _CPU_SECONDS * (1 + size / 2**20):
                raise SourceError(f"Cannot read {name}: loading it does not end. Open it, and {_AS_CSV}.")


def _message(name: str, line: bytes) -> Any:
    """One line of the loader's output. Raises if it reports an error."""
    message = json.loads(line)
    if not (isinstance(message, dict) and "error" in message):
        return message
    where = f"the sheet {quoted(message['sheet'])} of {name}" if message["sheet"] else name
    kind, _, cause = message["error"].partition(": ")
    if "limit" in cause or kind == "MemoryError":
        raise SourceError(f"Cannot read {where}: it expands to too many cells. {_FAR_CELLS}")
    cause = "".join(filter(str.isprintable, cause[:200])).rstrip(".")
    way = "Fix the cell" if kind == "OverflowError" else "Remove any password"
    raise SourceError(f"Cannot read {where} as a workbook: {cause}. {way}, or {_AS_CSV}.")


def _report(file: FileContext, about: Json) -> None:
    """Raise unless the loader found exactly one sheet, and pass on what it noticed."""
    name, wanted = file.name, file.spec.sheet
    found, hidden = about["candidates"], about.get("hidden")
    if len(found) > 1:
        raise UsageError(f"{name} has {len(found)} sheets with data: {_listed(found)}. Choose one with --sheet NAME.")
    if not found and wanted is not None:
        sheets = about["sheets"]
        raise UsageError(
            f"{name} has no sheet {quoted(wanted)}.{did_you_mean(wanted, sheets)} It has {_listed(sheets)}."
        )
    if hidden:
        file.progress.note(f"{name}: left out the hidden {_listed(hidden)}. To read a sheet, name it with --sheet.")
    for row, cell, error in about.get("without_value", ()):
        cause = f"the error {error}" if error else "a formula that was never calculated"
        file.warn(row, "cell-without-value", f"Cell {cell} holds {cause}, and is read as empty.")


def _listed(sheets: Iterable[str]) -> str:
    return ", ".join(map(quoted, islice(sheets, 50)))


def _table(file: FileContext, rows: Iterator[Any]) -> Iterator[RawRow]:
    """Skip titles and repeated headers, as in a CSV file. A row's line is its number in the sheet."""
    first: list[SheetRow] = list(islice(rows, HEADER_SAMPLE_ROWS))
    if not first:
        return
    titles, _ = find_header([cells for _, cells in first], file.spec.mapping.values())
    line, header = first[titles]
    if titles:
        file.progress.note(f"{file.name}: the header is row {line}; left out {plural(titles, 'row')} above.")
    columns = column_names(file.name, line, header)
    named = [column for column, cell in zip(columns, header, strict=False) if cell.strip()]
    for number, cells in chain(first[titles + 1 :], rows):
        if cells == header and len(cells) > 1:
            file.progress.note(f"{file.name}:{number}: left out a repeat of the header.")
            continue
        row = Cells(dict.fromkeys(named, ""))
        # A column without a name is a margin, or holds notes beside the table.
        row.update(
            (columns[at] if at < len(columns) else f"column_{at + 1}", cell) for at, cell in enumerate(cells) if cell
        )
        yield RawRow(file.name, number, row)
