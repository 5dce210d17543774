"""`train` as a function."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from runs import descendants, read_record
from support import chats, write_data

from mlx_dataprep.commands.train import train


@pytest.fixture
def settings(model):
    return {"data": write_data(Path("data"), train=chats(4)), "model": model, "num_layers": 2, "trial": False}


def test_it_trains_from_any_thread_and_prints_nothing(settings, capfd):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(train, iters=2, progress=(events := []).append, **settings).result()
    assert (events[-1].step, events[-1].done, events[-1].total) == ("Training", 2, 2)
    assert (result.ok, result.adapter_path, result.metrics[-1]["iteration"]) == (True, Path("adapters"), 2)
    assert result.to_json()["run"]["outcome"] == "finished"
    assert capfd.readouterr() == ("", "")


def test_a_failed_check_is_a_result(settings):
    write_data(Path("data"), train=[*chats(4), b"{broken"])
    result = train(iters=2, **settings)
    assert (result.ok, result.kind, result.to_json()["errors"]) == (False, "check-failed", {"invalid-json": 1})


@pytest.mark.parametrize("error", [KeyboardInterrupt, pytest.param(ZeroDivisionError, marks=pytest.mark.slow)])
def test_ctrl_c_or_a_failing_callback_leaves_no_process_and_a_true_record(settings, error):
    before, sent = descendants(os.getpid()), []

    def progress(event):
        if event.step == "Training" and event.done and not sent:
            sent.append(event)
            signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else 1 / 0

    with pytest.raises(error):
        train(iters=10**6, progress=progress, **settings)
    assert (sent[0].total, sent[0].unit) == (10**6, "iteration")
    assert set(descendants(os.getpid())) <= set(before)
    assert read_record("adapters")["outcome"] == ("interrupted" if error is KeyboardInterrupt else "failed")
