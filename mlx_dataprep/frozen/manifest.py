"""Writes and parses `manifest.json`, and the `SHA256SUMS` file that `shasum -c` can check."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from mlx_dataprep.records import FileEntry, Json, Manifest
from mlx_dataprep.storage.hashing import file_sha256, json_sha256
from mlx_dataprep.version import versions

SCHEMA = 1
MANIFEST, SUMS = "manifest.json", "SHA256SUMS"
REJECTED, ORIGINS, CHANGES = "rejected.jsonl", "origins.jsonl", "changes.jsonl"
# These describe how the rows were made, so they are no part of the id.
LOGS = (REJECTED, ORIGINS, CHANGES)
ROW_FOLDERS = ("frozen", "split")  # the kinds of folder that hold train.jsonl; the others are exports
_GENERATOR = "mlx-dataprep"
_MAX_BYTES = 2**26


class BadManifest(ValueError):
    """A manifest cannot be used. The message completes the sentence "The manifest ..."."""


def token_files(split: str) -> list[str]:
    """The arrays that hold a split under an exact mask: ids, which of them are trained, and the rows' bounds."""
    return [f"{split}.{name}.npy" for name in ("ids", "trained", "bounds")]


def is_side_file(name: str) -> bool:
    """Whether it is a token array of pairs or KTO rows. Older copies of the same rows have none, and the same id."""
    return ".sides." in name and name.endswith(".npy")


def describe(path: Path, rows: int | None = None, sha256: str | None = None) -> FileEntry:
    """A file's entry under `files`."""
    entry = FileEntry(sha256=sha256 or file_sha256(path), bytes=path.stat().st_size)
    if rows is not None:
        entry["rows"] = rows
    return entry


def identity(manifest: Mapping[str, Any]) -> str:
    """The copy's id: a hash of the data, the tokenizer's files and the token settings, but of no package version."""
    data = {
        name: entry["sha256"]
        for name, entry in manifest["files"].items()
        if name not in LOGS and not is_side_file(name)
    }
    return json_sha256([data, (manifest.get("model") or {}).get("files"), manifest.get("settings")])[:16]


def seal(folder: Path, kind: str, body: Json, prefix: str = "") -> Manifest:
    """Write the manifest for `body["files"]`. `prefix` starts its name in a folder shared with other outputs."""
    manifest = {"generator": _GENERATOR, "schema": SCHEMA, "kind": kind, "id": identity(body), **body}
    manifest["versions"] = versions()
    data = json.dumps(manifest, indent=2).encode() + b"\n"
    written: Manifest = json.loads(data)
    (folder / f"{prefix}{MANIFEST}").write_bytes(data)
    (folder / f"{prefix}{SUMS}").write_bytes(sums(written, data, prefix))
    return written


def sums(manifest: Manifest, data: bytes, prefix: str = "") -> bytes:
    """The content of SHA256SUMS. `data` is the manifest's own bytes."""
    hashes = {name: entry["sha256"] for name, entry in manifest["files"].items()}
    hashes[f"{prefix}{MANIFEST}"] = hashlib.sha256(data).hexdigest()
    return "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes)).encode(errors="surrogateescape")


def read_small(path: Path) -> bytes | None:
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        return stream.read(_MAX_BYTES)


def is_sealed(folder: Path, prefix: str = "") -> bool:
    """Whether this tool wrote the folder, even if its manifest has since been damaged or deleted."""
    data, listed = read_small(folder / (prefix + MANIFEST)), read_small(folder / (prefix + SUMS)) or b""
    if data and _GENERATOR.encode() in data:
        return True
    entry = re.search(rb"([0-9a-f]{64})  %b\n" % re.escape(os.fsencode(prefix + MANIFEST)), listed)
    return bool(entry and (data is None or entry[1].decode() != hashlib.sha256(data).hexdigest()))


def parse(data: bytes | None) -> Manifest:
    """Validate a manifest. Fields that this version does not know stay in it."""
    if data is None:
        raise BadManifest("is missing")
    try:
        manifest = json.loads(data)
    except (ValueError, RecursionError):
        raise BadManifest("is cut short, or not JSON") from None
    match manifest:
        case {"schema": int(schema)} if schema > SCHEMA:
            raise BadManifest(f"has schema {schema}, which needs a newer mlx-dataprep")
        case {"schema": 1, "kind": str(), "id": str(), "files": dict(files)}:
            try:
                msgspec.convert(manifest, Manifest)
            except msgspec.ValidationError as error:
                raise BadManifest(f"has a missing or wrong field ({error})") from None
            for name, entry in files.items():
                if name in ("", ".", "..") or re.search(r"[/\\\n\0]", name):
                    raise BadManifest(f"names {name!r}, which is not a file in its folder")
                if not re.fullmatch("[0-9a-f]{64}", entry["sha256"]):
                    raise BadManifest(f"has no SHA-256 for {name!r}")
            return manifest
    raise BadManifest("lacks fields that every manifest has")
