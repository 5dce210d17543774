"""One source of rows, and how to read it."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from mlx_dataprep.errors import UsageError

# The --map keys that name speakers, and can each take several names.
SPEAKER_KEYS = ("system", "user", "assistant", "tool", "skip")


@dataclass(frozen=True)
class DatasetSpec:
    path: str  # a file, a folder, a glob or a Hub name
    into: str = "train"  # the split that its rows go to
    type: str | None = None  # None: the rows are already what mlx-lm reads
    mapping: dict[str, str] = field(default_factory=dict)  # a type's field -> the user's column
    options: dict[str, Any] = field(default_factory=dict)  # the type's other options, such as `roles`
    weight: float = 1.0
    encoding: str | None = None
    hub: bool = False  # read through `datasets` even if `path` is a local folder
    hub_split: str | None = None  # such as "train[:80%]"
    hub_config: str | None = None
    revision: str | None = None
    data_files: tuple[str, ...] = ()
    load_options: dict[str, Any] = field(default_factory=dict)  # more for `datasets.load_dataset`, such as streaming
    sheet: str | None = None  # the workbook sheet to read
    gap: str | None = None  # the pause that starts a new conversation, such as 6h
    rows: Any = None  # the `GivenRows` of a Python program, which `path` only names


def parse_mapping(pairs: tuple[str, ...]) -> dict[str, str]:
    """Parse the values of --map. An empty column means that the field is not read.

    Speakers may repeat (skip=note skip=bot) or be listed (skip=note,bot), and end up joined by commas.
    """
    mapping: dict[str, str] = {}
    previous = ""
    for pair in pairs:
        name, equals, column = (part.strip() for part in pair.partition("="))
        if not equals and previous in SPEAKER_KEYS:  # the list was split at its commas
            name, column = previous, name
        elif not name or not equals:
            raise UsageError(f"--map takes FIELD=COLUMN, such as output=answer, not {pair!r}.")
        previous = name.lower()
        if not column and previous not in SPEAKER_KEYS:
            mapping[previous] = ""  # also after a column, so that a hint's flag can be added to the same command
        elif mapping.setdefault(previous, column) != column:
            if previous not in SPEAKER_KEYS:
                raise UsageError(f"--map gives {name!r} two columns. Keep one.")
            mapping[previous] += f",{column}"
    return mapping


def joined_names(value: Any) -> str:
    """A value of a recipe's `map:` as --map spells it. YAML may have read it as a list, a number or a boolean."""
    return ",".join(map(str, value if isinstance(value, list) else [value]))


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Normalise a column name, so that case, hyphens and spaces do not matter."""
    return "_".join(name.lower().replace("-", " ").split())
