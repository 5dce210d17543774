"""What was stored keeps opening, and what scripts rely on keeps its name."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import typer.main
from runs import metric
from support import cli, read_jsonl

import mlx_dataprep
from mlx_dataprep.cli.app import build_app
from mlx_dataprep.rules.registry import rules

STORED = Path(__file__).parent / "stored"
FIRST = STORED / "schema-1"


def test_a_stored_copy_verifies_and_passes(model):
    assert mlx_dataprep.verify(FIRST / "copy").ok
    report = mlx_dataprep.check(FIRST / "copy", model=model, num_layers=2, batch_size=1)
    assert (report.ok, report.mask, report.splits["valid"].rows) == (True, "stock", 2)


def test_a_stored_recipe_gives_the_same_splits():
    copy = mlx_dataprep.freeze(config=FIRST / "recipe.yaml").copy
    for name in ("train.jsonl", "valid.jsonl"):
        assert read_jsonl(copy.path / name) == read_jsonl(FIRST / "copy" / name)


def test_a_stored_run_opens():
    status = json.loads(cli("status", FIRST / "run", "--json").stdout)
    assert (status["outcome"], status["frozen_id"]) == ("finished", mlx_dataprep.verify(FIRST / "copy").id)


def test_no_public_name_is_gone():
    present = {
        "library": mlx_dataprep.__all__,
        "rules": rules(),
        "report": mlx_dataprep.Report(True, [], {}, {}).to_json(),
    }
    for name, command in typer.main.get_command(build_app()).commands.items():
        present[name] = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts)]
    for owner, *names in map(str.split, (STORED / "public.txt").read_text().splitlines()[1:]):
        assert not set(names) - set(present[owner]), owner


def test_no_two_classes_share_a_name():
    sources = (path.read_text("utf-8") for path in Path(mlx_dataprep.__file__).parent.rglob("*.py"))
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.M))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.slow
def test_a_run_that_the_first_release_began_resumes():
    """It was killed in its seventh iteration of eight, and had saved after the fourth."""
    shutil.copytree(STORED / "killed-run", ".", dirs_exist_ok=True)
    assert json.loads(cli("status", "adapters", "--json").stdout)["outcome"] == "interrupted"
    before = metric("adapters", "train_loss")
    done = cli("train", "-c", "recipe.yaml", "--resume")
    assert done.returncode == 0, done.stdout + done.stderr
    record = json.loads(Path("adapters/run.json").read_text())
    assert (record["outcome"], record["resumed_from"], record["saved_iteration"]) == ("finished", 4, 8)
    # The sixth loss follows an update, so it is the same only with the same batches and the optimizer's state.
    after = dict(metric("adapters", "train_loss"))
    assert list(after) == list(range(1, 9))
    assert [after[iteration] for iteration, _ in before] == pytest.approx([loss for _, loss in before], abs=1e-4)
