"""Runs a model in MLX one layer at a time, so that the proof needs no room for a whole model.

The layers compute in float32. What differs between two readings is then their weights, and not their arithmetic.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_dataprep.errors import first_line
from mlx_dataprep.evaluation.models import running
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.model.reference import load_tokenizer
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Json, Message
from mlx_dataprep.shipping.readings import LISTED, LogProbs, ProofRow

_BATCH_POSITIONS = 4096


def read_model(load: Callable[[], Any], rows: list[ProofRow], label: str, progress: Progress) -> LogProbs:
    """Read the log-probabilities of the lazy model that `load` returns. Each batch loads it anew."""
    progress.count(f"Running {label}", len(rows))
    positions = []
    with running(label):
        for batch in _batches(rows):
            answers = [row.ids[position.at] for row in batch for position in row.positions]
            for logits, answer in zip(_logits(load(), batch), answers, strict=True):
                with np.errstate(invalid="ignore"):
                    logprobs = logits.astype(np.float64) - logits.max()
                    logprobs -= np.log(np.exp(logprobs).sum())
                likeliest = np.argpartition(-logprobs, min(LISTED, len(logprobs) - 1))[:LISTED]
                likeliest = likeliest[np.argsort(-logprobs[likeliest])]
                positions.append((likeliest, logprobs[likeliest], logprobs[answer]))
            progress.advance(len(batch))
    return LogProbs.of(positions)


def _batches(rows: list[ProofRow]) -> Iterator[list[ProofRow]]:
    batch: list[ProofRow] = []
    for row in rows:
        if batch and (len(batch) + 1) * max(len(each.ids) for each in (*batch, row)) > _BATCH_POSITIONS:
            yield batch
            batch = []
        batch.append(row)
    yield batch


def _logits(model: Any, batch: list[ProofRow]) -> Any:
    """The logits at the rows' positions. This uses the model up."""
    width = max(len(row.ids) for row in batch)
    tokens = mx.array([row.ids + [0] * (width - len(row.ids)) for row in batch])
    places = mx.array([number * width + each.at - 1 for number, row in enumerate(batch) for each in row.positions])

    # A pass that is never evaluated counts each layer's calls, since some models run a layer more than once.
    calls: Counter[int] = Counter()

    def count(layer: Any, output: Any) -> Any:
        calls[id(layer)] += 1
        return output

    def release(layer: Any, output: Any) -> Any:
        mx.eval(output)
        calls[id(layer)] -= 1
        if not calls[id(layer)]:
            layer.apply(lambda _: mx.array(0))
            mx.clear_cache()
        is_last = not calls.total() and isinstance(output, mx.array) and output.shape[:-1] == tokens.shape
        return output.flatten(0, 1)[places][None] if is_last else output  # the head needs no other position

    after = count
    for layer in model.layers:
        _wrap(layer, lambda layer, output: after(layer, output))
    model(tokens[:1, :1])
    after = release
    logits = model(tokens).flatten(0, 1)
    return np.array((logits if len(logits) == len(places) else logits[places]).astype(mx.float32))


def _wrap(layer: Any, after: Callable[[Any, Any], Any]) -> None:
    """Make `layer` compute in float32, and pass its output through `after`."""
    plain = type(layer)

    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        hidden = [each.astype(mx.float32) for each in arguments[:1]]
        return after(self, plain.__call__(self, *hidden, *arguments[1:], **keywords))

    layer.set_dtype(mx.float32)
    layer.__class__ = type(plain.__name__, (plain,), {"__call__": call})


@dataclass(frozen=True)
class FolderRuntime:
    """A written folder, read back: its tokenizer as mlx-lm or as plain transformers uses it, and its weights in MLX."""

    folder: Path
    load: Callable[[], Any]
    trust_remote_code: bool
    progress: Progress
    as_mlx_lm: bool = False
    respells_tools = False

    @cached_property
    def _files(self) -> ModelFiles:
        return ModelFiles("the shipped model", None, self.folder)

    @cached_property
    def _tokenizer(self) -> Any:
        wrapper = load_tokenizer(self._files, self.trust_remote_code)
        return wrapper if self.as_mlx_lm else wrapper._tokenizer

    def prompt(self, messages: list[Message], tools: list[Json] | None) -> tuple[str, list[int]]:
        tokenizer = self._tokenizer
        try:
            text = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template can raise anything
            raise RenderError(first_line(error)) from None
        return text, self.encode(text)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def stops_at(self, token: int) -> bool:
        if self.as_mlx_lm:
            return token in self._tokenizer.eos_token_ids
        # transformers' `generate` does not look at the tokenizer.
        return token in np.ravel(self._files.read_json("generation_config.json").get("eos_token_id", ()))

    def read(self, rows: list[ProofRow]) -> LogProbs:
        return read_model(self.load, rows, "the shipped model", self.progress)
