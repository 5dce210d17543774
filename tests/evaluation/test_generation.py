"""Batched generation gives mlx-lm's plain answers, within the memory that it is given."""

import mlx_lm
import pytest
from mlx_lm.models.cache import KVCache
from support import words

from mlx_dataprep.evaluation.generation import batch_size, generate


@pytest.mark.parity
def test_batches_give_the_answers_of_one_at_a_time(model, monkeypatch):
    loaded, tokenizer = mlx_lm.load(str(model))
    prompts = [tokenizer.encode(words(1 + 5 * n % 11, n)) for n in range(7)]
    plain = [[each.token for each in mlx_lm.stream_generate(loaded, tokenizer, ids, max_tokens=6)] for ids in prompts]
    stop = plain[0][3]
    expected = [(ids[: ids.index(stop)], True) if stop in ids else (ids, False) for ids in plain]
    sizes = {room: batch_size(loaded, prompts, 6, room) for room in (None, 2**20, 0)}
    assert sizes[None] == 7 > sizes[2**20] > sizes[0] == 1
    assert all(generate(loaded, {stop}, prompts, 6, room) == expected for room in sizes)

    monkeypatch.delattr(KVCache, "merge")  # as for a model whose cache cannot be batched
    assert batch_size(loaded, prompts, 6, None) == 1 and generate(loaded, {stop}, prompts, 6) == expected
