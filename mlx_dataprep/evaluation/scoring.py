"""Loads one model through mlx-lm, measures its loss on every row, and generates from each prompt."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.generate import stream_generate
from mlx_lm.tuner.utils import load_adapters
from mlx_lm.utils import load_model

from mlx_dataprep.errors import ModelError, first_line
from mlx_dataprep.evaluation.held_out import HeldOut, TokenRow
from mlx_dataprep.evaluation.results import Measured
from mlx_dataprep.evaluation.samples import Generation, Prompt, score
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.objectives import lean_loss
from mlx_dataprep.progress import Progress


@dataclass(frozen=True)
class Candidate:
    label: str  # as a sentence names it: "the base model"
    folder: Path
    engine: ReferenceEngine  # its own tokenizer, which decides where generation stops
    prompts: list[Prompt]
    adapter: Path | None = None


@dataclass(frozen=True)
class Scorer:
    held_out: HeldOut
    engine: ReferenceEngine  # the base model's, so that every loss is over the same tokens
    max_tokens: int
    trust_remote_code: bool
    progress: Progress

    def measure(self, candidate: Candidate) -> Measured:
        """Measure one model, and free it before returning."""
        try:
            return self._measure(candidate)
        except RuntimeError as error:  # MLX's own errors, running out of GPU memory among them
            raise ModelError(
                f"Cannot run {candidate.label}: {first_line(error, 160).rstrip('.')}. "
                "If memory ran out, close other programs, or lower --max-seq-length with --overflow truncate."
            ) from None
        finally:
            self.progress.finish()
            gc.collect()
            mx.clear_cache()

    def _measure(self, candidate: Candidate) -> Measured:
        self.progress.start(f"Loading {candidate.label}")
        model = self._load(candidate)
        lean = lean_loss.mismatch(model) is None

        self.progress.count(f"Loss of {candidate.label}", self.held_out.rows)
        sums, counts = np.zeros(self.held_out.rows), np.zeros(self.held_out.rows, np.int64)
        padding = []
        for number, row in enumerate(self.held_out.token_rows(self.engine)):
            # The stock loss also counts one padding token after a row. It is no answer token, so it is kept apart.
            padded = not self.held_out.settings.train_on and len(row.ids) < self.held_out.settings.limit
            losses = _token_losses(model, _with_padding(row) if padded else row, lean)
            if padded:
                padding.append(float(losses[-1]))
                losses = losses[:-1]
            sums[number], counts[number] = losses.sum(), len(losses)
            self.progress.advance(1)

        self.progress.count(f"Generating with {candidate.label}", len(candidate.prompts), "prompt")
        generations = []
        for prompt in candidate.prompts:
            generations.append(self._generate(model, prompt, candidate.engine))
            self.progress.advance(1)
        return Measured(sums, counts, sum(padding), len(padding), generations)

    def _load(self, candidate: Candidate) -> Any:
        try:
            model, _ = load_model(candidate.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # a model's own code may raise anything
            hint = "Check that mlx_lm.generate can load it."
            if "trust_remote_code" in str(error):
                hint = "If you trust its code, add --trust-remote-code."
            raise ModelError(f"Cannot load {candidate.folder}: {first_line(error, 160).rstrip('.:')}. {hint}") from None
        if candidate.adapter:
            try:
                mx.eval(load_adapters(model, str(candidate.adapter)).parameters())
            except Exception as error:  # a damaged config or weights file may lead to anything
                raise ModelError(
                    f"Cannot load the adapter in {candidate.adapter}: {first_line(error, 160).rstrip('.:')}. "
                    "Copy the folder again, or name the model that it was trained on with --model."
                ) from None
        model.freeze()
        return model.eval()

    def _generate(self, model: Any, prompt: Prompt, engine: ReferenceEngine) -> Generation:
        ids, stopped = [], False
        for response in stream_generate(model, engine.tokenizer, prompt.ids, max_tokens=self.max_tokens):
            stopped = response.finish_reason == "stop"
            if not stopped:
                ids.append(response.token)
        return score(prompt, ids, stopped, engine)


def _with_padding(row: TokenRow) -> TokenRow:
    return TokenRow(np.append(row.ids, np.int32(0)), np.append(row.trained, True))


def _token_losses(model: Any, row: TokenRow, lean: bool) -> Any:
    """Return the loss of each trained token, in float64."""
    if not row.trained[1:].any():
        return np.zeros(0)
    tokens, positions = mx.array(row.ids)[None], mx.array(lean_loss.trained_positions(row.trained[None]))
    if lean:
        losses = lean_loss.token_losses(model, tokens, positions)
    else:
        losses = nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])[0, positions].astype(mx.float32)
    result = np.array(losses, np.float64)
    mx.clear_cache()  # rows differ in length, so cached buffers would pile up unused
    return result
