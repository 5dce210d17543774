"""Says why a source's rows do not fit its type or its mapping, and what to try."""

from collections.abc import Sequence
from typing import Any

from mlx_dataprep.errors import did_you_mean
from mlx_dataprep.findings import Remedy, quoted
from mlx_dataprep.formats.detect import conversion, looks_like
from mlx_dataprep.formats.fields import (
    MissingField,
    Unconvertible,
    column_names,
    listed,
)
from mlx_dataprep.formats.registry import TYPES
from mlx_dataprep.formats.transcript_columns import is_stream
from mlx_dataprep.records import Json
from mlx_dataprep.settings.dataset import fold
from mlx_dataprep.sources.raw import Cells

_NO_HEADER = " If those are a row's cells, add a header line above them."


def with_other_type(error: Unconvertible, row: Json, name: str, mapping: dict[str, str]) -> Unconvertible:
    """The error, with a hint at another type if the row looks like one."""
    other = looks_like(row, mapping)
    if not other and isinstance(error, MissingField) and isinstance(row, Cells):
        return MissingField(error.fault.message, error.fault.hint + _NO_HEADER)
    if not other or TYPES[other].convert is TYPES[name].convert:
        return error
    if isinstance(error, MissingField):
        apart = " To keep rows of both types, save each type as a file of one folder, and use --type auto."
        hint = f"The row looks like {other}, not {name}. {error.fault.hint}"
        return Unconvertible(error.fault.message, hint + apart * (not isinstance(row, Cells)))
    if (
        TYPES[name].convert is TYPES["messages"].convert
        and other in ("anthropic", "gemini")
        and error.fault.rule == "invalid-record"
    ):
        hint = f"The row looks like {other}. Use {{}}."
        return Unconvertible.of(error.fault.offering(Remedy.safe(type=other), hint=hint))
    return error


def transcript_advice(sample: Sequence[Any], mapping: dict[str, str]) -> str | None:
    """If the rows seem to be one message each, a sentence with the flags that read them so."""
    advice = TYPES["transcript"].advice
    if advice and sample and looks_like(sample[0], mapping) == "transcript":
        return advice.sentence.format(flags=conversion("transcript", list(sample), mapping))
    if sample and looks_like(sample[0], mapping) is None and is_stream(list(sample), mapping):
        return (
            "it seems to hold one message per row. Add --type transcript, with --map conversation=COLUMN if a column"
            " has each conversation's id, or else with --gap 6h --map assistant=NAME to cut it at its pauses. The"
            f" fields are {listed(column_names(sample), 20)}."
        )
    return None


def is_whole_table(row: Any) -> bool:
    """Whether this object is a whole table as pandas saves it: keyed by row number, or by column and then row."""
    if not (isinstance(row, dict) and row and all(isinstance(part, dict) and part for part in row.values())):
        return False
    return all(map(str.isdecimal, row)) or all(key.isdecimal() for part in row.values() for key in part)


def no_such_column(name: str, column: str, names: list[str]) -> str | None:
    if {fold(column), fold(column.partition(".")[0])} & {"", *map(fold, names)}:
        return None
    swapped = f" Write --map {column}={name}: your own name comes last." if name in map(fold, names) else ""
    advice = swapped or f"{did_you_mean(column, names)} The fields are {listed(names)}."
    return f"{name}={column} is mapped, but no row has {quoted(column)}.{advice}"


def undetected(file: str, sample: Sequence[Any], mapping: dict[str, str]) -> str:
    names = column_names(sample)
    if not names:
        return f"{file}: its rows have no fields. A row is a JSON object, a list of messages, or text."
    for name, column in mapping.items():
        if complaint := no_such_column(name, column, names):
            return f"{file}: {complaint}"
    header = _NO_HEADER if isinstance(sample[0], Cells) else ""
    return (
        f"{file}: found neither a conversation, nor a question with its answer, nor a text among the fields"
        f" {listed(names, 20)}. Say where they are: --map question=COLUMN --map answer=COLUMN, or --map"
        " messages=COLUMN, or --map text=COLUMN, with --map label=COLUMN to classify it. For preferences, use --map"
        f" prompt=COLUMN --map chosen=COLUMN --map rejected=COLUMN.{header}"
    )
