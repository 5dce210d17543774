"""What needs MLX to find out, as plain cached data, so that a repeated check imports neither MLX nor mlx-lm."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.weights import weight_files
from mlx_dataprep.storage.cache import Cache


class Tuning(NamedTuple):
    """The settings that shape the model and its optimizer. `kind` is None when nothing is trained."""

    kind: str | None
    num_layers: int
    lora: dict[str, Any]
    optimizer: str
    optimizer_config: dict[str, Any]


class Step(NamedTuple):
    rows: int
    width: int
    trains: bool
    checkpoint: bool = False
    accumulates: bool = False
    metal: bool = False


class Blueprint(NamedTuple):
    unsupported: bool = False  # mlx-lm cannot load the model at all
    unmodelled: str | None = None  # why there is no estimate
    refusal: str | None = None  # why the model cannot be tuned so
    layers: int | None = None
    modules: list[list[str]] | None = None
    trainable: dict[str, list[int]] | None = None
    # Each of these is certainly needed, on any backend.
    weight_bytes: int = 0
    trainable_bytes: int = 0
    optimizer_bytes: int = 0
    logit_bytes: int = 0  # per token
    kept_bytes: int = 0  # per token, without checkpointing


@dataclass(frozen=True)
class Modeller:
    files: ModelFiles
    trust_remote_code: bool
    cache: Cache

    @property
    def needs_trust(self) -> bool:
        return self.files.config.get("model_file") is not None and not self.trust_remote_code

    def blueprint(self, tuning: Tuning) -> Blueprint:
        if "model_type" not in self.files.config and "model_file" not in self.files.config:
            return Blueprint(unmodelled="the model's folder has no config.json that names an architecture")
        if self.needs_trust:
            return Blueprint(unmodelled="the model's own code may not run")

        def compute() -> Blueprint:
            from mlx_dataprep.preflight.lazy_model import describe

            with _modelling():
                return describe(self.files, tuning)

        return self.cache.fetch(("blueprint", self._identity, tuning), Blueprint, compute)

    def peak(self, tuning: Tuning, step: Step) -> dict[str, int] | str:
        """The bytes of each part at the step's peak, or why the step cannot be traced."""

        def compute() -> dict[str, int] | str:
            from mlx_dataprep.preflight.trace import traced_peak

            with _modelling():
                return traced_peak(self.files, tuning, step)

        kind: Any = dict[str, int] | str
        return self.cache.fetch(("peak", self._identity, tuning, step), kind, compute)

    @cached_property
    def _identity(self) -> object:
        folder = self.files.folder
        paths = [*weight_files(folder), *folder.glob("*.index.json"), *sorted(folder.glob("*.py"))]
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]
        return self.files.config, self.files.weight_bytes, stamps


@contextmanager
def _modelling() -> Iterator[None]:
    """A model's code may print, and the collector would spend longer on a graph's many objects than the work takes."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if enabled:
            gc.enable()
