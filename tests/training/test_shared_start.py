"""Whole runs with a shared start."""

from pathlib import Path

import numpy as np
import pytest
from runs import launched, metric, same_weights
from safetensors.numpy import load_file
from support import chat, system, words, write_data

pytestmark = pytest.mark.slow

SETTINGS = {"train_on": "assistant", "grad_checkpoint": True, "learning_rate": 1e-3, "iters": 4, "save_every": 2}


def write_rows(starts):
    rows = [[system(words(100, n % starts)), *chat(f"{n} {words(3, n)}?", words(2, n))["messages"]] for n in range(20)]
    rows = [{"messages": messages} for messages in rows]
    write_data(Path("data"), train=rows[:16], valid=rows[16:])


def test_it_gives_the_adapter_and_the_losses_of_a_run_without_it(model):
    write_rows(1)
    assert launched(model, adapter_path="shared", **SETTINGS).shared_start
    assert not launched(model, adapter_path="plain", shared_start=False, **SETTINGS).shared_start
    np.testing.assert_allclose(metric("shared", "val_loss"), metric("plain", "val_loss"), rtol=1e-5)
    shared, plain = (load_file(f"{name}/adapters.safetensors") for name in ("shared", "plain"))
    learned = [name for name in plain if name.endswith("lora_b")]
    assert all(np.linalg.norm(shared[name] - plain[name]) < 0.01 * np.linalg.norm(plain[name]) for name in learned)


def test_token_batches_by_prefix_resume_exactly_on_two_ranks(model):
    write_rows(2)
    settings = SETTINGS | {"order": "prefix", "batch_tokens": 400, "hosts": "127.0.0.1,127.0.0.1"}
    assert launched(model, adapter_path="whole", **settings).shared_start
    launched(model, adapter_path="halves", **settings | {"iters": 1})
    launched(model, adapter_path="halves", resume=True, **settings)
    assert same_weights("whole/adapters.safetensors", "halves/adapters.safetensors")
