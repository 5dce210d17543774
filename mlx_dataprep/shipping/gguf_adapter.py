"""Finds each of a model's matrices in its GGUF file, and writes the adapter for that file.

llama.cpp's converter reorders the rows or columns of some matrices, and joins others. Which ones depends on the
architecture and on the converter's release. So the orders that it is known to use are tried against the file's own
values. If none fits, the file holds another model.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_dataprep.progress import Progress
from mlx_dataprep.shipping.adapter import Adapter
from mlx_dataprep.shipping.checkpoint import Checkpoint, Weight
from mlx_dataprep.shipping.gguf_file import GgufFile, gguf
from mlx_dataprep.shipping.original import excess_error, sample_rows

_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_ROUNDING = 5  # with n bits for each value, every quantization's relative error is below this times 2 ** -n


class Placement(NamedTuple):
    """Where a matrix is in the file: row `start + i` of `tensor` is its row `rows[i]`, and likewise for columns."""

    tensor: str
    start: int
    rows: Any
    columns: Any


class ForeignTensor(Exception):
    """The file is another model's. The message says how that shows."""


def place_matrices(trained: Checkpoint, base: GgufFile, progress: Progress) -> dict[str, Placement]:
    """Place each matrix that the file has a name for, and compare the norms as well."""
    weights = trained.weights()
    names = {name: found for name in weights if (found := base.tensor_name(name))}
    heights = {names[name]: weights[name].shape[0] for name in names}
    progress.count(f"Comparing {base.name} with the trained model", len(names), "tensor")
    placements = {}
    for name, own in names.items():
        weight = weights.pop(name)
        tensor, start = _locate(own, base, heights)
        if tensor is None:
            if own != "output.weight" and len(weight.shape) == 2:  # llama.cpp ties a missing head
                raise ForeignTensor(f"it has no {own}")
        elif len(weight.shape) == 2:
            placements[name] = _place(weight, own, tensor, start, base)
        elif own.endswith("norm.weight") and len(weight.shape) == 1:
            _compare_norm(weight, tensor, base)
        mx.clear_cache()
        progress.advance(1)
    if not placements:
        raise ForeignTensor(f"its architecture is {base.architecture}")
    return placements


def _locate(name: str, base: GgufFile, heights: dict[str, int]) -> tuple[str | None, int]:
    """The tensor that holds the matrix `name`, and its first row there."""
    if name in base.tensors:
        return name, 0
    block, _, part = name.removesuffix(".weight").rpartition(".")
    for joined, parts in _JOINED.items():
        if part in parts and (tensor := f"{block}.{joined}.weight") in base.tensors:
            return tensor, sum(heights.get(f"{block}.{each}.weight", 0) for each in parts[: parts.index(part)])
    return None, 0


def _place(weight: Weight, name: str, tensor: str, start: int, base: GgufFile) -> Placement:
    stored, (height, width) = base.shape(tensor), weight.shape
    if name in ("token_embd.weight", "output.weight"):  # the converter may cut a vocabulary's padding
        height = min(height, stored[0])
    if stored[1:] != (width,) or stored[0] < start + height:
        raise ForeignTensor(f"its {tensor} has another shape")
    sample = sample_rows(height)
    found, rounding = base.values(tensor, start + sample), _ROUNDING * 2 ** -base.bits(tensor)

    def error(order: tuple[Any, Any]) -> float:
        rows, columns = order
        return excess_error(weight, weight.values(rows[sample]), mx.array(found[:, np.argsort(columns)]), rounding)

    best = min(_orders(name.split(".")[-2], height, width, base), key=error)
    if not error(best) <= 1:
        raise ForeignTensor(f"its {tensor} differs by more than rounding")
    return Placement(tensor, start, *best)


def _orders(part: str, height: int, width: int, base: GgufFile) -> Iterator[tuple[Any, Any]]:
    """The orders of rows and columns in which the converter may have stored this kind of matrix."""
    rows, columns = np.arange(height), np.arange(width)
    yield rows, columns
    if part in ("attn_q", "attn_k"):
        # For rotary positions, the two halves of each head are interleaved.
        count = base.setting("attention.head_count_kv") if part == "attn_k" else None
        for heads in np.unique(count or base.setting("attention.head_count") or 0):
            if heads and height % (2 * heads) == 0:
                yield rows.reshape(heads, 2, -1).swapaxes(1, 2).ravel(), columns
    keys, values, size = (base.setting(f"ssm.{key}") for key in ("group_count", "time_step_rank", "inner_size"))
    if keys and values and size:
        # Gated-delta layers group their value heads by key head, and llama.cpp has the key heads take turns.
        def tiled(indexes: Any) -> Any:
            return indexes.reshape(keys, values // keys, -1).swapaxes(0, 1).ravel()

        if part == "attn_qkv" and height > size:
            yield np.concatenate([rows[:-size], tiled(rows[-size:])]), columns
        elif part in ("attn_gate", "ssm_alpha", "ssm_beta") and height in (size, values):
            yield tiled(rows), columns
        elif part == "ssm_out" and width == size:
            yield rows, tiled(columns)


def _compare_norm(weight: Weight, tensor: str, base: GgufFile) -> None:
    """Norms are never quantized, so they tell a model from its fine-tunes."""
    # A model's own kind of norm may add 1 to its weight as it runs. The converter then adds that beforehand.
    shifts = (0,) if weight.layer in (nn.RMSNorm, nn.LayerNorm) else (0, 1)
    own, found = mx.sort(weight.values()), mx.sort(mx.array(base.values(tensor)))
    if own.shape != found.shape or not any(excess_error(weight, own + shift, found) <= 1 for shift in shifts):
        raise ForeignTensor(f"its {tensor} differs by more than rounding")


def write_adapter(path: Path, adapter: Adapter, placements: dict[str, Placement], base: GgufFile) -> None:
    writer = gguf.GGUFWriter(path, base.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", adapter.scale * adapter.rank)
    by_tensor = defaultdict(list)
    for name, factors in adapter.factors.items():
        tensor, start, rows, columns = placements[name]
        b = np.zeros((base.shape(tensor)[0], adapter.rank), np.float32)
        b[start : start + len(rows)] = np.array(factors.b)[rows]
        by_tensor[tensor].append((np.array(factors.a)[:, columns], b))
    for tensor, parts in by_tensor.items():
        # The factors of joined matrices stand side by side. That raises the rank, by which llama.cpp divides.
        a, b = np.vstack([a for a, _ in parts]), np.hstack([b for _, b in parts]) * len(parts)
        if tensor == "token_embd.weight":  # llama.cpp looks tokens up in the first factor
            a, b = b, a.T
        writer.add_tensor(f"{tensor}.lora_a", np.ascontiguousarray(a))
        writer.add_tensor(f"{tensor}.lora_b", np.ascontiguousarray(b))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
