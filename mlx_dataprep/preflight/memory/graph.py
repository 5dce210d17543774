"""A graph of operations on arrays that have a shape and no values, and the export that produces it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

import mlx.core as mx

ArrayShape = tuple[int, ...]
PARTS = ("weights", "training_state", "activations", "attention", "logits")
# No model has arrays of this rank. Ranks from here up mark the nodes that are rewritten after the export.
MARKED_RANK = 12


@dataclass(eq=False, slots=True)
class Buffer:
    size: int
    part: str
    readers: int = 0  # reads still to come
    queued: int = 0  # reads that the device has not finished


@dataclass(eq=False, slots=True)
class Array:
    shape: ArrayShape
    item_size: int
    part: str  # one of PARTS
    source: "Operation | None" = None
    buffer: Buffer | None = None
    dense: bool = True  # row-contiguous, so that a reshape is free
    transposed: bool = False  # laid out so that its transpose is row-contiguous
    readers: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.item_size


@dataclass(eq=False, slots=True)
class Operation:
    name: str
    inputs: list[Array]
    outputs: list[Array] = field(default_factory=list)
    flops: int = 0
    stands_for: int = 1  # operations of the real graph

    @property
    def drains(self) -> bool:
        """Whether it stands for so many operations that all earlier ones finish while it runs."""
        return self.stands_for > 1

    def add_output(self, size: int, part: str) -> Array:
        """Add an output of `size` bytes. One that nothing reads is scratch memory, freed when the kernel ends."""
        self.outputs.append(Array((size,), 1, part, self))
        return self.outputs[-1]


@dataclass(frozen=True)
class Graph:
    inputs: list[Array]
    operations: list[Operation]  # as exported, each after those that it reads
    outputs: list[Array]


def export(function: Callable[..., list[Any]], arguments: list[Any], part_of: Callable[[ArrayShape], str]) -> Graph:
    """Trace `function` without computing anything. Inputs and constants count as weights."""
    events: list[dict[str, Any]] = []
    mx.export_function(events.append, function, *arguments)
    arrays: dict[str, Array] = {}
    ends: dict[str, list[str]] = {}
    operations = []
    for event in events:
        kind = event["type"]
        if kind == "primitive":
            operation = Operation(event["name"], [arrays[name] for name, _, _ in event["inputs"]])
            operations.append(operation)
            for name, shape, dtype in event["outputs"]:
                arrays[name] = Array(shape, dtype.size, part_of(shape), operation)
                operation.outputs.append(arrays[name])
            if operation.name in ("Matmul", "AddMM", "GatherMM", "QuantizedMatmul", "GatherQMM"):
                operation.flops = 2 * operation.outputs[0].size * operation.inputs[0].shape[-1]
        elif kind == "constants":
            arrays |= {name: Array(value.shape, value.itemsize, "weights") for name, value in event[kind]}
        elif kind in ("inputs", "outputs"):
            ends[kind] = [name for name, _, _ in event[kind]]
            if kind == "inputs":
                arrays |= {name: Array(shape, dtype.size, "weights") for name, shape, dtype in event[kind]}
    # MLX 0.32.4 merges equal outputs into one, and still lists the names of all.
    outputs = [arrays[name] for name in ends["outputs"] if name in arrays]
    return Graph([arrays[name] for name in ends["inputs"]], operations, outputs)
