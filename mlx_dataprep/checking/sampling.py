"""Seeded samples of the training rows, for a source's weight and for --max-rows."""

import numpy as np

from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.errors import UsageError

_MOST_LINES = 10**8


def scrambled(values: Rows, seed: int) -> Rows:
    """Scramble hashes with the seed. This is SplitMix64's finaliser, written out so that no upgrade changes it."""
    values = values + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)


def weighted(table: RowTable, rows: Rows, seed: int) -> Rows:
    """Apply the sources' weights: 2.5 repeats a source's rows twice, and adds a sample of half of them."""
    if all(each.spec.weight == 1 for each in table.inputs):
        return rows
    ranks, chosen = scrambled(table.index.column("high"), seed), [rows[:0]]
    for number, each in enumerate(table.inputs):
        own = rows[table["input"][rows] == number]
        if len(own):
            count = max(round(len(own) * each.spec.weight), 1)
            if count > _MOST_LINES:
                raise UsageError(f"The weight of {each.spec.path} asks for {count:,} rows. Lower it.")
            passes, rest = divmod(count, len(own))
            chosen += np.tile(own, passes), np.sort(own[np.argsort(ranks[own], kind="stable")[:rest]])
    return np.concatenate(chosen)


def sampled(table: RowTable, rows: Rows, count: int, seed: int, strata: Rows | None) -> Rows:
    """At most `count` of `rows`, in their order. The choice depends on their content and the seed."""
    if len(rows) <= count:
        return rows
    # Each repeat of a weighted row is drawn on its own. The weights draw by the other half of the hash.
    order = np.argsort(rows, kind="stable")
    repeat = np.empty(len(rows), np.uint64)
    repeat[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    ranked = np.argsort(scrambled(table.index.column("low")[rows] + repeat, seed), kind="stable")
    own = np.zeros(len(rows), int) if strata is None else strata[rows][ranked]
    sizes = np.bincount(own)
    chosen = [ranked[own == stratum][:share] for stratum, share in enumerate(shares(sizes, count, sizes))]
    return rows[np.sort(np.concatenate(chosen))]


def shares(sizes: Rows, count: int, most: Rows) -> Rows:
    """Share `count` rows among strata in proportion to `sizes`, with at most `most` for each.

    Each gets one row if the count allows. Stratum 0 holds the rows without a label, and has no such claim.
    """
    exact = sizes * count / max(sizes.sum(), 1)
    least = (most > 0) & (np.arange(len(sizes)) > 0)
    least &= least.sum() <= count
    given = np.clip(exact.astype(int), least, most)
    while given.sum() > count:
        given[np.where(given > least, given - exact, -np.inf).argmax()] -= 1
    while given.sum() < min(count, most.sum()):
        given[np.where(given < most, exact - given, -np.inf).argmax()] += 1
    return given
