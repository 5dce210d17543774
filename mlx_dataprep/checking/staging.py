"""Staging: converts any source to a plain JSONL file for the check, and records where each line came from."""

import os
from array import array
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from mlx_dataprep.checking.intake import MAX_BAD_BYTES, Converted, Intake
from mlx_dataprep.errors import SourceError
from mlx_dataprep.findings import Fault, Remedy, place, size_text
from mlx_dataprep.formats.native import json_line
from mlx_dataprep.formats.registry import TYPES
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import MAX_DEPTH, MAX_LINE_BYTES, SourceFile
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.raw import BadRow
from mlx_dataprep.storage.atomic import writing


@dataclass
class Staged:
    """A staged source. Line n of `path` is line `lines[n - 1]` of `files[file_index[n - 1]]`."""

    path: Path
    originals: Path | None = None  # line for line, the rows before they were converted
    file_index: "array[int]" = field(default_factory=lambda: array("I"))
    lines: "array[int]" = field(default_factory=lambda: array("Q"))
    files: list[SourceFile] = field(default_factory=list)
    revision: str | None = None
    bad: list[BadRow] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    type: str | None = None
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # whole sentences that start with the source's name
    fixed: Counter[str] = field(default_factory=Counter)  # conversations, by the fix that changed them in the join
    is_joined: bool = False  # its rows are not the source's, one for one: they are joined, or picked from an export
    remedies: list[Remedy] = field(default_factory=list)  # for faults of the rows that only the join can cure
    is_in_doubt: bool = False  # some conversation may be joined wrongly, in a way that no fix cures

    @property
    def rows(self) -> int:
        return len(self.lines)


def stage(
    spec: DatasetSpec,
    target: Path,
    *,
    keep: tuple[str, ...] = (),
    max_line_bytes: int = MAX_LINE_BYTES,
    max_depth: int | None = MAX_DEPTH,
    features: dict[str, str] | None = None,
    fix: Collection[str] = (),
    with_originals: bool = False,
    progress: Progress = SILENT,
) -> Staged:
    """Write the source's converted rows to `target`. Rows that cannot be converted are held in memory."""
    intake = Intake(
        spec,
        keep=keep,
        max_line_bytes=max_line_bytes,
        max_depth=max_depth,
        features=features,
        fix=fix,
        progress=progress,
    )
    staged, held = Staged(target, target.with_suffix(".originals") if with_originals else None), 0
    position = {name: index for index, name in enumerate(intake.source.paths)}
    with writing(target), target.open("wb") as stream, open(staged.originals or os.devnull, "wb") as originals:
        for row in intake:
            if isinstance(row, Converted):
                stream.write(row.data)
                if with_originals:
                    originals.write(json_line(row.original))
                staged.file_index.append(position.get(row.file, 0))
                staged.lines.append(row.line)
                continue
            staged.bad.append(row)
            held += len(row.raw) + 500
            if held > MAX_BAD_BYTES:
                first = staged.bad[0].fault
                raise SourceError(
                    f"Over {size_text(MAX_BAD_BYTES)} of {spec.path} cannot be read, starting at"
                    f" {place(first.file, first.line)}: {first.rule}: {first.message} {first.hint}".strip()
                    + f" To leave out so many rows, use: mlx-dataprep convert --drop {first.rule}"
                )
    source = intake.source
    staged.files, staged.revision, staged.faults = source.files, source.revision, source.faults + intake.faults
    staged.type, staged.left_out = intake.type, intake.converter.left_out
    staged.notes = [f"{spec.path}: {note}" for note in intake.notes]
    staged.fixed = sum((joiner.fixed for joiner in intake.joiners), Counter())
    staged.is_joined = any(
        TYPES[name].joins_rows or TYPES[name].export for name in intake.types.values() if name in TYPES
    )
    staged.remedies = [remedy for joiner in intake.joiners for remedy in joiner.remedies]
    staged.is_in_doubt = any(joiner.is_in_doubt for joiner in intake.joiners)
    return staged
