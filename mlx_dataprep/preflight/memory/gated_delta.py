"""Models the two forms of the gated-delta recurrence (Qwen3.5 and its kin) that cannot be traced. Chunks can.

MLX's kernel exists only on a Mac. Its backward pass stores a state for each token of the piece that it is given.

Without an exact mask, mlx-lm goes token by token, and that graph has millions of operations. It costs memory in two
ways. Each token's states are kept for the backward pass. And the gradient of each token's slice of the queries, keys
and values is an array as long as the whole row. MLX computes most of those before it adds any up, so they grow with the
square of the length. These counts were fitted to real steps on the CPU; `scripts/bench_memory.py --shapes recurrent`
checks them.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from mlx_dataprep.objectives import chunked_recurrence
from mlx_dataprep.objectives.chunked_recurrence import DeltaHeads
from mlx_dataprep.preflight.memory.kernels import Kernel, placeholder
from mlx_dataprep.preflight.memory.specs import Step

# The key and value heads, all of size 128, for which mlx 0.32.5 has a kernel.
_KERNEL_HEADS = ((16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32))
_KERNEL_SHAPES = {DeltaHeads(keys, 128, values, 128, gate_per_channel=False) for keys, values in _KERNEL_HEADS}
_STATE_PASSES = 8  # arithmetic for each number of a token's state, in the kernel's forward pass

# Token by token, in states per token.
_KEPT_STATES = 2  # from the forward pass until the backward pass
_BACKWARD_STATES = 4  # during the backward pass, the kept ones included
# The share of the slices' gradients that are alive at once, without and with checkpointing.
_LIVE_GRADIENTS = {False: 0.83, True: 0.58}
_FORWARD_OPERATIONS, _BACKWARD_OPERATIONS = 28, 46  # for each token


@contextmanager
def recurrence_of(step: Step, heads: set[DeltaHeads]) -> Iterator[None]:
    """Trace layers with these heads in the form that the step runs."""
    if not heads:
        yield
    elif not step.in_chunks or (step.metal and not step.trains):  # in inference, mlx-lm has a Metal kernel of its own
        with loop_placeholders():
            yield
    else:
        form: chunked_recurrence.Form = "kernel" if step.metal and heads <= _KERNEL_SHAPES else "chunks"
        with chunked_recurrence.used(form), patch.object(mx.fast, "gated_delta_update", _kernel):
            yield


def loop_placeholders() -> AbstractContextManager[None]:
    def loop(_plain: Any, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None, mask: Any = None) -> Any:
        return placeholder("DeltaLoop", [q, k, v, g, beta], v.shape, q.dtype), state

    return chunked_recurrence.replaced(loop)


def _kernel(q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any) -> Any:
    """A placeholder has one output, so the state follows the tokens in it."""
    rows, length, heads, value_size = v.shape
    both = placeholder(
        "DeltaKernel", [q, k, v, g, beta, state], (rows, length + k.shape[3], heads, value_size), q.dtype
    )
    output, state = mx.split(both, [length], axis=1)
    return output, state.transpose(0, 2, 3, 1)


def add_recurrence_costs(kernels: list[Kernel], step: Step) -> bool:
    """Give the placeholders what they stand for. Returns whether any of them goes token by token."""
    loops = False
    for kernel in kernels:
        if kernel.forward.name in ("DeltaKernel", "DeltaLoop"):
            _, k, v, *_ = kernel.forward.inputs
            states = v.size * k.shape[3]  # one for each token
            kernel.forward.flops, kernel.backward.flops = _STATE_PASSES * states, 3 * _STATE_PASSES * states
            if kernel.forward.name == "DeltaKernel":
                if kernel.backward.outputs:
                    kernel.backward.add_output(4 * states + v.nbytes, "activations")
            elif step.trains or not step.metal:
                _add_loop(kernel, 4 * states, step.checkpoint)
                loops = True
    return loops


def _add_loop(kernel: Kernel, states: int, checkpoint: bool) -> None:
    forward, backward = kernel.forward, kernel.backward
    q, k, v, g, beta = forward.inputs
    length, key_heads = q.shape[1:3]
    if backward.outputs:
        sliced = (q.nbytes + k.nbytes) * (v.shape[2] // key_heads) + v.nbytes + g.nbytes + beta.nbytes
        gradients = int(_LIVE_GRADIENTS[checkpoint] * length * sliced)
        peak = max(_BACKWARD_STATES * states, states + gradients)
        backward.inputs.append(forward.add_output(_KEPT_STATES * states, "attention"))
        backward.add_output(peak - _KEPT_STATES * states, "attention")
    else:
        forward.add_output(states, "attention")
    forward.stands_for, backward.stands_for = _FORWARD_OPERATIONS * length, _BACKWARD_OPERATIONS * length
