"""The `diff` job: what differs between two versions of a dataset, each a frozen copy or data."""

import json
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mlx_dataprep.checking.check import run_check
from mlx_dataprep.checking.earlier_splits import stored_lines
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.row_keys import row_keys
from mlx_dataprep.commands.check import resolve_data, verify_stored
from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.formats.native import Features
from mlx_dataprep.frozen.changes import SettingChange, setting_changes
from mlx_dataprep.frozen.inherit import settings_that_made
from mlx_dataprep.frozen.manifest import ORIGINS, ROW_FOLDERS, is_sealed
from mlx_dataprep.frozen.writer import describe_settings
from mlx_dataprep.judging.policy import RuleSet
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import SPLITS, Json, Manifest
from mlx_dataprep.settings.fields import Role
from mlx_dataprep.settings.merge import Settings, names_with

KINDS = ("added", "removed", "changed", "moved")
# Rows are paired by the first of these that they share. Only the first means that they are equal.
_KEYS = ("row", "prompt", "user")


@dataclass(frozen=True)
class RowPlace:
    """A row's file and line. For a row of a frozen copy, also its source's, where the copy records that."""

    file: str
    line: int
    split: str
    source: str | None = None
    source_line: int | None = None


@dataclass(frozen=True)
class RowChange:
    old: RowPlace | None
    new: RowPlace | None


@dataclass(frozen=True)
class Side:
    name: str
    rows: int
    id: str | None  # of a frozen copy


@dataclass(frozen=True)
class Diff:
    old: Side
    new: Side
    counts: dict[str, int]  # of KINDS, and `unchanged`. A row can be both changed and moved.
    rows: dict[str, list[RowChange]]  # at most --max-findings of each kind
    settings: list[SettingChange]
    notes: list[str]

    @property
    def equal(self) -> bool:
        return not self.settings and not any(self.counts[kind] for kind in KINDS)

    def to_json(self) -> dict[str, Any]:
        return {"schema": 1, "equal": self.equal, **asdict(self)}


@dataclass(frozen=True)
class _Version:
    """One side's rows as a few numbers each, in the order of the frozen copy."""

    name: str
    record: Manifest  # a manifest, or the part of one that describes settings
    files: list[str]
    columns: dict[str, Rows]  # split, file, line and _KEYS
    folder: Path | None = None
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.columns["line"])

    @property
    def side(self) -> Side:
        return Side(self.name, len(self), self.record.get("id"))


def diff_versions(old: str, new: Sequence[str], settings: Settings, progress: Progress = SILENT) -> Diff:
    """Compare the rows and settings that freezing each side gives. `new` is empty where the recipe names the data."""
    sides = [[old], list(new)]
    stored = {n: found for n, paths in enumerate(sides) if (found := _stored(paths, progress))}
    if len(stored) == 2:
        # A folder can be the source of a copy. It is then read as data, with the settings.
        kinds = [manifest["kind"] for _, manifest in stored.values()]
        if kinds[0] != kinds[1]:
            del stored[kinds.index("split")]
        elif settings.given - {"max_findings"} or settings.recipe:
            del stored[1]
    versions = {n: _read_stored(folder, manifest, progress) for n, (folder, manifest) in stored.items()}
    copy = next(iter(versions.values()), None)
    for n, paths in enumerate(sides):
        if n not in versions:
            versions[n] = _read_data(paths, settings, copy, progress)
    progress.finish()
    return _compare(versions[0], versions[1], settings.options.max_findings)


def _stored(paths: list[str], progress: Progress) -> tuple[Path, Manifest] | None:
    if len(paths) != 1 or not is_sealed(folder := Path(os.path.expanduser(paths[0]))):
        return None
    manifest = verify_stored(folder, progress).manifest
    if manifest["kind"] not in ROW_FOLDERS:
        raise SourceError(f"{folder} is an export. Name the frozen copy or the data that it was made from.")
    return folder, manifest


def _key_columns(lines: Iterable[bytes], record: Manifest, progress: Progress) -> dict[str, Rows]:
    values, features, system = array("Q"), _features(record), (record.get("policies") or {}).get("system")
    for line in lines:
        keys = row_keys(line, features, system=system)
        values.extend((keys.row, keys.prompt, keys.user))
        progress.advance(len(line))
    return dict(zip(_KEYS, np.frombuffer(values, np.uint64).reshape(-1, len(_KEYS)).T, strict=True))


