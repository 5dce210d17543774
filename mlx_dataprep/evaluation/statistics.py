"""Intervals and tests over rows. All are seeded, and count each group of related rows as one observation."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Groups = NDArray[np.int64]  # for each row, a number that related rows share

LEVEL = 0.95
FEW_ROWS = 10  # resampling fewer says nothing
_DRAWS = 2000
_NORMAL_FROM = 5000  # with this many groups, resampling would only repeat the normal interval
_WIDEST = 3  # times Student's interval
_CELLS = 2**20  # random numbers in memory at one time


@dataclass(frozen=True)
class Interval:
    """A figure with its 95% interval. All three are None where nothing could be judged."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    rows: int = 0  # how many it rests on


def count_groups(groups: Groups) -> int:
    return len(np.unique(groups))


def mean_estimate(totals: Values, weights: Values, groups: Groups, level: float = LEVEL) -> Interval:
    """The weighted mean `sum(totals) / sum(weights)`. For a paired comparison, `totals` are the differences.

    The interval is the wider, on each side, of Student's and of the studentized bootstrap, which follows skewed data.
    Below `FEW_ROWS` groups it runs from the lowest group's mean to the highest.
    """
    used = weights > 0
    if not used.any() or not np.isfinite(totals[used]).all():
        return Interval()
    sums, sizes = _by_group(totals[used], groups[used]), _by_group(weights[used], groups[used])
    value, low, high = float(sums.sum() / sizes.sum()), float((sums / sizes).min()), float((sums / sizes).max())
    if len(sums) >= FEW_ROWS and (error := float(_standard_error(sums, sizes))):
        below, above = _critical_values(sums, sizes, level)
        low, high = max(low, value - below * error), min(high, value + above * error)
    return Interval(value, min(low, value), max(high, value), int(used.sum()))


def share_estimate(share: float, groups: Groups) -> Interval:
    """A share of the rows, with Wilson's interval."""
    sizes = _by_group(np.ones(len(groups)), groups)
    count, z = float(sizes.sum() ** 2 / (sizes**2).sum()), _z(LEVEL)
    centre = (share + z * z / (2 * count)) / (1 + z * z / count)
    half = z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2) / (1 + z * z / count)
    return Interval(share, min(max(centre - half, 0), share), max(min(centre + half, 1), share), len(groups))


def resampled_share(share_of: Callable[[Values], float], groups: Groups) -> Interval:
    """A figure from 0 to 1 that is no mean, given as a function of the rows' weights.

    Its bootstrap interval is widened to Wilson's, since a few rows that are all right resample to all right.
    """
    index = np.unique(groups, return_inverse=True)[1]
    count, plain = int(index.max()) + 1, share_estimate(share_of(np.ones(len(groups))), groups)
    drawn = [
        share_of(np.bincount(picks, minlength=count)[index].astype(float))
        for block in _picks(count, count)
        for picks in block
    ]
    low, high = np.quantile(drawn, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()
    return Interval(plain.value, min(low, plain.low or 0), max(high, plain.high or 0), plain.rows)


def is_clearly_positive(differences: Values, groups: Groups, level: float = LEVEL) -> bool:
    """Whether paired differences lean above zero by more than random signs would. NaN marks a row to skip."""
    known = ~np.isnan(differences)
    sums = _by_group(differences[known], groups[known])
    sums = sums[sums != 0]
    if sums.sum() <= 0:
        return False
    if len(sums) >= _NORMAL_FROM:
        return bool(sums.sum() > _z(level) * math.sqrt((sums**2).sum()))
    reached = sum(int(((2 * signs - 1) @ sums >= sums.sum() * (1 - 1e-9)).sum()) for signs in _picks(2, len(sums)))
    return (reached + 1) / (_DRAWS + 1) <= (1 - level) / 2


def agree_beyond_chance(references: Groups, answers: Groups, groups: Groups, level: float = LEVEL) -> bool:
    """Whether more labels match their reference than would if the same answers were given in a random order."""
    first = np.unique(groups, return_index=True)[1]
    references, answers, random = references[first], answers[first], np.random.default_rng(0)
    matches = (references == answers).sum()
    reached = sum(bool((references == random.permutation(answers)).sum() >= matches) for _ in range(_DRAWS))
    return (reached + 1) / (_DRAWS + 1) <= 1 - level


def rows_to_settle(estimate: Interval, distance: float) -> int:
    """About how many rows would, four times in five, tell the estimate from a value `distance` away."""
    half = ((estimate.high or 0) - (estimate.low or 0)) / 2
    rows = max(2 * estimate.rows * (half / max(distance, half / 100, 1e-12)) ** 2, 1.5 * estimate.rows, 2 * FEW_ROWS)
    return int(float(f"{rows:.2g}"))


def _z(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def _by_group(values: Values, groups: Groups) -> Values:
    return np.bincount(np.unique(groups, return_inverse=True)[1], values).astype(np.float64)


def _picks(choices: int, size: int) -> Iterator[NDArray[np.int64]]:
    """`_DRAWS` rows of `size` random numbers below `choices`, in blocks."""
    random, block = np.random.default_rng(0), max(_CELLS // size, 1)
    for done in range(0, _DRAWS, block):
        yield random.integers(choices, size=(min(block, _DRAWS - done), size))


def _standard_error(sums: Values, sizes: Values) -> Values:
    """That of a ratio of sums, along the last axis."""
    count, total = sums.shape[-1], sizes.sum(-1, keepdims=True)
    residuals = sums - sums.sum(-1, keepdims=True) / total * sizes
    return np.sqrt((residuals**2).sum(-1) * count / (count - 1)) / total[..., 0]


def _critical_values(sums: Values, sizes: Values, level: float) -> tuple[float, float]:
    """How many standard errors the interval reaches below the mean, and above it."""
    z, freedom = _z(level), len(sums) - 1
    student = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    if len(sums) >= _NORMAL_FROM:
        return student, student
    ratios = []
    for picks in _picks(len(sums), len(sums)):
        shift = sums[picks].sum(-1) / sizes[picks].sum(-1) - sums.sum() / sizes.sum()
        ratios.append(shift / np.maximum(_standard_error(sums[picks], sizes[picks]), 1e-30))
    drawn = np.concatenate(ratios)
    # A small sample often misses a long tail altogether, so the floor is raised: by half at 10 groups, by 6% at 30.
    least = max(student * (1 + 50 / len(sums) ** 2), float(np.quantile(np.abs(drawn), level)))
    lowest, highest = np.quantile(drawn, [(1 - level) / 2, (1 + level) / 2]).tolist()
    # Where all rows but one are nearly equal, a draw without that one has no spread, and its ratio no bound.
    return min(max(least, highest), _WIDEST * student), min(max(least, -lowest), _WIDEST * student)
