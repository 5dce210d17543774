"""Builds command lines: the trainer's own, and those that a user is told to run."""

import os
import random
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from mlx_dataprep.errors import UsageError, program
from mlx_dataprep.model.files import WEIGHT_FILES, ModelFiles, has_weights
from mlx_dataprep.settings.command_line import as_flags, recipe_only, trainer_flags
from mlx_dataprep.settings.fields import Role
from mlx_dataprep.settings.merge import names_with
from mlx_dataprep.settings.options import Options
from mlx_dataprep.settings.trainer import Trainer
from mlx_dataprep.storage.atomic import atomic_file
from mlx_dataprep.storage.cache import cache_home
from mlx_dataprep.storage.hashing import json_sha256
from mlx_dataprep.trainer.environment import RELAX_WATCHDOG, UNFUSED_ATTENTION, model_environment
from mlx_dataprep.trainer.job import Job, encode

# Unbuffered, in UTF-8 mode, and without the working folder on the import path.
PYTHON = [sys.executable, "-u", "-X", "utf8", "-P"]
# Values of our loop's options that ask for nothing more than mlx_lm.lora does.
_AS_STOCK = {"loss": "full", "objective": "sft", "shared_start": False, "chunked_recurrence": False}
# These change no training, but a command without them might not start.
_TO_START = ("machine", "memory", "overwrite", "allow")


def child_command(job: Job) -> list[str]:
    command = [*PYTHON, "-m", "mlx_dataprep.trainer.child", encode(job)]
    if not job.launcher:
        return command
    launcher = shutil.which(program("mlx.launch"))
    if not launcher:
        raise UsageError("mlx.launch is not installed beside this Python. Install mlx again.")
    # With the launcher's fixed default, two runs on one machine would join each other's ring.
    port = random.SystemRandom().randrange(29000, 32000)
    # SSH passes on no environment variables, and the advice after a failure names these.
    env = [f"--env={name}={os.environ[name]}" for name in (RELAX_WATCHDOG, UNFUSED_ATTENTION) if name in os.environ]
    return [launcher, *job.launcher, *env, f"--starting-port={port}", "--", *command]


def _changed_loop_options(options: Options) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in names_with(Role.LOOP)}
    return {name: value for name, value in values.items() if value != getattr(Options(), name)}


def beyond_stock(options: Options) -> list[str]:
    """The options that are set, and that plain `mlx_lm.lora` cannot honour."""
    return [name for name, value in _changed_loop_options(options).items() if value != _AS_STOCK.get(name)]


def stock_flags(trainer: Trainer) -> list[str]:
    """The flags that give `mlx_lm.lora` these settings."""
    recipe = recipe_only(trainer)
    return [*trainer_flags(trainer), *(["-c", str(stored_recipe(recipe))] if recipe else [])]


def own_command(trainer: Trainer, options: Options, model_id: str, revision: str | None) -> list[str]:
    """Our `train` command for a run on its frozen copy, which brings its rows and its template along."""
    own = _changed_loop_options(replace(options, chat_template=None)) | {"revision": revision}
    own |= {name: getattr(options, name) for name in _TO_START}
    return [program("mlx-dataprep"), "train", *stock_flags(replace(trainer, model=model_id)), *as_flags(own)]


def equivalent_command(job: Job) -> list[str]:
    """A command for the same training: plain `mlx_lm.lora` if it can do it, else this product on the frozen copy."""
    if job.exact or beyond_stock(job.options):
        return own_command(job.trainer, job.options, job.model_id, job.revision)
    variables = {"PYTHONUTF8": "1"} | model_environment(Path(job.trainer.model or ""))
    return ["env", *map("=".join, variables.items()), program("mlx_lm.lora"), *stock_flags(job.trainer)]


def stored_recipe(recipe: dict[str, Any]) -> Path:
    """Write the settings that have no flag to a file in the cache. The user's own recipe may name other data."""
    text = yaml.safe_dump(recipe)
    path = (cache_home() / "recipes" / f"{json_sha256(text)[:16]}.yaml").absolute()
    if not path.exists():
        with atomic_file(path) as draft:
            draft.write_text(text)
    return path


def download_command(model: ModelFiles) -> list[str] | None:
    """The command that downloads the pinned snapshot's weights, or None if they are there."""
    if model.revision is None or has_weights(model.folder):
        return None
    return [program("hf"), "download", model.id, "--revision", model.revision, "--include", WEIGHT_FILES[0]]
