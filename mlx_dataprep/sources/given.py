"""Rows that a Python program hands over: a list, an iterator, a `datasets.Dataset` or a pandas DataFrame."""

import hashlib
import json
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mlx_dataprep.errors import UsageError, did_you_mean, first_line
from mlx_dataprep.findings import Fault
from mlx_dataprep.records import SPLITS, SourceFile
from mlx_dataprep.sources.columnar import as_json
from mlx_dataprep.sources.files import SPLIT_NAMES
from mlx_dataprep.sources.json_files import read_json_lines
from mlx_dataprep.sources.raw import BadRow, FileContext, RawRow, Row
from mlx_dataprep.storage.atomic import writing

_WAYS = "Pass a path, a list or iterator of rows, a Dataset, a DataFrame, or a dict from split to one of these."


class GivenRows:
    """The rows of one split. A nameless file holds them, since an iterator gives them only once."""

    def __init__(self, name: str, rows: Any) -> None:
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._faults: dict[int, Fault] = {}
        digest = hashlib.sha256()
        for number, row in enumerate(_each_row(rows), 1):
            try:
                text = json.dumps(row, ensure_ascii=False, default=_plain)
            except (TypeError, ValueError, RecursionError) as error:
                self._faults[number] = Fault("invalid-record", f"The row is not JSON: {first_line(error, 80)}.")
                text = "null"
            digest.update(line := text.encode(errors="backslashreplace") + b"\n")
            with writing(Path(tempfile.gettempdir())):
                self._spool.write(line)
        self.file = SourceFile(name, digest.hexdigest(), self._spool.tell())

    def read(self, file: FileContext) -> Iterator[Row]:
        """A row's line is its number."""
        self._spool.seek(0)
        for row in read_json_lines(file, iter(self._spool), []):
            if isinstance(row, RawRow) and row.line in self._faults:
                row = BadRow(self._faults[row.line].at(file.name, row.line), b"null")
            yield row


def _is_instance(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, without importing a library that the caller has not."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in classes))


def _each_row(rows: Any) -> Iterable[Any]:
    """A table pads every missing key with a null, so its nulls count as absent."""
    if _is_instance(rows, "pandas", "DataFrame"):
        if not rows.columns.is_unique:
            raise UsageError("Two columns of the DataFrame have one name. Give each its own.")
        cells = rows.itertuples(index=False, name=None)
        return (as_json(_without_pandas(dict(zip(rows.columns, row, strict=True)))) for row in cells)
    if _is_instance(rows, "pandas", "Series"):
        return ({"text": row} if isinstance(row, str) else _without_pandas(row) for row in rows)
    if _is_instance(rows, "datasets", "Dataset", "IterableDataset"):
        labels = {
            name: each.names for name, each in (rows.features or {}).items() if type(each).__name__ == "ClassLabel"
        }
        is_transformed = getattr(rows, "format", {}).get("type") == "custom"
        return (as_json(_with_label_names(row, labels)) for row in (rows if is_transformed else rows.with_format(None)))
    if isinstance(rows, bytes | Mapping) or not isinstance(rows, Iterable):
        raise UsageError(f"Cannot read rows from a {type(rows).__name__}. {_WAYS}")
    return rows


def _with_label_names(row: dict[str, Any], labels: dict[str, list[str]]) -> dict[str, Any]:
    """A `ClassLabel` is stored as a number, and as -1 where a row has none."""
    numbered = {key: row[key] for key in labels if isinstance(row.get(key), int)}
    return row | {key: labels[key][at] if 0 <= at < len(labels[key]) else None for key, at in numbered.items()}


def _without_pandas(value: Any) -> Any:
    """A cell with lists for arrays, and None for pandas' missing values."""
    pandas = sys.modules["pandas"]
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _without_pandas(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_pandas, value))
    return None if value is pandas.NA or value is pandas.NaT else value


def _plain(value: Any) -> Any:
    """NumPy's values, dates and other mappings as JSON has them."""
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it holds a {type(value).__name__}")


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def given_splits(data: Any) -> dict[str, GivenRows | str]:
    """Each split's rows, or its path. Data that is no map of splits is under the empty name."""
    if not isinstance(data, Mapping):
        return {"": GivenRows("<rows>", data)}
    splits: dict[str, GivenRows | str] = {}
    for name, rows in data.items():
        if not (split := next((split for split, names in SPLIT_NAMES.items() if str(name) in names), None)):
            near = did_you_mean(str(name), SPLITS)
            raise UsageError(
                f"{str(name)[:40]!r} is not a split: use train, valid and test.{near} Put one row in a list."
            )
        if split in splits:
            raise UsageError(f"The {split} split is given twice. Keep one.")
        splits[split] = os.fspath(rows) if is_path(rows) else GivenRows(f"<{split}>", rows)
    if not splits:
        raise UsageError(f"The dict has no split. {_WAYS}")
    return splits
