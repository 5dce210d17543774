"""Judges whether a fused model is this adapter, and not merely as good."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.errors import ModelError
from mlx_dataprep.evaluation.exam import Measured
from mlx_dataprep.evaluation.grading import AnswerSheet
from mlx_dataprep.evaluation.results import FusedMatch
from mlx_dataprep.evaluation.statistics import Values
from mlx_dataprep.evaluation.verdict import Objection, broken_objections, clearly_below
from mlx_dataprep.findings import plural, size_text
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.model.files import ModelFiles, fetch_weights, resolve_model
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.preflight.machine import Budget
from mlx_dataprep.preflight.weights import stored_weights, weight_files
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Example

_ARCHITECTURE = ("model_type", "hidden_size", "num_hidden_layers")
# How far a row may be from the adapter's: a share of what the adapter changed, plus what rounding alone gives.
_FLOAT32, _SIXTEEN_BITS, _QUANTIZED = (0.02, 0.002), (0.1, 0.08), (0.25, 0.15)
_MOST_DIFFERING = 0.1  # the share of rows
_LEAST_KEPT, _WARN_BELOW, _MOST_KEPT = 0.5, 0.9, 1.5


def find_fused(path: str, model: ModelFiles, budget: Budget, progress: Progress) -> ModelFiles:
    """Open a fused model's folder, and refuse one of another architecture or too large to load."""
    if not os.path.isdir(os.path.expanduser(path)):
        raise ModelError(f"There is no folder {path}. Give --fused the folder of a fused model.")
    fused = resolve_model(path, None, progress)
    if not weight_files(fused.folder):
        raise ModelError(f"{path} holds no model. Give --fused the folder of a fused model.")
    fetch_weights(fused)
    if (size := sum(file.stat().st_size for file in weight_files(fused.folder))) > budget.size:
        raise ModelError(
            f"{path} has {size_text(size)} of weights, over the memory budget of {size_text(budget.size)} "
            f"({budget.source}). Make a smaller one with 'mlx-dataprep ship --format mlx --bits 8', or raise --memory."
        )
    for key in _ARCHITECTURE:
        if fused.config.get(key) != model.config.get(key):
            raise another_model(fused, model, key)
    return fused


def another_model(fused: ModelFiles, model: ModelFiles, what: str) -> ModelError:
    return ModelError(f"{fused.id} was not fused from {model.id}: its {what} differs. Fuse again with that --model.")


@dataclass(frozen=True)
class FusedCheck:
    files: ModelFiles
    base_files: ModelFiles
    fuse_again: str  # the command that makes a model which matches

    @property
    def _hint(self) -> str:
        if self.files.config.get("quantization"):
            return f"Quantizing can round an adapter away. Fuse it with enough bits: {self.fuse_again}"
        return f"Fuse this adapter into the model that it was trained on: {self.fuse_again}"

    def match(self, base: Measured, adapter: Measured, fused: Measured) -> FusedMatch:
        """Two adapters that learned one task have the same loss, so their whole distributions are compared as well."""
        differing = int(self._differs(*(np.abs(other.loss.each - adapter.loss.each) for other in (base, fused))).sum())
        probed = self._differs(_distances(base, adapter), _distances(fused, adapter))
        rows = int((base.loss.weights > 0).sum())
        differing = max(differing, round(rows * probed.mean()) if len(probed) else 0)
        before, after, own = base.loss.mean, adapter.loss.mean, fused.loss.mean
        kept = (
            None
            if before is None or after is None or own is None or after >= before
            else (before - own) / (before - after)
        )
        return FusedMatch(self.files.id, kept if kept is None or kept <= _MOST_KEPT else None, differing)

    def loss_objections(self, match: FusedMatch, fused: Measured, has_gain: bool) -> Iterator[Objection]:
        kept, rows = match.gain_kept, int((fused.loss.weights > 0).sum())
        if fused.loss.mean is None:
            yield Objection("broken", f"The fused model's loss is not finite. {self._hint}")
        elif kept is not None and kept < _LEAST_KEPT:
            yield Objection("broken", self._keeps(kept))
        elif match.rows_differing > _MOST_DIFFERING * rows or (has_gain and kept is None):
            where = f"on {match.rows_differing:,} of {plural(rows, 'row')}" if match.rows_differing else "in its loss"
            yield Objection("broken", f"The fused model is not this adapter: it differs {where}. {self._hint}")

    def warnings(self, match: FusedMatch) -> Iterator[str]:
        if match.gain_kept is not None and _LEAST_KEPT <= match.gain_kept < _WARN_BELOW:
            yield self._keeps(match.gain_kept)

    def tokenizer_objections(
        self, run: ReferenceEngine, own: ReferenceEngine, rows: list[Example]
    ) -> Iterator[Objection]:
        """It is served with its own tokenizer's files, whatever its weights are."""
        hint = f"This writes the run's template and stop tokens: {self.fuse_again}"
        if missing := sorted(run.info.stops.keys() - own.info.stops.keys()):
            yield Objection(
                "broken", f"The fused model does not stop at {', '.join(missing)}, as the adapter does. {hint}"
            )
        if any(_prompt_ids(run, row) != _prompt_ids(own, row) for row in rows if row.messages):
            yield Objection("broken", f"The fused model's chat template makes other prompts. {hint}")

    def answer_objections(self, fused: AnswerSheet, adapter: AnswerSheet, base: AnswerSheet) -> Iterator[Objection]:
        if not list(broken_objections("", adapter, base)):
            yield from broken_objections("the fused model", fused, base)
        stops = [
            (one.stopped, other.stopped) for (_, one), (_, other) in zip(adapter.answered, fused.answered, strict=True)
        ]
        # Rounding turns a few greedy answers another way, so those that only it finishes are set against the others.
        if (lost := stops.count((True, False)) - stops.count((False, True))) > max(1, 2 * _MOST_DIFFERING * len(stops)):
            yield Objection("broken", f"The fused model fails to stop in {plural(lost, 'more answer')}. {self._hint}")
        for name in clearly_below(fused, adapter)[:1]:
            yield Objection("broken", f"The fused model's {name} is clearly worse than the adapter's. {self._hint}")

    def _keeps(self, kept: float) -> str:
        share = "none" if kept < 0.005 else f"only {kept:.0%}"
        return f"The fused model keeps {share} of the adapter's gain. {self._hint}"

    def _differs(self, changed: Values, distance: Values) -> NDArray[np.bool_]:
        """For each row, whether the fused model is far from the adapter, given how far that is from the base model."""
        changed, distance = changed[np.isfinite(changed)], distance[np.isfinite(changed)]
        is_float32 = all(stored_weights(each).dtype == "float32" for each in (self.files, self.base_files))
        share, rounding = (
            _QUANTIZED if self.files.config.get("quantization") else _FLOAT32 if is_float32 else _SIXTEEN_BITS
        )
        allowed = rounding + share * np.maximum(changed, changed.mean() if len(changed) else 0)
        return ~(distance <= allowed)


def _distances(one: Measured, other: Measured) -> Values:
    """For each probed row, the mean gap between two models' log-probabilities, over the whole vocabulary."""
    pairs = zip(one.distributions, other.distributions, strict=True)
    return np.array([np.abs(a.astype(np.float32) - b).mean() if a.shape == b.shape else np.inf for a, b in pairs])


def _prompt_ids(engine: ReferenceEngine, row: Example) -> list[int] | None:
    try:
        return engine.tokenize(row.messages[:-1], row.tools, prompt=True)
    except RenderError:
        return None
