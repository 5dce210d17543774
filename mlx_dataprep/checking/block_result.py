"""A block's result, packed to cross a pipe and to be cached. Numbers are 32-bit, in this machine's byte order."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from mlx_dataprep.checking.parsed_row import Flag, ParsedRow
from mlx_dataprep.findings import Fault
from mlx_dataprep.judging.measure import Measure, SideFigures
from mlx_dataprep.judging.row_figures import RowFigures, row_figures
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.row_settings import RowSettings

# `start` and `size` locate the line to write, in the block's bytes followed by its rewritten lines.
_PARSED = (
    "line",
    "source_start",
    "source_size",
    "start",
    "size",
    "kind",
    "flags",
    "fixes",
    "keys",
    "is_bad",  # 1 for a KTO row whose label is false
    *RowFigures._fields,
)
_MEASURED = ("tokens", "offset", "trained", "answer")
# `max_id` is 0 unless the tokenizer has ids beyond the model's embedding.
COLUMNS = (*_PARSED, *_MEASURED, *SideFigures._fields, "first_token", "max_id")


@dataclass(frozen=True)
class BlockResult:
    """The rows are in no order, except that those made of one line keep theirs."""

    lines: int
    columns: bytes  # one after the other
    hashes: bytes
    faults: list[Fault]  # each distinct one once
    hits: bytes  # pairs of a row and an index into `faults`
    rewritten: bytes = b""
    ids: bytes = b""  # under an exact mask, with each row's at its `first_token`; a pair's sides follow each other
    trained: bytes = b""


class Packer:
    """Collects rows into a `BlockResult`. `size` is the block's, in bytes."""

    def __init__(self, size: int, settings: RowSettings, with_max_id: bool = False) -> None:
        self._size, self._settings, self._with_max_id = size, settings, with_max_id
        self._columns = {name: array("I") for name in COLUMNS}
        self._faults: dict[Fault, int] = {}
        self._hashes, self._rewritten, self._trained = bytearray(), bytearray(), bytearray()
        self._hits, self._ids = array("I"), array("I")

    def add_rows(self, rows: Sequence[ParsedRow], measures: Sequence[Measure]) -> None:
        values = []
        for number, row in enumerate(rows, len(self._columns["line"])):
            start, size = row.start, row.size
            if row.data is not None:
                start, size = self._size + len(self._rewritten), len(row.data)
                self._rewritten += row.data
            self._note(number, row.faults)
            keys, figures = len(row.example.record) if row.example else 0, row_figures(row.example, self._settings)
            is_bad = bool(row.example and row.kind == Kind.KTO and not row.example.record["label"])
            place = row.line, row.start, row.size, start, size
            values.append((*place, row.kind, row.flags, row.fixes, keys, is_bad, *figures))
        if values:
            columns: dict[str, Sequence[int]] = dict(zip(_PARSED, zip(*values, strict=True), strict=True))
            self.add_columns(columns, b"".join([row.hashes for row in rows]), measures)

    def add_columns(self, values: dict[str, Sequence[int]], hashes: bytes, measures: Sequence[Measure]) -> None:
        """Add rows that are given as columns. A missing column is zero, and `measures` is empty without a model."""
        first, count, added = len(self._columns["line"]), len(values["line"]), []
        self._hashes += hashes
        if measures:
            tokens, offsets, trained, faults, answers, ids, masks, rejected, sides = zip(*measures, strict=True)
            values |= zip(_MEASURED, (tokens, offsets, trained, answers), strict=True)
            for row, own in enumerate(faults, first):
                if own:
                    self._note(row, own)
            if any(sides):
                figures = zip(*(each or SideFigures() for each in sides), strict=True)
                values |= zip(SideFigures._fields, figures, strict=True)
            if self._with_max_id:
                values["max_id"] = [
                    max(chain(masked.ids if masked else own or (), other.ids if other else ()), default=0)
                    for own, masked, other in zip(ids, masks, rejected, strict=True)
                ]
            if any(masks):
                values["first_token"] = starts = array("I")
                for row, sequences in enumerate(zip(masks, rejected, strict=True), first):
                    starts.append(len(self._ids))
                    for masked in filter(None, sequences):
                        self._ids += masked.ids
                        self._trained += masked.trained
                        added += [row] * masked.added_stop
        for name, column in self._columns.items():
            column.extend(values.get(name) or array("I", bytes(4 * count)))
        for row in added:
            self._columns["flags"][row] |= Flag.ADDED_STOP

    def _note(self, row: int, faults: Iterable[Fault]) -> None:
        for fault in faults:
            self._hits.extend((row, self._faults.setdefault(fault, len(self._faults))))

    def packed(self, lines: int) -> BlockResult:
        columns = b"".join(self._columns.values())
        rest = map(bytes, (self._hits, self._rewritten, self._ids, self._trained))
        return BlockResult(lines, columns, bytes(self._hashes), list(self._faults), *rest)
