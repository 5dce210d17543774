"""Turns the paths that the user named into sources, and opens each as JSONL blocks for the check."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_dataprep.checking.joined_files import are_one_batch, as_one_source, is_joined_export
from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.findings import Fault
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import MAX_DEPTH, SPLITS, FrozenCopy, Manifest, SourceFile
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.mix import flag_spec, recipe_datasets
from mlx_dataprep.sources.archives import is_archive, is_member
from mlx_dataprep.sources.blocks import Block, described, survey
from mlx_dataprep.sources.containers import needs_no_staging
from mlx_dataprep.sources.export_layouts import export_files
from mlx_dataprep.sources.files import (
    DOCUMENTS,
    MARKDOWN_SUFFIXES,
    SPLIT_NAMES,
    SUFFIXES,
    find_files,
    folder_specs,
    is_folder,
    names_in,
    split_of,
    suffix,
)
from mlx_dataprep.sources.given import GivenRows, given_splits, is_path
from mlx_dataprep.storage.paths import beside_recipe

if TYPE_CHECKING:
    from mlx_dataprep.checking.staging import Staged

Data = Sequence[str] | Mapping[str, GivenRows | str]  # paths, or each split's rows or path


@dataclass
class Request:
    """The sources of one check."""

    specs: list[DatasetSpec]
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ResolvedData:
    """The sources, model and settings of one command, with a frozen copy's defaults applied."""

    settings: Settings
    request: Request
    model: ModelFiles | None
    progress: Progress = SILENT
    copy: FrozenCopy | None = None  # set when the data is a frozen copy
    earlier: Manifest = field(default_factory=Manifest)  # its manifest, or that of a folder made by `split`
    inputs: "list[Input] | None" = None  # from `open_inputs`, where several checks share one reading of the sources


@dataclass(frozen=True)
class Input:
    """One opened source."""

    spec: DatasetSpec
    blocks: list[Block]
    staged: "Staged | None"  # None where the user's own file is scanned

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.staged.files] if self.staged else [self.spec.path]

    @cached_property
    def files(self) -> list[SourceFile]:
        return self.staged.files if self.staged else [described(self.spec.path, self.blocks)]


def data_of(argument: Any) -> Data:
    """The data of a library call: a path, several, rows, or a map from split to a path or rows."""
    if argument is None or is_path(argument):
        return [os.fspath(argument)] if argument is not None else []
    if isinstance(argument, Iterator):
        first = list(islice(argument, 1))
        argument = [*first, *argument] if first and is_path(first[0]) else chain(first, argument)
    if isinstance(argument, list | tuple | set) and all(map(is_path, argument)):
        return list(map(os.fspath, argument))
    return given_splits(argument)


def named_data(paths: Data, settings: Settings) -> list[str]:
    """The paths from the command line, or else from `data`, which may be relative to its recipe."""
    data = settings.trainer.data
    if paths and data and "data" in settings.flags:
        raise UsageError("The data is named twice, as an argument and with --data. Keep one.")
    if isinstance(paths, Mapping):
        return []
    if len(paths) > len(SPLITS) and not are_one_batch(paths):
        raise UsageError("Name at most three files: TRAIN VALID TEST. To merge more, use 'mlx-dataprep convert'.")
    data = data and beside_recipe(data, settings.origin("data"))
    return [os.path.expanduser(path) for path in paths or ([data] if data else [])]


def find_sources(paths: Data, settings: Settings, progress: Progress) -> Request:
    """The sources for the paths from `named_data`, or else for the recipe's datasets."""
    if not paths:
        request = Request(*recipe_datasets(settings))
        if not request.specs and not request.faults:
            raise UsageError("Name the data: a folder with train.jsonl, the files themselves, or a recipe with -c.")
        return request
    request = Request([])
    name = "the given data" if isinstance(paths, Mapping) else paths[0]
    if settings.trainer.hf_dataset or (settings.mix.get("datasets") and settings.origin("data")):
        key = "hf_dataset" if settings.trainer.hf_dataset else "datasets"
        message = f"{key} names other data than {name}."
        request.faults.append(Fault("invalid-setting", message, "Keep one of the two.", file=settings.recipe))
    elif settings.mix.get("datasets"):
        request.notes.append(f"{name} is used in place of the recipe's datasets.")
    if isinstance(paths, Mapping):
        request.specs = [_given_spec(split, rows, settings) for split, rows in paths.items()]
    elif len(paths) > 1 and are_one_batch(paths):
        request.specs = [as_one_source(paths, flag_spec(paths[0], "train", settings.options))]
    elif len(paths) == 1 and is_folder(paths[0]):
        request.specs = _in_folder(paths[0], settings, request.notes)
    elif len(paths) == 1 and not os.path.exists(paths[0]) and _is_hub_name(paths[0]):
        from mlx_dataprep.sources.hub import hub_specs

        request.specs = hub_specs(paths[0], settings.options, progress)
    else:
        splits = SPLITS if settings.trainer.trains or len(paths) > 1 else ("test",)
        request.specs = [flag_spec(path, into, settings.options) for path, into in zip(paths, splits, strict=False)]
    return request


