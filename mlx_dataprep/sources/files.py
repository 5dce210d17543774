"""Finds the files that a path, a folder or a glob stands for, and the split that each one's name tells."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import compress, groupby
from typing import Any, NamedTuple

from mlx_dataprep.errors import SourceError, UsageError, did_you_mean
from mlx_dataprep.findings import plural
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.archives import file_on_disk, is_archive, is_member, members_of
from mlx_dataprep.sources.export_layouts import export_files
from mlx_dataprep.sources.own_outputs import is_output_folder, output_files
from mlx_dataprep.storage.paths import expand_home

DOCUMENTS = "documents"  # the type that reads a whole file as one row
SPLIT_NAMES = {"train": ("train", "training"), "valid": ("valid", "validation", "val", "dev"), "test": ("test",)}
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".feather")
# In a folder, these count only where no file has one of SUFFIXES: most often they describe the data.
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MARKDOWN_SUFFIXES = (".md", ".markdown")
ALL_SUFFIXES = (*SUFFIXES, *WORKBOOK_SUFFIXES, *MARKDOWN_SUFFIXES)
_OTHER_TEXTS = (".mdx", ".rst", ".adoc", ".org", ".tex", ".html", ".htm")
_TO_SAVE_AS_TEXT = (".pdf", ".doc", ".docx", ".odt", ".rtf", ".pages", ".epub")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
# What tools and repositories leave beside the data. Excel keeps ~$NAME beside a workbook that is open.
_NOT_DATA = re.compile(
    r"(manifest|state|dataset_infos?|dataset_dict)\.json|(.*\.)?rejected\.jsonl|(readme|licen[sc]e|requirements)\.txt"
    r"|~\$.*\.xls[xmb]?"
)


def suffix(name: str) -> str:
    """The file's extension in lower case, ignoring one for compression: .csv for a.CSV.gz."""
    stem, ending = os.path.splitext(name.lower())
    return os.path.splitext(stem)[1] if ending in _COMPRESSED else ending


class Split(NamedTuple):
    """A split as `datasets` writes it, such as train, train[:100] or train[-10%:]."""

    name: str = ""
    start: str = ""
    stop: str = ""

    def rows(self, count: int) -> range:
        def bound(text: str) -> int | None:
            return round(int(text[:-1]) * count / 100) if text.endswith("%") else int(text) if text else None

        return range(count)[bound(self.start) : bound(self.stop)]


def parse_split(text: str | None) -> Split:
    match = re.fullmatch(r"([\w.-]*)(?:\[(-?\d{1,18}%?)?:(-?\d{1,18}%?)?\])?", (text or "").replace(" ", ""))
    if not match:
        raise UsageError(f"Cannot take the split {text!r} of local files. Write one like train or train[:10%].")
    return Split(*match.groups(""))


def is_folder(path: str) -> bool:
    """A zip archive counts as one."""
    return os.path.isdir(path) or is_archive(path)


def names_in(folder: str) -> list[str]:
    if not is_archive(folder):
        return os.listdir(folder)
    return list({os.path.relpath(name, folder).partition(os.sep)[0] for name in members_of(folder)})


def find_files(spec: DatasetSpec, notes: list[str] | None = None) -> list[str]:
    """The source's local files, in reading order. `notes` gains a sentence for what a folder holds besides."""
    expand_home(spec.path)  # only to refuse an unknown ~user: a Path would respell the name, which manifests record
    path, notes = os.path.expanduser(spec.path), [] if notes is None else notes
    if spec.data_files and is_folder(path):
        parts = (os.path.normpath(os.path.join(path, part)) for part in spec.data_files)
        return [name for part in parts for name in _expand(part, spec.type, notes)]
    names = _expand(path, spec.type, notes)
    split = parse_split(spec.hub_split).name
    if not (split and is_folder(path)) or (split == "train" and _name_no_splits(path, names, spec.type)):
        return names
    return _of_split(path, names, split)


