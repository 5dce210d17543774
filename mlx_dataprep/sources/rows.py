"""Reads any source as a stream of rows, each with its file and line. This module picks the reader for each file."""

import codecs
import os
from collections.abc import Generator, Iterator
from pathlib import Path

from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.findings import Fault
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import MAX_DEPTH, MAX_LINE_BYTES, SourceFile
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources import archives, streams
from mlx_dataprep.sources.blocks import changed
from mlx_dataprep.sources.chat_json import ChatDocument
from mlx_dataprep.sources.columnar import read_columnar
from mlx_dataprep.sources.containers import Container, binary_container, is_timed_log, text_container, unreadable
from mlx_dataprep.sources.export_layouts import chat_service
from mlx_dataprep.sources.files import DOCUMENTS, MARKDOWN_SUFFIXES, SUFFIXES, find_files, parse_split, suffix
from mlx_dataprep.sources.hub import HubDataset, needs_datasets
from mlx_dataprep.sources.json_files import JsonDocument, read_json_lines
from mlx_dataprep.sources.raw import OVERRUN_BYTES, FileContext, RawRow, Row
from mlx_dataprep.sources.tables import find_layout, read_table
from mlx_dataprep.sources.whatsapp import read_whatsapp, whatsapp_style

_LINE_TYPES = ("text", "completion", "pretrain")  # the types that read a text file line by line
_CONTAINER_NAMES = {"json": "one JSON document", "parquet": "parquet", "arrow": "Arrow", "workbook": "a workbook"}


