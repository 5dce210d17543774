"""Interprets the paths that users give, with a clear error where pathlib raises RuntimeError."""

import errno
import glob
import os
import re
from pathlib import Path

from mlx_dataprep.errors import UsageError

_MAX_LINKS = 40


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. An unknown user is an error, unless a file or folder really has that name."""
    expanded = Path(os.path.expanduser(path))
    if os.fspath(path).startswith("~") and not expanded.is_absolute() and not os.path.lexists(expanded.parts[0]):
        raise UsageError(f"{path} starts with {expanded.parts[0]}, which is no user's home folder. Give the full path.")
    return expanded


def beside_recipe(path: str, recipe: str | None) -> str:
    """Look for a recipe's path or glob in the working folder, and then in the recipe's own."""
    if recipe and "\0" not in path:
        for candidate in (os.path.expanduser(path), os.path.join(os.path.dirname(recipe), path)):
            if os.path.exists(candidate) or any(glob.iglob(candidate, recursive=True)):
                return candidate
    return path


def output_path(path: Path) -> Path:
    """Expand `~` in a path to write, as in --out=~/x, where the shell does not. A bare name such as ~draft stays."""
    return expand_home(path) if len(path.parts) > 1 or path.name == "~" else path


def real_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path with links followed. It need not exist."""
    try:
        os.stat(path)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise UsageError(f"{path} has a loop of symbolic links. Fix the link, or use another path.") from None
    return Path(os.path.realpath(path))


def descriptor_of(path: Path) -> int | None:
    """The open file descriptor that a path such as /dev/stdout or /dev/fd/3 names, directly or through links."""
    for _ in range(_MAX_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if match := re.fullmatch(rf"/(?:dev|proc/{os.getpid()}(?:/task/\d+)?)/fd/([0-9]{{1,9}})", str(path)):
            return int(match[1])
        if not os.path.islink(path):
            break
        path = path.parent / os.readlink(path)
    return None
