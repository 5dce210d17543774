"""The errors that stop a command, and helpers for their messages. A bad row is a finding, not an error."""

import importlib
import json
import os
import shlex
import sys
from collections.abc import Iterable
from types import ModuleType


class DataprepError(Exception):
    """The base of every error. Its one-line message names the cause and a way forward."""


class UsageError(DataprepError):
    """An argument or the recipe is invalid."""


class SourceError(DataprepError):
    """An input cannot be read."""


class ModelError(DataprepError):
    """The model cannot be found, fetched or loaded."""


class OutputError(DataprepError):
    """A result cannot be written."""


def closest(name: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    return next(iter(get_close_matches(name.lower(), list(known), n=1)), None)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Suggest the closest known name, as a sentence with a leading space. Empty if none is close."""
    match = closest(name, known)
    return f" Did you mean {match!r}?" if match else ""


def first_line(error: BaseException, limit: int = 300) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:limit] if lines else type(error).__name__


def http_status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def program(name: str) -> str:
    """A script of this environment, by its bare name only if the shell would find the same one."""
    import shutil
    import sysconfig

    beside, found = os.path.join(sysconfig.get_path("scripts"), name), shutil.which(name)
    return beside if os.path.exists(beside) and not (found and os.path.samefile(beside, found)) else name


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(f"{purpose} needs the '{extra}' extra. Install it with: {_install_command(extra)}") from None


def _install_command(extra: str) -> str:
    """The command that installs an extra from where this package came from, since it is on no package index."""
    from importlib import metadata, util
    from urllib.parse import unquote, urlsplit

    try:
        origin = json.loads(metadata.distribution("mlx-dataprep").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    url = origin.get("url", "")
    if "vcs_info" in origin:
        target = f"mlx-dataprep[{extra}] @ git+{url}"
    elif url.startswith("file:"):
        target = f"{unquote(urlsplit(url).path)}[{extra}]"
    else:
        target = f"mlx-dataprep[{extra}] @ {url}" if url else f"/path/to/mlx-dataprep[{extra}]"
    if util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", target])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, target])
