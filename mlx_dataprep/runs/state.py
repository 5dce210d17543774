"""The resume state: everything but the weights that a run needs to continue as if it had never stopped.

A state file is in safetensors format. Its tensors are the optimizer's state and the accumulated gradients, and its
metadata holds a `State`. It names its weights by their hash, so the two can be written one after the other.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from mlx_dataprep.model.tensor_files import read_header
from mlx_dataprep.records import Json

_METADATA_KEY = "state-1"  # a new layout takes a new key, and older versions then resume without the state


class Best(msgspec.Struct):
    file: str
    iteration: int
    val_loss: float


class BestSoFar(msgspec.Struct):
    """What --keep-best and --early-stop remember of the validations so far."""

    baseline: float | None = None  # the validation loss before the first step
    best: Best | None = None
    misses: int = 0  # validations in a row without a gain
    judged: int = 0  # the iteration of the last update whose weights were judged

    def judge(self, candidate: Best, last_update: int, *, scheduled: bool) -> bool:
        """Count a validation, and return whether its weights are the best so far.

        Weights that no update has changed since the last validation are not counted again. Nor is the trainer's extra
        validation at the last iteration a miss, since a longer run would not make it.
        """
        loss = candidate.val_loss
        if candidate.iteration == 0:
            self.baseline = loss
        if last_update <= self.judged:
            return False
        is_best = self.best is None or loss < self.best.val_loss
        if is_best:
            self.best = candidate
        if is_best and (self.baseline is None or loss < self.baseline):
            self.misses = 0
        elif scheduled:
            self.misses += 1
        if scheduled:
            self.judged = last_update
        return is_best

    def is_exhausted(self, patience: int | None) -> bool:
        """Whether --early-stop ends the run."""
        return patience is not None and self.misses >= patience


class Position(msgspec.Struct, frozen=True):
    """Where a run stands in its shuffled batches."""

    shuffle: list[int]  # NumPy's generator just before it shuffled the current pass
    batches: int  # drawn since then
    numpy: list[int]  # the same generator now; validation draws from it too


class State(msgspec.Struct, kw_only=True):
    iteration: int
    weights_sha256: str = ""
    settings: Json  # `Job.state_settings` of the run that saved it
    position: Position
    random_key: list[int]  # MLX's, which dropout draws from
    selection: BestSoFar
    update_offset: int = 0  # updates that the optimizer's own count lacks; only states of version 0.1 have any

    def agrees(self, settings: Json, *names: str) -> bool:
        return all(self.settings.get(name) == settings[name] for name in names)


def read_state(path: Path) -> State | None:
    """Read a state file's metadata. None if the file is missing, damaged or of an unknown layout."""
    with suppress(OSError, ValueError, KeyError, TypeError, msgspec.ValidationError), path.open("rb") as stream:
        header, _ = read_header(stream)
        return msgspec.convert(json.loads(header["__metadata__"][_METADATA_KEY]), State)
    return None


def write_tensors(path: Path, tensors: Mapping[str, Any], state: State | None = None) -> None:
    """Write weights, or with `state` a state file. MLX is given a stream, since it would add a suffix to a name."""
    import mlx.core as mx

    metadata = state and {_METADATA_KEY: json.dumps(msgspec.to_builtins(state))}
    with path.open("wb") as stream:
        mx.save_safetensors(stream, tensors, metadata)


def read_tensors(path: Path) -> dict[str, Any]:
    import mlx.core as mx

    return mx.load(str(path), format="safetensors")


def all_finite(tensors: Mapping[str, Any]) -> bool:
    import mlx.core as mx

    return all(mx.isfinite(tensor).all().item() for tensor in tensors.values())


def is_sound(path: Path) -> bool:
    """Whether a tensor file loads and holds no NaN or infinity."""
    import mlx.core as mx

    try:
        with mx.stream(mx.cpu):
            tensors = read_tensors(path)
            return bool(tensors) and all(all_finite({name: tensors.pop(name)}) for name in list(tensors))
    except (RuntimeError, ValueError, OSError):
        return False
    finally:
        mx.clear_cache()  # on a Mac the supervisor would keep these buffers, and the trainer would lack them
