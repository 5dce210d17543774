"""Gives a run the choices of the one that it builds on, before its data is checked and its run is planned."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlx_dataprep.errors import SourceError
from mlx_dataprep.model.chat_template import TEMPLATE_FILE
from mlx_dataprep.model.templates import TEMPLATE_NAMES
from mlx_dataprep.progress import Progress
from mlx_dataprep.runs.folder import RunFolder
from mlx_dataprep.runs.record import Record
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.training.sweep_plan import with_candidate

PLANNED_FROM = ("batch_size", "batch_tokens", "grad_accumulation_steps")
_CHEAPER_STEPS = ("shared_start", "chunked_recurrence")


def earlier_record(settings: Settings) -> Record | None:
    """The record of the run that --resume continues, if it can be read. `resume_point` reports what is wrong."""
    folder = RunFolder(Path(settings.trainer.adapter_path))
    with suppress(SourceError, OSError):
        return (folder.unfinished_sweep() or folder.adapter_record()) if settings.options.resume else None
    return None


def with_starting_template(settings: Settings, progress: Progress) -> Settings:
    """A run that starts from an adapter takes the --chat-template that the adapter has learned."""
    start, record = settings.trainer.resume_adapter_file, None
    with suppress(SourceError, OSError):
        record = RunFolder(Path(start).parent).adapter_record() if start else None
    if record is None or (learned := record.options.chat_template) == (given := settings.options.chat_template):
        return settings
    if given:
        before = f"--chat-template {learned}" if learned else "the model's own template"
        progress.note(f"warning: {start} was trained with {before}, and this run uses {given}.")
        return settings
    progress.note(f"{start} was trained with --chat-template {learned}, and so is this run.")
    stored = Path(record.trainer.data or "", TEMPLATE_FILE)  # a template's own file may have changed since
    name = str(stored) if learned not in TEMPLATE_NAMES and stored.is_file() else learned
    return replace(settings.with_values(chat_template=name), given=settings.given | {"chat_template"})


def with_earlier_choices(settings: Settings, progress: Progress) -> Settings:
    options, earlier = settings.options, earlier_record(settings)
    if earlier is None:
        return settings
    if not earlier.options.train_on and (key := settings.mask_derived_from):
        progress.note(f"The run keeps the mask that it started with, so {key} is not applied.")
        settings = settings.without_derived_mask()
    if (start := settings.trainer.resume_adapter_file) and os.path.abspath(
        start
    ) == earlier.trainer.resume_adapter_file:
        settings = settings.with_values(resume_adapter_file=None)  # it may be gone or replaced; the record has its hash
    if earlier.keep_best and not (options.keep_best or options.early_stop):
        progress.note("The run was started with --keep-best, and continues with it.")
        settings = settings.with_values(keep_best=True)
    if earlier.options.train_on or earlier.options.objective:
        # The cheaper steps round differently, so those that the first part went without stay off.
        stored = earlier.settings["dataprep"]
        off = [name for name in _CHEAPER_STEPS if not stored.get(name) and name not in settings.given]
        settings = settings.with_values(**dict.fromkeys(off, False))
        if options.loss == "auto" and earlier.loss == "full":
            settings = settings.with_values(loss="full")
    if earlier.options.fit and earlier.fit and has_same_batches(settings, earlier):
        settings = settings.with_values(fit=True)
    if RunFolder(Path(settings.trainer.adapter_path)).unfinished_sweep():
        return settings if options.sweep else settings.with_values(sweep=earlier.options.sweep)
    if winner := earlier.winner:
        values = {name: value for name, value in winner.settings.items() if options.sweep or name not in settings.flags}
        progress.note("The sweep is over, so its winner continues.")
        settings = with_candidate(settings, values).with_values(sweep=())
    return settings


def has_same_batches(settings: Settings, earlier: Record) -> bool:
    """Whether the settings are those that the first part was planned from."""
    given = earlier.fit.given if earlier.fit else {}
    return all(settings.value(name) == given.get(name, earlier.value(name)) for name in PLANNED_FROM)