def _given_spec(split: str, rows: GivenRows | str, settings: Settings) -> DatasetSpec:
    into = split or ("train" if settings.trainer.trains else "test")
    if isinstance(rows, str):
        return flag_spec(rows, into, settings.options)
    return replace(flag_spec(rows.file.name, into, settings.options), rows=rows)


def _is_hub_name(path: str) -> bool:
    from mlx_dataprep.sources.hub import is_hub_name

    return is_hub_name(path)


def _in_folder(folder: str, settings: Settings, notes: list[str]) -> list[DatasetSpec]:
    options = settings.options
    paths = {split: os.path.join(folder, f"{split}.jsonl") for split in SPLITS}
    own = {split: path for split, path in paths.items() if os.path.lexists(path) or is_member(path)}
    if own and options.type != DOCUMENTS:
        for name in sorted(names_in(folder)):
            split = split_of(name) if suffix(name) in SUFFIXES and not name.startswith(".") else None
            if not split or split in own:
                continue
            path, is_exact = os.path.join(folder, name), name.lower().partition(".")[0] in SPLIT_NAMES[split]
            if options.type and is_exact and not name.endswith(".rejected.jsonl"):
                own[split] = path
            else:
                way = "add --type auto or name it" if is_exact else "name it"
                notes.append(f"{path} is not read. To use it, {way} {split}.jsonl.")
        if "train" not in own and settings.trainer.trains:
            raise SourceError(f"{folder} has no train.jsonl. Add one, or use --test to evaluate only.")
        return [flag_spec(path, split, options) for split, path in own.items()]
    spec, passed_over = flag_spec(folder, "train", options), list[str]()
    names = find_files(spec, passed_over)
    is_export = bool(export_files(names)) or (spec.type != DOCUMENTS and is_joined_export(names[0]))
    if not (spec.type or is_export or is_archive(folder)):
        if suffix(names[0]) in MARKDOWN_SUFFIXES:
            raise SourceError(f"{folder} has no train.jsonl. To read each file as a text row, add --type {DOCUMENTS}.")
        raise SourceError(f"{folder} has no train.jsonl. Name a file, such as {names[0]}, or add --type auto.")
    specs = folder_specs(spec, names, is_export=is_export)
    if specs != [spec]:  # a source that is the whole folder gives these notes itself
        notes += passed_over
    return sorted(specs, key=lambda spec: SPLITS.index(spec.into))


def open_inputs(
    specs: list[DatasetSpec], row_settings: RowSettings, scratch: Path, progress: Progress, *, may_drop: bool = False
) -> list[Input]:
    """Open the sources in the order of their splits. Any that is not plain JSONL is first converted into `scratch`."""
    ordered = sorted(specs, key=lambda spec: SPLITS.index(spec.into))
    return [
        _open(spec, scratch / f"{index}.jsonl", row_settings, may_drop, progress) for index, spec in enumerate(ordered)
    ]


def _open(spec: DatasetSpec, target: Path, row_settings: RowSettings, may_drop: bool, progress: Progress) -> Input:
    path = Path(spec.path)
    if needs_no_staging(spec):
        progress.start(f"Reading {spec.path}", path.stat().st_size)
        return Input(spec, survey(path, row_settings.max_line_bytes, progress), None)

    from mlx_dataprep.checking.staging import stage

    keep = (row_settings.group_by.partition(".")[0], row_settings.group_by) if row_settings.group_by else ()
    features = dict(zip(("prompt", "completion", "messages", "text"), row_settings.features, strict=True))
    limit = row_settings.max_line_bytes
    staged = stage(
        spec,
        target,
        keep=tuple(dict.fromkeys(keep)),
        max_line_bytes=limit,
        max_depth=None if "nesting-too-deep" in row_settings.skipped else MAX_DEPTH,
        features=features,
        fix=row_settings.fix,
        with_originals=may_drop and bool(spec.type),
        progress=progress,
    )
    return Input(spec, survey(target, limit), staged)
