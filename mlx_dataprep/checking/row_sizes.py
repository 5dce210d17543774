"""Measures checked rows for the plan, exactly as the trainer will measure them in the frozen copy."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.sequences import MaskedSequence
from mlx_dataprep.preflight.row_sizes import RowSizes, two_sided_sizes, with_previous_answers
from mlx_dataprep.preflight.shared_starts import ReadIds, family_numbers, shared_starts
from mlx_dataprep.preflight.token_batches import Counts


def trained_rows(table: RowTable, rows: Rows, objective: Objective) -> Rows:
    """Those of a split's rows that the objective reads. Supervised tuning leaves out rows that are labelled bad."""
    return rows if objective.is_preference else rows[table["is_bad"][rows] == 0]


def sizes_of(table: RowTable, rows: Rows, objective: Objective, limit: int) -> RowSizes:
    """The sizes of rendered `trained_rows`, in the order given. `limit` is --max-seq-length."""
    if not objective.is_exact:
        return RowSizes(table["tokens"][rows], table["keys"][rows], table["trained"][rows])
    lengths = _first_lengths(table, rows)
    with first_ids(table, rows, limit) as read_ids:
        starts = shared_starts(read_ids, len(rows))
    if not objective.is_preference:
        return RowSizes(lengths, np.zeros(len(rows), np.uint8), table["trained"][rows], starts)
    with _stored(table, rows) as stored:

        def read(row: int) -> list[MaskedSequence]:
            (ids, trained), first = stored(row), int(lengths[row])
            parts = [slice(first)] if objective.is_labelled else [slice(first), slice(first, None)]
            return [MaskedSequence(ids[part][:limit], trained[part][:limit]) for part in parts]

        both = with_previous_answers(read, len(rows), limit) if objective.is_labelled else read
        return two_sided_sizes(both, len(rows), starts)


def start_families(table: RowTable, rows: Rows, limit: int) -> Counts:
    """For `--order prefix`: a number for each row, equal for those with the same start. Without token ids, all 0."""
    if not any(part.tokens for part in table.parts):
        return np.zeros(len(rows), np.int64)
    with first_ids(table, rows, limit) as read:
        return family_numbers(read, np.minimum(_first_lengths(table, rows), min(limit, 2**32 - 1)))


def _first_lengths(table: RowTable, rows: Rows) -> Counts:
    """The length of each row's only sequence, or of its chosen one."""
    return np.where(table["rejected_tokens"][rows] > 0, table["chosen_tokens"][rows], table["tokens"][rows])


@contextmanager
def first_ids(table: RowTable, rows: Rows, limit: int) -> Iterator[ReadIds]:
    """Read the ids of a row's only or chosen sequence, by its position in `rows`."""
    lengths = _first_lengths(table, rows)
    with _stored(table, rows) as stored:
        yield lambda row: stored(row)[0][: min(int(lengths[row]), limit)]


@contextmanager
def _stored(table: RowTable, rows: Rows) -> Iterator[Callable[[int], tuple[Rows, Rows]]]:
    """Read any row's ids and mask from the spool, by its position in `rows`."""
    parts = np.searchsorted([part.first for part in table.parts], rows, side="right") - 1
    ids_at, tokens = (
        np.array([(part.spooled_at + part.rewritten, part.tokens) for part in table.parts]).reshape(-1, 2).T
    )
    firsts, counts = table["first_token"][rows].astype(np.int64), table.stored_tokens(rows)
    ids_at, mask_at = ids_at[parts] + 4 * firsts, (ids_at + 4 * tokens)[parts] + firsts
    with table.spool.open("a+b", buffering=0) as stream:

        def read(row: int) -> tuple[Rows, Rows]:
            count = int(counts[row])
            ids, mask = (os.pread(stream.fileno(), size * count, at[row]) for size, at in ((4, ids_at), (1, mask_at)))
            return np.frombuffer(ids, np.uint32), np.frombuffer(mask, bool)

        yield read
