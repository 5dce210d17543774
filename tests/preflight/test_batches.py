from types import SimpleNamespace

import numpy as np
import pytest
from mlx_lm.tuner.datasets import CacheDataset
from mlx_lm.tuner.trainer import iterate_batches

from mlx_dataprep.preflight.batches import arrange, plan_batches


class Rows(list):
    def process(self, row):
        return [row["number"]] * row["length"], 0


def real_batches(lengths, keys, batch_size, limit, rank, ranks):
    """Each row's tokens are its number, from 1, so that a batch tells which rows it holds."""
    rows = Rows(
        {"number": number, "length": int(length)} | dict.fromkeys(range(extra))
        for number, (length, extra) in enumerate(zip(lengths, keys, strict=True), 1)
    )
    group = SimpleNamespace(rank=lambda: rank, size=lambda: ranks)
    return [np.array(batch) for batch, _ in iterate_batches(CacheDataset(rows), batch_size, limit, comm_group=group)]


@pytest.mark.parametrize(("batch_size", "ranks"), [(1, 1), (4, 1), (7, 1), (4, 2), (6, 3)])
@pytest.mark.parametrize("limit", [2, 64, 100, 2048])
@pytest.mark.parity
def test_the_plan_equals_the_trainers_batches(batch_size, ranks, limit):
    random = np.random.default_rng(limit)
    lengths, keys = np.append(random.integers(1, 200, 50), [32, 33, 64]), random.integers(1, 4, 53)
    plan = plan_batches(lengths, keys, batch_size, limit, ranks)
    by_rank = [real_batches(lengths, keys, batch_size, limit, rank, ranks) for rank in range(ranks)]
    for rank, batches in enumerate(by_rank):
        assert sorted(batch.shape for batch in batches) == sorted(map(tuple, plan.layout.shapes[:, rank, :2]))
    batches = [batch for own in by_rank for batch in own]
    assert plan.padded_tokens == sum(batch.size for batch in batches)
    assert plan.real_tokens == sum(np.count_nonzero(batch) for batch in batches)
    assert plan.distinct_widths == len({batch.shape[1] for batch in batches})
    assert set(plan.left_over) == set(range(53)) - {number - 1 for batch in batches for number in batch[:, 0]}


def test_a_short_run_is_only_certain_to_meet_the_narrow_batches():
    plan = plan_batches(np.array([90, 10, 40]), np.ones(3, int), 1, 2048)
    assert [plan.inputs_reached(draws) for draws in (0, 1, 2, 3, 9, -1)] == [0, 32, 64, 96, 96, 96]


@pytest.mark.parametrize("order", ["file", "length", "shuffle", "prefix"])
@pytest.mark.parametrize("count", [0, 1, 3, 4, 5, 43])
def test_every_order_keeps_every_row(order, count):
    random = np.random.default_rng(0)
    lengths, keys = random.integers(1, 99, count), random.integers(1, 3, count)
    rows = arrange(lengths, keys, order, 4, 0).tolist()
    assert (rows if order == "file" else sorted(rows)) == list(range(count))
    assert rows == arrange(lengths, keys, order, 4, 0).tolist()


@pytest.mark.parametrize("order", ["length", "shuffle"])
@pytest.mark.parametrize("kinds", [1, 3])
def test_left_over_rows_follow_the_seed_and_are_not_the_longest(order, kinds):
    lengths, keys = np.arange(43) + 1, np.arange(43) % kinds
    chosen = set()
    for seed in range(30):
        rows = arrange(lengths, keys, order, 4, seed)
        chosen.add(frozenset(rows[plan_batches(lengths[rows], keys[rows], 4, 2048).left_over]))
        assert order == "shuffle" or (np.diff(lengths[rows[:-3]]) > 0).all()
    assert len(chosen) > 20
    assert not {40, 41, 42} & set().union(*chosen)
