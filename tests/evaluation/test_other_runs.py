"""`eval` on runs with preferences, with another template, and without a mask."""

import math
import shutil
from pathlib import Path

import pytest
from evaluating import change_weights
from runs import metric
from support import TEMPLATES, build_model, chat, write_data, write_jsonl

from mlx_dataprep.commands.eval import evaluate
from mlx_dataprep.errors import UsageError
from mlx_dataprep.reports.evaluation_page import evaluation_page

pytestmark = pytest.mark.slow


def project(rows, template="plain", **options):
    def prepare():
        build_model(Path("tiny"), template, **options)
        write_data(Path("data"), train=rows[:12], valid=rows[12:])

    return prepare


def test_a_preference_run(trained):
    pairs = [{"prompt": f"{n} amber?", "chosen": "tide reed wren", "rejected": "zinc"} for n in range(24)]
    home = trained(project(pairs), iters=12, learning_rate=1e-3, val_batches=-1)
    result = evaluate(home / "adapters", samples=4, max_tokens=8)
    assert result.adapter.exact_match == 1 and result.base.stop_rate == 0
    assert (result.verdict, result.objective, result.base.loss) == ("better", "dpo", pytest.approx(math.log(2)))
    assert result.adapter.loss < metric(home / "adapters", "val_loss")[-1][1] * 1.01
    accuracy = result.adapter.metrics["reward_accuracy"]
    assert (accuracy.value, result.baselines) == (1, {"longer_answer": 1}) and 0.7 < accuracy.low < 0.8
    assert any("only length" in each for each in result.warnings) and "longer answer" in evaluation_page(result)

    swapped = [pair | {"prompt": f"{n}?", "chosen": "zinc", "rejected": pair["chosen"]} for n, pair in enumerate(pairs)]
    assert evaluate(home / "adapters", write_jsonl(Path("swapped.jsonl"), swapped), samples=0).verdict == "worse"
    with pytest.raises(UsageError, match="needs rows like"):
        evaluate(home / "adapters", write_jsonl(Path("chats.jsonl"), [chat("a", "b")]))
    change_weights(idle := Path(shutil.copytree(home / "adapters", "idle")), lambda each: each * 0)
    assert evaluate(idle, samples=0).verdict == "not-proven"


def test_a_run_with_its_own_template_stops_at_its_turn_end(trained):
    rows = [chat(f"{n}?", "tide") for n in range(16)]
    settings = {"chat_template": str(TEMPLATES / "plain.jinja"), "iters": 30, "learning_rate": 5e-3}
    home = trained(project(rows, None, stops=()), **settings)
    result = evaluate(home / "adapters", max_tokens=6)
    assert result.ok and result.adapter.exact_match == 1 and "<|open|>" in result.samples[0].prompt
    assert evaluate(home / "adapters", write_jsonl(Path("new.jsonl"), [chat("a?", "tide")]), max_tokens=6).ok


def test_a_turn_end_that_is_printed_as_text_is_broken(trained):
    rows = [chat(f"{n}?", "tide") for n in range(16)]
    settings = {"train_on": "assistant", "allow": ["turn-end-printed"], "iters": 40, "learning_rate": 2e-3}
    result = evaluate(trained(project(rows, stops=()), **settings) / "adapters", max_tokens=8)
    assert result.samples[0].answers["adapter"].text == result.samples[0].reference
    assert (result.verdict, result.adapter.exact_match) == ("broken", 0) and "--chat-template" in result.failures[0]


def test_a_gain_that_is_all_in_the_prompts_is_not_proven(trained):
    rows = [chat(f"{n} amber birch cedar delta ember fjord grove", "tide") for n in range(16)]
    home = trained(project(rows), iters=30, learning_rate=3e-3)
    assert evaluate(home / "adapters", samples=0).ok
    others = [chat(row["messages"][0]["content"].replace(" ", "0 ", 1), "QXZJKQ") for row in rows[12:]]
    result = evaluate(home / "adapters", write_jsonl(Path("others.jsonl"), others), samples=0)
    assert result.gain.low > 0 and result.verdict == "not-proven" and "in the prompts" in result.failures[0]