def _features(record: Manifest) -> Features:
    settings: Json = record.get("settings") or {}
    return Features(*(str(settings.get(f"{name}_feature", usual)) for name, usual in Features()._asdict().items()))


def _read_stored(folder: Path, manifest: Manifest, progress: Progress) -> _Version:
    places = array("I")

    def lines() -> Iterator[bytes]:
        for split, number, line in stored_lines(folder):
            places.extend((split, number))
            yield line

    progress.start(f"Reading {folder}", 0)
    columns = _key_columns(lines(), manifest, progress)
    splits, numbers = np.frombuffer(places, np.uint32).reshape(-1, 2).T
    files = [str(folder / f"{name}.jsonl") for name in SPLITS]
    return _Version(str(folder), manifest, files, columns | {"split": splits, "file": splits, "line": numbers}, folder)


def _read_data(paths: list[str], given: Settings, copy: _Version | None, progress: Progress) -> _Version:
    """Check the data, and take the rows that a frozen copy of it would have. Faulty rows count as rows."""
    settings = settings_that_made(copy.record, copy.folder, given, paths) if copy and copy.folder else given
    resolved = resolve_data(paths, settings, progress)
    with run_check(resolved, RuleSet.about_data()) as checked:
        table, report, splits = checked.table, checked.report, checked.selection.splits
        name = " ".join(paths) or given.recipe or given.trainer.data or ""
        if "foreign-format" in report.errors and paths and not settings.options.type and "type" not in given.flags:
            return _read_data(paths, _with_flag(given, type="auto"), copy, progress)
        for finding in report.findings:
            if finding.severity == "error" and finding.rule in ("invalid-setting", "unknown-setting"):
                raise UsageError(f"Cannot read {name} with these settings. {finding.message} {finding.hint}")
        errors, notes = ", ".join(report.errors), []
        if errors and not (copy and copy.record["kind"] == "split"):
            notes.append(f"{name} has errors ({errors}). 'mlx-dataprep check' lists them.")
            is_converted = copy and any(source.get("type") for source in copy.record.get("sources") or ())
            reading = set(names_with(Role.READING)) - {"type"}
            if is_converted and not given.recipe and not any(map(settings.value, reading)):
                notes.append("If the copy was made with a recipe, --map, --encoding or --sheet, repeat that.")
        rows = np.concatenate([np.empty(0, np.int64), *splits.values()])
        unique, index = np.unique(rows, return_inverse=True)
        record = describe_settings(checked, resolved.earlier)
        progress.start(f"Reading {name}", int(table["size"][unique].sum()))
        # Rows that could not be converted come last, and have only their source's bytes.
        converted = unique < table.checked_rows
        lines = chain(table.lines(unique[converted]), table.lines(unique[~converted], source=True))
        keys = _key_columns((line for _, line in lines), record, progress)
        columns = {key: values[index] for key, values in keys.items()}
        columns |= {"split": checked.selection.split_of[rows], "file": table["file"][rows], "line": table["line"][rows]}
        return _Version(name, record, table.files, columns, notes=notes)


def _with_flag(settings: Settings, **values: Any) -> Settings:
    return replace(settings.with_values(**values), given=settings.given | {*values}, flags=settings.flags | {*values})


def _compare(old: _Version, new: _Version, limit: int) -> Diff:
    partner = _partners(old, new)
    paired = np.flatnonzero(partner >= 0)
    changed, moved = (paired[new.columns[key][paired] != old.columns[key][partner[paired]]] for key in ("row", "split"))
    removed = np.setdiff1d(np.arange(len(old)), partner)
    found = {"added": np.flatnonzero(partner < 0), "removed": removed, "changed": changed, "moved": moved}
    counts = {kind: len(rows) for kind, rows in found.items()}
    counts["unchanged"] = len(paired) - len(np.union1d(changed, moved))

    listed = {}
    for kind, rows in found.items():
        own = old if kind == "removed" else new
        rows = rows[np.lexsort((own.columns["line"][rows], own.columns["file"][rows]))][:limit]
        pairs = (rows, np.full(len(rows), -1)) if kind == "removed" else (partner[rows], rows)
        listed[kind] = sorted(map(RowChange, _places(old, pairs[0]), _places(new, pairs[1])), key=_source_order)

    notes, settings = [*old.notes, *new.notes], setting_changes(old.record, new.record)
    for copy, data in ((old, new), (new, old)):
        if copy.record.get("model") and not data.folder and not data.record.get("model"):
            settings = _without_model(copy, settings, counts, notes)
    result = Diff(old.side, new.side, counts, listed, settings, notes)
    if result.equal and (old.record.get("policies") or {}).get("order") == "file" and (np.diff(partner) < 0).any():
        notes.append("The rows are the same, but in another order.")
    return result


