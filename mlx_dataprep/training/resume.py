"""Finds where a stopped run can continue, and refuses to continue with other data, base weights or LoRA shapes."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlx_dataprep.errors import ModelError, UsageError
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.weights import ADAPTER
from mlx_dataprep.progress import Progress
from mlx_dataprep.runs.folder import RECORD, Record, RunFolder, losses
from mlx_dataprep.runs.state import BestSoFar, is_sound
from mlx_dataprep.settings.merge import flag_name
from mlx_dataprep.trainer.job import SAME_BATCHES, SAME_OPTIMIZER, Job

_COPY = "frozen copy's id"
_AFRESH = "To start afresh, use --overwrite in place of --resume, or another --adapter-path."
_OTHER_BATCHES = "The batches will differ from the first part's, so some rows may be repeated or skipped."
_WARNINGS = {
    "batch_size": _OTHER_BATCHES,
    "batch_tokens": _OTHER_BATCHES,
    "seed": _OTHER_BATCHES,
    "grad_accumulation_steps": "Gradients accumulated since the last update are dropped.",
    "ranks": "Gradients accumulated since the last update are dropped.",
}


class ResumePoint(NamedTuple):
    iteration: int
    weights: Path
    state_file: Path | None  # None if the optimizer must start afresh
    selection: BestSoFar


def resume_point(folder: RunFolder, record: Record, job: Job, progress: Progress) -> ResumePoint:
    """Find the newest weights that load and are finite, with their resume state if it is intact."""
    earlier = _earlier_record(folder)
    _refuse_changes(folder, earlier, record)
    _warn_of_changes(earlier, record, progress)
    if earlier.keep_best and not earlier.ended:  # it was killed before it could record its best weights
        folder.refresh(earlier)
    saved = folder.saved_state()
    candidates = list(folder.checkpoints().items())
    if saved:
        candidates.insert(0, (saved.state.iteration, saved.weights))
    if earlier.saved_iteration:
        candidates.append((earlier.saved_iteration, folder.path / ADAPTER))
    iteration, weights = _newest_sound(folder, candidates, progress)

    state_file: Path | None
    if saved and saved.state.iteration == iteration:
        state_file, selection = saved.path, saved.state.selection
        if not saved.state.agrees(job.state_settings, *SAME_OPTIMIZER):
            progress.note("warning: The optimizer or its settings changed, so its saved state does not apply.")
            state_file = None
        elif not is_sound(saved.path):
            progress.note(f"{saved.path} is damaged, so it is skipped.")
            state_file = None
    else:
        state_file, selection = None, BestSoFar(best=earlier.best if earlier.keep_best else None)
    if selection.best and selection.best.iteration != iteration and not is_sound(folder.path / ADAPTER):
        progress.note(f"{folder.path / ADAPTER} is damaged, so the best weights so far are lost.")
        selection = BestSoFar()
    selection.baseline = dict(losses(folder.metrics(), "val_loss")).get(0, selection.baseline)
    return ResumePoint(iteration, weights, state_file, selection)


def _newest_sound(folder: RunFolder, candidates: list[tuple[int, Path]], progress: Progress) -> tuple[int, Path]:
    for iteration, weights in sorted(candidates, key=lambda pair: -pair[0]):
        if is_sound(weights):
            return iteration, weights
        progress.note(f"{weights} is damaged or holds non-finite weights, so it is skipped.")
    raise UsageError(f"{folder.path} has no sound checkpoint to resume. {_AFRESH}")


def _earlier_record(folder: RunFolder) -> Record:
    if not folder.has_adapter():
        raise UsageError(f"{folder.path} has no checkpoint to resume. Remove --resume, or check --adapter-path.")
    earlier = folder.adapter_record()
    if earlier is None:
        raise UsageError(
            f"{folder.path} has no {RECORD}, so the data that it was trained on is unknown. To start from its "
            f"weights, use --resume-adapter-file {folder.path / ADAPTER} and another --adapter-path."
        )
    return earlier


def _refuse_changes(folder: RunFolder, earlier: Record, record: Record) -> None:
    """The trainer loads saved weights leniently, so with any of these changed it would train something else."""
    before, now = _model_identity(earlier), record.model.get("identity")
    if before and now and before != now:
        raise UsageError(
            f"Cannot resume {folder.path}: it was trained on the base weights of {_model_name(earlier, before)}, not "
            f"those of {_model_name(record, now)}. Name the first model with --model and --revision. {_AFRESH}"
        )
    fixed = _fixed_settings(earlier)
    for name, value in _fixed_settings(record).items():
        if value != fixed.get(name):
            copy = earlier.settings.get("data") if name == _COPY else None
            instead = f", or name its frozen copy as the data: {copy}" if copy and Path(copy).is_dir() else ""
            raise UsageError(
                f"Cannot resume {folder.path}: its {name} was {fixed.get(name)}, and is now {value}. "
                f"Repeat the first run's data and settings{instead}. {_AFRESH}"
            )


def _model_identity(record: Record) -> str | None:
    """The identity of a run's base model. For an older record of a local model, that of the folder which it names."""
    if identity := record.model.get("identity") or record.model.get("revision"):
        return identity
    with suppress(ModelError, OSError):
        return ModelFiles("", None, Path(record.settings["model"])).identity
    return None


def _model_name(record: Record, identity: str) -> str:
    return f"{record.model.get('id')} ({'commit ' if record.model.get('revision') else ''}{identity})"


def _fixed_settings(record: Record) -> dict[str, Any]:
    settings = record.settings
    fixed = {_COPY: record.frozen_id, "model's commit": record.model.get("revision")}
    fixed |= {name: settings.get(name) for name in ("fine_tune_type", "num_layers")}
    if settings.get("fine_tune_type") != "full":
        lora = settings["lora_parameters"]
        fixed |= {f"LoRA {name}": lora.get(name) for name in ("rank", "scale", "keys")}
    return fixed


def _warn_of_changes(earlier: Record, record: Record, progress: Progress) -> None:
    before, now = (each.settings | each.settings["dataprep"] | {"ranks": each.ranks} for each in (earlier, record))
    for name, consequence in _WARNINGS.items():
        if before.get(name) != now.get(name) and not (name == "batch_size" and now.get("batch_tokens")):
            label = "The number of hosts" if name == "ranks" else flag_name(name)
            was, value = ("not set" if each.get(name) is None else each[name] for each in (before, now))
            progress.note(f"warning: {label} was {was}, and is now {value}. {consequence}")
    changed = [flag_name(name) for name in ("val_batches", *SAME_BATCHES) if before.get(name) != now.get(name)]
    if changed and earlier.keep_best and not before.get("val_batches") == now.get("val_batches") == -1:
        progress.note(
            f"warning: With another {changed[0]}, validation may take other rows. --keep-best then compares its losses"
            " with ones that were measured otherwise."
        )
