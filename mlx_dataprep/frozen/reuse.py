"""Tells whether a frozen copy was made for a model, and finds its local model again."""

import os
from contextlib import suppress
from pathlib import Path

from mlx_dataprep.errors import ModelError
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.records import Manifest, ModelEntry
from mlx_dataprep.storage.cache import cache_home
from mlx_dataprep.storage.hashing import json_sha256


def stored_name(model: ModelFiles) -> str:
    """The model's name in a manifest, which holds no absolute path."""
    return model.folder.name if os.path.isabs(os.path.expanduser(model.id)) else model.id


def fingerprint_of(model: ModelFiles) -> str | None:
    """A local model's identity. That of a Hub model is stored as its revision."""
    return None if model.revision else model.identity


def is_same_model(stored: ModelEntry | None, other: ModelEntry | None) -> bool:
    """Compare two `model` sections of a manifest: their tokenizers, and their commits or weights."""
    if not stored or not other:
        return not stored and not other
    if any(stored.get(key) != other.get(key) for key in ("files", "revision")):
        return False
    if stored.get("revision"):
        return stored.get("id") == other.get("id")
    if stored.get("fingerprint") and other.get("fingerprint"):
        return stored["fingerprint"] == other["fingerprint"]
    # Older copies, and folders without weights, have no fingerprint. Only the folder's name tells those apart.
    return Path(str(stored.get("id"))).name == Path(str(other.get("id"))).name


def is_frozen_for(manifest: Manifest, model: ModelFiles | None) -> bool:
    if model is None:
        return not manifest.get("model")
    described = ModelEntry(
        id=stored_name(model), revision=model.revision, files=model.hashes, fingerprint=fingerprint_of(model)
    )
    return is_same_model(manifest.get("model"), described)


def model_label(model: ModelEntry | None) -> str:
    """A manifest's model for a message: its name, and its commit or fingerprint."""
    if not model:
        return "no model"
    return f"{model.get('id')} ({str(model.get('revision') or '')[:12] or model.get('fingerprint') or 'local'})"


def model_notes(manifest: Manifest, model: ModelFiles | None, folder: Path) -> list[str]:
    """Say so if the copy is being checked for another model than its own."""
    if not model or is_frozen_for(manifest, model):
        return []
    was = f"for {model_label(manifest['model'])}" if manifest.get("model") else "without a model"
    now = model_label({"id": model.id, "revision": model.revision, "fingerprint": fingerprint_of(model)})
    changed = " with other tokenizer files" if was == f"for {now}" else ""
    return [f"{folder} was frozen {was}; checking afresh for {now}{changed}."]


def _pointer(name: str, stored: ModelEntry) -> Path:
    return cache_home() / "models" / json_sha256([stored.get("fingerprint") or name, stored.get("files")])


def remember_local(model: ModelFiles | None, stored: ModelEntry | None = None) -> None:
    """Note a local model's path on this machine, since the manifest's `stored` section holds no absolute path."""
    if model and not model.revision:
        with suppress(OSError):
            pointer = _pointer(model.folder.name, stored or {"files": model.hashes})
            pointer.parent.mkdir(parents=True, exist_ok=True)
            pointer.write_bytes(os.fsencode(model.folder))


def local_folder(stored: ModelEntry) -> str | None:
    """Find the local model that a manifest describes. With a fingerprint, only a folder with those weights counts."""
    names = [str(stored.get("id"))]
    with suppress(OSError):
        names.append(os.fsdecode(_pointer(Path(names[0]).name, stored).read_bytes()))
    found = []
    for model in (ModelFiles(name, None, Path(name)) for name in names if os.path.isdir(name)):
        with suppress(ModelError):
            if not stored.get("fingerprint") or model.identity == stored["fingerprint"]:
                found.append(model)
    # A folder whose tokenizer was edited is still that model. The data is then checked afresh.
    return next((model.id for model in found if model.hashes == stored.get("files")), found[0].id if found else None)
