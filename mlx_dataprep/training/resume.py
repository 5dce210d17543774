"""Finds where a stopped run can go on, and refuses to go on with another run's weights."""

from pathlib import Path
from typing import Any

from mlx_dataprep.errors import UsageError
from mlx_dataprep.preflight.weights import ADAPTER
from mlx_dataprep.progress import Progress
from mlx_dataprep.training.folder import RECORD, Record, RunFolder
from mlx_dataprep.training.weights import is_sound

_COPY = "frozen copy's id"
_AFRESH = "To start afresh, use --overwrite in place of --resume, or another --adapter-path."


def resume_point(folder: RunFolder, record: Record, progress: Progress) -> tuple[int, Path]:
    """The iterations done, and the newest weights that load and are finite."""
    if not folder.has_adapter():
        raise UsageError(f"{folder.path} has no checkpoint to resume. Remove --resume, or check --adapter-path.")
    earlier = folder.adapter_record()
    if earlier is None:
        raise UsageError(
            f"{folder.path} has no {RECORD}, so the data that it was trained on is unknown. To start from its "
            f"weights, use --resume-adapter-file {folder.path / ADAPTER} and another --adapter-path."
        )
    before = _identity(earlier)
    for name, value in _identity(record).items():
        if value != before.get(name):
            copy = earlier.settings.get("data") if name == _COPY else None
            instead = f", or name its frozen copy as the data: {copy}" if copy and Path(copy).is_dir() else ""
            raise UsageError(
                f"Cannot resume {folder.path}: its {name} was {before.get(name)}, and is now {value}. "
                f"Repeat the first run's data and settings{instead}. {_AFRESH}"
            )
    saved = list(folder.checkpoints().items())
    if earlier.saved_iteration:
        saved.append((earlier.saved_iteration, folder.path / ADAPTER))
    for iteration, path in sorted(saved, key=lambda pair: -pair[0]):
        if is_sound(path):
            return iteration, path
        progress.note(f"{path} is damaged or holds non-finite weights, so it is passed over.")
    raise UsageError(f"{folder.path} has no sound checkpoint to resume. {_AFRESH}")


def _identity(record: Record) -> dict[str, Any]:
    """The trainer loads saved weights leniently: with any of these changed it would go on from something else."""
    settings = record.settings
    identity = {_COPY: record.frozen_id, "model's commit": record.model.get("revision")}
    identity |= {name: settings.get(name) for name in ("fine_tune_type", "num_layers")}
    if settings.get("fine_tune_type") != "full":
        lora = settings["lora_parameters"]
        identity |= {f"LoRA {name}": lora.get(name) for name in ("rank", "scale", "keys")}
    return identity
