"""Refuses to begin what the disk cannot hold."""

import shutil
from pathlib import Path

from mlx_dataprep.errors import OutputError
from mlx_dataprep.findings import size_text
from mlx_dataprep.preflight.disk import nearest_existing


def require_room(folder: Path, size: int, what: str, remedy: str) -> None:
    if size > (free := shutil.disk_usage(nearest_existing(folder)).free):
        raise OutputError(
            f"The disk of {folder} has {size_text(free)} free, and {what} needs {size_text(size)}. "
            f"Free {size_text(size - free)}, or {remedy}."
        )
