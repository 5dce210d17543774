"""Runs a batch through a model so that tokens which its sequences share are computed once.

The model is called up to three times, each call continuing from the last through the model's own cache:

1. the start that all rows share, as one row;
2. the rest of every row, or with a tail, of each row's first sequence;
3. the tail of each row's second sequence, which sees the first one up to where they fork.

It all happens inside the gradient. A position that was not run takes its result from its twin that was.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_dataprep.objectives.batch import Batch

# From tokens, each with the one that follows it, and keywords for the model, to a result for each position.
Run = Callable[[Any, dict[str, Any]], Any]


def run_batch(model: Any, batch: Batch, run: Run, *, trains_tail: bool = True) -> tuple[Any, Any]:
    """Return `run`'s results as one flat list, and for each flat position of `tokens[:, 1:]` its index in that list."""
    tokens, start, tail = batch.tokens, batch.start, batch.tail
    lines, inputs = tokens.shape[0], tokens.shape[1] - 1
    if not (start or tail):
        return run(tokens, {}).flatten(0, 1), mx.arange(lines * inputs)
    from mlx_dataprep.objectives import caches

    cache, results = caches.new_caches(model), []
    rows, columns = lines // 2 if tail else lines, mx.arange(inputs)
    if start:
        results.append(run(tokens[:1, : start + 1], {"cache": cache}))
        caches.spread(cache, rows)
    if not tail:
        caches.expect_last_call(cache)
    results.append(run(tokens[:rows, start:], {"cache": cache}))
    index = mx.where(columns < start, columns, columns + mx.arange(rows)[:, None] * (inputs - start))
    if tail:
        forks, before = batch.forks[:, None], start + rows * (inputs - start)
        caches.rewind(cache, batch.forks)
        caches.expect_last_call(cache)
        tails = mx.take_along_axis(tokens[rows:], mx.minimum(forks + mx.arange(tail + 1), inputs), axis=1)
        result = run(tails, {"cache": cache})
        results.append(result if trains_tail else mx.stop_gradient(result))
        own = before + mx.arange(rows)[:, None] * tail + mx.minimum(columns - forks, tail - 1)
        index = mx.concatenate([index, mx.where(columns < forks, index, own)])
    return mx.concatenate([result.flatten(0, 1) for result in results]), index.reshape(-1)
