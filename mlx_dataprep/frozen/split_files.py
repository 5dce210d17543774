"""Writes checked rows. Every byte is read again under its block's hash, so a source cannot change in between."""

import json
import os
from functools import reduce
from itertools import groupby
from operator import or_
from pathlib import Path

import numpy as np

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.inputs import Input
from mlx_dataprep.checking.parsed_row import Flag
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.frozen.manifest import CHANGES, ORIGINS, REJECTED, describe, token_files
from mlx_dataprep.frozen.rejected import write_rejected
from mlx_dataprep.frozen.sequences import side_files
from mlx_dataprep.model.chat_template import TEMPLATE_FILE
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import PAIRED, FileEntry, Kind
from mlx_dataprep.rules.registry import edits_in


def portable_names(table: RowTable) -> list[str]:
    return portable(table.files)


def portable(names: list[str]) -> list[str]:
    """The inputs' names without the folders that they share, so that moving them changes no manifest."""
    local = [os.path.abspath(name) for name in names if os.path.lexists(name) or os.path.isabs(name)]
    base = os.path.commonpath([os.path.dirname(name) for name in local]) if local else ""
    return [os.path.relpath(name, base) if os.path.abspath(name) in local else name for name in names]


def untouched_input(table: RowTable, rows: Rows) -> Input | None:
    """The input file, if these rows are exactly its lines, so that it can be copied byte for byte."""
    number = table["input"][rows[0]]
    whole = np.array_equal(rows, np.flatnonzero(table["input"] == number))
    changed = (table["flags"][rows] & (Flag.TIDIED | Flag.REWRITTEN)).any()
    return table.inputs[number] if whole and not changed and not table.inputs[number].staged else None


def write_splits(checked: Checked, folder: Path, progress: Progress) -> dict[str, FileEntry]:
    """Write the splits and the lists of moved, changed and rejected rows. Returns the manifest's `files`."""
    table, selection, files = checked.table, checked.selection, {}
    progress.start("Writing", sum(int(table["size"][rows].sum()) for rows in selection.splits.values()))
    for name, rows in selection.splits.items():
        path = folder / f"{name}.jsonl"
        files[path.name] = describe(path, len(rows), _write_rows(table, rows, path, progress))
        if checked.model and (checked.settings.options.train_on or selection.kinds[name] in PAIRED):
            written = _write_sequences(table, rows, selection.kinds[name], folder, name)
            files |= {path.name: describe(path) for path in written}
    if checked.model and (template := checked.model.chat_template):
        (folder / TEMPLATE_FILE).write_bytes(template.source.encode())
        files[TEMPLATE_FILE] = describe(folder / TEMPLATE_FILE)
    if selection.rejected.any():
        files[REJECTED] = describe(
            write_rejected(checked, folder / REJECTED, portable_names(table)), int(selection.rejected.sum())
        )
    if len(changed := np.flatnonzero((table["fixes"] > 0) & selection.written)):
        files[CHANGES] = _write_changes(table, changed, folder / CHANGES)
    if not all(_keeps_order(table, rows, name) for name, rows in selection.splits.items()):
        files[ORIGINS] = describe(_write_origins(checked, folder / ORIGINS), sum(map(len, selection.splits.values())))
    progress.finish()
    return files


def _write_rows(table: RowTable, rows: Rows, path: Path, progress: Progress) -> str | None:
    """Write one split. Returns its SHA-256 where that is known already."""
    with path.open("wb") as stream:
        if source := untouched_input(table, rows):
            for block in source.blocks:
                progress.advance(stream.write(block.read()))
            return source.files[0].sha256
        sizes = table["size"][rows].astype(np.int64) + 1
        starts, end = (np.cumsum(sizes) - sizes).tolist(), 0
        for position, line in table.lines(rows):
            if starts[position] != end:
                stream.seek(starts[position])
            end = starts[position] + stream.write(line + b"\n")
            progress.advance(len(line))
    return None


def _write_sequences(table: RowTable, rows: Rows, kind: Kind, folder: Path, split: str) -> list[Path]:
    """Write the arrays that `frozen.sequences` reads."""
    paths = [folder / name for name in (side_files if kind in PAIRED else token_files)(split)]
    columns = ("chosen_tokens", "rejected_tokens") if kind is Kind.PREFERENCE else ("tokens",)
    lengths = np.stack([table[name][rows] for name in columns], axis=1)
    if kind in PAIRED:
        labels = np.zeros(lengths.shape, bool)
        labels[:, 0] = table["is_bad"][rows] == 0
        np.save(paths[3], labels)
    bounds = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]).astype("<i8")
    np.save(paths[2], bounds)
    # The files are not memory-mapped, since a full disk would then crash the process instead of raising.
    with paths[0].open("wb") as ids, paths[1].open("wb") as trained:
        for stream, dtype in ((ids, "<u4"), (trained, "|b1")):
            header = {"descr": dtype, "fortran_order": False, "shape": (int(bounds[-1]),)}
            np.lib.format.write_array_header_1_0(stream, header)
        starts = ids.tell(), trained.tell()
        for position, *arrays in table.tokens(rows):
            for stream, start, values in zip((ids, trained), starts, arrays, strict=True):
                stream.seek(start + int(bounds[position * len(columns)]) * values.itemsize)
                stream.write(values.tobytes())
    return paths


def _write_changes(table: RowTable, rows: Rows, path: Path) -> FileEntry:
    """List each source line that was changed, with its fixes. Returns the file's entry in the manifest."""
    names, count = portable_names(table), 0
    rows = rows[table.source_order(rows)]
    values = zip(*(table[name][rows].tolist() for name in ("file", "line", "fixes")), strict=True)
    with path.open("w", encoding="utf-8") as stream:
        for (file, line), own in groupby(values, lambda each: each[:2]):
            fixes = edits_in(reduce(or_, (each[2] for each in own)))
            stream.write(json.dumps({"file": names[file], "line": line, "fixes": fixes}) + "\n")
            count += 1
    return describe(path, count)


def _keeps_order(table: RowTable, rows: Rows, split: str) -> bool:
    """Whether the split is one file's rows in their own order, one line each. Then it needs no origins.jsonl."""
    files, lines = table["file"][rows], table["line"][rows].astype(np.int64)
    own = table.inputs[table["input"][rows[0]]].spec.into == split
    return bool(own and (files == files[0]).all() and (np.diff(lines) > 0).all())


def _write_origins(checked: Checked, path: Path) -> Path:
    table = checked.table
    names = list(map(json.dumps, portable_names(table)))
    with path.open("w", encoding="utf-8") as stream:
        for split, rows in checked.selection.splits.items():
            places = zip(table["file"][rows].tolist(), table["line"][rows].tolist(), strict=True)
            stream.writelines(
                f'{{"split": "{split}", "line": {line}, "source": {names[file]}, "source_line": {source_line}}}\n'
                for line, (file, source_line) in enumerate(places, 1)
            )
    return path
