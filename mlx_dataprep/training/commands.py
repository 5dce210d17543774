"""Builds command lines: the trainer's own, and those that a user is told to run."""

import os
import random
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import yaml

from mlx_dataprep.errors import UsageError
from mlx_dataprep.model.files import WEIGHT_FILES, ModelFiles, has_weights
from mlx_dataprep.settings.command_line import as_flags, recipe_only, trainer_flags
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.atomic import atomic_file
from mlx_dataprep.storage.cache import cache_home
from mlx_dataprep.storage.hashing import json_sha256
from mlx_dataprep.trainer.job import Job, encode
from mlx_dataprep.training.failures import ADVISED_VARIABLES

# Unbuffered, in UTF-8 mode, and without the working folder on the import path.
PYTHON = [sys.executable, "-u", "-X", "utf8", "-P"]
# The options that change the training in ways that mlx_lm.lora cannot repeat by itself.
_OWN_OPTIONS = ("train_on", "batch_tokens", "grad_clip", "keep_best", "early_stop", "hosts", "hostfile", "resume")


def program(name: str) -> str:
    """A script of this environment, by its bare name only if the shell would find the same one."""
    beside = Path(sysconfig.get_path("scripts"), name)
    found = shutil.which(name)
    return str(beside) if beside.exists() and not (found and beside.samefile(found)) else name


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
    env = [f"--env={name}={os.environ[name]}" for name in ADVISED_VARIABLES if name in os.environ]
    return [launcher, *job.launcher, *env, f"--starting-port={port}", "--", *command]


def equivalent_command(job: Job, settings: Settings) -> list[str]:
    """A command for the same training: plain `mlx_lm.lora` if it can do it, else this product on the frozen copy."""
    flags = trainer_flags(job.trainer)
    if recipe := recipe_only(job.trainer):
        flags += ["-c", str(stored_recipe(recipe))]
    own = {name: settings.value(name) for name in _OWN_OPTIONS}
    if not any(own.values()):
        return ["env", "PYTHONUTF8=1", program("mlx_lm.lora"), *flags]
    flags[flags.index("--model") + 1] = job.model_id
    own["revision"] = job.revision
    own |= {name: settings.value(name) for name in ("template_arg", "machine", "memory", "overwrite", "allow")}
    if job.exact and job.loss != "auto":
        own["loss"] = job.loss
    return [program("mlx-dataprep"), "train", *flags, *as_flags(own)]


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