class Source:
    """The rows of one source. `paths` are its local files.

    Once the rows are read, `files` has their hashes, `revision` a Hub dataset's commit, and `faults` what is wrong with
    whole files. `warnings` are those of the faults that still matter after conversion.
    """

    def __init__(
        self,
        spec: DatasetSpec,
        *,
        max_line_bytes: int = MAX_LINE_BYTES,
        max_depth: int | None = MAX_DEPTH,
        progress: Progress = SILENT,
    ) -> None:
        self.spec, self._limit, self._max_depth, self._progress = spec, max_line_bytes, max_depth, progress
        self._through_datasets = needs_datasets(spec)
        self._notes: list[str] = []
        if spec.rows or self._through_datasets:
            self.paths = list(filter(os.path.isfile, [spec.path]))
        else:
            self.paths = find_files(spec, self._notes)
            archives.refuse_bombs(self.paths)
        if spec.revision and os.path.exists(spec.path):
            raise UsageError(f"{spec.path} is local, so it has no revisions. Remove the revision.")
        self.files: list[SourceFile] = []
        self.faults: list[Fault] = []
        self.warnings: list[Fault] = []
        self.revision: str | None = None

    def __iter__(self) -> Generator[Row, None, None]:
        for note in self._notes:
            self._progress.note(note)
        if given := self.spec.rows:
            yield from given.read(FileContext(self.spec.path, self.spec, self._limit, self._max_depth, self._progress))
            self.files = [given.file]
        elif self._through_datasets:
            dataset = HubDataset(self.spec, self._progress)
            yield from dataset
            self.files, self.revision = [dataset.file] if dataset.file else [], dataset.revision
        elif (split := parse_split(self.spec.hub_split)).start or split.stop:
            wanted, counted = split.rows(sum(1 for _ in self._local_rows())), self.files
            yield from (row for index, row in enumerate(self._local_rows()) if index in wanted)
            if self.files != counted:
                raise changed(Path(self.spec.path))
        else:
            yield from self._local_rows()
        self._progress.finish()

    def _local_rows(self) -> Iterator[Row]:
        self.files, self.faults, self.warnings = [], [], []
        self._progress.start(f"Reading {self.spec.path}", sum(map(archives.size_of, self.paths)))
        for name in self.paths:
            file = FileContext(name, self.spec, self._limit, self._max_depth, self._progress)
            with streams.input_file(name, self._progress) as opened:
                yield from self._file_rows(file, opened)
                self.files.append(opened.finish())
            if forms := file.pasted_forms:
                file.warn(min(forms.values()), "pasted-json", f"The file was read as pasted JSON: {', '.join(forms)}.")
            self.faults += file.warnings
            self.warnings += file.warnings

    def _file_rows(self, file: FileContext, opened: streams.InputFile) -> Iterator[Row]:
        name = file.name
        head, chunks = streams.peek(opened.chunks())
        if is_compressed := streams.is_compressed(head):
            if archives.is_packed_twice(name):
                raise SourceError(f"{name} is compressed twice over. Unpack the archive, and name the folder.")
            self._not_jsonl(name, "compressed")
            head, chunks = streams.peek(streams.decompressed(name, head, chunks))
        if container := binary_container(head):
            if archives.is_member(name):
                raise SourceError(
                    f"{name} is {_CONTAINER_NAMES[container]}, which cannot be read in an archive. Unpack it."
                )
            if is_compressed or not opened.stream.seekable():
                what = _CONTAINER_NAMES[container]
                raise SourceError(f"{name} is {what}, which cannot be read compressed or from a pipe. Save it.")
            for _ in chunks:
                pass  # these readers seek, so the file is hashed in a separate pass
            return self._binary_rows(file, opened, container)
        codec, mark = streams.find_encoding(head, self.spec.encoding)
        head, chunks = streams.peek(streams.as_utf8(chunks, codec, mark))
        reason = unreadable(name, head)
        if reason and not (self.spec.type == DOCUMENTS and suffix(name) in (".html", ".htm")):
            raise SourceError(f"{name} {reason}")
        if suffix(name) in (".parquet", ".arrow", ".feather"):
            raise SourceError(f"{name} is not a parquet or Arrow file. Download or export it again.")
        if self.spec.sheet is not None:
            self._progress.note(f"{name} is not a workbook, so the sheet's name does not apply to it.")
        file.encoding = codec.upper()
        return self._text_rows(file, head, chunks, has_mark=bool(mark), is_compressed=is_compressed)

    def _binary_rows(self, file: FileContext, opened: streams.InputFile, container: Container) -> Iterator[Row]:
        self._not_jsonl(file.name, _CONTAINER_NAMES[container])
        if container != "workbook":
            return read_columnar(file, opened.stream, container)
        from mlx_dataprep.sources.workbooks import read_workbook

        return read_workbook(file, opened.stream)

    def _text_rows(
        self, file: FileContext, head: bytes, chunks: Iterator[bytes], *, has_mark: bool, is_compressed: bool
    ) -> Iterator[Row]:
        name, ending, type = file.name, suffix(file.name), self.spec.type
        if type == DOCUMENTS and (ending == ".txt" or ending not in SUFFIXES):
            return _document(file, chunks)
        is_markdown = ending in MARKDOWN_SUFFIXES
        wants_lines = (is_markdown or ending == ".txt") and (type or "").lower() in _LINE_TYPES
        if service := chat_service(head):
            return iter(ChatDocument(file, chunks, service))
        container = text_container(name, head, pasted=file.reads_pasted and not wants_lines)
        may_be_chat = not (wants_lines or is_markdown or head.lstrip().startswith((b"{", b'"')))
        if may_be_chat and container != "table" and (style := whatsapp_style(head)):
            return read_whatsapp(file, streams.split_lines(chunks, self._limit + OVERRUN_BYTES), style)
        if container == "json":
            if not is_compressed:
                self._not_jsonl(name, _CONTAINER_NAMES[container])
            return iter(JsonDocument(file, chunks))
        lines = streams.split_lines(chunks, self._limit + OVERRUN_BYTES + len(codecs.BOM_UTF8))
        if container != "jsonl" or (ending not in SUFFIXES and not head.lstrip().startswith((b"{", b"["))):
            layout = find_layout(head, self.spec.mapping.values(), tabs=ending != ".csv")
            # Spreadsheets save tables as .txt too, and a pipe has no name.
            is_table = layout.named > 1 and layout.fit > 0.5
            if is_markdown and type in (None, "auto") and not self.spec.mapping:
                is_table &= layout.fit == 1 and not layout.above  # or it is a document that holds a table
            if container == "table" or is_table:
                return read_table(file, lines, layout)
        if container == "text" and is_markdown:
            if type in (None, "auto"):
                return _document(file, chunks)
            file.warn(None, "markdown-by-line", f"With the type {type}, each line of this Markdown file is a row.")
        if container == "text":
            if not wants_lines and is_timed_log(head):
                file.warn(None, "log-by-line", "Many lines start with a time, as in a chat's log, and each is a row.")
            return _text_lines(file, lines)
        if file.encoding != "UTF-8":
            self.faults.append(Fault("foreign-encoding", f"The file is {file.encoding}, not UTF-8.").at(name))
        elif has_mark:
            self.faults.append(Fault("byte-order-mark", "The file starts with a byte-order mark.").at(name, 1))
        return read_json_lines(file, lines, self.faults)

    def _not_jsonl(self, name: str, what: str) -> None:
        """Report a file that `mlx_lm.lora` would take for JSONL. A user who names a type knows that it is converted."""
        if name.lower().endswith(".jsonl") and not self.spec.type:
            self.faults.append(Fault("foreign-container", f"The file is named .jsonl, but is {what}.").at(name))


def _text_lines(file: FileContext, lines: Iterator[bytes]) -> Iterator[Row]:
    """One text row for each line that is not blank."""
    for number, line in enumerate(lines, 1):
        raw = line.rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)
        if len(raw) > file.limit:
            yield file.too_long(number, raw)
        elif raw.strip():
            try:
                yield RawRow(file.name, number, {"text": raw.decode()})
            except UnicodeDecodeError:
                yield file.bad_encoding(number, raw)


def _document(file: FileContext, chunks: Iterator[bytes]) -> Iterator[Row]:
    """The whole file as one text row, with LF for its line ends."""
    data = bytearray()
    for chunk in chunks:
        if len(data) <= file.limit + OVERRUN_BYTES:
            data += chunk
    if len(data) > file.limit:
        yield file.too_long(1, bytes(data))
        return
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        yield file.bad_encoding(data.count(b"\n", 0, error.start) + 1, bytes(data))
    else:
        yield RawRow(file.name, 1, {"text": text.replace("\r\n", "\n").replace("\r", "\n")})
