"""Batches with a shared start, and those of pairs: every shape holds its rows, and the shapes are few."""

import numpy as np
import pytest

from mlx_dataprep.objectives.sequences import MaskedSequence, common_length, fork_of
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight import shared_starts as starts_module
from mlx_dataprep.preflight.batches import arrange, plan_pass
from mlx_dataprep.preflight.layout import Batching
from mlx_dataprep.preflight.row_sizes import RowSizes, two_sided_sizes
from mlx_dataprep.preflight.shared_starts import family_numbers, shared_starts
from mlx_dataprep.preflight.token_batches import EMPTY, MAX_SHAPES

SHARING = Batching(4, 2048, steps=CheaperSteps(lean=True, shared_start=True, shared_prompt=True))


def rows_of(count, start_lengths, sides=1, own=60):
    """Rows with one of several starts, in a random order. All starts open with the same 10 tokens."""
    random = np.random.default_rng(count)

    def tokens(size):
        return random.integers(0, 50_000, size, np.uint32)

    starts, rows = [np.append(np.arange(10, dtype=np.uint32), tokens(size))[:size] for size in start_lengths], []
    for _ in range(count):
        prompt = np.append(starts[random.integers(len(starts))], tokens(random.integers(1, own)))
        whole = [np.append(prompt, tokens(random.integers(1, own))) for _ in range(sides)]
        rows.append([MaskedSequence(ids, np.arange(len(ids)) >= len(prompt)) for ids in whole])
    return rows


def planned(rows, batching):
    starts = shared_starts(lambda row: rows[row][0].ids, len(rows))
    if len(rows[0]) == 2:
        return plan_pass(two_sided_sizes(rows.__getitem__, len(rows), starts), batching)
    lengths, trained = np.array([(len(row.ids), row.trained.sum()) for (row,) in rows]).T
    return plan_pass(RowSizes(lengths, 0 * lengths, trained, starts), batching)


def by_prefix(rows):
    lengths = np.array([len(row[0].ids) for row in rows])
    families = family_numbers(lambda row: rows[row][0].ids, lengths)
    return [rows[row] for row in arrange(lengths, 0 * lengths, "prefix", 4, 0, families)]


def saving(plan):
    return plan.padded_tokens / plan.computed_tokens


@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("batch_tokens", "by_start"), [(None, False), (None, True), (2000, False), (2000, True)])
@pytest.mark.parametrize("starts", [[300], [5, 200, 700], range(100, 700, 20)], ids=["one", "three", "thirty"])
def test_every_shape_holds_its_rows(starts, batch_tokens, by_start, ranks, sides):
    rows = rows_of(203, starts, sides)
    rows = by_prefix(rows) if by_start else rows
    plan = planned(rows, SHARING._replace(batch_tokens=batch_tokens, by_start=by_start, ranks=ranks))
    seen = plan.left_over.tolist()
    for step, rank, compiled in np.ndindex(plan.batches, ranks, 2):
        shape, lines = plan.layout.shape(step, rank, compiled=compiled), plan.layout.rows(step)[rank]
        own = [rows[row] for row in lines if row != EMPTY]
        seen += lines[lines != EMPTY].tolist() * compiled
        assert len(lines) <= shape.rows and shape.start < shape.width - 1 and (lines[0] != EMPTY or not own)
        assert shape.computed(sides) <= (batch_tokens or np.inf)
        assert sum(each.trained.sum() for row in own for each in row) <= shape.positions
        for row in own:
            assert all(len(each.ids) <= shape.width for each in row)
            assert not shape.start or all(common_length(each.ids, own[0][0].ids) > shape.start for each in row)
            assert not shape.tail or len(row[1].ids) - 1 - fork_of(*row) <= shape.tail
    assert sorted(seen) == list(range(len(rows)))
    assert sum(bool(shape.start or sides > 1) for shape in plan.shapes) <= MAX_SHAPES


def test_no_batch_costs_more_than_without_sharing_however_few_the_shapes():
    rows, batching = by_prefix(rows_of(200, [100, 300, 1500])), SHARING._replace(max_shapes=2)
    shared, plain = planned(rows, batching).layout, planned(rows, batching._replace(steps=CheaperSteps())).layout
    costs = np.array([[each.shape(step, 0).computed() for each in (shared, plain)] for step in range(len(plain))])
    assert (costs[:, 0] <= costs[:, 1]).all() and costs[:, 0].sum() < costs[:, 1].sum()


@pytest.mark.parametrize("batch_tokens", [None, 2000])
def test_sharing_keeps_the_rows_of_each_batch(batch_tokens):
    rows, batching = rows_of(200, [400]), SHARING._replace(batch_tokens=batch_tokens)
    shared, plain = planned(rows, batching), planned(rows, batching._replace(steps=CheaperSteps(lean=True)))
    np.testing.assert_equal(shared.layout.blocks, plain.layout.blocks)
    assert saving(shared) > 2.4 and saving(plain) == 1


@pytest.mark.parametrize(("start", "own", "batch_size"), [(25, 5, 4), (60, 400, 4), (400, 60, 1)])
def test_nothing_changes_where_little_is_shared(start, own, batch_size):
    rows, batching = rows_of(200, [start], own=own), SHARING._replace(batch_size=batch_size)
    assert planned(rows, batching).shapes == planned(rows, batching._replace(steps=CheaperSteps(lean=True))).shapes


@pytest.mark.parametrize("batch_tokens", [None, 2000])
def test_one_odd_row_costs_only_its_own_batch(batch_tokens):
    rows = [*rows_of(1, [5]), *rows_of(199, [400])]
    plan = planned(rows, SHARING._replace(batch_tokens=batch_tokens))
    assert sum(count for shape, count in plan.shapes.items() if not shape.start) == 1


def test_the_order_by_prefix_gathers_each_start_and_counts_it_once():
    rows = rows_of(400, [300, 500, 700])
    assert saving(planned(rows, SHARING)) < 1.2
    assert saving(planned(by_prefix(rows), SHARING)) > 2.5
    scattered, together = (
        planned(own, SHARING._replace(batch_tokens=2000, by_start=own is not rows)) for own in (rows, by_prefix(rows))
    )
    assert together.batches * 4 < scattered.batches and saving(together) > 5


def test_rows_of_one_start_are_not_sorted_by_their_own_text():
    """Or similar questions, and so equal labels, would fill whole batches."""
    seconds = [row[0].ids[300] for row in by_prefix(rows_of(200, [300]))]
    assert 0.35 < np.mean(np.diff(np.array(seconds, np.int64)) > 0) < 0.65


def test_sorting_in_little_memory_finds_the_same_families(monkeypatch):
    rows = rows_of(120, [5, 200, 300]) * 2
    arguments = lambda row: rows[row][0].ids, np.array([len(row[0].ids) for row in rows])
    expected = family_numbers(*arguments)
    monkeypatch.setattr(starts_module, "_SORT_TOKENS", 100)
    assert family_numbers(*arguments).tolist() == expected.tolist() and len(set(expected)) >= 3


def test_a_prompt_runs_once_unless_it_is_a_small_part_of_its_pair():
    assert all(shape.tail for shape in planned(rows_of(8, [200], 2), SHARING._replace(batch_size=1)).shapes)
    rows = [[MaskedSequence(np.arange(100) * (side + 1), np.arange(100) > 2) for side in range(2)]]
    assert [shape.tail for shape in planned(rows, SHARING._replace(batch_size=1)).shapes] == [0]
