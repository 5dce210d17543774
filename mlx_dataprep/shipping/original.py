"""Finds the checkpoint that a quantized or converted model was made from, and checks that the two belong together."""

import re
from contextlib import suppress
from typing import Any

import mlx.core as mx
import numpy as np
import yaml

from mlx_dataprep.errors import UsageError
from mlx_dataprep.model.files import ModelFiles, fetch_file, fetch_weights, has_weights, resolve_model
from mlx_dataprep.progress import Progress
from mlx_dataprep.shipping.checkpoint import Checkpoint, Weight
from mlx_dataprep.shipping.disk import require_room

_SAMPLED_ROWS = 64
_FLOAT_ERROR = 0.005  # between two 16-bit types, relative to a tensor's size
_OTHER_QUANTIZER = 1.25  # another release, or a tuned quantization, rounds a little differently
_CONVERTED_FROM = re.compile(r"converted to MLX format\s+from\s+\[`?([\w.-]+/[\w.-]+)`?\]")


def find_original(trained: Checkpoint, named: str | None, progress: Progress) -> Checkpoint:
    """The checkpoint that other runtimes load: `named`, else the run's own, else the one that its card names."""
    if named is None and not _unfit(trained):
        return trained
    if (name := named or _named_by_card(trained.files)) is None:
        raise UsageError(
            f"{trained.files.id} {_unfit(trained)}, and no model card names its original. "
            "Name the original with --base, or use --format mlx."
        )
    progress.start(f"Finding {name}")
    original = Checkpoint(resolve_model(name, None, progress), trained.trust_remote_code)
    if not original.is_quantized:
        if not has_weights(original.files.folder):
            size = original.files.weight_bytes or 0
            require_room(original.files.folder, size, name, "point HF_HOME at another disk")
        fetch_weights(original.files, progress)
    if fault := _unfit(original):
        raise UsageError(f"{name} {fault}, so it is not the original. Name the model's maker's own with --base.")
    return original


def _unfit(model: Checkpoint) -> str | None:
    if model.is_quantized:
        return "is quantized"
    return "is in mlx-lm's own layout" if model.is_converted else None


def _named_by_card(model: ModelFiles) -> str | None:
    path = fetch_file(model.id, "README.md", model.revision) if model.revision else model.folder / "README.md"
    text = path.read_text("utf-8", "replace") if path and path.is_file() else ""
    # Older converters copied `base_model` from the original's card, where it names that model's own base.
    if converted := _CONVERTED_FROM.search(text):
        return converted[1]
    with suppress(yaml.YAMLError):
        match next(yaml.safe_load_all(text), None):
            case {"base_model": str(name) | [str(name)]}:
                return name
    return None


def first_difference(trained: Checkpoint, original: Checkpoint, progress: Progress) -> str | None:
    """Name a tensor of `original` that differs from the trained model's by more than rounding, if one does."""
    own, others = trained.weights(), original.weights()
    progress.count(f"Comparing {original.files.id} with the trained model", len(own), "tensor")
    for name in list(own):
        weight, other = own.pop(name), others.pop(name, None)
        progress.advance(1)
        if other is None and name.endswith("lm_head.weight"):  # a tied head may be stored a second time
            continue
        # A vocabulary may be padded to another size.
        if other is None or other.shape[1:] != weight.shape[1:]:
            return f"it has no {name} of the same shape"
        rows = sample_rows(min(int(np.prod(each.shape[:-1])) for each in (weight, other))) if weight.shape else None
        if len(weight.shape) == 1 and other.shape != weight.shape:
            return f"it has no {name} of the same shape"
        if excess_error(weight, weight.values(rows), other.values(rows)) > 1:
            return f"its {name} differs by more than rounding"
        mx.clear_cache()
    return None


def sample_rows(count: int) -> Any:
    """Rows at random, since evenly spaced ones could all be the first of an attention head."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLED_ROWS), replace=False))


def excess_error(weight: Weight, own: Any, other: Any, other_rounding: float = 0.0) -> float:
    """How far some values of `weight` are from another copy's, where 1 is the most that rounding explains.

    `other_rounding` is the error of the other copy's own quantization, relative to the values' size.
    """

    def size(values: Any) -> float:
        return float(mx.sqrt(mx.mean(mx.square(values))))

    rounding = np.hypot(_OTHER_QUANTIZER * size(weight.rounded(other) - other), other_rounding * size(own))
    return size(own - other) / (rounding + _FLOAT_ERROR * size(own) + 1e-12)
