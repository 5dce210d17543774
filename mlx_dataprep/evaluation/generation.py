"""Greedy generation with mlx-lm, in batches that fit the memory."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import make_prompt_cache

from mlx_dataprep.progress import SILENT, Progress

LARGEST_BATCH = 32
_PREFILL_ROWS, _PREFILL_TOKENS = 4, 512  # prompts are read in pieces of this size, to bound their activations
_CACHE_STEP = 256  # mlx-lm grows a cache by this many tokens
_CACHE_COPIES = 3  # a batch's cache is copied when a row joins or leaves it
_MOST_DIFFERENT = 0.15  # the probability that 16-bit rounding may move between the tokens of one step


class Continuation(NamedTuple):
    ids: list[int]  # without the stop token
    stopped: bool


class _Step(NamedTuple):
    prompt: int
    token: int
    log_probabilities: Any


def generate(
    model: Any,
    stops: Collection[int],
    prompts: Sequence[list[int]],
    max_tokens: int,
    room_bytes: int | None = None,
    progress: Progress = SILENT,
) -> list[Continuation]:
    """Answer each prompt. `room_bytes` is the memory that is free beside the model."""
    size = batch_size(model, prompts, max_tokens, room_bytes)
    written: list[list[int]] = [[] for _ in prompts]
    for step in (
        _batched(model, stops, prompts, max_tokens, size) if size > 1 else _singly(model, stops, prompts, max_tokens)
    ):
        written[step.prompt].append(step.token)
        if step.token in stops or len(written[step.prompt]) == max_tokens:
            progress.advance(1)
    return [Continuation(ids[:-1], True) if ids[-1] in stops else Continuation(ids, False) for ids in written]


def batch_size(model: Any, prompts: Sequence[list[int]], max_tokens: int, room_bytes: int | None) -> int:
    """How many answers to write at once. It is 1 where mlx-lm's batches do not give this model's plain results."""
    size = min(len(prompts), LARGEST_BATCH)
    try:
        if size > 1 and room_bytes is not None:
            size = min(size, room_bytes // _row_bytes(model, max(map(len, prompts)) + max_tokens))
        return size if size > 1 and _batches_agree(model, max(prompts, key=len)) else 1
    except Exception:  # a model's own cache may raise anything when it is batched
        return 1


def _row_bytes(model: Any, tokens: int) -> int:
    """The memory of one row of a batch: its cache, as the model builds it, and a few copies of its logits."""
    cache = make_prompt_cache(model)
    vocabulary = model(mx.array([[0]]), cache=cache).shape[-1]
    return _CACHE_COPIES * sum(each.nbytes for each in cache) * math.ceil(tokens / _CACHE_STEP) + 16 * vocabulary


def _batches_agree(model: Any, prompt: list[int]) -> bool:
    """Whether a short prompt that is padded beside a longer one gets the probabilities that it gets alone."""
    prompts = [prompt[:5], prompt[:12]]
    together = next(step for step in list(_batched(model, (), prompts, 1, 2)) if step.prompt == 0)
    (alone,) = _singly(model, (), prompts[:1], 1)
    one, other = (mx.softmax(step.log_probabilities.astype(mx.float32)) for step in (together, alone))
    return mx.abs(one - other).sum().item() / 2 <= _MOST_DIFFERENT


def _batched(
    model: Any, stops: Collection[int], prompts: Sequence[list[int]], max_tokens: int, size: int
) -> Iterator[_Step]:
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))  # neighbours then need little padding
    generator = BatchGenerator(
        model,
        max_tokens=max_tokens,
        stop_tokens=[[stop] for stop in stops],
        completion_batch_size=size,
        prefill_batch_size=min(size, _PREFILL_ROWS),
        prefill_step_size=_PREFILL_TOKENS,
    )
    with closing(generator):
        numbers = dict(zip(generator.insert([list(prompts[number]) for number in order]), order, strict=True))
        while responses := generator.next_generated():
            yield from (_Step(numbers[each.uid], each.token, each.logprobs) for each in responses)


def _singly(model: Any, stops: Collection[int], prompts: Sequence[list[int]], max_tokens: int) -> Iterator[_Step]:
    for number, prompt in enumerate(prompts):
        steps = generate_step(mx.array(prompt), model, max_tokens=max_tokens, prefill_step_size=_PREFILL_TOKENS)
        for token, log_probabilities in steps:
            yield _Step(number, token, log_probabilities)
            if token in stops:
                break
