"""Tells the user what keeps a run from computing a shared start once, or from learning when it does."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.row_sizes import first_ids, sizes_of, start_families
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.findings import Fault, Remedy, plural
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.sequences import common_length
from mlx_dataprep.preflight.batches import BatchPlan, arrange, plan_pass
from mlx_dataprep.preflight.layout import Batching
from mlx_dataprep.preflight.row_sizes import RowSizes
from mlx_dataprep.preflight.shared_starts import LEAST_START, WORTH_SHARING, sample_of
from mlx_dataprep.settings.merge import Settings

_FEWEST_UPDATES = 20  # in a pass
_ORDINARY_ROWS = 8  # in an update; with no more than these, few updates are due to few rows
_SAMPLE = 1024  # rows on which --order prefix is tried
_ANCHOR = 12  # tokens that have to be equal for two rows to have met again
_GAPS = (4, 16, 32, 64, 128)  # how far after their first difference that is looked for


class _Interruption(NamedTuple):
    """Where a row's start differs from another's for a while."""

    before: int  # the tokens in common before that
    after: int  # and after it
    row: int


def start_faults(
    table: RowTable, rows: Rows, sizes: RowSizes, batching: Batching, objective: Objective, settings: Settings
) -> Iterator[Fault]:
    """`rows` are the rendered `trained_rows` of train in their frozen order, and `sizes` is theirs."""
    if not (settings.trainer.trains and batching.steps.shared_start):
        return
    if not batching.batch_tokens and batching.batch_size < 2 * batching.ranks:
        return
    plan = plan_pass(sizes, batching)
    if not plan.batches or len(rows) < 2:
        return
    yield from _varying_start(table, rows, plan, batching)
    if not batching.by_start:
        yield from _scattered_starts(table, rows, batching, objective)
    elif batching.batch_tokens and any(shape.start for shape in plan.shapes):
        yield from _few_updates(sizes, plan, batching, settings.trainer.grad_accumulation_steps)


def _few_updates(sizes: RowSizes, plan: BatchPlan, batching: Batching, accumulation: int) -> Iterator[Fault]:
    count = len(sizes.lengths)
    enough = min(_FEWEST_UPDATES, count // _ORDINARY_ROWS)
    if plan.batches >= enough * accumulation:
        return
    # The largest budget that gives enough updates, by bisection.
    low, high = min(int(sizes.lengths.max()), batching.limit), max(shape.computed(2) for shape in plan.shapes)
    while high - low > 16:
        middle = (low + high) // 2
        suffices = plan_pass(sizes, batching._replace(batch_tokens=middle)).batches >= enough
        low, high = (middle, high) if suffices else (low, middle)
    changes = {"batch_tokens": low} if plan.batches < enough else {}
    changes |= {"grad_accumulation_steps": 1} if accumulation > 1 else {}
    updates = max(plan.batches // accumulation, 1)
    message = f"With the shared start counted once, a pass over {count:,} rows makes only {plural(updates, 'update')}."
    yield Fault("few-updates", message).offering(Remedy.safe(**changes))


def _scattered_starts(table: RowTable, rows: Rows, batching: Batching, objective: Objective) -> Iterator[Fault]:
    """Lay out some of the rows as they are, and as --order prefix would."""
    if len(rows) > _SAMPLE:  # whole stretches, so that rows which are together already stay so
        stretches = np.array_split(rows, len(rows) // 64)
        rows = np.concatenate(stretches[:: max(len(stretches) * 64 // _SAMPLE, 1)])
    families = start_families(table, rows, batching.limit)
    if not families.any():
        return
    order = arrange(table["tokens"][rows], 0 * families, "prefix", batching.batch_size, 0, families)
    now, together = (
        plan_pass(sizes_of(table, own, objective, batching.limit), batching._replace(by_start=own is not rows))
        for own in (rows, rows[order])
    )
    if not now.batches or together.computed_tokens > WORTH_SHARING * together.padded_tokens:
        return
    # Compared per real token, since the two orders leave different rows over.
    saving = now.computed_tokens * together.real_tokens / (together.computed_tokens * now.real_tokens)
    if saving * WORTH_SHARING >= 1:
        message = f"With rows of one start in one batch, a pass would compute about {saving:.1f} times fewer tokens."
        yield Fault("scattered-starts", message)


def _varying_start(table: RowTable, rows: Rows, plan: BatchPlan, batching: Batching) -> Iterator[Fault]:
    with first_ids(table, rows, batching.limit) as read:
        sample = {row: read(row) for row in sample_of(len(rows))}
    numbers = list(sample)
    # Each row is set against one from the other half of the file, where a date has had time to change.
    others = np.roll(numbers, len(numbers) // 2).tolist()
    found = [_interruption(sample[row], sample[other], row) for row, other in zip(numbers, others, strict=True)]
    typical = sorted(found, key=lambda each: each.after)[len(found) // 2]
    if typical.after < 2 * LEAST_START:
        return
    length = float(np.mean([len(ids) for ids in sample.values()]))
    lines = len(rows) / (plan.batches * batching.ranks)
    left = 1 - min((typical.before + typical.after) / length, 1) * (1 - 1 / max(lines, 2))
    if left <= WORTH_SHARING * plan.computed_tokens / plan.padded_tokens:
        message = (
            f"The rows differ after their first {plural(typical.before, 'token')}, and then have {typical.after:,} "
            "more in common. A date or a name near the top keeps those from being computed once for each batch."
        )
        yield Fault("varying-start", message).at(*table.place(rows[typical.row]))


def _interruption(ids: NDArray[Any], other: NDArray[Any], row: int) -> _Interruption:
    before, after = common_length(ids, other), 0
    nearby = other[before : before + 2 * _GAPS[-1]].tobytes()
    for gap in _GAPS:
        anchor = ids[before + gap : before + gap + _ANCHOR]
        place, misaligned = divmod(nearby.find(anchor.tobytes()), ids.itemsize)
        if len(anchor) == _ANCHOR and place >= 0 and not misaligned:
            own, theirs = before + gap, before + place
            back = common_length(ids[before:own][::-1], other[before:theirs][::-1])
            after = max(after, back + common_length(ids[own:], other[theirs:]))
    return _Interruption(before, after, row)
