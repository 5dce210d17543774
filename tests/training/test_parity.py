"""Our loop beside the installed `mlx_lm.lora`, and beside copies of it that have changed as a later release might."""

import os
import shutil
import sys
from pathlib import Path

import mlx_lm
import pytest
from runs import SCRIPTS, Notes, attempted, contents, launched, read_record, run
from support import chat, chats, words, write_data

from mlx_dataprep.errors import UsageError

pytestmark = pytest.mark.parity
# No two of the periods divide each other, the batches have two widths, and validation takes a sample.
SETTINGS = """
train: true
num_layers: 2
batch_size: 2
iters: 11
grad_accumulation_steps: 3
steps_per_eval: 4
save_every: 5
val_batches: 1
learning_rate: 1e-2
trust_remote_code: true
"""
DROPOUT = "lora_parameters: {rank: 4, scale: 10.0, dropout: 0.1}\n"


@pytest.fixture(autouse=True)
def _data(_isolated):
    write_data(Path("data"), train=[*chats(7), chat(words(30), "Yes.")], valid=chats(6, 50))


def weights(folder):
    return {name: content for name, content in contents(folder).items() if name.endswith(".safetensors")}


def plain_flags(model):
    return ["--model", str(model), "--data", "data", "-c", "r.yaml", "--adapter-path", "plain"]


@pytest.mark.parametrize(
    "more",
    [
        DROPOUT + "grad_checkpoint: true",
        pytest.param("fine_tune_type: dora\noptimizer: adamw", marks=pytest.mark.slow),
        pytest.param("fine_tune_type: full\noptimizer: adafactor", marks=pytest.mark.slow),
    ],
    ids=["lora", "dora", "full"],
)
def test_our_loop_gives_the_files_of_the_stock_command(model, more):
    Path("r.yaml").write_text(SETTINGS + more)
    launched(model, config="r.yaml")
    stock = launched(model, notes := Notes(), config="r.yaml", adapter_path="stock", stock=True)
    assert len(weights("stock")) == 3
    assert weights("adapters") == weights("stock")
    ours, theirs = (read_record(folder, "adapter_config.json") for folder in ("adapters", "stock"))
    assert {name for name in theirs if ours[name] != theirs[name]} <= {"adapter_path", "config"}
    assert ours["trust_remote_code"] is True  # which mlx_lm.lora loses from a recipe
    assert ours["adapter_path"] == os.path.abspath("adapters")
    assert (stock.stock, stock.saved_iteration, "no stop at NaN" in notes.text) == (True, 11, True)


@pytest.mark.slow
def test_two_ranks_give_the_files_of_mlx_lm_on_two_ranks(model):
    Path("r.yaml").write_text(SETTINGS + DROPOUT)
    launched(model, config="r.yaml", hosts="127.0.0.1,127.0.0.1")
    launcher = [SCRIPTS / "mlx.launch", "--hosts", "127.0.0.1,127.0.0.1", "--starting-port", "28741", "--"]
    run([*launcher, sys.executable, "-m", "mlx_lm", "lora", *plain_flags(model)])
    assert weights("adapters") == weights("plain")


@pytest.mark.parametrize(
    "option", [{"train_on": "last"}, {"keep_best": True}, {"resume": True}, {"trial": True}, {"sweep": "rank=2,4"}]
)
def test_stock_refuses_what_needs_our_loop(model, option):
    with pytest.raises(UsageError, match=f"cannot honour --{next(iter(option)).replace('_', '-')}"):
        attempted(model, stock=True, **option)


@pytest.mark.slow
def test_a_stock_run_that_saves_nan_is_no_success(model):
    result = attempted(model, stock=True, iters=3, learning_rate=1e30)
    assert (result.ok, read_record("adapters")["outcome"]) == (False, "non-finite")


def use_edited_mlx_lm(monkeypatch, file, *edits):
    """The trainer's process finds the copy first."""
    copy = shutil.copytree(Path(mlx_lm.__file__).parent, Path("later/mlx_lm").absolute())
    text = (copy / file).read_text("utf-8")
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (copy / file).write_text(text, "utf-8")
    monkeypatch.setenv("PYTHONPATH", str(copy.parent), prepend=os.pathsep)


@pytest.mark.parametrize(
    "edit",
    [
        (
            "    train(\n        model=model,",
            "    from .tuner import trainer\n    trainer.train(\n        model=model,",
        ),
        pytest.param(("optimizer=opt,", "opt=opt,"), marks=pytest.mark.slow),
    ],
    ids=["another call", "another keyword"],
)
def test_an_mlx_lm_that_passes_the_seam_by_trains_nothing_and_points_to_stock(model, monkeypatch, edit):
    use_edited_mlx_lm(monkeypatch, "lora.py", edit)
    with pytest.raises(UsageError, match="--stock"):
        attempted(model, iters=2, batch_size=1)
    assert not list(Path("adapters").glob("*.safetensors"))
