"""The commands that a run's summary ends with."""

import json
import os
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlx_dataprep.errors import program
from mlx_dataprep.model.files import SMALL_FILES, WEIGHT_FILES
from mlx_dataprep.runs.folder import RunFolder, losses
from mlx_dataprep.runs.record import Record
from mlx_dataprep.runs.status import RunStatus
from mlx_dataprep.settings.command_line import as_flags
from mlx_dataprep.training.commands import own_command


def eval_command(status: RunStatus) -> str:
    """Without a valid or test split it needs --data."""
    trainer = status.record.trainer
    flags = as_flags({"trust_remote_code": trainer.trust_remote_code})
    has_split = any(Path(trainer.data or "", f"{name}.jsonl").exists() for name in ("valid", "test"))
    data = [] if has_split or losses(status.metrics, "val_loss") else ["--data", "HELD_OUT.jsonl"]
    return status.folder.command("eval", *flags, *data)


def resume_command(folder: RunFolder, record: Record) -> str:
    """It names the frozen copy, so it works whatever has become of the sources."""
    trainer = replace(record.trainer, adapter_path=str(folder.path), resume_adapter_file=None)
    options = replace(record.options, resume=True, overwrite=False)
    name = record.model["id"] if record.model["revision"] else str(trainer.model)
    return shlex.join(own_command(trainer, options, name, record.model["revision"]))


def try_command(folder: RunFolder, record: Record) -> str:
    settings, template_arguments = record.settings, record.template_arguments
    flags = {
        "adapter_path": str(folder.path),
        "trust_remote_code": settings["trust_remote_code"],
        "chat_template_config": json.dumps(template_arguments) if template_arguments else None,
        "system_prompt": record.shaping.get("system") or settings["dataprep"].get("system"),
        "prompt": "Hello",
    }
    return f"{shlex.quote(program('mlx_lm.generate'))} --model {_model_word(record)} {shlex.join(as_flags(flags))}"


def _model_word(record: Record) -> str:
    """The base model as a shell word that also works on another machine, so never a path into the Hub's cache."""
    name, commit, folder = str(record.model.get("id")), record.model.get("revision"), Path(record.settings["model"])
    if not commit:
        # A local model keeps the name that the user gave it, unless that leads elsewhere from here.
        typed = os.path.expanduser(name)
        return shlex.quote(str(folder) if folder.is_dir() and os.path.realpath(typed) != str(folder) else typed)
    latest = None
    with suppress(OSError, ValueError):
        latest = (folder.parent.parent / "refs" / "main").read_text().strip()
    if latest == commit or (latest is None and not record.settings["dataprep"].get("revision")):
        return shlex.quote(name)
    # mlx_lm.generate has no revision flag, so the commit is downloaded first. That prints its folder.
    patterns = [word for pattern in (*SMALL_FILES, *WEIGHT_FILES) for word in ("--include", pattern)]
    return f'"$({shlex.join([program("hf"), "download", name, "--revision", commit, *patterns, "--quiet"])})"'
