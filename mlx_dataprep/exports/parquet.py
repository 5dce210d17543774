"""Writes and reads rows as parquet, with one schema for all splits."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mlx_dataprep.errors import UsageError, import_extra
from mlx_dataprep.exports.documents import INPUT_IDS, LABELS, BadIndex, Documents, Written
from mlx_dataprep.records import Json

# Objects whose keys are the user's own. As structs, each would gain a null for every key of every other.
_FREE_FORM = ("tools", "arguments")
_MOST_FIELDS, _MOST_LEVELS = 200, 8
_SCALARS = {str: "string", bool: "bool_", int: "int64", float: "float64"}


def pyarrow(module: str = "pyarrow") -> Any:
    return import_extra(module, "parquet", "A parquet export")


@dataclass
class FieldType:
    """The inferred type of one field. If no parquet type fits all its values, they are stored as JSON text."""

    kind: type | None = None
    as_json: bool = False
    inner: dict[str, "FieldType"] = field(default_factory=dict)  # an object's fields; a list's items are under ""

    def see(self, value: Any, name: str = "", level: int = 0) -> None:
        if value is None or self.as_json:
            return
        kind = type(value)
        if kind is not self.kind and self.kind is not None:
            self.as_json = {kind, self.kind} != {int, float}
            kind = float
        self.kind = kind
        if isinstance(value, dict | list):
            self.as_json |= name in _FREE_FORM or level > _MOST_LEVELS
            for key, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
                if key not in self.inner:
                    self.inner[key] = FieldType()
                self.inner[key].see(item, key, level + 1)
            self.as_json |= level > 0 and len(self.inner) > _MOST_FIELDS
        elif type(value) is int:
            self.as_json |= not -(2**63) <= value < 2**63

    @property
    def is_text(self) -> bool:
        """Whether the field is stored as JSON text. An empty object is, since a struct must have fields."""
        return self.as_json or (self.kind is dict and not self.inner)

    def json_fields(self, path: str = "") -> list[str]:
        if self.is_text:
            return [path]
        names = {key: f"{path}[]" if self.kind is list else f"{path}.{key}".removeprefix(".") for key in self.inner}
        return [found for key, shape in self.inner.items() for found in shape.json_fields(names[key])]

    def arrow(self) -> Any:
        arrow = pyarrow()
        if self.is_text or self.kind is None:
            return arrow.string()
        if self.kind is dict:
            return arrow.struct([(key, shape.arrow()) for key, shape in self.inner.items()])
        if self.kind is list:
            return arrow.list_(self.inner.get("", FieldType()).arrow())
        return getattr(arrow, _SCALARS[self.kind])()

    def fitted(self, value: Any) -> Any:
        if value is None:
            return None
        if self.is_text:
            return json.dumps(value, ensure_ascii=False)
        if self.kind is dict:
            return {key: self.inner[key].fitted(item) for key, item in value.items()}
        if self.kind is list:
            return [self.inner[""].fitted(item) for item in value]
        return float(value) if self.kind is float else value


def write_parquet(
    folder: Path,
    split: str,
    batches: Iterable[tuple[list[Json], Documents | None]],
    shape: FieldType,
    with_tokens: bool,
) -> Written:
    arrow, written = pyarrow(), Written({"rows": f"{split}.parquet"})
    own = arrow.schema(list(shape.arrow()))
    added = [INPUT_IDS, LABELS] if with_tokens else []
    if taken := set(added) & set(own.names):
        raise UsageError(f"The rows have a field {min(taken)!r} already. Add --type auto to leave it out.")
    schema = arrow.schema([*own, *((name, arrow.list_(arrow.int32())) for name in added)])
    with (
        (folder / written.files["rows"]).open("wb") as stream,
        pyarrow("pyarrow.parquet").ParquetWriter(stream, schema, compression="zstd") as writer,
    ):
        for rows, documents in batches:
            columns = arrow.Table.from_pylist(list(map(shape.fitted, rows)), own).columns
            if documents:
                bounds = arrow.array(np.concatenate([[0], documents.ends]).astype(np.int32))
                for values in (documents.ids.astype(np.int32), documents.labels):
                    columns.append(arrow.ListArray.from_arrays(bounds, arrow.array(values)))
                written.count({INPUT_IDS: documents})
            else:
                written.documents += len(rows)
            writer.write_table(arrow.Table.from_arrays(columns, schema=schema))
    return written


def read_parquet(folder: Path, written: Written, number: int) -> Json:
    name = written.files["rows"]
    try:
        file = pyarrow("pyarrow.parquet").ParquetFile(folder / name, memory_map=True)
        for group in range(file.num_row_groups):
            if number < (count := file.metadata.row_group(group).num_rows):
                return file.read_row_group(group).slice(number, 1).to_pylist()[0]
            number -= count
    except (OSError, ValueError):
        raise BadIndex(name, "It cannot be read as parquet.") from None
    raise BadIndex(name, "It has fewer rows than the manifest says.")
