"""Finds the very model that an adapter was trained on, and tells it from any other."""

import os
from contextlib import suppress
from pathlib import Path

from mlx_dataprep.errors import ModelError
from mlx_dataprep.model.files import ModelFiles, fetch_weights, has_weights, resolve_model
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import FrozenCopy, Json
from mlx_dataprep.runs.record import RECORD, Record
from mlx_dataprep.runs.saved_run import SavedRun


def find_base_model(
    run: SavedRun,
    copy: FrozenCopy | None,
    progress: Progress,
    notes: list[str],
    *,
    named: str | None = None,
    revision: str | None = None,
) -> ModelFiles:
    """The run's base model with its weights. `named` and `revision` are the user's flags; another model is refused."""
    name = run.record.model["id"] if run.record else run.stored.get("model")
    commit = run.record.model["revision"] if run.record else None
    frozen_for = (copy.manifest.get("model") if copy else None) or {}
    identity = (run.record and run.record.model.get("identity")) or commit or frozen_for.get("fingerprint")
    if named:
        candidates = [(named, revision or (commit if named == name else None))]
    elif commit:
        candidates = [(str(name), revision or commit)]
    else:
        folders = [path for path in (*run.places(run.stored.get("model")), Path(str(name))) if os.path.isdir(path)]
        candidates = [(str(path), revision) for path in folders]
        if not candidates and not run.record and isinstance(name, str) and not os.path.isabs(name):
            candidates = [(name, revision)]
    if not candidates:
        raise ModelError(f"The model that was trained on, {name}, is not here. Name its folder with --model.")

    refusals = []
    for candidate in candidates:
        progress.start(f"Finding {candidate[0]}")
        model = resolve_model(*candidate, progress)
        if difference := _difference(model, str(name), commit, identity, frozen_for.get("files")):
            refusals.append(f"{model.id} is not the model that the adapter was trained on: {difference}.")
            continue
        fetch_weights(model, progress)
        if not identity:
            missing = "The run's record has no fingerprint of the model" if run.record else f"There is no {RECORD}"
            notes.append(f"{missing}, so it is not certain that these are the weights that were trained on.")
        return model
    way = f"Leave out --model and --revision to use {name}" if commit else f"Name the original {name} with --model"
    if not (commit or named):
        way = "It has changed since the run. Restore it, or name an unchanged copy with --model"
    raise ModelError(f"{refusals[0]} {way}.")


def model_identity(record: Record) -> str | None:
    """The identity of a run's base model. For an older record of a local model, that of the folder which it names."""
    if identity := record.model.get("identity") or record.model["revision"]:
        return identity
    with suppress(ModelError, OSError):
        return _fingerprint(Path(record.settings["model"]))
    return None


def _difference(
    model: ModelFiles, name: str, commit: str | None, identity: str | None, files: Json | None
) -> str | None:
    """Say how `model` differs from the run's, as far as the run recorded it."""
    if commit and model.revision and model.revision != commit:
        return f"its commit is {model.revision[:12]}, not {commit[:12]}"
    # Stop tokens may be corrected after a run; they change no token of a row.
    names = {*files, *model.hashes} - {"generation_config.json"} if files else set()
    if changed := sorted(file for file in names if (files or {}).get(file) != model.hashes.get(file)):
        return f"its {changed[0]} differs"
    if not identity or commit == (model.revision or model.folder.name):
        return None
    if commit:  # a local copy of a Hub model
        original = resolve_model(name, commit).folder
        if not has_weights(original):
            return f"it cannot be compared with commit {commit[:12]}, which is not downloaded"
        identity = _fingerprint(original)
    return None if _fingerprint(fetch_weights(model)) == identity else "its weights differ"


def _fingerprint(folder: Path) -> str | None:
    return ModelFiles(str(folder), None, folder).identity
