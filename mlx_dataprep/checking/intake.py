"""Reads one source as converted rows: it chooses each file's type, and joins the rows of the types that need it."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.formats.chat_streams import parse_gap
from mlx_dataprep.formats.converter import Converter
from mlx_dataprep.formats.detect import detect_type
from mlx_dataprep.formats.fields import LeftOut, Unconvertible
from mlx_dataprep.formats.grouped_join import grouped
from mlx_dataprep.formats.messenger_join import MessengerJoiner
from mlx_dataprep.formats.native import json_line
from mlx_dataprep.formats.registry import TYPES, Shape
from mlx_dataprep.formats.transcript_join import TranscriptJoiner
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import MAX_DEPTH, MAX_LINE_BYTES, Kind
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.raw import BadRow, RawRow, Row, too_long
from mlx_dataprep.sources.rows import Source

SAMPLE_ROWS = 1000
_SAMPLE_BYTES = 16 * 2**20
EXPORT_SAMPLE_ROWS = 20
MAX_BAD_BYTES = 128 * 2**20


class Converted(NamedTuple):
    file: str
    line: int
    row: Any
    data: bytes  # the row as a line of JSONL
    original: Any  # the row as the source has it; for a transcript, the list of its rows
    kind: Kind  # UNREADABLE if the source has no type, so that nothing was converted


_File = tuple[list[Row], Iterator[Row]]  # its first rows, from which its type has been chosen, and the others


class Intake:
    """Iterates over a source's converted rows. `types` holds the type that each file was read as.

    `fix` holds the rules that the user fixes, some of which apply while messages are joined.
    """

    def __init__(
        self,
        spec: DatasetSpec,
        *,
        keep: tuple[str, ...] = (),
        max_line_bytes: int = MAX_LINE_BYTES,
        max_depth: int | None = MAX_DEPTH,
        features: dict[str, str] | None = None,
        fix: Collection[str] = (),
        progress: Progress = SILENT,
    ) -> None:
        self.converter = Converter(spec, keep, features)
        self.source = Source(spec, max_line_bytes=max_line_bytes, max_depth=max_depth, progress=progress)
        self.types: dict[str, str] = {}
        self.faults: list[Fault] = []  # warnings from the conversion
        self.joiners: list[TranscriptJoiner] = []
        self._spec, self._limit, self._fix = spec, max_line_bytes, fix
        self._sample: list[Any] = []
        self._unread_export: Shape | None = None
        if spec.gap:
            parse_gap(spec.gap)

    @property
    def type(self) -> str | None:
        return ", ".join(dict.fromkeys(self.types.values())) or None

    @property
    def notes(self) -> list[str]:
        """What to tell the user about the source, once it is read. Each follows its name and a colon."""
        no_gap = ["--gap does not apply, since the rows are not single messages."] * bool(self._spec.gap)
        return [
            *(note for joiner in self.joiners for note in joiner.notes),
            *self.converter.notes,
            *no_gap * (not self.joiners),
        ]

    def __iter__(self) -> Iterator[Converted | BadRow]:
        # Files whose rows are joined are read together, since a conversation can span them.
        for shape, files in groupby(self._files(), key=lambda _: self._joining_shape()):
            if shape is None:
                for first, rest in files:
                    converted = list(chain.from_iterable(map(self._convert, first)))
                    self.converter.verify_mapping(self._sample, complete=False)
                    yield from converted
                    yield from chain.from_iterable(map(self._convert, rest))
            elif not self._spec.type:
                yield from self._refused(shape, _rows_of(files))
            elif shape.grouping:
                rows = grouped(_rows_of(files), shape.grouping, self.converter.reading.omitted, self._limit)
                yield from self._as_type(shape, rows)
            else:
                yield from self._conversations(shape, files)
        self.converter.verify_mapping(self._sample, complete=True)

    def _joining_shape(self) -> Shape | None:
        shape = self.converter.shape
        return self._unread_export or (shape if shape and shape.joins_rows else None)

    def _files(self) -> Iterator[_File]:
        for file, rows in groupby(self.source, key=lambda row: row.file if isinstance(row, RawRow) else row.fault.file):
            first = _first_rows(rows)
            values = [row.value for row in first if isinstance(row, RawRow)]
            self.converter.choose(str(file), values)
            if not (self._spec.type or self._spec.mapping) and values:
                self._unread_export = export_shape(values) or self._unread_export
            self._sample = values or self._sample
            if values and self.converter.type:
                self.types[str(file)] = self.converter.type
            yield first, rows  # noqa: B031

    def _convert(self, raw: Row) -> Sequence[Converted | BadRow]:
        if isinstance(raw, BadRow):
            return [raw]
        warnings = self.converter.faults
        try:
            rows = zip(self.converter(raw.value), self.converter.kinds, strict=True)
        except Unconvertible as error:
            return [BadRow(error.fault.at(raw.file, raw.line), json_line(raw.value)[:-1])]
        except LeftOut as left_out:
            self.converter.reading.omitted[left_out.kind] += 1
            warnings += [left_out.fault] if left_out.fault else []
            return []
        finally:
            self.faults += [fault.at(raw.file, raw.line) for fault in warnings]
            warnings.clear()
        return self._limited(
            [Converted(raw.file, raw.line, row, json_line(row), raw.value, kind) for row, kind in rows]
        )

    def _as_type(self, shape: Shape, rows: Iterable[Row]) -> Iterator[Converted | BadRow]:
        """Convert joined rows. They come once their files are read, when the next file's type has been chosen."""
        for row in rows:
            following, self.converter.type = self.converter.type, shape.name
            converted = self._convert(row)
            self.converter.type = following
            yield from converted

    def _conversations(self, shape: Shape, files: Iterable[_File]) -> Iterator[Converted | BadRow]:
        joiner = self._joiner(shape)
        self.joiners.append(joiner)

        def rows() -> Iterator[Row]:
            for first, rest in files:
                if readable := [row for row in first if isinstance(row, RawRow)]:
                    joiner.prepare(readable[0].file, [row.value for row in readable])
                yield from chain(first, rest)

        for joined in joiner.conversations(rows()):
            if isinstance(joined, BadRow):
                yield joined
            else:
                file, line, row, originals = joined
                yield from self._limited([Converted(file, line, row, json_line(row), originals, Kind.CHAT)])
        self.faults += joiner.faults

    def _joiner(self, shape: Shape) -> TranscriptJoiner:
        if shape.messenger:
            return MessengerJoiner(self.converter, shape.messenger, self._limit, self._spec.gap, self._fix)
        return TranscriptJoiner(self.converter, self._limit, self._spec.gap, self._fix)

    def _refused(self, shape: Shape, rows: Iterator[Row]) -> Iterator[BadRow]:
        """One fault for a service's export that was given no type. Its rows may look like text, and would pass."""
        first = next(row for row in rows if isinstance(row, RawRow))
        fault = Fault("foreign-format", f"The file is {shape.export}, which mlx-lm cannot read.")
        if shape.messenger:
            joiner = self._joiner(shape)
            deque(joiner.conversations(chain([first], rows)), maxlen=0)
            hint = f"Add --type {shape.name} (or auto) and --map assistant=NAME. {joiner.speakers}"
            fault = fault.offering(*joiner.speakers.choices(type=shape.name), Remedy.unsafe(type=shape.name), hint=hint)
            self.converter.reading.omitted.clear()
        else:
            fault = fault.offering(
                Remedy.safe(type=shape.name), hint="Add {}, or --type auto, to convert it on the way."
            )
        deque(rows, maxlen=0)  # the files are hashed as they are read
        yield BadRow(fault.at(first.file, first.line), json_line(first.value)[:-1])

    def _limited(self, rows: list[Converted]) -> Sequence[Converted | BadRow]:
        """The rows that one source row became, unless one of them is too long."""
        if any(len(row.data) > self._limit + 1 for row in rows):
            return [too_long(rows[0].file, rows[0].line, json_line(rows[0].original)[:-1], self._limit)]
        return rows


def _rows_of(files: Iterable[_File]) -> Iterator[Row]:
    return (row for first, rest in files for row in chain(first, rest))


def export_shape(sample: list[Any]) -> Shape | None:
    """The type of these rows, if they are from a file that only a service writes."""
    shape = TYPES.get(detect_type(sample[:EXPORT_SAMPLE_ROWS], {}) or "")
    return shape if shape and shape.export else None


def _first_rows(rows: Iterator[Row]) -> list[Row]:
    """Take enough readable rows to detect the type, in bounded memory."""
    first: list[Row] = []
    readable = size = 0
    for row in rows:
        first.append(row)
        readable += isinstance(row, RawRow)
        size += len(json_line(row.value)) if isinstance(row, RawRow) else len(row.raw) + 300
        if readable >= SAMPLE_ROWS or (size > _SAMPLE_BYTES and readable) or size > MAX_BAD_BYTES:
            break
    return first
