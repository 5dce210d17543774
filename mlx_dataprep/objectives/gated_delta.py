"""Two ways to compute the gated delta rule that keep no state for each token. Both work in float32.

Each head has a state S. For each token, with decay g, rate β, key k, value v and query q:

    u = β (v - g S k)        S ← g S + u kᵀ        output = S q

Within a chunk, the updates u solve one triangular system, given the state at the chunk's start (arXiv 2412.06464). So
a chunk is a few matrix products, and only the states between chunks are kept for the backward pass. Every decay below
is a product of gates between two tokens, never a ratio of products, so strong decay cannot overflow.

Arguments and results are those of mlx-lm's `gated_delta_ops`: q and k are (rows, tokens, key heads, key size), v is
(rows, tokens, heads, value size), g has one gate for each head or for each key channel, and the state is
(rows, heads, value size, key size).
"""

from itertools import pairwise
from typing import Any

import mlx.core as mx

CHUNK = 64  # a power of two
_SMALLEST_GATE = 1e-12  # a gate can round to 0, which has no logarithm
_KERNEL_STATES = 2**26  # numbers that one call of the backward kernel may store
_SHORTEST_PIECE = 16
_MOST_PARTS = 8


def in_chunks(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, size: int = CHUNK) -> tuple[Any, Any]:
    """The recurrence in plain operations, `size` tokens at a time."""
    length, heads, dtype = v.shape[1], v.shape[2], q.dtype
    log_gates = mx.log(mx.maximum(g.astype(mx.float32), _SMALLEST_GATE))
    if g.ndim == 3:
        log_gates = log_gates[..., None]
    # Padding has a gate of 1 and a rate of 0, so it leaves the state as it is.
    q, k, v, log_gates, beta = (_chunked(x, q.shape[2], size) for x in (q, k, v, log_gates, beta[..., None]))

    key_scores, query_scores = _scores(k, q, log_gates)
    solver = _inverse(beta * key_scores) * _transposed(beta)
    since_start, until_end = _decays(log_gates, size)
    whole_chunk = _transposed(mx.exp(log_gates.sum(axis=-2, keepdims=True)))
    per_chunk = (q * since_start, k * since_start, k * until_end, v, solver, query_scores, whole_chunk)

    rows, _, value_size, key_size = state.shape
    state = _transposed(state.astype(mx.float32)).reshape(1, rows, k.shape[2], -1, key_size, value_size)
    outputs = []
    for queries, reads, writes, values, solve, scores, decay in zip(
        *(_pieces(x, 1, 0) for x in per_chunk), strict=True
    ):
        updates = solve @ (values - reads @ state)
        outputs.append(queries @ state + scores @ updates)
        state = decay * state + _transposed(writes) @ updates
    output = mx.concatenate(outputs).astype(dtype).transpose(1, 0, 4, 2, 3, 5).reshape(rows, -1, heads, value_size)
    return output[:, :length], _transposed(state.reshape(rows, heads, key_size, value_size))


def with_kernel(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any, size: int | None = None) -> tuple[Any, Any]:
    """The recurrence by MLX's own operation, `size` tokens at a time.

    Its backward kernel stores a state for each token that it is given, so it gets the row in pieces. It also rounds
    the gates to the queries' type, and in 16 bits a gate of 0.999 would be 1.
    """
    size = size or max(_KERNEL_STATES // state.size, _SHORTEST_PIECE)
    inputs = [x.astype(mx.float32) for x in (q, k, v, g, beta)]
    outputs = []
    for piece in zip(*(_pieces(x, size, 1) for x in inputs), strict=True):
        output, state = mx.fast.gated_delta_update(*piece, state)
        outputs.append(output.astype(q.dtype))
    return mx.concatenate(outputs, axis=1), state


def _pieces(array: Any, size: int, axis: int) -> list[Any]:
    """Cut an array into pieces of `size`, a few parts at a time.

    MLX splits into many parts by slicing, and the gradient of each slice is as large as the whole array.
    """
    length = array.shape[axis]
    if length <= size:
        return [array]
    part = size * -(-length // (size * _MOST_PARTS))
    parts = mx.split(array, list(range(part, length, part)), axis)
    return [piece for each in parts for piece in _pieces(each, size, axis)]


def _chunked(array: Any, key_heads: int, size: int) -> Any:
    """Rearrange to (chunk, row, key head, value head of that key head, token, channel), padded with zeros."""
    rows, length, _, channels = array.shape
    if spare := -length % size:
        array = mx.pad(array, [(0, 0), (0, spare), (0, 0), (0, 0)])
    grouped = array.reshape(rows, (length + spare) // size, size, key_heads, -1, channels)
    return grouped.transpose(1, 0, 3, 4, 2, 5).astype(mx.float32)


def _decays(log_gates: Any, size: int) -> tuple[Any, Any]:
    """For blocks of `size` tokens: the decay from a block's start through each token, and from there to its end."""
    blocks = mx.unflatten(log_gates, -2, (-1, size))
    since_start = mx.cumsum(blocks, axis=-2)
    until_end = mx.cumsum(blocks, axis=-2, reverse=True, inclusive=False)
    return mx.exp(since_start).reshape(log_gates.shape), mx.exp(until_end).reshape(log_gates.shape)


def _scores(k: Any, q: Any, log_gates: Any) -> tuple[Any, Any]:
    """Each key's product with the decayed keys before it, and each query's with those and its own."""
    size = k.shape[-2]
    earlier, diagonal = mx.tri(size, k=-1), mx.eye(size)
    if log_gates.shape[-1] == 1:
        decay = mx.exp(mx.cumsum(log_gates * earlier, axis=-2))
        return k @ _transposed(k) * earlier * decay, q @ _transposed(k) * (earlier + diagonal) * decay
    # A gate for each channel cannot be taken out of the sum. Each pair of tokens lies in neighbouring blocks of exactly
    # one size, and its decay is split at the border between them.
    key_scores, query_scores = 0, (q * k).sum(axis=-1, keepdims=True) * diagonal
    for block, pairs in _neighbouring_blocks(size):
        since_start, until_end = _decays(log_gates, block)
        decayed = _transposed(k * until_end)
        key_scores += (k * since_start) @ decayed * pairs
        query_scores += (q * since_start) @ decayed * pairs
    return key_scores, query_scores


def _inverse(lower: Any) -> Any:
    """The inverse of the identity plus a strictly lower triangular matrix.

    Diagonal blocks are inverted and joined in pairs. A power series would be shorter, but its terms explode when keys
    repeat. The last line changes no value: it gives the gradient, so that the steps before it need not be kept.
    """
    fixed = mx.stop_gradient(lower)
    (_, pairs), *larger = _neighbouring_blocks(lower.shape[-1])
    inverse = mx.eye(lower.shape[-1]) - fixed * pairs
    for _, pairs in larger:
        inverse = inverse - inverse @ (fixed * pairs) @ inverse
    return inverse - inverse @ (lower - fixed) @ inverse


def _neighbouring_blocks(size: int) -> list[tuple[int, Any]]:
    """For blocks of 1, 2, 4... tokens, a mask of the pairs from an odd-numbered block to the block before it."""
    positions, masks = mx.arange(size), []
    for block, double in pairwise(2**power for power in range(size.bit_length())):
        together = (positions // double)[:, None] == positions // double
        later = (positions // block)[:, None] > positions // block
        masks.append((block, (together & later).astype(mx.float32)))
    return masks


def _transposed(array: Any) -> Any:
    return array.swapaxes(-1, -2)
