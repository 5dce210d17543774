"""Runs a batch through a model so that tokens which its sequences share are computed once.

The model is called up to three times, each call continuing from the last through the model's own cache:

1. the start that all rows share, as one row;
2. the rest of every row, or with a tail, of each row's first sequence;
3. the tail of each row's second sequence, which sees the first one up to where they fork.

It all happens inside the gradient. `Batch.index` then gives a position that was not run the result of its twin.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_dataprep.objectives import caches
from mlx_dataprep.objectives.batch import Batch

# From tokens, each with the one that follows it, and keywords for the model, to a result for each position.
Run = Callable[[Any, dict[str, Any]], Any]


def run_batch(model: Any, batch: Batch, run: Run, *, trains_tail: bool = True) -> Any:
    """Return the results of all calls of `run` as one flat list."""
    tokens, start, tails = batch.tokens, batch.start, batch.tails
    if not start and tails is None:
        return run(tokens, {}).flatten(0, 1)
    cache, results = caches.new_caches(model), []
    rows = len(tokens if tails is None else tails)
    if start:
        results.append(run(tokens[:1, : start + 1], {"cache": cache}))
        caches.spread(cache, rows)
    results.append(run(tokens[:rows, start:], {"cache": cache}))
    if tails is not None:
        caches.rewind(cache, batch.forks)
        result = run(tails, {"cache": cache})
        results.append(result if trains_tail else mx.stop_gradient(result))
    return mx.concatenate([result.flatten(0, 1) for result in results])
