"""Finds where a stopped run can continue, and refuses to continue with other data, base weights or LoRA shapes."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Json
from mlx_dataprep.runs.base_model import model_identity
from mlx_dataprep.runs.folder import RunFolder, losses
from mlx_dataprep.runs.record import RECORD, Record
from mlx_dataprep.runs.saved_run import SavedRun
from mlx_dataprep.runs.state import BestSoFar, is_sound
from mlx_dataprep.settings.fields import Role
from mlx_dataprep.settings.merge import flag_name, names_with
from mlx_dataprep.trainer.job import SAME_BATCHES, SAME_OPTIMIZER, SAME_UPDATES, Job, ResumePoint
from mlx_dataprep.training.launch import Launch

_COPY = "frozen copy's id"
_AFRESH = "To start afresh, use --overwrite in place of --resume, or another --adapter-path."
_OTHER_BATCHES = "The batches will differ from the first part's, so some rows may be repeated or skipped."
_OTHER_UPDATES = "Gradients accumulated since the last update are dropped."
_LABELS = {"ranks": "The number of hosts", "start_counts_once": "The shared start under --order prefix"}


def resume_run(run: Launch, progress: Progress) -> Launch:
    """The run, continuing the one in its folder. No file is changed."""
    folder, record = run.folder, run.record
    if earlier := folder.unfinished_sweep():
        _refuse_changes(folder, earlier, record)
        before, now = _sweep_terms(earlier), _sweep_terms(record)
        if name := next((name for name in before if before[name] != now.get(name)), None):
            raise UsageError(
                f"Cannot resume the sweep in {folder.path} with other {name}: its candidates would not be compared "
                f"alike. Repeat the first command, which 'mlx-dataprep status' prints. {_AFRESH}"
            )
        return _carried_over(run, earlier)
    point, earlier = resume_point(folder, record, run.job, progress), _adapter_record(folder)
    if record.sweep:
        raise UsageError(f"{folder.path} holds no sweep to resume. Remove --sweep to train it further. {_AFRESH}")
    return resumed(_carried_over(run, earlier), point)


def _sweep_terms(record: Record) -> Json:
    """What must stay the same while a sweep goes on. --rank and --lora-scale are in `lora_parameters`."""
    candidates = [each.settings for each in record.sweep or ()]
    common = [name for name in names_with(Role.SWEEP) if name not in ("rank", "lora_scale", *candidates[0])]
    names = (*common, "iters", "val_batches", "lora_parameters", "lr_schedule", "early_stop")
    terms = {name: record.value(name) for name in names} | _state_settings(record) | {"keep_best": record.keep_best}
    return {"candidates": candidates} | {f"{name} settings": value for name, value in terms.items()}


def _state_settings(record: Record) -> Json:
    return Job(record.trainer, record.options, ranks=record.ranks).state_settings


def _carried_over(run: Launch, earlier: Record) -> Launch:
    """The run with its first part's sweep and starting adapter. That adapter is a preference run's reference."""
    saved, start = SavedRun.of(run.folder, earlier), None
    try:
        start = saved.starting_weights()
    except SourceError:
        if run.needs_reference:
            raise
    given, before = (next(iter(each.started_from), None) for each in (run.record, earlier))
    if run.needs_reference and given and not (before and (given.file == before.file or given.sha256 == before.sha256)):
        raise UsageError(
            f"Cannot resume {run.folder.path}: its reference is {before.file if before else 'the base model'}, not "
            f"{given.file}. Remove --resume-adapter-file. {_AFRESH}"
        )
    kept = {name: getattr(earlier, name) for name in ("sweep", "sweep_iterations")}
    settings = run.record.settings | {"resume_adapter_file": earlier.trainer.resume_adapter_file}
    record = msgspec.structs.replace(run.record, settings=settings, started_from=saved.started_from, **kept)
    trainer = replace(run.job.trainer, resume_adapter_file=str(start.absolute()) if start else None)
    return replace(run, job=replace(run.job, trainer=trainer), record=record)


def resumed(run: Launch, point: ResumePoint) -> Launch:
    start, best = point.iteration, point.selection.best
    record = msgspec.structs.replace(
        run.record,
        resumed_from=start,
        saved_iteration=best.iteration if best else start,
        last_iteration=start,
        best=best,
    )
    return replace(run, job=replace(run.job, resume=point), record=record)


def rewind(folder: RunFolder, point: ResumePoint) -> None:
    folder.rewind(point.iteration, Path(point.weights), point.selection.best)


def resume_point(folder: RunFolder, record: Record, job: Job, progress: Progress) -> ResumePoint:
    """Find the newest weights that load and are finite, with their resume state if it is intact."""
    earlier = _adapter_record(folder)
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
    return ResumePoint(
        iteration, str(weights.absolute()), str(state_file.absolute()) if state_file else None, selection
    )


def _newest_sound(folder: RunFolder, candidates: list[tuple[int, Path]], progress: Progress) -> tuple[int, Path]:
    for iteration, weights in sorted(candidates, key=lambda pair: -pair[0]):
        if is_sound(weights):
            return iteration, weights
        progress.note(f"{weights} is damaged or holds non-finite weights, so it is skipped.")
    raise UsageError(f"{folder.path} has no sound checkpoint to resume. {_AFRESH}")


def _adapter_record(folder: RunFolder) -> Record:
    if folder.replacing:
        raise UsageError(
            f"Cannot resume {folder.path}: a run that was to replace its adapter stopped before it saved any weights. "
            "To start that run again, use --overwrite in place of --resume. To continue the earlier adapter, first "
            f"run: {shlex.join(['rm', str(folder.pending_record)])}"
        )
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
    before, now = model_identity(earlier), record.model.get("identity")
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


def _model_name(record: Record, identity: str) -> str:
    return f"{record.model.get('id')} ({'commit ' if record.model.get('revision') else ''}{identity})"


def _fixed_settings(record: Record) -> dict[str, Any]:
    fixed = {_COPY: record.frozen_id, "model's commit": record.model["revision"]}
    fixed |= {name: record.value(name) for name in names_with(Role.RESUME)} | {"objective": record.objective}
    if record.trainer.fine_tune_type != "full":
        fixed |= {f"LoRA {name}": record.trainer.lora_parameters.get(name) for name in ("rank", "scale", "keys")}
    return fixed


def _warn_of_changes(earlier: Record, record: Record, progress: Progress) -> None:
    before, now = (_state_settings(each) | {"val_batches": each.trainer.val_batches} for each in (earlier, record))
    consequences = dict.fromkeys(SAME_BATCHES, _OTHER_BATCHES) | dict.fromkeys(SAME_UPDATES, _OTHER_UPDATES)
    for name, consequence in consequences.items():
        if before[name] != now[name] and not (name == "batch_size" and now["batch_tokens"]):
            label = _LABELS.get(name, flag_name(name))
            was, value = ("not set" if each.get(name) is None else each[name] for each in (before, now))
            progress.note(f"warning: {label} was {was}, and is now {value}. {consequence}")
    changed = [
        _LABELS.get(name, flag_name(name))
        for name in ("val_batches", *SAME_BATCHES)
        if before.get(name) != now.get(name)
    ]
    if changed and earlier.keep_best and not before.get("val_batches") == now.get("val_batches") == -1:
        progress.note(
            f"warning: With another {changed[0]}, validation may take other rows. --keep-best then compares its losses"
            " with ones that were measured otherwise."
        )
