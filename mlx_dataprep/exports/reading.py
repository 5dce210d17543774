"""Reads an export back: validates its indices, and decodes one document."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.exports.bins import check_bin, read_bin
from mlx_dataprep.exports.documents import ATTENTION_MASK, INPUT_IDS, LABELS, MASKED, BadIndex, Numbers, Written
from mlx_dataprep.exports.megatron import Indexed, check_megatron, index_name
from mlx_dataprep.exports.options import Format
from mlx_dataprep.exports.parquet import read_parquet
from mlx_dataprep.exports.place import Destination, find_places
from mlx_dataprep.exports.vocabulary import TOKENIZER_FILE, as_model
from mlx_dataprep.findings import Fault, plural
from mlx_dataprep.frozen.manifest import MANIFEST, BadManifest, parse, read_small
from mlx_dataprep.frozen.reuse import local_folder
from mlx_dataprep.frozen.verify import Verification, verify
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.model.engine import Engine
from mlx_dataprep.model.files import ModelFiles, resolve_model
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Json, Manifest
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.scratch import scratch_folder


@dataclass(frozen=True)
class _Contents:
    format: Format
    dtype: Literal["uint16", "uint32", "int32"] | None
    splits: dict[str, Written]

    @classmethod
    def of(cls, manifest: Manifest) -> "_Contents":
        try:
            found = msgspec.convert(manifest, cls)
        except msgspec.ValidationError:
            raise BadManifest("lacks fields that every export's has") from None
        for written in found.splits.values():
            names = set(written.files.values())
            names |= set(map(index_name, names)) if found.format == "megatron" else set()
            if not names or names - set(manifest["files"]) or not found._has_roles(written):
                raise BadManifest("does not list the files of its splits")
        return found

    def _has_roles(self, written: Written) -> bool:
        labelled = {INPUT_IDS, ATTENTION_MASK, LABELS} if written.trained is not None else set()
        roles = {"bin": {"ids", "bounds"}, "megatron": labelled, "parquet": {"rows"}}[self.format]
        return roles <= set(written.files) and bool(self.dtype or self.format == "parquet")

    def split_of(self, name: str) -> str | None:
        names = {name, f"{name.removesuffix('.idx')}.bin"}
        return next((split for split, written in self.splits.items() if names & set(written.files.values())), None)

    def check(self, folder: Path, written: Written) -> None:
        if self.format != "parquet":
            (check_bin if self.format == "bin" else check_megatron)(folder, written, str(self.dtype))


def verify_any(path: Path) -> Verification:
    """Verify a frozen copy, a split, an export, or all the exports under prefixes in one folder."""
    results = [_verified(place) for place in find_places(path)] or [verify(path)]
    if len(results) == 1:
        return results[0]
    files = {name: entry for each in results for name, entry in each.manifest.get("files", {}).items()}
    problems = [problem for each in results for problem in each.problems]
    return Verification(path, problems, {"id": ", ".join(each.id for each in results), "files": files})


def _verified(place: Destination) -> Verification:
    result = verify(place.folder, place.prefix)
    if not result.ok or result.manifest["kind"] != "export":
        return result
    try:
        contents = _Contents.of(result.manifest)
        for written in contents.splits.values():
            contents.check(place.folder, written)
    except BadManifest as error:
        fault = Fault("invalid-manifest", f"The manifest {error}.", file=str(place.folder / (place.prefix + MANIFEST)))
    except BadIndex as error:
        fault = Fault("invalid-index", str(error), file=str(place.folder / error.file))
    else:
        return result
    return replace(result, problems=[RulePolicy().finding(fault)])


@dataclass(frozen=True)
class Sequence:
    title: str
    ids: Numbers
    trained: Numbers | None = None


@dataclass(frozen=True)
class Export:
    place: Destination
    manifest: Manifest
    named: str = ""  # the file or dataset that the user named, which tells the split

    @classmethod
    def at(cls, path: Path) -> "Export | None":
        """The export at a path, or None if the path is any other data."""
        places = [] if (path / "train.jsonl").exists() else find_places(path)
        if not places:
            return None
        if len(places) > 1:
            raise SourceError(f"{path} holds several exports. Name one of {', '.join(map(str, places))}.")
        (place,) = places
        name = place.folder / (place.prefix + MANIFEST)
        try:
            manifest = parse(read_small(name))
        except BadManifest as error:
            if place.prefix:
                raise SourceError(f"The manifest {name} {error}. Export the data again.") from None
            return None
        return cls(place, manifest, "" if path.is_dir() else path.name) if manifest["kind"] == "export" else None

    def document(self, split: str, line: int) -> list[Sequence] | Json:
        """One document's sequences, or its row if the export is parquet without ids. `line` counts from 1."""
        try:
            contents = _Contents.of(self.manifest)
            split = contents.split_of(self.named) or ("valid" if split == "val" else split)
            if (written := contents.splits.get(split)) is None:
                raise UsageError(f"{self.place} has no {split} split, only {', '.join(contents.splits)}.")
            if line > written.documents:
                raise UsageError(f"The {split} split has {plural(written.documents, 'document')}. Lower --line.")
            contents.check(self.place.folder, written)
            return self._read(contents, written, line)
        except BadManifest as error:
            raise SourceError(f"The manifest of {self.place} {error}. Export the data again.") from None
        except BadIndex as error:
            raise SourceError(f"{self.place.folder / error.file}: {error} Export the data again.") from None

    def _read(self, contents: _Contents, written: Written, line: int) -> list[Sequence] | Json:
        folder, dtype = self.place.folder, str(contents.dtype)
        titles = {role: f"{folder / name}, document {line:,}" for role, name in written.files.items()}
        if contents.format == "bin":
            return [Sequence(titles["ids"], *read_bin(folder, written, dtype, line - 1))]
        if contents.format == "parquet":
            row = read_parquet(folder, written, line - 1)
            if written.tokens is None:
                return row
            return [Sequence(titles["rows"], np.array(row[INPUT_IDS]), np.array(row[LABELS]) != MASKED)]
        found = {role: Indexed(folder / name, dtype).document(line - 1) for role, name in written.files.items()}
        if written.trained is not None:
            return [Sequence(titles[INPUT_IDS], found[INPUT_IDS][0], found[LABELS][0] != MASKED)]
        return [
            Sequence(titles[key] + (f", sentence {number} of {len(own)}" if len(own) > 1 else ""), ids)
            for key, own in found.items()
            for number, ids in enumerate(own or [np.empty(0, int)], 1)
        ]

    def engine(self, settings: Settings, progress: Progress) -> Engine:
        """The tokenizer that made the export, unless the settings name another."""
        from mlx_dataprep.model.reference import ReferenceEngine

        progress.start("Loading the tokenizer")
        with scratch_folder() as scratch:
            model = self._model(settings, scratch, progress)
            engine = ReferenceEngine(model, settings.trainer.trust_remote_code)
        progress.finish()
        return engine

    def _model(self, settings: Settings, scratch: Path, progress: Progress) -> ModelFiles:
        stored, own = self.manifest.get("model") or {}, self.place.prefix + TOKENIZER_FILE
        name, revision = settings.trainer.model, settings.options.revision
        if name is None and own in self.manifest["files"]:
            text = (self.place.folder / own).read_text("utf-8", errors="replace")
            return ModelFiles(own, None, as_model(text, scratch / "model"))
        if name is None and stored.get("revision"):
            name, revision = str(stored.get("id")), revision or str(stored["revision"])
        if (name := name or local_folder(stored)) is None:
            raise UsageError(f"{self.place} was made with the local model {stored.get('id')}. Name it with --model.")
        model = resolve_model(name, revision, progress)
        if model.hashes != stored.get("files"):
            progress.note(f"The files of {name} are not those that made the export, so the text may be wrong.")
        return model
