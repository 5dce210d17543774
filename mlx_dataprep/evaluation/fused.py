"""Judges whether a fused model is this adapter, and not merely as good."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlx_dataprep.errors import ModelError
from mlx_dataprep.evaluation.exam import Measured
from mlx_dataprep.evaluation.grading import AnswerSheet
from mlx_dataprep.evaluation.results import FusedMatch
from mlx_dataprep.evaluation.verdict import Objection, broken_objections, clearly_below
from mlx_dataprep.findings import plural, size_text
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.model.files import ModelFiles, fetch_weights, resolve_model
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.preflight.machine import Budget
from mlx_dataprep.preflight.weights import weight_files
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Example

_ARCHITECTURE = ("model_type", "hidden_size", "num_hidden_layers")
_LEAST_KEPT, _WARN_BELOW, _MOST_KEPT = 0.5, 0.9, 1.5
_MOST_UNSTOPPED = 0.2  # the share of answers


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


class WeightsMatch(NamedTuple):
    """What the proof of `ship` found in the fused model's weights."""

    gap: float | None = None
    allowed_gap: float | None = None
    fault: str | None = None
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class FusedCheck:
    files: ModelFiles
    fuse_again: str  # the command that makes a model which matches
    weights: WeightsMatch = WeightsMatch()

    @property
    def _hint(self) -> str:
        if self.files.config.get("quantization"):
            return f"Quantizing can round an adapter away. Fuse it with enough bits: {self.fuse_again}"
        return f"Fuse this adapter into the model that it was trained on: {self.fuse_again}"

    def match(self, base: Measured, adapter: Measured, fused: Measured) -> FusedMatch:
        before, after, own = base.loss.mean, adapter.loss.mean, fused.loss.mean
        kept = (
            None
            if before is None or after is None or own is None or after >= before
            else (before - own) / (before - after)
        )
        kept = kept if kept is None or kept <= _MOST_KEPT else None
        return FusedMatch(self.files.id, kept, self.weights.gap, self.weights.allowed_gap)

    def loss_objections(self, match: FusedMatch, fused: Measured, has_gain: bool) -> Iterator[Objection]:
        """Two adapters that learned one task have the same loss, so a fused model has to pass the proof as well."""
        if fused.loss.mean is None:
            yield Objection("broken", f"The fused model's loss is not finite. {self._hint}")
        elif fault := self.weights.fault:
            yield Objection("broken", f"The fused model is not this adapter. {fault} {self._hint}")
        elif has_gain and match.gain_kept is not None and match.gain_kept < _LEAST_KEPT:
            yield Objection("broken", self._keeps(match.gain_kept))

    def warnings(self, match: FusedMatch) -> Iterator[str]:
        if match.gain_kept is not None and match.gain_kept < _WARN_BELOW:
            yield self._keeps(match.gain_kept)
        else:
            yield from (f"The fused model: {text}" for text in self.weights.warnings)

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
        if (lost := stops.count((True, False)) - stops.count((False, True))) > max(1, _MOST_UNSTOPPED * len(stops)):
            yield Objection("broken", f"The fused model fails to stop in {plural(lost, 'more answer')}. {self._hint}")
        for name in clearly_below(fused, adapter)[:1]:
            yield Objection("broken", f"The fused model's {name} is clearly worse than the adapter's. {self._hint}")

    def _keeps(self, kept: float) -> str:
        share = "none" if kept < 0.005 else f"only {kept:.0%}"
        return f"The fused model keeps {share} of the adapter's gain. {self._hint}"


def _prompt_ids(engine: ReferenceEngine, row: Example) -> list[int] | None:
    try:
        return engine.tokenize(row.messages[:-1], row.tools, prompt=True)
    except RenderError:
        return None
