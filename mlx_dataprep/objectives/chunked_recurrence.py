"""Trains gated-delta layers (Qwen3.5 and its kin) in chunks, where mlx-lm would unroll them token by token.

Every such family reaches mlx-lm's `gated_delta_ops` in training. `used` replaces that one function, and `compare`
first checks the replacement against it on this device. The arithmetic is in `gated_delta`.
"""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_dataprep.errors import first_line
from mlx_dataprep.objectives.gated_delta import CHUNK, in_chunks, with_kernel
from mlx_dataprep.objectives.modes import without_dropout

Form = Literal["kernel", "chunks"]
_MODULE = "mlx_lm.models.gated_delta"
_KERNEL_PIECE = 16  # tokens in the comparison: the plain way keeps several states for each, of all heads


class RecurrenceVerdict(NamedTuple):
    """With neither field, the model has no gated-delta layer."""

    form: Form | None = None
    reason: str | None = None  # why the layers stay token by token


class DeltaHeads(NamedTuple):
    """The shape of a gated-delta layer."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    gate_per_channel: bool


def used(form: Form | None) -> AbstractContextManager[None]:
    """Run gated-delta layers in this form. Generation, one token at a time or with a mask, is left to mlx-lm."""
    if form is None:
        return nullcontext()

    def recurrence(plain: Any, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None, mask: Any = None) -> Any:
        if mask is not None or q.shape[1] == 1:
            return plain(q, k, v, g, beta, state, mask)
        if state is None:
            state = mx.zeros((len(v), *v.shape[2:], k.shape[-1]))
        return (with_kernel if form == "kernel" else in_chunks)(q, k, v, g, beta, state)

    return replaced(recurrence)


def compare(model: Any) -> RecurrenceVerdict:
    """Choose the form that gives mlx-lm's results on this device. The model and the random state are left unchanged."""
    try:
        shapes = delta_heads(model)
    except Exception as error:  # a model's own code, or a later mlx-lm, may raise anything
        return RecurrenceVerdict(reason=f"it fails on this model ({first_line(error, 120)})")
    return _verdict(shapes) if shapes else RecurrenceVerdict()


def self_test() -> RecurrenceVerdict:
    """The verdict for layers of Qwen3.5-4B's shape. It needs no model."""
    return _verdict({DeltaHeads(16, 128, 32, 128, gate_per_channel=False)})


def delta_heads(model: Any) -> set[DeltaHeads]:
    """The shapes of the model's gated-delta layers. It is called, but nothing is computed."""
    shapes: set[DeltaHeads] = set()
    if not hasattr(sys.modules.get(_MODULE), "gated_delta_ops"):  # a model that uses it has imported it
        return shapes

    def record(plain: Any, q: Any, k: Any, v: Any, g: Any, beta: Any, state: Any = None, mask: Any = None) -> Any:
        shapes.add(DeltaHeads(k.shape[2], k.shape[3], v.shape[2], v.shape[3], g.ndim == 4))
        return plain(q, k, v, g, beta, state, mask)

    with without_dropout(model, training=True), replaced(record):
        model(mx.zeros((1, 2), mx.int32))
    return shapes


@contextmanager
def replaced(recurrence: Callable[..., Any]) -> Iterator[None]:
    """Send mlx-lm's calls of its recurrence to `recurrence`, with the function that it replaces as first argument."""
    module: Any = sys.modules[_MODULE]
    plain = module.gated_delta_ops
    module.gated_delta_ops = partial(recurrence, plain)
    try:
        yield
    finally:
        module.gated_delta_ops = plain


def _verdict(shapes: set[DeltaHeads]) -> RecurrenceVerdict:
    kernel = partial(with_kernel, size=_KERNEL_PIECE)
    if all(_has_kernel(heads) and not _mismatch(kernel, heads, 2 * _KERNEL_PIECE - 3) for heads in shapes):
        return RecurrenceVerdict("kernel")
    for heads in shapes:
        # Heads do not affect each other, so those of two key heads are enough.
        few = heads._replace(key_heads=2, value_heads=2 * heads.value_heads // heads.key_heads)
        if reason := _mismatch(in_chunks, few, CHUNK + 5):
            return RecurrenceVerdict(reason=reason)
    return RecurrenceVerdict("chunks")


def _has_kernel(heads: DeltaHeads) -> bool:
    """Whether MLX builds its backward kernel for this shape. Otherwise its operation also goes token by token."""
    if heads.gate_per_channel:
        return False
    graph = io.StringIO()
    try:
        mx.export_to_dot(graph, *_results(with_kernel, _sample(heads, 2)))
    except Exception:  # a later MLX may have changed the operation
        return False
    return "GatedDeltaUpdateVJP" in graph.getvalue()


def _mismatch(recurrence: Callable[..., Any], heads: DeltaHeads, length: int) -> str | None:
    """Why `recurrence` cannot stand in for mlx-lm's: compares the outputs, the last state and every gradient."""
    inputs = _sample(heads, length)
    try:
        from mlx_lm.models.gated_delta import gated_delta_ops

        pairs = list(zip(_results(recurrence, inputs), _results(gated_delta_ops, inputs), strict=True))
        same = [(mx.linalg.norm(ours - plain) <= 0.01 * mx.linalg.norm(plain)).item() for ours, plain in pairs]
    except Exception as error:
        return f"it fails on this device ({first_line(error, 120)})"
    if all(same):
        return None
    return f"its {'gradients' if all(same[:2]) else 'outputs'} differ from those of mlx-lm's recurrence"


def _sample(heads: DeltaHeads, length: int) -> list[Any]:
    """Inputs of one row, with the gates as logarithms. Their decay ranges from hardly any to total."""
    random = np.random.default_rng(0)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in random.normal(size=(2, 1, length, *heads[:2])))
    v = random.normal(size=(1, length, heads.value_heads, heads.value_size))
    log_gates = -np.exp(random.normal(-4, 2, v.shape[:3] + (heads.key_size,) * heads.gate_per_channel))
    log_gates[:, length // 2, 0] = -200
    state = random.normal(size=(1, heads.value_heads, heads.value_size, heads.key_size))
    return [mx.array(x, mx.float32) for x in (q, k, v, log_gates, random.uniform(size=v.shape[:3]), state)]


def _results(recurrence: Callable[..., Any], inputs: list[Any]) -> list[Any]:
    def run(q: Any, k: Any, v: Any, log_gates: Any, beta: Any, state: Any) -> Any:
        return recurrence(q, k, v, mx.exp(log_gates), beta, state)

    outputs, gradients = mx.vjp(run, inputs, [inputs[2], inputs[5]])
    return [*outputs, *gradients]