def _source_order(change: RowChange) -> tuple[str, int]:
    place = change.new or change.old
    assert place
    return place.source or place.file, place.source_line or place.line


def _without_model(
    copy: _Version, settings: list[SettingChange], counts: dict[str, int], notes: list[str]
) -> list[SettingChange]:
    """The copy's local model is not on this machine. Go on without it, unless it may explain the differing rows."""
    name, record = (copy.record["model"] or {}).get("id"), copy.record
    if any(counts[kind] for kind in KINDS) and set(record.get("changes") or ()) - {"repeated", "stop_token_added"}:
        raise UsageError(f"The rows of {copy.name} depend on the local model {name}. Name its folder with --model.")
    notes.append(f"The local model {name} was not found, so it is not compared. Name its folder with --model.")
    return [change for change in settings if change.name != "model"]


def _partners(old: _Version, new: _Version) -> Rows:
    """For each new row, the old row that it is a version of, or -1. Partners within one split come first."""
    partner, is_free = np.full(len(new), -1), np.ones(len(old), bool)
    for name in _KEYS:
        for weight in (np.uint64(1), np.uint64(0)):
            old_rows = np.flatnonzero(is_free & (old.columns[name] != 0))
            new_rows = np.flatnonzero(partner < 0)
            old_keys, new_keys = (
                side.columns[name][rows] + weight * side.columns["split"][rows]
                for side, rows in ((old, old_rows), (new, new_rows))
            )
            old_found, new_found = _pair_equal(old_keys, new_keys)
            partner[new_rows[new_found]] = old_rows[old_found]
            is_free[old_rows[old_found]] = False
    return partner


def _pair_equal(one: Rows, other: Rows) -> tuple[Rows, Rows]:
    """Pair the nth occurrence of each key in `one` with its nth in `other`. Returns their positions."""
    one_order, other_order = np.argsort(one, kind="stable"), np.argsort(other, kind="stable")
    one, other = one[one_order], other[other_order]
    position = np.searchsorted(one, other) + np.arange(len(other)) - np.searchsorted(other, other)
    has_partner = position < np.searchsorted(one, other, "right")
    return one_order[position[has_partner]], other_order[has_partner]


def _places(version: _Version, rows: Rows) -> list[RowPlace | None]:
    """Where each row is. None for -1."""
    places: list[RowPlace | None] = []
    for row in rows.tolist():
        file, line, split = (int(version.columns[key][row]) if row >= 0 else 0 for key in ("file", "line", "split"))
        places.append(RowPlace(version.files[file], line, SPLITS[split]) if row >= 0 else None)
    origins = _origins(version, {(each.split, each.line) for each in places if each})
    return [each and replace(each, **origins.get((each.split, each.line), {})) for each in places]


def _origins(version: _Version, wanted: set[tuple[str, int]]) -> dict[tuple[str, int], Json]:
    """The source file and line of a frozen copy's rows. A split's folder may have been edited since."""
    if not (wanted and version.folder and version.record["kind"] == "frozen"):
        return {}
    files = version.record["files"]
    if ORIGINS in files:
        with (version.folder / ORIGINS).open("rb") as stream:
            entries = (((entry.pop("split"), entry.pop("line")), entry) for entry in map(json.loads, stream))
            return {key: entry for key, entry in entries if key in wanted}
    names = {source.get("sha256"): source.get("name") for source in version.record.get("sources") or ()}
    copied = {split: names.get(files[f"{split}.jsonl"]["sha256"]) for split, _ in wanted}
    return {(split, line): {"source": copied[split], "source_line": line} for split, line in wanted if copied[split]}
