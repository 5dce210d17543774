"""The one format detector: what mlx-lm would read a row as, and otherwise which `--type` converts it.

The converters are imported only for a row that needs them, so checking native rows never loads them.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from mlx_dataprep.findings import Remedy
from mlx_dataprep.formats.native import Features
from mlx_dataprep.records import Json, Kind


def kind_of(record: Json, features: Features) -> Kind:
    """The format that the row is read as without conversion. mlx-lm's three are tried in its own order."""
    if "prompt" in record and "completion" in record and isinstance(record.get("label"), bool):
        return Kind.KTO
    if features.prompt in record and features.completion in record:
        return Kind.COMPLETION
    if features.chat in record:
        return Kind.CHAT
    if features.text in record:
        return Kind.TEXT
    if {"prompt", "chosen", "rejected"} <= record.keys():
        return Kind.PREFERENCE
    return Kind.SEGMENTS if "segments" in record else Kind.UNREADABLE


def looks_like(row: Any, mapping: dict[str, str] | None = None, *, auto: bool = False) -> str | None:
    """The `--type` that reads this row best. With `auto`, never one that the user has to name, such as hermes."""
    from mlx_dataprep.formats.fields import Fields, Reading
    from mlx_dataprep.formats.registry import SHAPES

    if isinstance(row, list):
        row = {"messages": row} if row and isinstance(row[0], dict) else None
    if not isinstance(row, dict):
        return "text" if isinstance(row, str) else None
    fields = Fields(row, Reading(mapping or {}))
    name = next((shape.name for shape in SHAPES if shape.detect and shape.detect(fields)), None)
    if auto:
        return name
    better = (shape for shape in SHAPES if shape.advice and name in shape.advice.instead_of)
    return next((shape.name for shape in better if shape.advice and shape.advice.applies(fields)), name)


def detect_type(rows: Iterable[Any], mapping: dict[str, str]) -> str | None:
    """The type that `--type auto` chooses: the one that most rows look like."""
    from mlx_dataprep.formats.registry import SHAPES

    votes = Counter(filter(None, (looks_like(row, mapping, auto=True) for row in rows)))
    for shape in SHAPES:
        if shape.also_reads and votes[shape.name]:
            votes[shape.name] += votes.pop(shape.also_reads, 0)
    return max(votes, key=votes.__getitem__, default=None)


def conversion(name: str, rows: list[Any], mapping: dict[str, str] | None = None) -> Remedy:
    """The settings that read these rows as the type that `looks_like` named."""
    from mlx_dataprep.formats.registry import TYPES

    advice = TYPES[name].advice
    return advice.remedy(rows, mapping or {}) if advice and advice.remedy else Remedy.safe(type=name)
