"""Finds the files that are one source, because a conversation can span them: an export's, or a batch's."""

import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

from mlx_dataprep.errors import DataprepError
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.sources.archives import is_member
from mlx_dataprep.sources.files import suffix
from mlx_dataprep.sources.raw import RawRow

_BATCH_ID = re.compile(rb'"(custom_id|key)"\s*:')


def is_joined_export(name: str) -> bool:
    """Whether the file is a service's whose rows are joined. What keeps it from being read is reported later."""
    from mlx_dataprep.checking.intake import EXPORT_SAMPLE_ROWS, export_shape
    from mlx_dataprep.sources.rows import Source

    if not (os.path.isfile(name) or is_member(name)) or suffix(name) not in (".jsonl", ".json", ".csv", ".txt"):
        return False
    try:
        with closing(iter(Source(DatasetSpec(name)))) as rows:
            shape = export_shape([row.value for row in islice(rows, EXPORT_SAMPLE_ROWS) if isinstance(row, RawRow)])
    except DataprepError:
        return False
    return bool(shape and shape.joins_rows)


def are_one_batch(paths: Sequence[str]) -> bool:
    """Whether the files are a batch's requests and results, and so not one for each split."""
    return all(map(_has_batch_ids, paths)) and all(map(is_joined_export, paths))


def _has_batch_ids(path: str) -> bool:
    """A quick look, so that ordinary splits do not load the converters."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as stream:
        return bool(_BATCH_ID.search(stream.read(2**20)))


def as_one_source(paths: Sequence[str], spec: DatasetSpec) -> DatasetSpec:
    folder = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    folder = folder if any(map(os.path.isabs, paths)) else os.path.relpath(folder)
    return replace(spec, path=folder, data_files=tuple(os.path.relpath(path, folder) for path in paths))
