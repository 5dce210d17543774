"""Placeholders for kernels that cannot be traced as they run, and the rules by which Metal fuses.

A placeholder is a few differentiable operations on arrays of a marked rank, one rank for each kind of kernel. Its
gradient has that rank too. After the export, `collapse` replaces each by a forward and a backward operation.
The rules are those of mlx 0.32.5 on a GPU without neural accelerators.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import mlx.nn as nn

from mlx_dataprep.preflight.memory.graph import MARKED_RANK, Array, ArrayShape, Graph, Operation

KINDS = ("Attention", "CrossEntropy", "Norm", "RoPE", "DeltaKernel", "DeltaLoop")
FIRST_FREE_RANK = MARKED_RANK + len(KINDS)
_FUSED_HEAD_DIMS = {(size, size) for size in (64, 72, 80, 96, 128, 192, 256)} | {(96, 64)}  # of queries and values
_UNFUSED_IN_INFERENCE = (192, 256)
_VECTOR_KERNEL_LENGTH = 8  # queries this short go to a kernel that has no backward pass
_BACKWARD_TILE = 1024  # queries and keys in one tile of scores


@dataclass
class Kernel:
    """One call. `backward` has no outputs if no gradient flows through it."""

    forward: Operation
    backward: Operation


def placeholder(kind: str, inputs: list[Any], shape: ArrayShape, dtype: Any) -> Any:
    """An array of `shape` that depends on `inputs`, and that `collapse` will recognise."""
    rank = MARKED_RANK + KINDS.index(kind)
    # Each input gets its own divisor, or the export would merge gradients of equal shape.
    sums = [
        mx.expand_dims(array, tuple(range(rank - array.ndim))).sum(keepdims=True).astype(mx.float32) / number
        for number, array in enumerate(inputs, 2)
    ]
    # The gradient of exp reads its output. That links the backward half to the forward half.
    value = mx.exp(sum(sums[1:], sums[0])).astype(dtype)
    added = rank - len(shape)
    return mx.broadcast_to(value, (1,) * added + tuple(shape)).squeeze(tuple(range(added)))


def collapse(graph: Graph) -> list[Kernel]:
    """Replace every placeholder by the operations of its kernel. Both read the inputs; callers refine that."""
    sources: dict[Array, list[Array]] = {}  # the ordinary arrays from which a marked one is computed
    makers: dict[Array, Operation] = {}  # the kernel operation that a marked array is the result of
    kernels: dict[Operation, Kernel] = {}
    for operation in graph.operations:
        marked = [array for array in operation.inputs if array in sources]
        output = operation.outputs[0]
        is_marked = MARKED_RANK <= len(output.shape) < FIRST_FREE_RANK
        if not marked:
            if is_marked and operation.name == "ExpandDims":
                sources[output] = operation.inputs[:1]
            continue
        maker = next((makers[array] for array in marked if array in makers), None)
        sources[output] = [source for array in marked if array not in makers for source in sources[array]]
        if operation.name == "Exp":
            kind = KINDS[len(output.shape) - MARKED_RANK]
            maker = Operation(kind, sources[output])
            kernels[maker] = Kernel(maker, Operation(f"{kind}VJP", list(maker.inputs)))
        elif operation.name == "Multiply" and maker:
            maker = kernels[maker].backward
            maker.inputs += sources[output]  # the gradient of the output
        if maker and is_marked:
            makers[output] = maker
        elif maker:
            del sources[output]
            output.source = maker
            maker.outputs.append(output)
    for kernel in kernels.values():
        if refine := _REFINEMENTS.get(kernel.forward.name):
            refine(kernel)
    return list(kernels.values())


@contextmanager
def metal_kernels(trains: bool) -> Iterator[None]:
    """Trace placeholders wherever a Mac's GPU runs one fused kernel and the CPU runs many operations."""
    attention = partial(_attention, mx.fast.scaled_dot_product_attention, trains)
    with ExitStack() as stack:
        for module, name, replacement in (
            (mx.fast, "scaled_dot_product_attention", attention),
            (mx.fast, "rms_norm", _rms_norm),
            (mx.fast, "layer_norm", _layer_norm),
            (mx.fast, "rope", _rope),
            (nn.losses, "cross_entropy", _cross_entropy),
        ):
            stack.enter_context(patch.object(module, name, replacement))
        yield


