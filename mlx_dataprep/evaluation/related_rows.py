"""Groups held-out rows that are not independent evidence, so that the statistics count each group once."""

import json
from collections.abc import Hashable

import numpy as np

from mlx_dataprep.checking.near_duplicates import find_near_duplicates
from mlx_dataprep.checking.row_keys import field_value
from mlx_dataprep.evaluation.held_out import HeldOut
from mlx_dataprep.evaluation.row_content import content_of
from mlx_dataprep.evaluation.statistics import Groups


def related_groups(held_out: HeldOut, group_by: str | None, similarity: float | None) -> Groups:
    """Link rows with one prompt, one source line or one --group-by value, and a row with one that continues it.

    With `similarity`, which is that of --near-duplicates, rows that are so alike are linked too.
    """
    parents = list(range(held_out.rows))

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    def link(one: int, other: int) -> None:
        parents[root(one)] = root(other)

    first: dict[Hashable, int] = {}
    contents = []
    for row, example in enumerate(held_out.examples()):
        contents.append(content := content_of(example))
        value = field_value(example.record, group_by) if group_by else None
        keys = [(content.setting, content.prompt), (content.setting, content.stages[-1]), held_out.place(row)]
        for key in (*keys, *([] if value is None else [json.dumps(value, sort_keys=True)])):
            link(row, first.setdefault(key, row))
    ends = {(content.setting, content.stages[-1]): row for row, content in enumerate(contents)}
    for row, content in enumerate(contents):
        for stage in content.stages[:-1]:
            link(row, ends.get((content.setting, stage), row))
    for row, earlier, _ in find_near_duplicates(held_out.examples(), similarity) if similarity else ():
        link(row, earlier)
    return np.array([root(row) for row in range(held_out.rows)], np.int64)
