"""Cuts an export's rows into jobs for the workers, straight from the sources or as a check selected them."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.intake import Intake
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.findings import Fault
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Json, SourceFile
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.blocks import BLOCK_BYTES, Block, described, survey
from mlx_dataprep.sources.containers import needs_no_staging
from mlx_dataprep.sources.raw import BadRow

_WINDOW_BYTES = 2**23


@dataclass
class Chunk:
    """One job: a block of a JSONL file, numbered on from the block before it, or lines with their `places`."""

    split: str
    job: Block | bytes
    file: str = ""
    places: list[tuple[str, int]] = field(default_factory=list)
    bad: list[BadRow] = field(default_factory=list)  # rows that never became lines


class Feed:
    """The chunks of all sources. Each full pass sets `sources` for the manifest, and files' `faults` and `notes`."""

    def __init__(self, specs: list[DatasetSpec], max_line_bytes: int, progress: Progress) -> None:
        self._specs, self._limit, self._progress = specs, max_line_bytes, progress
        self._surveys: dict[str, list[Block]] = {}
        self.sources: list[Json] = []
        self.faults: list[Fault] = []
        self.notes: list[str] = []

    def survey(self) -> None:
        for spec in self._specs:
            if needs_no_staging(spec):
                self._progress.start(f"Reading {spec.path}", Path(spec.path).stat().st_size)
                self._surveys[spec.path] = survey(Path(spec.path), self._limit, self._progress)

    def __iter__(self) -> Iterator[Chunk]:
        self.sources, self.faults, self.notes = [], [], []
        left = sum(block.size for blocks in self._surveys.values() for block in blocks)
        for spec in self._specs:
            if spec.path not in self._surveys:
                yield from self._converted(spec)
                continue
            blocks = self._surveys[spec.path]
            if spec is self._specs[0] or len(self._surveys) < len(self._specs):
                self._progress.start("Exporting", left)
            for block in blocks:
                yield Chunk(spec.into, block, spec.path)
                self._progress.advance(block.size)
                left -= block.size
            self._record(spec, [described(spec.path, blocks)])

    def _converted(self, spec: DatasetSpec) -> Iterator[Chunk]:
        intake = Intake(spec, max_line_bytes=self._limit, max_depth=None, progress=self._progress)
        chunk, data, size = Chunk(spec.into, b""), bytearray(), 0
        for row in intake:
            if isinstance(row, BadRow):
                chunk.bad.append(row)
                size += len(row.raw) + 500
            else:
                chunk.places.append((row.file, row.line))
                data += row.data
            if size + len(data) >= BLOCK_BYTES:
                chunk.job = bytes(data)
                yield chunk
                chunk, data, size = Chunk(spec.into, b""), bytearray(), 0
        chunk.job = bytes(data)
        yield chunk
        self.faults += intake.source.faults
        self.notes += [f"{spec.path}: {note}" for note in intake.notes]
        self._record(spec, intake.source.files, intake.type, intake.source.revision)

    def _record(
        self, spec: DatasetSpec, files: list[SourceFile], type: str | None = None, revision: str | None = None
    ) -> None:
        details = {"split": spec.into, "type": type, "revision": revision, "weight": spec.weight}
        self.sources += [asdict(file) | details for file in files]


def windows(table: RowTable, rows: Rows, progress: Progress) -> Iterator[tuple[Rows, list[bytes]]]:
    """Batches of the rows with their lines, in the given order."""
    sizes = np.cumsum(table["size"][rows], dtype=np.int64)
    # Each window reads every block that it draws on, so scattered rows take larger ones.
    step = BLOCK_BYTES if (np.diff(rows) > 0).all() else _WINDOW_BYTES
    for part in np.split(rows, np.flatnonzero(np.diff(sizes // step)) + 1):
        lines = [line for _, line in sorted(table.lines(part))]
        yield part, lines
        progress.advance(sum(map(len, lines)))


def start_exporting(checked: Checked, progress: Progress) -> None:
    progress.start(
        "Exporting", sum(int(checked.table["size"][rows].sum()) for rows in checked.selection.splits.values())
    )


def selected_chunks(checked: Checked, progress: Progress) -> Iterator[Chunk]:
    start_exporting(checked, progress)
    for split, rows in checked.selection.splits.items():
        for part, lines in windows(checked.table, rows, progress):
            yield Chunk(split, b"\n".join(lines), places=list(map(checked.table.place, part.tolist())))