def folder_specs(spec: DatasetSpec, names: list[str], *, is_export: bool = False) -> list[DatasetSpec]:
    """Divide a folder's files into sources, each in the split that its name tells, or else in train.

    `is_export` says that they are a service's, where their names do not show that.
    """
    is_export = is_export or bool(export_files(names))
    if _name_no_splits(spec.path, names, spec.type, is_export=is_export):
        return [spec]
    inside = [os.path.relpath(name, spec.path) for name in names]
    splits = [split_of(name) or "train" for name in inside]
    if spec.type != "transcript" and not is_export:
        return [replace(spec, path=name, into=split) for name, split in zip(names, splits, strict=True)]
    # A conversation can span several files.
    return [
        replace(spec, into=split, data_files=tuple(compress(inside, (each == split for each in splits))))
        for split in dict.fromkeys(splits)
    ]


def _name_no_splits(folder: str, names: list[str], type: str | None, *, is_export: bool = False) -> bool:
    """Whether these are documents or an export with no train/ among them. Then dev-setup.md or test/ is no split."""
    are_documents = type == DOCUMENTS or all(suffix(name) in MARKDOWN_SUFFIXES for name in names)
    if not (are_documents or is_export or export_files(names)):
        return False
    return all(os.path.relpath(name, folder).split(os.sep)[0].partition(".")[0] != "train" for name in names)


def _expand(path: str, type: str | None, notes: list[str]) -> list[str]:
    if is_folder(path):
        return _in_folder(path, type, notes)
    if os.path.exists(path) or is_member(path):
        return [path]
    if os.path.islink(path):
        raise SourceError(f"{path} is a symbolic link that leads nowhere, or in a loop. Name the file itself.")
    if names := _matching(path):
        return [each for name in names for each in (_in_folder(name, type, notes) if is_archive(name) else [name])]
    if inside := [name for name in members_of(file_on_disk(path)) if name.startswith(os.path.join(path, ""))]:
        return _data_files(path, sorted(filter(_may_be_data(type), inside), key=_natural), [], type, notes)
    folder, name = os.path.split(path)
    beside = os.listdir(folder or ".") if os.access(folder or ".", os.R_OK) and os.path.isdir(folder or ".") else []
    raise SourceError(f"There is no file or folder {path}.{did_you_mean(name, beside)}")


def _may_be_data(type: str | None) -> Callable[[str], bool]:
    return lambda name: (
        suffix(name) in ALL_SUFFIXES and (type == DOCUMENTS or not _NOT_DATA.fullmatch(os.path.basename(name).lower()))
    )


def _in_folder(path: str, type: str | None, notes: list[str]) -> list[str]:
    if is_archive(path):
        notes += _other_documents(path, members_of(path)) if type == DOCUMENTS else ()
        return _data_files(path, sorted(filter(_may_be_data(type), members_of(path)), key=_natural), [], type, notes)

    def refuse(error: OSError) -> None:
        raise SourceError(f"Cannot read {error.filename}: {error.strerror}.")

    found, outputs = [], []
    for folder, folders, names in os.walk(path, onerror=refuse):
        visible = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = [name for name in visible if not is_output_folder(os.path.join(folder, name))]
        outputs += [os.path.join(folder, name) for name in sorted(set(visible) - set(folders))]
        found += [os.path.join(folder, name) for name in names if not name.startswith(".")]
    notes += _other_documents(path, found) if type == DOCUMENTS else ()
    return _data_files(path, _without_outputs(list(filter(_may_be_data(type), found))), outputs, type, notes)


def _data_files(path: str, found: list[str], outputs: list[str], type: str | None, notes: list[str]) -> list[str]:
    """Which of a folder's files hold its rows. `outputs` are the subfolders that this tool wrote."""
    if type not in (DOCUMENTS, "text") and (chosen := export_files(found)):
        others = len(found) - len(chosen)
        notes += [f"{path}: left out {plural(others, 'file')} beside the export's conversations."] * bool(others)
        return chosen
    groups = [(".txt", *MARKDOWN_SUFFIXES)] if type == DOCUMENTS else [SUFFIXES, WORKBOOK_SUFFIXES, MARKDOWN_SUFFIXES]
    chosen = next(filter(None, ([name for name in found if suffix(name) in group] for group in groups)), [])
    if not chosen:
        wanted = ", ".join(ending for group in groups for ending in group)
        way = f"To read what mlx-dataprep wrote there, name {outputs[0]}." if outputs else "Name the file itself."
        raise SourceError(f"{path} holds no data files ({wanted}). {way}")
    notes += [f"{name} is not read: mlx-dataprep wrote it." for name in outputs]
    notes += _passed_over(path, set(found) - set(chosen))
    return chosen


