"""Real runs of a true resume, --keep-best, --early-stop and --grad-clip."""

import json
import shutil
import signal
from pathlib import Path

import mlx_lm
import numpy as np
import pytest
from mlx_lm.tuner import trainer
from mlx_lm.tuner.datasets import CacheDataset, ChatDataset
from runs import (
    Notes,
    attempted,
    contents,
    descendants,
    is_gone,
    launched,
    metric,
    same_weights,
    started,
    summary,
    train_command,
    wait_for,
)
from safetensors.numpy import load_file
from support import chats, read_jsonl, write_data

from mlx_dataprep.runs.folder import RunFolder, checkpoint_name
from mlx_dataprep.runs.state import Best, BestSoFar

ADAPTER = "adapters.safetensors"
# No two of the periods divide each other, and a pass is 5 batches.
RECIPE = """
mask_prompt: true
batch_size: 2
grad_accumulation_steps: 3
save_every: 7
steps_per_eval: 4
steps_per_report: 1
val_batches: 2
lora_parameters: {rank: 4, scale: 10.0, dropout: 0.2}
lr_schedule: {name: cosine_decay, arguments: [3e-2, 200, 1e-3], warmup: 2}
"""


@pytest.fixture(autouse=True)
def _data(_isolated):
    write_data(Path("data"), train=chats(10), valid=chats(6, 50), test=chats(2, 70))
    Path("r.yaml").write_text(RECIPE)


def weight_files(folder):
    return {name: content for name, content in contents(folder).items() if name.endswith(".safetensors")}


@pytest.mark.slow
@pytest.mark.parametrize("keep_best", [False, True])
def test_a_resume_after_a_kill_equals_an_unbroken_run(model, keep_best):
    flags = ["--keep-best"] if keep_best else []
    with started(train_command(model, "data", "-c", "r.yaml", "--iters", 100000, *flags)) as process:
        wait_for(lambda: Path("adapters", checkpoint_name(14)).exists() or process.poll() is not None)
        children = descendants(process.pid)
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, children)))
    iters = RunFolder(Path("adapters")).current_record().last_iteration + 16

    # --keep-best is not repeated, since the record has it.
    resumed = launched(model, notes := Notes(), config="r.yaml", iters=iters, resume=True)
    whole = launched(model, config="r.yaml", iters=iters, keep_best=keep_best, adapter_path="whole")
    assert "The optimizer's state is restored" in notes.text
    assert weight_files("adapters") == weight_files("whole")
    assert (resumed.best, resumed.saved_iteration) == (whole.best, whole.saved_iteration)
    for name in ("train_loss", "val_loss", "learning_rate", "trained_tokens"):
        assert metric("adapters", name) == metric("whole", name)
    assert [path.name for path in Path("adapters").glob("*.state")] == [f"resume-{iters:07d}.state"]


@pytest.mark.slow
def test_a_run_without_a_state_resumes_afresh_and_exactly_from_then_on(model):
    """The second resume lengthens a finished run, whose extra last validation must not shift the later passes."""
    launched(model, config="r.yaml", iters=4)
    Path("adapters/resume-0000004.state").unlink()
    shutil.copytree("adapters", "whole")
    launched(model, notes := Notes(), config="r.yaml", iters=16, resume=True, adapter_path="whole")
    assert "state is not restored" in notes.text
    launched(model, config="r.yaml", iters=9, resume=True)
    launched(model, config="r.yaml", iters=16, resume=True)
    assert same_weights(f"adapters/{ADAPTER}", f"whole/{ADAPTER}")


def loss_by_mlx_lm(model, split):
    network, tokenizer = mlx_lm.load(str(model), adapter_path="adapters")
    rows = CacheDataset(ChatDataset(read_jsonl(Path("data", f"{split}.jsonl")), tokenizer))
    return trainer.evaluate(network, rows, batch_size=2, num_batches=-1)


def test_early_stop_keeps_and_tests_exactly_the_best_validated_weights(model):
    settings = {"batch_size": 2, "iters": 500, "steps_per_eval": 3, "learning_rate": 0.03, "early_stop": 2}
    record = launched(model, train=True, test=True, **settings)
    (_, baseline), *later = metric("adapters", "val_loss")
    iteration, lowest = min(later, key=lambda point: point[1])
    assert lowest < baseline
    assert later[-3][0] == iteration  # two misses, and no more
    assert (record.stopped_early, record.saved_iteration, record.last_iteration) == (True, iteration, later[-1][0])
    assert loss_by_mlx_lm(model, "valid") == pytest.approx(lowest, rel=1e-5)
    assert loss_by_mlx_lm(model, "test") == pytest.approx(record.test_loss, rel=1e-5)
    assert f"Stopped early after {later[-1][0]} of 500" in summary()

    before = contents("adapters")
    again = attempted(model, resume=True, **settings)
    assert (again.kind, "raise --early-stop" in again.message) == ("nothing-left", True)
    assert contents("adapters") == before


def test_when_nothing_beats_the_baseline_the_summary_says_so(model):
    """With a rate of 0 every loss is the same, if each validation takes the same sample of the rows."""
    settings = {"batch_size": 1, "val_batches": 2, "steps_per_eval": 2, "learning_rate": 0.0}
    record = launched(model, early_stop=3, **settings)
    assert len({loss for _, loss in metric("adapters", "val_loss")}) == 1
    assert (record.best.iteration, record.last_iteration) == (1, 5)
    assert "never fell below the baseline" in summary()


def test_only_new_weights_count_and_the_extra_last_validation_is_no_miss():
    selection = BestSoFar()

    def judge(iteration, last_update, loss, scheduled=True):
        return selection.judge(Best(ADAPTER, iteration, loss), last_update, scheduled=scheduled), selection.misses

    assert judge(0, 0, 2.0) == judge(1, 0, 2.0) == (False, 0)  # the baseline, twice
    assert judge(4, 4, 3.0) == (True, 1)  # the best so far, and yet no gain
    assert judge(5, 4, 3.0) == (False, 1)
    assert judge(8, 8, 1.0) == (True, 0)
    assert judge(12, 12, 1.5, scheduled=False) == (False, 0)


def test_grad_clip_bounds_the_norm_of_an_update(model, monkeypatch):
    """`lora_b` starts at zero and takes the whole first gradient, so with SGD at rate 1 it is that gradient."""
    monkeypatch.setenv("MLX_DISABLE_COMPILE", "1")  # spares the C++ compiler kernels that no other test needs
    launched(model, optimizer="sgd", learning_rate=1.0, iters=2, grad_accumulation_steps=2, grad_clip=0.01)
    moved = [tensor for name, tensor in load_file(f"adapters/{ADAPTER}").items() if name.endswith("lora_b")]
    assert np.sqrt(sum(np.square(tensor).sum() for tensor in moved)) == pytest.approx(0.01, rel=1e-3)
    assert json.loads(Path("adapters/run.json").read_text())["settings"]["dataprep"]["grad_clip"] == 0.01
