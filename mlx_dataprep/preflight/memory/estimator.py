"""Answers questions about a model through a cache, so that a repeated check imports neither MLX nor mlx-lm."""

import gc
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mlx_dataprep.errors import first_line
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.memory.specs import Blueprint, Cost, Step, Tuning
from mlx_dataprep.preflight.weights import weight_files
from mlx_dataprep.storage.cache import Cache


@dataclass(frozen=True)
class Estimator:
    files: ModelFiles
    trust_remote_code: bool
    cache: Cache
    _answers: dict[str, Any] = field(default_factory=dict, repr=False)  # for when the cache is off

    @property
    def needs_trust(self) -> bool:
        """Whether the model has its own code, which the user has not allowed to run."""
        return self.files.config.get("model_file") is not None and not self.trust_remote_code

    def blueprint(self, tuning: Tuning) -> Blueprint:
        if "model_type" not in self.files.config and "model_file" not in self.files.config:
            return Blueprint(not_modelled="the model's folder has no config.json that names an architecture")
        if self.needs_trust:
            return Blueprint(not_modelled="the model's own code may not run")

        def compute() -> Blueprint:
            from mlx_dataprep.preflight.memory.lazy_model import describe

            return describe(self.files, tuning)

        blueprint: Blueprint = self._fetch(
            ("blueprint", tuning), Blueprint, compute, lambda reason: Blueprint(not_modelled=reason)
        )
        return blueprint

    def cost(self, tuning: Tuning, step: Step) -> Cost | str:
        """The step's memory and arithmetic, or why it cannot be traced."""

        def compute() -> Cost | str:
            from mlx_dataprep.preflight.memory.trace import step_cost

            return step_cost(self.files, tuning, step)

        cost: Cost | str = self._fetch(("cost", tuning, step), Cost | str, compute, str)
        return cost

    def refusals(self, tuning: Tuning, objective: str) -> dict[str, str]:
        """The cheaper steps that cannot be built for this model, with reasons. Their values are compared in the run."""

        def compute() -> dict[str, str]:
            from mlx_dataprep.preflight.memory.lazy_model import unsupported_steps

            return unsupported_steps(self.files, tuning, objective)

        refusals: dict[str, str] = self._fetch(("refusals", tuning, objective), dict[str, str], compute, lambda _: {})
        return refusals

    def loading_error(self) -> str:
        """What mlx-lm's loader raises on the weights' names and shapes, or an empty string. No weight is read."""

        def compute() -> str:
            from mlx_dataprep.preflight.memory.lazy_model import loading_error

            return loading_error(self.files, self.trust_remote_code)

        error: str = self._fetch("loading", str, compute, lambda _: "")
        return error

    def _fetch(self, question: object, kind: Any, compute: Any, without_answer: Callable[[str], object]) -> Any:
        """The cached answer. If the installed mlx-lm lacks what the estimator uses, the run can still go ahead."""
        if (key := repr(question)) not in self._answers:
            try:
                self._answers[key] = self.cache.fetch((question, self._identity), kind, _on_the_cpu()(compute))
            except Exception as error:
                reason = f"the installed mlx-lm or MLX differs from the tested one ({first_line(error, 120)})"
                self._answers[key] = without_answer(reason)
        return self._answers[key]

    @cached_property
    def _identity(self) -> object:
        folder = self.files.folder
        paths = [*weight_files(folder), *folder.glob("*.index.json"), *sorted(folder.glob("*.py"))]
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]
        return self.files.config, self.files.weight_bytes, stamps


@contextmanager
def _on_the_cpu() -> Iterator[None]:
    """Make the CPU the default device, since MLX and mlx-lm choose their operations by it.

    Also hide what a model's code prints, and pause the garbage collector, which is slow on a graph's many objects.
    """
    import mlx.core as mx
    import mlx_lm  # noqa: F401 (its first import binds generation to the default device, so that must come first)

    device, collecting = mx.default_device(), gc.isenabled()
    mx.set_default_device(mx.cpu)
    gc.disable()
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        mx.set_default_device(device)
        if collecting:
            gc.enable()
