"""Replays a traced step as MLX would run it, counting the bytes alive instead of computing anything.

Three things that MLX does decide the peak: it fuses element-wise chains, it orders work breadth first from the outputs,
and it queues work ahead of the device, which keeps the inputs of queued operations alive.
"""

from collections import deque

from mlx_dataprep.preflight.memory.graph import PARTS, Array, Buffer, Graph, Operation
from mlx_dataprep.preflight.memory.specs import Cost


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_STRIDING = _names("AsStrided Broadcast BroadcastAxes Slice Split Transpose")
_VIEWS = _STRIDING | _names("Copy CustomTransforms Depends ExpandDims Squeeze StopGradient View")
_RESHAPES = _names("Contiguous Flatten Reshape Unflatten")
_FUSABLE = _names(
    "Abs Add AsType BitwiseBinary Broadcast Ceil Cos Divide Equal Erf Exp Expm1 Floor Greater GreaterEqual Less "
    "LessEqual Log Log1p LogAddExp LogicalAnd LogicalNot LogicalOr Maximum Minimum Multiply Negative NotEqual Power "
    "Remainder Round Select Sigmoid Sign Sin Sqrt Square Subtract Tanh"
)
# These may write over an input that nothing else needs.
_IN_PLACE = _FUSABLE | _names("CrossEntropyVJP Fused Norm NormVJP RoPE RoPEVJP Scatter ScatterAxis SliceUpdate Softmax")
_TRACE_BYTES = 1000  # for each operation of a compiled step; `scripts/bench_memory.py --shapes traces` checks it
_FUSION_DEPTH = 11
_SEARCH_WIDTH = 20
_QUEUED_TASKS = 10.5  # MLX waits once more than ten are queued
_CPU_DISPATCHES_PER_TASK = 10
_METAL_OPERATIONS_PER_TASK = 40
_METAL_ELEMENTS_PER_TASK = 40 * 2**20


def replay(graph: Graph, *, held: list[Array], compiled: bool, metal: bool) -> Cost:
    """Run the graph, which uses it up. `held` inputs outlive the step; others are freed after their last use."""
    traced = _schedule(graph.outputs) if compiled else []
    # The optimizer's update is compiled once, whatever the batch's shape.
    operations = sum(each.stands_for for each in traced if each.outputs[0].part != "training_state")
    _fuse(traced, set(graph.outputs))
    tape = _schedule(graph.outputs)
    for array in (*held, *graph.outputs, *(array for operation in tape for array in operation.inputs)):
        array.readers += 1
    heap = _Heap()
    for array in graph.inputs:
        heap.allocate(array)
    queue: deque[tuple[float, list[Buffer]]] = deque()
    clock = 0.0
    for operation in tape:
        clock += _QUEUED_TASKS * operation.drains
        while queue and queue[0][0] <= clock - _QUEUED_TASKS:
            heap.finish(queue.popleft()[1])
        read, computes = heap.start(operation)
        clock += _tasks(operation, computes, metal)
        queue.append((clock - _QUEUED_TASKS * operation.drains, read))
    attention = sum(operation.flops for operation in tape if _is_attention(operation))
    linear = sum(operation.flops for operation in tape) - attention
    return Cost(heap.at_peak, linear, attention, operations * _TRACE_BYTES)


def _is_attention(operation: Operation) -> bool:
    arrays = (*operation.inputs, *operation.outputs)
    return operation.name == "Attention" or any(array.part == "attention" for array in arrays)