def _passed_over(folder: str, names: set[str]) -> Iterator[str]:
    if books := sum(suffix(name) in WORKBOOK_SUFFIXES for name in names):
        yield f"{folder}: left out {plural(books, 'workbook')}. To read one, name it."
    documents = [name for name in names if suffix(name) in MARKDOWN_SUFFIXES]
    if count := sum(not os.path.basename(name).lower().startswith("readme.") for name in documents):
        yield f"{folder}: left out {plural(count, 'Markdown file')}. To read documents instead, use --type documents."


def _other_documents(folder: str, names: Iterable[str]) -> Iterator[str]:
    """A note for each kind of document that a folder has, and that is not read from one."""
    for ending, count in Counter(map(suffix, sorted(names))).items():
        left_out = f"{folder}: left out {plural(count, f'{ending} file')}."
        if ending in _OTHER_TEXTS:
            yield f"{left_out} To read such files, name them, or a glob such as '**/*{ending}'."
        elif ending in _TO_SAVE_AS_TEXT:
            yield f"{left_out} To read such files, save them as plain text or Markdown."


def _without_outputs(paths: list[str]) -> list[str]:
    """The paths that are none of our own records, in reading order."""
    kept = []
    for folder, own in groupby(sorted(paths, key=os.path.dirname), os.path.dirname):
        names = {os.path.basename(path): path for path in own}
        kept += [names[name] for name in names.keys() - output_files(folder, names)]
    return sorted(kept, key=_natural)


def _matching(pattern: str) -> list[str]:
    """A glob's files. Those in our output folders count only if it names that folder, or matches no others."""
    names = _without_outputs(list(filter(os.path.isfile, _glob(pattern))))
    named = os.path.dirname(re.split(r"[*?\[]", pattern)[0])
    outputs = set(filter(is_output_folder, set(map(os.path.dirname, names)) - {named}))
    return [name for name in names if os.path.dirname(name) not in outputs] or names


def _glob(pattern: str) -> Iterator[str]:
    """Like `glob.glob(recursive=True)`, which would follow a link to a parent folder round and round."""
    parts = pattern.split(os.sep)
    if "**" not in parts:
        yield from glob.iglob(pattern)
        return
    at = parts.index("**")
    before, after = os.sep.join([*parts[:at], ""]), os.sep.join(parts[at + 1 :]) or "*"
    for top in glob.iglob(before) if before else [""]:
        for folder in _folders_under(top, ()):
            yield from _glob(os.path.join(glob.escape(folder), after))


def _folders_under(folder: str, parents: tuple[str, ...]) -> Iterator[str]:
    real = os.path.join(os.path.realpath(folder), "")
    if not any(parent.startswith(real) for parent in parents):
        yield folder
        for child in glob.iglob(os.path.join(glob.escape(folder), "*", "")):
            yield from _folders_under(child, (*parents, real))


def _natural(name: str) -> tuple[list[Any], str]:
    """A sort key by which part 2 comes before part 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def _words(name: str) -> str:
    return f"_{re.sub(r'[^a-z]+', '_', name.lower())}_"


def split_of(name: str) -> str | None:
    """The split that a file or a Hub split is named after, if any."""
    return next((split for split, words in SPLIT_NAMES.items() if any(f"_{w}_" in _words(name) for w in words)), None)


def _of_split(folder: str, names: list[str], split: str) -> list[str]:
    inside = {name: os.path.relpath(name, folder) for name in names}
    words = next((words for words in SPLIT_NAMES.values() if split in words), (split,))
    if chosen := [name for name in names if any(_words(word) in _words(inside[name]) for word in words)]:
        return chosen
    if split == "train" and (unnamed := [name for name in names if not split_of(inside[name])]):
        return unnamed
    raise SourceError(f"{folder} has no file for the split {split!r}. Name another split, or the file itself.")
