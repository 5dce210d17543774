"""Which files a path stands for, and which container each one is."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mlx_dataprep.errors import SourceError, UsageError, did_you_mean
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.streams import CHUNK, find_encoding, is_compressed

Container = Literal["jsonl", "json", "table", "text", "parquet", "arrow"]

SPLIT_NAMES = {"train": ("train", "training"), "valid": ("valid", "validation", "val", "dev"), "test": ("test",)}
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".feather")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
# What tools and repositories leave beside the data.
_NOT_DATA = re.compile(
    r"(manifest|state|dataset_infos?|dataset_dict)\.json|(.*\.)?rejected\.jsonl|(readme|licen[sc]e|requirements)\.txt"
)
_UNREADABLE = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV.",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV.",
    b"\xfd7zXZ": "is compressed with xz. Decompress it; gzip and zstd are read directly.",
    b"BZh91AY": "is compressed with bzip2. Decompress it; gzip and zstd are read directly.",
    b"%PDF-": "is a PDF. Extract its text first.",
    b"{\\rtf": "is rich text. Save it as plain text.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch it with: git lfs pull",
}
_PREAMBLE = re.compile(rb"\A(?:\s++|(?:```|//|#)[^\r\n]*+)*+")  # reported as bad rows, whatever follows
_OPENS_AS_JSON = re.compile(rb'(?:\[\s*){0,2}\{\s*"')
_ARRAY_OF_ROWS = re.compile(rb"\[\s*[{\[]")


def suffix(name: str) -> str:
    """The ending that tells the container, under any that tells the compression."""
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


def find_files(spec: DatasetSpec) -> list[str]:
    path = os.path.expanduser(spec.path)
    if spec.data_files and os.path.isdir(path):
        return [name for part in spec.data_files for name in _expand(os.path.normpath(os.path.join(path, part)))]
    names = _expand(path)
    split = parse_split(spec.hub_split).name
    return _of_split(path, names, split) if split and os.path.isdir(path) else names


def _expand(path: str) -> list[str]:
    if os.path.isdir(path):
        if names := _in_folder(path):
            return names
        raise SourceError(f"{path} holds no data files ({', '.join(SUFFIXES)}). Name the file itself.")
    if os.path.exists(path):
        return [path]
    if names := [name for name in glob.glob(path, recursive=True) if os.path.isfile(name)]:
        return sorted(names, key=_natural)
    folder, name = os.path.split(path)
    beside = os.listdir(folder or ".") if os.access(folder or ".", os.R_OK) and os.path.isdir(folder or ".") else []
    raise SourceError(f"There is no file or folder {path}.{did_you_mean(name, beside)}")


def _in_folder(path: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise SourceError(f"Cannot read {error.filename}: {error.strerror}.")

    found = []
    for folder, folders, names in os.walk(path, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        names = [name for name in names if not name.startswith(".") and not _NOT_DATA.fullmatch(name.lower())]
        found += [os.path.join(folder, name) for name in names if suffix(name) in SUFFIXES]
    return sorted(found, key=_natural)


def _natural(name: str) -> tuple[list[Any], str]:
    """Part 2 comes before part 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def _words(name: str) -> str:
    return f"_{re.sub(r'[^a-z]+', '_', name.lower())}_"


def split_of(name: str) -> str | None:
    """The split that a file's or a Hub split's name tells."""
    return next((split for split, words in SPLIT_NAMES.items() if any(f"_{w}_" in _words(name) for w in words)), None)


def _of_split(folder: str, names: list[str], split: str) -> list[str]:
    inside = {name: os.path.relpath(name, folder) for name in names}
    words = next((words for words in SPLIT_NAMES.values() if split in words), (split,))
    if chosen := [name for name in names if any(_words(word) in _words(inside[name]) for word in words)]:
        return chosen
    if split == "train" and (unnamed := [name for name in names if not split_of(inside[name])]):
        return unnamed
    raise SourceError(f"{folder} has no file for the split {split!r}. Name another split, or the file itself.")


def binary_container(head: bytes) -> Container | None:
    if head.startswith(b"PAR1") and b"\0" in head:
        return "parquet"
    return "arrow" if head.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")) else None


def unreadable(head: bytes) -> str | None:
    """Why a file with this start, as UTF-8, holds no rows: the end of a sentence that begins with its name."""
    if reason := next((reason for magic, reason in _UNREADABLE.items() if head.startswith(magic)), None):
        return reason
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        return "is a tar archive. Unpack it and name the folder."
    if head.count(0, 0, 256) > 4 and not head.lstrip().startswith((b"{", b"[")):
        return "is not text, parquet or Arrow. If it is UTF-16, add --encoding utf-16."
    return None


def text_container(name: str, head: bytes) -> Container:
    ending = suffix(name)
    if ending in (".csv", ".tsv"):
        return "table"
    if ending in (".txt", ".md") and not _OPENS_AS_JSON.match(head.lstrip()):
        return "text"
    head = _PREAMBLE.sub(b"", head[:CHUNK], count=1)
    lines = [line for line in head.splitlines()[:200] if line.strip()]
    first = _value(lines[0]) if lines else None
    if ending == ".json" and len(lines) == 1:
        return "json"
    if not lines or isinstance(first, dict):
        return "jsonl"
    if first is not None and (len(lines) > 1 or is_conversation(first)):
        return "jsonl"
    # Either the first row is broken, or a value runs over many lines. Whole rows further down tell which.
    whole = sum(_value(line) is not None for line in lines[1:] if line.startswith((b"{", b"[")))
    if whole and whole >= sum(line.startswith((b" ", b"\t", b"]")) or line.endswith(b",") for line in lines[1:]) + 1:
        return "jsonl"
    if lines[0].startswith(b"["):
        return "json" if ending == ".json" or _ARRAY_OF_ROWS.match(head) else "jsonl"
    spread = len(lines) > 1 and lines[1].startswith((b" ", b"\t", b'"'))
    return "json" if lines[0].startswith(b"{") and (spread or ending == ".json") else "jsonl"


def _value(line: bytes) -> Any:
    try:
        value = json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def is_conversation(items: list[Any]) -> bool:
    """Whether a list is the messages of one row, and not the rows of a file."""
    first = items[0] if items and isinstance(items[0], dict) else {}
    role = first.get("role", first.get("from"))
    return role in ("system", "developer", "user", "human", "assistant", "gpt") and len(first) <= 4


def needs_no_staging(spec: DatasetSpec) -> bool:
    """Whether the source is one JSONL file that is taken whole and as it is."""
    is_read_otherwise = spec.type or spec.mapping or spec.hub or spec.hub_config or "[" in (spec.hub_split or "")
    return not is_read_otherwise and is_plain_jsonl(Path(spec.path), spec.encoding)


def is_plain_jsonl(path: Path, encoding: str | None) -> bool:
    """Whether the file can be read line by line as it is. Bad lines and a UTF-8 byte-order mark do not count."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            head = stream.read(CHUNK)
    except OSError as error:
        raise SourceError(f"Cannot read {path}: {error.strerror}.") from None
    codec, mark = find_encoding(head, encoding)
    head = head.removeprefix(mark)
    if codec != "utf-8" or is_compressed(head) or binary_container(head) or unreadable(head):
        return False
    return (b"\n" in head or b"\r" not in head[:-1]) and text_container(path.name, head) == "jsonl"
