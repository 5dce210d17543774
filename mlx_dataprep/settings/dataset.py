"""One source of rows, and how to read it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class DatasetSpec:
    path: str  # a file, a folder, a glob or a Hub name
    into: str = "train"  # the split that its rows go to
    type: str | dict[str, Any] | None = None  # None: the rows are already what mlx-lm reads
    mapping: dict[str, str] = field(default_factory=dict)  # a type's field -> the user's column
    options: dict[str, Any] = field(default_factory=dict)  # the type's other options, such as `roles`
    weight: float = 1.0
    encoding: str | None = None
    hub: bool = False  # read through `datasets` even if `path` is a local folder
    hub_split: str | None = None  # such as "train[:80%]"
    hub_config: str | None = None
    revision: str | None = None
    data_files: tuple[str, ...] = ()
