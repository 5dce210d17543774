"""Scans weights for NaN and infinity."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


def all_finite(weights: Mapping[str, Any]) -> bool:
    import mlx.core as mx

    return all(mx.isfinite(tensor).all().item() for tensor in weights.values())


def is_sound(path: Path) -> bool:
    import mlx.core as mx

    try:
        weights = mx.load(str(path))
        return bool(weights) and all_finite(weights)
    except (RuntimeError, ValueError, OSError):
        return False
