"""Verifies a folder: hashes its files again and reports every difference from its manifest."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mlx_dataprep.errors import SourceError
from mlx_dataprep.findings import Fault, Finding
from mlx_dataprep.frozen.manifest import MANIFEST, SUMS, BadManifest, identity, is_sealed, parse, read_small, sums
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.records import FrozenCopy, Manifest
from mlx_dataprep.storage.atomic import contents
from mlx_dataprep.storage.hashing import file_sha256


@dataclass(frozen=True)
class Verification:
    path: Path
    problems: list[Finding]
    manifest: Manifest = field(default_factory=lambda: Manifest(), repr=False)
    manifest_sha256: str = ""

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def id(self) -> str:
        return self.manifest.get("id", "")

    @property
    def copy(self) -> FrozenCopy:
        return FrozenCopy(self.path, self.id, self.manifest_sha256, self.manifest)

    def to_json(self) -> dict[str, Any]:
        found = {"id": self.id or None, "manifest_sha256": self.manifest_sha256 or None}
        return {"schema": 1, "ok": self.ok, **found, "findings": list(map(asdict, self.problems))}


def verify(folder: Path, prefix: str = "") -> Verification:
    """Verify `folder`. With a `prefix` it holds other outputs too, so unlisted files are accepted."""
    if not folder.is_dir():
        raise SourceError(f"There is no folder {folder}.")
    if not prefix and not is_sealed(folder) and not (folder / MANIFEST).exists():
        raise SourceError(f"{folder} has no {MANIFEST}, so it is not a frozen copy. 'mlx-dataprep freeze' makes one.")
    path = folder / f"{prefix}{MANIFEST}"
    data = read_small(path)
    try:
        manifest = parse(data)
    except BadManifest as error:
        fault = Fault("invalid-manifest", f"The manifest {error}.", file=str(path))
        return Verification(folder, [RulePolicy().finding(fault)])
    assert data is not None
    faults = [*_seal_faults(folder, prefix, manifest, data), *_file_faults(folder, manifest)]
    if not prefix:
        added = sorted(contents(folder) - {*manifest["files"], MANIFEST, SUMS})
        faults += [Fault("added-file", "The manifest does not list it.", file=str(folder / name)) for name in added]
    return Verification(folder, list(map(RulePolicy().finding, faults)), manifest, hashlib.sha256(data).hexdigest())


def _seal_faults(folder: Path, prefix: str, manifest: Manifest, data: bytes) -> Iterator[Fault]:
    listed, name = read_small(folder / f"{prefix}{SUMS}"), str(folder / f"{prefix}{MANIFEST}")
    if listed is None:
        yield Fault("missing-file", "The list of hashes is missing.", file=str(folder / f"{prefix}{SUMS}"))
    elif listed != sums(manifest, data, prefix):
        yield Fault("invalid-manifest", f"It and {prefix}{SUMS} disagree, so one of them was edited.", file=name)
    elif manifest["id"] != identity(manifest):
        yield Fault("invalid-manifest", "Its id does not match its content, so it was edited.", file=name)


def _file_faults(folder: Path, manifest: Manifest) -> Iterator[Fault]:
    for name, entry in manifest["files"].items():
        path = folder / name
        if path.is_symlink():
            yield Fault("changed-file", "It is now a symbolic link, whose target can change.", file=str(path))
        elif not path.is_file():
            yield Fault("missing-file", "The manifest lists it, but it is not there.", file=str(path))
        elif path.stat().st_size != entry["bytes"] or file_sha256(path) != entry["sha256"]:
            yield Fault("changed-file", "Its bytes are not the ones that were checked.", file=str(path))
