"""The `init` job: write a starter recipe, with sample data unless the user names their own."""

import json
import os
import re
from pathlib import Path

from mlx_dataprep.errors import OutputError, UsageError, did_you_mean
from mlx_dataprep.sources.files import WORKBOOK_SUFFIXES
from mlx_dataprep.storage.atomic import atomic_file

JOBS = ("classifier", "chat", "tools", "documents", "preferences")
RECIPE = "recipe.yaml"
_STARTER = Path(__file__).parent.parent / "starter"
_TABLES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)


def write_starter(folder: Path, job: str | None, model: str | None, data: str | None) -> list[Path]:
    """Write the files and return them. If one would replace another file, none is written."""
    if job and job not in JOBS:
        raise UsageError(f"--for takes one of {', '.join(JOBS)}.{did_you_mean(job, JOBS)}")
    source = _STARTER / (job or "")
    recipe = (source / RECIPE).read_text("utf-8")
    for key, value in (("model", model), ("data", data)):
        recipe = _with_value(recipe, key, _seen_from(folder, value)) if value else recipe
    if data and not data.lower().endswith(_TABLES):  # JSON rows may be chats already
        recipe = re.sub("type: classification.*", "type: auto", recipe)
    samples = [] if data else [*source.glob("sample.*"), *source.glob("sample/*"), *source.glob("data/*")]
    files = {folder / RECIPE: recipe.encode()}
    files |= {folder / path.relative_to(source): path.read_bytes() for path in sorted(samples)}
    for path, content in files.items():
        if path.is_symlink() or (path.exists() and not (path.is_file() and path.read_bytes() == content)):
            raise OutputError(f"{path} exists already, so nothing was written. Name a new folder.")
    for path, content in files.items():
        with atomic_file(path) as draft:
            draft.write_bytes(content)
    return list(files)


def _seen_from(folder: Path, name: str) -> str:
    """A local path as it is reached from the recipe's folder. A Hub name stays."""
    return os.path.relpath(os.path.realpath(name), os.path.realpath(folder)) if _is_relative(name) else name


def _is_relative(name: str) -> bool:
    return os.path.exists(name) and not os.path.isabs(name)


def _with_value(recipe: str, key: str, value: str) -> str:
    quoted = json.dumps(value, ensure_ascii=not value.isprintable())  # JSON's strings are YAML's too
    return re.sub(f"(?m)^{key}: .*", lambda _: f"{key}: {quoted}", recipe)
