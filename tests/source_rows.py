"""Writes files and reads them back, for the tests of each container and each service."""

import csv
import gzip
import json
import zipfile
from pathlib import Path

import zstandard
from support import read_jsonl

from mlx_dataprep.checking.staging import stage
from mlx_dataprep.settings.dataset import DatasetSpec, parse_mapping
from mlx_dataprep.sources.raw import BadRow
from mlx_dataprep.sources.rows import Source

SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "unended": lambda text: text.rstrip("\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "unmarked-utf-16": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()) + bytes(8),
    "zstd": lambda text: zstandard.compress(text[:9].encode()) + zstandard.compress(text[9:].encode()),
}


def read(name, data=None, limit=2**24, **spec):
    """Each row's line, and its value or else the rule that it breaks."""
    if data is not None:
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    rows = Source(DatasetSpec(name, **spec), max_line_bytes=limit)
    return [(row.fault.line, row.fault.rule) if isinstance(row, BadRow) else (row.line, row.value) for row in rows]


def values(*arguments, **options):
    return [value for _, value in read(*arguments, **options)]


def faults(name, data=None, **spec):
    """The faults of a whole file."""
    if data is not None:
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    source = Source(DatasetSpec(name, **spec))
    list(source)
    return source.faults


def converted(path, *pairs, type="auto", gap=None, **options):
    """A source as the check stages it. `pairs` are the values of --map."""
    spec = DatasetSpec(str(path), type=type, mapping=parse_mapping(pairs), gap=gap)
    return stage(spec, Path("staged.jsonl"), **options)


def texts(staged):
    """The texts of each staged conversation. No row may have been refused."""
    assert [row.fault for row in staged.bad] == []
    return [[message["content"] for message in row["messages"]] for row in read_jsonl(staged.path)]


def write_json(name, value, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(json.dumps(value, ensure_ascii=False, **options), "utf-8")
    return name


def write_table(name, *rows):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with open(name, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(rows)
    return name


def write_zip(name, files):
    """`files` maps names to texts, or to values for JSON."""
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in files.items():
            archive.writestr(member, content if isinstance(content, str | bytes) else json.dumps(content))
    return name
