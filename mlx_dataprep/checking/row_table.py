"""The row table: a few numbers for every row, and where to read its bytes again. No text is held in memory."""

import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlx_dataprep.checking.block_result import COLUMNS, BlockResult
from mlx_dataprep.checking.hash_index import HashIndex, Rows, distinct
from mlx_dataprep.checking.inputs import Input
from mlx_dataprep.checking.parsed_row import NO_HASHES
from mlx_dataprep.checking.row_faults import RowFaults
from mlx_dataprep.findings import Fault
from mlx_dataprep.sources.blocks import Block
from mlx_dataprep.storage.atomic import writing

_NARROW = {"kind": np.uint8, "flags": np.uint8}


@dataclass(frozen=True)
class Part:
    """The rows of one block. Their rewritten lines, ids and mask lie in that order in the spool."""

    block: Block | None
    first: int
    count: int
    spooled_at: int
    rewritten: int
    tokens: int
    input: int
    lines: int
    faults: slice  # of the table's fault entries


class RowTable:
    """The rows of a check. It is filled by `add`, and after `close`, `table[name]` is a column.

    Beside COLUMNS there are `input`, `file` and `staged_line`. `line` is the one in the user's own file.
    """

    def __init__(self, inputs: list[Input], scratch: Path, index_memory: int) -> None:
        self.inputs = inputs
        self.files = [name for each in inputs for name in each.names]
        self.index = HashIndex(scratch / "index", index_memory)
        self.row_faults = RowFaults()
        self.parts: list[Part] = []
        self.checked_rows = 0  # the rows after these could not be converted
        self._pieces: dict[str, list[Rows]] = {name: [] for name in (*COLUMNS, "input", "file", "staged_line")}
        self._columns: dict[str, Rows] = {}
        self._lines_before = [0] * len(inputs)
        self.spool, self._spooled = scratch / "spool", 0
        self.spool.unlink(missing_ok=True)

    def __len__(self) -> int:
        return self.parts[-1].first + self.parts[-1].count if self.parts else 0

    def __getitem__(self, name: str) -> Rows:
        return self._columns[name]

    def add(self, number: int, block: Block, result: BlockResult) -> None:
        """Add a block's rows. Blocks come in order. `number` is that of the block's input."""
        values = np.frombuffer(result.columns, np.uint32).reshape(len(COLUMNS), -1)
        order = np.argsort(values[0], kind="stable")
        hits = np.frombuffer(result.hits, np.uint32).reshape(-1, 2).copy()
        hits[:, 0] = np.argsort(order)[hits[:, 0]]
        hashes = np.frombuffer(result.hashes, f"V{len(NO_HASHES)}")[order]
        result = replace(result, hits=hits.tobytes(), hashes=hashes.tobytes())
        columns = dict(zip(COLUMNS, values[:, order], strict=True))
        lines = columns["line"] + self._lines_before[number]
        self._lines_before[number] += result.lines
        columns["staged_line"] = lines
        if staged := self.inputs[number].staged:
            columns |= {"line": np.asarray(staged.lines)[lines], "file": np.asarray(staged.file_index)[lines]}
        else:
            columns |= {"line": lines + 1}
        self._append(number, block, columns, result)

    def close(self, like: "RowTable | None" = None) -> None:
        """Join the blocks' columns. One that equals its namesake in `like` is shared, to save memory."""
        self.checked_rows = len(self)
        for number, each in enumerate(self.inputs):
            if each.staged and each.staged.bad:
                self._add_unconverted(number, each)
        for name, pieces in self._pieces.items():
            column = np.concatenate([np.empty(0, _NARROW.get(name, np.uint32)), *pieces])
            if like is not None and np.array_equal(column, like[name]):
                column = like[name]
            elif not column.any():
                column = np.zeros(len(column), column.dtype)  # fresh zeros take no memory until they are written
            self._columns[name] = column
            pieces.clear()

    def _add_unconverted(self, number: int, source: Input) -> None:
        """Add the rows that could not be converted, so that they can be dropped and listed like any other."""
        bad = source.staged.bad if source.staged else []
        names = {name: index for index, name in enumerate(source.names)}
        sizes = np.array([len(row.raw) for row in bad])
        columns: dict[str, Any] = {"line": [row.fault.line or 0 for row in bad], "source_size": sizes}
        columns |= {
            "source_start": np.cumsum(sizes) - sizes,
            "file": [names.get(row.fault.file or "", 0) for row in bad],
        }
        faults: list[Fault] = [row.fault.at(None) for row in bad]
        hits = array("I", [index for index in range(len(bad)) for _ in range(2)]).tobytes()
        raw = b"".join(row.raw for row in bad)
        self._append(number, None, columns, BlockResult(0, b"", NO_HASHES * len(bad), faults, hits, raw))

    def _append(self, number: int, block: Block | None, columns: dict[str, Any], result: BlockResult) -> None:
        count, first = len(columns["line"]), len(self)
        files_before = sum(len(each.names) for each in self.inputs[:number])
        columns |= {"input": number, "file": np.add(columns.get("file", 0), files_before)}
        for name, pieces in self._pieces.items():
            pieces.append(np.broadcast_to(columns.get(name, 0), count).astype(_NARROW.get(name, np.uint32)))
        self.index.add(result.hashes)
        hits = np.frombuffer(result.hits, np.uint32).reshape(-1, 2)
        faults = slice(len(self.row_faults), len(self.row_faults) + len(hits))
        self.row_faults.add_many(hits[:, 0] + first, result.faults, hits[:, 1])
        self.parts.append(
            Part(
                block,
                first,
                count,
                self._spooled,
                len(result.rewritten),
                len(result.trained),
                number,
                result.lines,
                faults,
            )
        )
        if result.rewritten or result.ids:
            with writing(self.spool), self.spool.open("ab") as stream:
                self._spooled += sum(map(stream.write, (result.rewritten, result.ids, result.trained)))

    def place(self, row: int) -> tuple[str, int]:
        return self.files[self["file"][row]], int(self["line"][row])

    def source_keys(self, rows: Rows) -> Rows:
        """A number for each row's file and line."""
        return self["file"][rows].astype(np.uint64) << np.uint64(32) | self["line"][rows]

    def source_order(self, rows: Rows) -> Rows:
        """The positions in `rows`, by file and line."""
        return np.lexsort((rows, self.source_keys(rows)))

    def by_part(self, rows: Rows) -> Iterator[tuple[Part, Rows]]:
        """Each part that holds some of `rows`, with their positions in `rows`."""
        order = np.argsort(rows, kind="stable")
        bounds = np.searchsorted(rows[order], [*(part.first for part in self.parts), len(self)])
        for part, start, end in zip(self.parts, bounds, bounds[1:], strict=False):
            if end > start:
                yield part, order[start:end]

    def lines_in_block(self, part: Part, rows: Rows) -> list[int]:
        """The distinct lines of some of a part's rows, counted from 0 within its block."""
        return distinct(self["staged_line"][rows] - self["staged_line"][part.first]).tolist()

    def block_result(self, part: Part, fresh: BlockResult | None) -> BlockResult:
        """A part as it was added. The rows of `fresh` take the place of those on the same lines."""
        own = slice(part.first, part.first + part.count)
        columns = np.stack([self[name][own] for name in COLUMNS]).astype(np.uint32)
        columns[0] = self["staged_line"][own] - self["staged_line"][part.first]
        fresh = fresh or BlockResult(0, b"", b"", [], b"")
        new = np.frombuffer(fresh.columns, np.uint32).reshape(len(COLUMNS), -1).copy()
        starts = new[COLUMNS.index("start")]
        starts[starts >= (part.block.size if part.block else 0)] += part.rewritten
        new[COLUMNS.index("first_token")] += part.tokens
        ids_at = part.spooled_at + part.rewritten
        kept = ~np.isin(columns[0], new[0])
        entries = self.row_faults.entries[part.faults]
        entries = entries[kept[entries["row"] - part.first]]
        numbers, which = np.unique(entries["fault"], return_inverse=True)
        hits = np.stack([(np.cumsum(kept) - 1)[entries["row"] - part.first], which], axis=1)
        new_hits = np.frombuffer(fresh.hits, np.uint32).reshape(-1, 2) + np.array([kept.sum(), len(numbers)])
        return BlockResult(
            part.lines,
            np.concatenate([columns[:, kept], new], axis=1).tobytes(),
            self.index.between(own.start, own.stop)[kept].tobytes() + fresh.hashes,
            [*(self.row_faults.faults[number] for number in numbers), *fresh.faults],
            np.concatenate([hits, new_hits]).astype(np.uint32).tobytes(),
            self._from_spool(part.spooled_at, part.rewritten) + fresh.rewritten,
            self._from_spool(ids_at, 4 * part.tokens) + fresh.ids,
            self._from_spool(ids_at + 4 * part.tokens, part.tokens) + fresh.trained,
        )

    def data(self, part: Part) -> bytes:
        """Read a part's block and its rewritten lines, which the `start` columns point into.

        A source that has changed since it was checked is an error.
        """
        own = part.block.read() if part.block and not part.block.oversize else b""
        return own + self._from_spool(part.spooled_at, part.rewritten)

    def lines(self, rows: Rows, *, source: bool = False) -> Iterator[tuple[int, bytes]]:
        """Yield positions in `rows` with their lines, in the table's order. `source` gives them before any edit."""
        starts, sizes = (self[f"source_{name}" if source else name] for name in ("start", "size"))
        for part, positions in self.by_part(rows):
            data, chosen = self.data(part), rows[positions]
            for position, start, size in zip(
                positions.tolist(), starts[chosen].tolist(), sizes[chosen].tolist(), strict=True
            ):
                yield position, data[start : start + size]

    def stored_tokens(self, rows: Rows) -> Rows:
        """How many ids `tokens` yields for each row. A pair has those of both sides."""
        return np.maximum(self["tokens"][rows], self["chosen_tokens"][rows] + self["rejected_tokens"][rows])

    def tokens(self, rows: Rows) -> Iterator[tuple[int, Rows, Rows]]:
        """Under an exact mask: positions in `rows`, their ids, and which of those are trained."""
        for part, positions in self.by_part(rows):
            data = self._from_spool(part.spooled_at + part.rewritten, 5 * part.tokens)
            ids, trained = (
                np.frombuffer(data, np.uint32, part.tokens),
                np.frombuffer(data, bool, offset=4 * part.tokens),
            )
            starts, counts = self["first_token"][rows[positions]].tolist(), self.stored_tokens(rows[positions]).tolist()
            for position, start, count in zip(positions.tolist(), starts, counts, strict=True):
                yield position, ids[start : start + count], trained[start : start + count]

    def _from_spool(self, start: int, size: int) -> bytes:
        if not size:
            return b""
        with self.spool.open("rb") as stream:
            return os.pread(stream.fileno(), size, start)