def _attention(unfused: Any, trains: bool, q: Any, k: Any, v: Any, **options: Any) -> Any:
    fused = (q.shape[-1], v.shape[-1]) in _FUSED_HEAD_DIMS and q.shape[2] > _VECTOR_KERNEL_LENGTH
    if trains:
        # Whether the backward kernel takes more keys than queries, as after a shared start, is not known.
        fused = fused and q.shape[2] == k.shape[2]
        # The backward kernel takes the causal mask only. mlx-lm passes a sliding window as an array.
        extras = (options.get("mask"), options.get("sinks"))
        fused = fused and options.get("window_size", -1) < 0 and not any(isinstance(x, mx.array) for x in extras)
    elif q.shape[-1] in _UNFUSED_IN_INFERENCE:
        fused = False
    if not fused:
        return unfused(q, k, v, **options)
    dtype = mx.result_type(q, k, v)
    return placeholder("Attention", [x.astype(dtype) for x in (q, k, v)], (*q.shape[:3], v.shape[-1]), dtype)


def _rms_norm(x: Any, weight: Any, eps: float, **_: Any) -> Any:
    return _layer_norm(x, weight, None, eps)


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float, **_: Any) -> Any:
    parameters = [array for array in (weight, bias) if array is not None]
    dtype = mx.result_type(x, *parameters)
    return placeholder("Norm", [x.astype(dtype), *parameters], x.shape, dtype)


def _rope(a: Any, *_: Any, **__: Any) -> Any:
    return placeholder("RoPE", [a], a.shape, a.dtype)


def _cross_entropy(logits: Any, targets: Any) -> Any:
    return placeholder("CrossEntropy", [logits], targets.shape, mx.float32).astype(logits.dtype)


def _refine_attention(kernel: Kernel) -> None:
    """The backward pass reads the output and its log-sum-exp, and recomputes the scores a tile at a time."""
    forward, backward = kernel.forward, kernel.backward
    q, k, v = forward.inputs
    batch, heads, length, query_dim = q.shape
    keys, value_dim = v.shape[2:]
    forward.flops = batch * heads * length * (2 * keys - length) * (query_dim + value_dim)  # causal
    if not forward.outputs:  # a checkpointed layer's second run may need the kernel for its gradient alone
        forward.outputs.append(Array((batch, heads, length, value_dim), q.item_size, "activations", forward))
    output = forward.outputs[0]
    output.dense, output.transposed = False, True
    if backward.outputs:
        backward.inputs += [output, forward.add_output(4 * batch * heads * length, "attention")]
        backward.flops = forward.flops * 5 // 2
        tile_queries, tile_keys = min(length, _BACKWARD_TILE), min(keys, _BACKWARD_TILE)
        tiles = 3 * tile_queries * tile_keys + tile_queries * query_dim + tile_keys * (query_dim + value_dim)
        accumulators = 4 * (q.size + k.size + v.size)
        contiguous_copies = v.nbytes + 2 * output.nbytes  # of the values, the output and its gradient
        backward.add_output(batch * heads * tiles * q.item_size + accumulators + contiguous_copies, "attention")


def _refine_cross_entropy(kernel: Kernel) -> None:
    kernel.backward.inputs += kernel.forward.outputs


def _refine_rope(kernel: Kernel) -> None:
    """The backward pass only rotates the gradient."""
    del kernel.backward.inputs[0]


_REFINEMENTS = {"Attention": _refine_attention, "CrossEntropy": _refine_cross_entropy, "RoPE": _refine_rope}
