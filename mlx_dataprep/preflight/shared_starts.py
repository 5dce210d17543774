"""Finds the tokens that rows start with alike. Rows are read one at a time, so memory holds only numbers about them."""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from mlx_dataprep.objectives.sequences import common_length
from mlx_dataprep.preflight.token_batches import Counts

ReadIds = Callable[[int], NDArray[Any]]

LEAST_START = 32  # a shorter start is never run apart
WORTH_SHARING = 0.75  # nor one that leaves more than this share of a batch's positions
_SAMPLE = 256
_NEGLIGIBLE = 0.05  # of a sample's tokens
_FAMILY = 4  # the fewest rows whose start is a reason to keep them apart from others
_SORT_TOKENS = 2**22  # held at one time while sorting


class SharedStarts(NamedTuple):
    """The number of tokens that each row starts with like another."""

    with_previous: Counts  # so consecutive rows share the least of these
    with_typical: Counts  # like one typical row, so any rows share at least the least of these


class Family(NamedTuple):
    """Consecutive rows with one start."""

    first: int
    end: int
    common: int


def sample_of(count: int) -> list[int]:
    """Some of so many rows, in order, and the same ones every time."""
    if count <= _SAMPLE:
        return list(range(count))
    return sorted(set(np.random.RandomState(0).randint(count, size=_SAMPLE).tolist()))


def shared_starts(read: ReadIds, count: int) -> SharedStarts | None:
    """Compare each row with two others. None if a sample shows that there is nothing to gain."""
    if count < 2:
        return None
    sample = {row: read(row) for row in sample_of(count)}
    # In sorted order, a start that most rows have covers the middle.
    typical = sorted(sample.values(), key=_sortable)[len(sample) // 2]
    others = {row: ids for row, ids in sample.items() if ids is not typical}
    found = [max(common_length(ids, typical), row and common_length(ids, read(row - 1))) for row, ids in others.items()]
    if sum(length for length in found if length > LEAST_START) <= _NEGLIGIBLE * sum(map(len, others.values())):
        return None
    starts, previous = np.zeros((2, count), np.int32), typical[:0]
    for row in range(count):
        ids = read(row)
        starts[:, row], previous = (common_length(ids, previous), common_length(ids, typical)), ids
    return SharedStarts(*starts)


def families(with_previous: Counts, lengths: Counts) -> Iterator[Family]:
    """Cut the rows into runs, each with a start of its own. A run is cut again only where its parts share far more."""
    best, pending = _longest_in_a_family(with_previous), [(0, len(lengths))] if len(lengths) else []
    while pending:
        first, end = pending.pop()
        inner = with_previous[first + 1 : end]
        common = int(inner.min()) if len(inner) else 0
        own = np.maximum(lengths[first:end].astype(np.int64) - common, 0)
        gains = best[first:end].astype(np.int64) - common
        if len(inner) and np.minimum(gains, own)[gains > LEAST_START].sum() > (1 - WORTH_SHARING) * own.sum():
            cuts = first + 1 + np.flatnonzero(inner == common)
            pending += reversed(list(pairwise([first, *cuts.tolist(), end])))
        else:
            yield Family(first, end, common)


def family_numbers(read: ReadIds, lengths: Counts) -> Counts:
    """A number for each row, equal for those that `--order prefix` puts together, and 0 if it shares little."""
    order = _sorted_rows(read, len(lengths))
    with_previous = np.zeros(len(order), np.int32)
    for place, (previous, ids) in enumerate(pairwise(map(read, order.tolist())), 1):
        with_previous[place] = common_length(previous, ids)
    numbers = np.zeros(len(order), np.int64)
    for number, (first, end, common) in enumerate(families(with_previous, lengths[order]), 1):
        numbers[order[first:end]] = number if common > LEAST_START else 0
    return numbers


def _longest_in_a_family(with_previous: Counts) -> Counts:
    """For each row, the longest start that it shares with a few of its neighbours."""
    if len(with_previous) < _FAMILY:
        return np.zeros_like(with_previous)
    shared = sliding_window_view(with_previous[1:], _FAMILY - 1).min(axis=1)
    longest: Counts = sliding_window_view(np.pad(shared, _FAMILY - 1), _FAMILY).max(axis=1)
    return longest


def _sorted_rows(read: ReadIds, count: int) -> Counts:
    """The rows in the order of their ids. Many rows are sorted by a few tokens first, and then each tie again."""
    order, pending = np.arange(count), [(0, count)] if count else []
    while pending:
        first, end = pending.pop()
        rows, model = order[first:end].tolist(), read(int(order[first]))
        skipped = min(common_length(model, read(row)) for row in rows)
        size = max(_SORT_TOKENS // len(rows), 2)
        keyed = sorted((_sortable(read(row)[skipped : skipped + size]), row) for row in rows)
        order[first:end] = [row for _, row in keyed]
        for key, tied in groupby(key for key, _ in keyed):
            ties = sum(1 for _ in tied)
            if ties > 1 and len(key) == 4 * size:
                pending.append((first, first + ties))
            first += ties
    return order


def _sortable(ids: NDArray[Any]) -> bytes:
    return ids.astype(">u4").tobytes()