def _tasks(operation: Operation, computes: bool, metal: bool) -> float:
    """How much of a queued task an operation fills."""
    if not metal:
        return (1 + computes) / _CPU_DISPATCHES_PER_TASK
    if not computes:
        return 0
    bound = (*operation.inputs, *operation.outputs)
    elements = sum(array.buffer.size // array.item_size for array in bound if array.buffer)
    return min(1, max(1 / _METAL_OPERATIONS_PER_TASK, elements / _METAL_ELEMENTS_PER_TASK))


class _Heap:
    """Counts the bytes of each part, and remembers them at the moment when their sum is greatest."""

    def __init__(self) -> None:
        self._parts = dict.fromkeys(PARTS, 0)
        self._total = self._peak = 0
        self.at_peak = dict(self._parts)

    def allocate(self, array: Array) -> None:
        array.buffer = buffer = Buffer(array.nbytes, array.part, array.readers)
        self._parts[buffer.part] += buffer.size
        self._total += buffer.size
        if self._total > self._peak:
            self._peak, self.at_peak = self._total, dict(self._parts)

    def start(self, operation: Operation) -> tuple[list[Buffer], bool]:
        """Place the outputs. Returns the buffers that stay in use until the device is done, and whether it has work."""
        inputs = operation.inputs
        view = operation.name in _VIEWS or (operation.name in _RESHAPES and inputs[0].dense)
        for index, output in enumerate(operation.outputs):
            shared = _viewed(operation, index) if view else _donor(operation, output)
            if view and shared:
                restored = shared.transposed and operation.name == "Transpose"
                output.dense = restored or (shared.dense and operation.name not in _STRIDING)
            if not shared:
                self.allocate(output)
            elif shared.buffer:  # a constant has none
                output.buffer = shared.buffer
                shared.buffer.readers += output.readers
        read = [array.buffer for array in inputs if array.buffer]
        for buffer in read:
            buffer.readers -= 1
        written = [array.buffer for array in operation.outputs]
        pinned = [buffer for buffer in read if buffer not in written]
        pinned += [buffer for buffer in written if buffer and not buffer.readers]
        for buffer in pinned:
            buffer.queued += 1
        return pinned, not view

    def finish(self, buffers: list[Buffer]) -> None:
        for buffer in buffers:
            buffer.queued -= 1
            if not buffer.queued and not buffer.readers:
                self._parts[buffer.part] -= buffer.size
                self._total -= buffer.size


def _viewed(operation: Operation, output: int) -> Array:
    """The input whose buffer an output of a view shares."""
    if operation.name == "CustomTransforms":
        return operation.inputs[output - len(operation.outputs)]
    return operation.inputs[output if operation.name == "Depends" else 0]


def _donor(operation: Operation, output: Array) -> Array | None:
    """An input whose buffer the operation can reuse for its output."""
    # Each of several outputs holds a reference to the inputs, so none of them is free to be written over.
    if operation.name in _IN_PLACE and len(operation.outputs) == 1:
        for array in operation.inputs:
            buffer = array.buffer
            alike = array.item_size == output.item_size and (array.dense or operation.name != "Fused")
            if alike and buffer and buffer.size == output.nbytes and buffer.readers == 1 and not buffer.queued:
                return array
    return None


def _fuse(tape: list[Operation], results: set[Array]) -> None:
    """Fold each element-wise operation into its reader, if that kernel is its only reader."""
    readers: dict[Array, list[Operation]] = {}
    for operation in tape:
        for array in operation.inputs:
            readers.setdefault(array, []).append(operation)
    fused: set[Operation] = set()

    def gather(operation: Operation, group: set[Operation], depth: int) -> None:
        group.add(operation)
        for array in operation.inputs:
            source = array.source
            if source and source.name in _FUSABLE and depth < _FUSION_DEPTH and source not in group:
                alone = all(reader in group for reader in readers[array])
                if source.name == "Broadcast" or (alone and (array not in results or array.shape == shape)):
                    gather(source, group, depth + 1)

    for root in reversed(tape):
        if root.name in _FUSABLE and root.name != "Broadcast" and root not in fused:
            group: set[Operation] = set()
            shape = root.outputs[0].shape
            gather(root, group, 1)
            if len(group) > 1:
                fused |= group
                _merge(root, group, results)


def _merge(root: Operation, group: set[Operation], results: set[Array]) -> None:
    """Make `root` one kernel that reads the group's inputs."""
    reached: dict[Array, None] = {}

    def visit(operation: Operation) -> None:
        for array in operation.inputs:
            if array not in reached:
                if array.source and array.source in group:
                    visit(array.source)
                reached[array] = None

    visit(root)
    root.name, root.inputs = "Fused", [array for array in reached if array.source not in group]
    root.outputs[:0] = [array for array in reached if array.source in group and array in results]
    for array in root.outputs:
        array.source = root


def _schedule(outputs: list[Array]) -> list[Operation]:
    """MLX's order: breadth first from the outputs, turning to depth first where the front grows too wide."""
    root = Operation("", outputs)
    waiting: dict[Operation, int] = {}
    pending = [root]
    while pending:
        for array in pending.pop().inputs:
            if source := array.source:
                if source not in waiting:
                    pending.append(source)
                waiting[source] = waiting.get(source, 0) + 1
    tape, done = [root], 0
    postponed: list[tuple[Operation, int]] = []
    while done < len(tape) or postponed:
        if done < len(tape):
            operation, first = tape[done], 0
            done += 1
        else:
            operation, first = postponed.pop()
        for index in range(first, len(operation.inputs)):
            if source := operation.inputs[index].source:
                if len(tape) - done >= _SEARCH_WIDTH:
                    postponed.append((operation, index))
                    break
                waiting[source] -= 1
                if not waiting[source]:
                    tape.append(source)
    if len(tape) <= len(waiting):
        raise ValueError("its graph has a cycle")
    return tape[:0:-1]
