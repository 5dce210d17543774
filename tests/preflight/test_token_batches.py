import numpy as np
import pytest

from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight.batches import plan_pass
from mlx_dataprep.preflight.layout import Batching
from mlx_dataprep.preflight.row_sizes import RowSizes
from mlx_dataprep.preflight.token_batches import EMPTY, MAX_SHAPES, token_batches


def planned(lengths, trained, batch_size=1, batch_tokens=None, ranks=1, **batching):
    batching = Batching(batch_size, 2048, batch_tokens, ranks, CheaperSteps(lean=True), **batching)
    return plan_pass(RowSizes(lengths, 0 * lengths, trained), batching)


def chat_lengths(count, seed=0, longest=2048):
    random = np.random.RandomState(seed)
    lengths = np.clip(random.lognormal(5, 0.8, count).astype(int), 2, longest)
    return lengths, random.randint(0, lengths)


@pytest.mark.parametrize("hosts", [1, 2, 3])
@pytest.mark.parametrize(("count", "budget"), [(1, 2048), (2, 2**70), (37, 2048), (900, 2048), (3000, 9000)])
def test_every_row_is_in_one_batch_that_holds_it(count, budget, hosts):
    lengths, trained = chat_lengths(count, seed=count)
    plan, seen = planned(lengths, trained, 1, budget, hosts), []
    for step in range(plan.batches):
        (shape,) = {plan.layout.shape(step, host) for host in range(hosts)}
        assert (plan.layout.rows(step)[0] != EMPTY).any() and shape.rows * shape.width <= budget
        for lines in plan.layout.rows(step):
            rows = lines[lines != EMPTY]
            assert len(lines) == shape.rows and lengths[rows].max(initial=0) <= shape.width
            assert trained[rows].sum() <= shape.positions <= shape.rows * (shape.width - 1)
            seen += rows.tolist()
    assert sorted(seen) == list(range(count))
    assert len(plan.shapes) <= MAX_SHAPES


def test_many_rows_need_little_padding_and_few_steps():
    plan = planned(*chat_lengths(10_000), batch_tokens=2048)
    assert plan.real_tokens >= 0.92 * plan.padded_tokens
    assert plan.batches * 8 <= 10_000


@pytest.mark.parametrize("most", [1, 4])
def test_fewer_shapes_can_be_asked_for(most):
    assert len(planned(*chat_lengths(900), batch_tokens=2048, max_shapes=most).shapes) == most


def test_shapes_do_not_depend_on_the_mask():
    lengths, trained = chat_lengths(500)
    one, other = (token_batches(lengths, counts, 2048) for counts in (trained, lengths - 1))
    assert [(g.rows.shape, g.width) for g in one] == [(g.rows.shape, g.width) for g in other]


def test_the_heaviest_steps_are_the_widest_and_the_fullest():
    lengths = np.array([60] + [10] * 20)
    assert [shape[:2] for shape in planned(lengths, lengths - 1, 1, 100).heaviest_shapes] == [(1, 60), (10, 10)]


@pytest.mark.parametrize(("ranks", "expected"), [(1, [(33, 11), (65, 1)]), (2, [(33, 7), (65, 1)])])
def test_stock_batches_get_one_number_of_lean_positions_for_each_width(ranks, expected):
    lengths, trained = np.array([10, 20, 40, 50, 30, 5, 99]), np.array([1, 2, 0, 0, 7, 4, 98])
    assert sorted(shape[1:3] for shape in planned(lengths, trained, 2, ranks=ranks).shapes) == expected
