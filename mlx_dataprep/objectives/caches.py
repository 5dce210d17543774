"""Caches through which gradients flow, for a model's own `cache` argument.

mlx-lm's attention caches write into buffers and drop what leaves a sliding window. These keep keys and values as plain
arrays of the graph, and leave windows to the mask, as a call without a cache does.
"""

from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import cache as stock
from mlx_lm.models.base import create_causal_mask


class NoSharing(Exception):
    """The model cannot continue from a cache in the way that is asked."""


class AttentionCache:
    """One attention layer's keys and values. Those of a single row serve every row of the next call."""

    def __init__(self) -> None:
        self.parts: list[tuple[Any, Any]] = []  # of each call; joined, they would hold a shared start for every row
        self.offset: Any = 0  # where the next call's tokens start: a number, or one for each row, which sees no more

    def update_and_fetch(self, keys: Any, values: Any) -> tuple[Any, Any]:
        self.parts = [*self.parts, (keys, values)]
        self.offset = self.offset + keys.shape[-2]
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[Any, Any]:
        return self.keys, _joined([values for _, values in self.parts])

    @property
    def keys(self) -> Any:
        return _joined([keys for keys, _ in self.parts]) if self.parts else None

    def make_mask(self, count: int, return_array: bool = False, window_size: int | None = None) -> Any:
        if isinstance(self.offset, int):
            if return_array or (window_size and self.offset + count > window_size):
                return create_causal_mask(count, self.offset, window_size)
            return "causal"  # Metal has a fused kernel for this one
        offsets, held = self.offset[:, None, None, None], mx.arange(sum(keys.shape[-2] for keys, _ in self.parts))
        own = offsets + mx.arange(count)
        unseen = mx.iinfo(mx.int32).max // 2  # a position after every query
        queries, keys = own.swapaxes(-1, -2), mx.concatenate([mx.where(held < offsets, held, unseen), own], axis=-1)
        return (keys <= queries) & (queries < keys + window_size) if window_size else keys <= queries


def new_caches(model: Any) -> list[Any]:
    """An empty cache for each one that the model generates with."""

    def like(cache: Any) -> Any:
        if type(cache) in (stock.KVCache, stock.RotatingKVCache, stock.ConcatenateKVCache):
            return AttentionCache()
        if type(cache) is stock.CacheList:
            return stock.CacheList(*map(like, cache.caches))
        if type(cache) is stock.ArraysCache:  # a recurrent layer's state, which is made of plain arrays already
            return cache
        raise NoSharing(f"the model has a cache of its own kind ({type(cache).__name__})")

    return [like(cache) for cache in stock.make_prompt_cache(model)]


def caches_in(tree: Any) -> list[Any]:
    """The single caches among a tree's leaves."""
    found = []
    for _, leaf in tree_flatten(tree):
        if isinstance(leaf, stock.CacheList):
            found += caches_in(leaf.caches)
        elif isinstance(leaf, AttentionCache | stock.ArraysCache):
            found.append(leaf)
    return found


def spread(caches: list[Any], rows: int) -> None:
    """Let so many rows continue from the one that has run."""
    for cache in caches_in(caches):
        if not isinstance(cache, AttentionCache):
            cache.cache = [None if state is None else mx.repeat(state, rows, axis=0) for state in cache.cache]


def rewind(caches: list[Any], offsets: Any) -> None:
    """Let each row continue from an earlier position."""
    for cache in caches_in(caches):
        if not isinstance(cache, AttentionCache):
            raise NoSharing("a recurrent layer cannot go back to the end of the prompt")
        cache.offset = offsets


def _joined(parts: list[Any]) -> Any:
    return mx.concatenate([mx.broadcast_to(part, (len(parts[-1]), *part.shape[1:])) for part in parts], axis=-2)
