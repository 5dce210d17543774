"""The batches in which every row is scored once, without a gradient: for the reference model, and for `eval`."""

from mlx_dataprep.preflight.layout import Batching
from mlx_dataprep.preflight.row_sizes import RowSizes

_LEAN_TOKENS = 2048  # in a batch that needs neither a gradient nor full logits


def scoring_batching(sizes: RowSizes, batching: Batching) -> Batching:
    longest = (2 if sizes.sides else 1) * min(int(sizes.lengths.max(initial=2)), batching.limit)
    return batching._replace(batch_tokens=max(longest, _LEAN_TOKENS) if batching.steps.lean else longest, by_start=True)
