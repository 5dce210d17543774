"""Exports the rows of a full check, with the ids and the exact mask that it computed."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.exports.documents import INPUT_IDS, Documents, Numbers, Written
from mlx_dataprep.exports.feed import start_exporting, windows
from mlx_dataprep.exports.layout import ExportLayout
from mlx_dataprep.exports.parquet import FieldType, write_parquet
from mlx_dataprep.frozen.manifest import token_files
from mlx_dataprep.model.chat_template import stored_template
from mlx_dataprep.model.engine import TokenizerInfo
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import Json


def holds_tokens(resolved: ResolvedData) -> bool:
    """Whether the data is a frozen copy that already stores the ids that are asked for."""
    manifest, options = resolved.earlier, resolved.settings.options
    return bool(
        resolved.copy
        and resolved.model
        and all(name in manifest["files"] for spec in resolved.request.specs for name in token_files(spec.into))
        and (manifest.get("model") or {}).get("files") == resolved.model.hashes
        and (manifest.get("settings") or {}).get("train_on") == options.train_on
        and (manifest.get("settings") or {}).get("template_arg", []) == list(options.template_arg)
        and stored_template(resolved.copy.path) == resolved.model.chat_template
        and not (options.system or options.remove or options.fix)
        and "max_seq_length" not in resolved.settings.given
        and (options.turns, options.tool_arguments) == ("keep", None)
    )


@dataclass(frozen=True)
class CheckedRows:
    checked: Checked
    stored: Path | None  # the frozen copy that holds the ids
    progress: Progress

    def write_tokens(self, draft: Path, layout: ExportLayout, info: TokenizerInfo) -> dict[str, Written]:
        start_exporting(self.checked, self.progress)
        return {
            split: layout.write(draft, split, ({INPUT_IDS: self._tokens(part)} for part, _ in self._parts(rows)), info)
            for split, rows in self.checked.selection.splits.items()
        }

    def shape(self) -> FieldType:
        shape = FieldType()
        self.progress.start("Finding the columns")
        for rows in self.checked.selection.splits.values():
            for _, lines in windows(self.checked.table, np.unique(rows), SILENT):
                for line in lines:
                    shape.see(json.loads(line))
        return shape

    def write_rows(self, draft: Path, shape: FieldType, with_tokens: bool) -> dict[str, Written]:
        def batches(rows: Rows) -> Iterator[tuple[list[Json], Documents | None]]:
            for part, lines in self._parts(rows):
                yield list(map(json.loads, lines)), self._tokens(part) if with_tokens else None

        start_exporting(self.checked, self.progress)
        splits = self.checked.selection.splits
        return {split: write_parquet(draft, split, batches(rows), shape, with_tokens) for split, rows in splits.items()}

    def _parts(self, rows: Rows) -> Iterator[tuple[Rows, list[bytes]]]:
        return windows(self.checked.table, rows, self.progress)

    def _tokens(self, rows: Rows) -> Documents:
        table = self.checked.table
        if self.stored:
            return Documents.labelled(list(self._stored_tokens(self.stored, rows)))
        found = {position: (ids.copy(), trained.copy()) for position, ids, trained in table.tokens(rows)}
        return Documents.labelled([found[position] for position in range(len(rows))])

    def _stored_tokens(self, folder: Path, rows: Rows) -> Iterator[tuple[Numbers, Numbers]]:
        table = self.checked.table
        arrays = [
            [np.asarray(np.load(folder / name, mmap_mode="r")) for name in token_files(each.spec.into)]
            for each in table.inputs
        ]
        for number, line in zip(table["input"][rows].tolist(), table["line"][rows].tolist(), strict=True):
            ids, trained, bounds = arrays[number]
            span = slice(bounds[line - 1], bounds[line])
            yield ids[span], trained[span]
