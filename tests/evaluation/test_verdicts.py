"""`eval` on a real classifier, and on worthless things that look like it."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from evaluating import change_weights, edit_json, fuse, tickets
from support import build_model, chat, cli, read_jsonl, write_data, write_jsonl

from mlx_dataprep.commands.eval import evaluate
from mlx_dataprep.errors import ModelError, OutputError, SourceError, UsageError
from mlx_dataprep.evaluation.summary import read_summary
from mlx_dataprep.reports.evaluation import evaluation_text
from mlx_dataprep.reports.evaluation_page import evaluation_page


def earlier(classifier, iteration, name):
    """The classifier's run as it stood after some steps."""
    folder = Path(shutil.copytree(classifier / "adapters", name))
    shutil.copy(folder / f"{iteration:07d}_adapters.safetensors", folder / "adapters.safetensors")
    return folder


def test_a_classifier_that_works(labeller, capsys):
    events = []
    result = evaluate(labeller, require="accuracy>=0.9", few_shot=3, max_tokens=4, progress=events.append)
    answer = json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert (answer["verdict"], answer["task"], answer["baselines"]) == ("better", "label", {"majority": 1 / 3})
    assert answer["adapter"]["confusion"] == {label: {label: 8} for label in ("reed", "tide", "wren")}
    assert 0 < result.gain.low < result.gain.value == pytest.approx(result.base.loss - result.adapter.loss)
    assert answer["few_shot"]["metrics"]["accuracy"]["value"] == 0 and answer["few_shot"]["answers"] == 24
    assert any(event.done == event.total == 24 and event.unit == "answer" for event in events)
    assert capsys.readouterr() == ("", "")
    assert evaluation_text(result, colour=False).endswith("mlx-dataprep ship labeller --format mlx --out shipped")
    assert "Confusion matrix" in evaluation_page(result)

    assert evaluate(labeller, write_jsonl(Path("new.jsonl"), tickets(3, 66)), max_tokens=4).ok
    summary = read_summary(labeller)
    assert (summary["data"]["file"], summary["answers"]) == ("valid.jsonl", 24)
    assert summary["adapter"]["metrics"]["accuracy"]["value"] == 1 and "wren" not in json.dumps(summary)
    change_weights(labeller, lambda each: each * 2)
    assert read_summary(labeller) is None


@pytest.mark.slow
def test_the_command(classifier):
    flags = ["--require", "accuracy.low>99%", "--json", "--report", "page.html", "--save-answers", "saved.jsonl"]
    done = cli("eval", classifier / "adapters", "--samples", "all", "--max-tokens", 4, *flags)
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["ok"], answer["verdict"], len(answer["failures"])) == (1, False, "not-proven", 1)
    assert {"loss", "loss_with_padding", "stop_rate", "repeat_rate", "exact_match", "valid_calls"} <= answer[
        "base"
    ].keys()
    assert "accuracy.low" in Path("page.html").read_text() and len(read_jsonl(Path("saved.jsonl"))) == 24


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda each: each * 0, "not-proven"),
        (lambda each: each * 0.01, "not-proven"),
        (lambda each: each * float("nan"), "broken"),
        (lambda each: mx.random.normal(each.shape, key=mx.random.key(each.size)), "worse"),
    ],
)
def test_a_worthless_adapter_fails_on_its_loss(labeller, change, expected):
    change_weights(labeller, change)
    result = evaluate(labeller, samples=0)
    assert (result.verdict, result.adapter.stop_rate) == (expected, None)
    assert "none that its run saved" in result.warnings[0]
    assert "only the loss was judged" in evaluation_text(result, colour=False) and "FAILED" in evaluation_page(result)
    json.dumps(result.to_json(), allow_nan=False)


def test_an_adapter_that_has_learned_only_which_labels_exist_fails(classifier):
    folder = earlier(classifier, 2, "early")
    assert evaluate(folder, samples=0).ok
    result = evaluate(folder, max_tokens=4)
    assert result.verdict in ("broken", "not-proven") and result.gain.low > 0

    # A look at the loss alone does not erase that. The loss fell by more than 0.9, but not by 90%.
    again = evaluate(folder, samples=0, require=["gain>=90%", f"gain>={result.gain.relative - 0.01:.0%}"])
    assert read_summary(folder)["verdict"] == result.verdict and result.verdict in again.warnings[0]
    assert result.gain.value > 0.9 and len(again.failures) == 1


def test_rows_that_were_trained_on_are_left_out(classifier, labeller):
    respelled = [
        {"completion": answer["content"].upper(), "prompt": f" {asked['content']}"}
        for row in tickets(5)
        for asked, answer in [row["messages"]]
    ]
    new = [{"prompt": "900 amber", "completion": "tide"}]
    with pytest.raises(SourceError, match="trained on every row"):
        evaluate(labeller, write_jsonl(Path("seen.jsonl"), respelled))
    result = evaluate(labeller, write_jsonl(Path("mixed.jsonl"), respelled + new), samples=0)
    assert (result.data["rows"], result.data["rows_trained_on"], result.worst_rows[0].line) == (1, 5, 6)

    # An adapter of plain mlx_lm.lora that went on from the classifier, on other rows.
    later = Path(shutil.copytree(labeller, "later"))
    (later / "run.json").unlink()
    own = {
        "data": str(write_data(Path("more"), train=new).absolute()),
        "resume_adapter_file": "labeller/adapters.safetensors",
    }
    edit_json(later / "adapter_config.json", lambda config: config.update(own))
    with pytest.raises(SourceError, match="trained on every row"):
        evaluate(later, "mixed.jsonl")
    shutil.rmtree("more")
    assert "could not be left out" in evaluate(later, "mixed.jsonl", samples=0).warnings[0]


@pytest.mark.slow
def test_related_rows_count_once(labeller):
    rows = [row | {"customer": n // 4} for n, row in enumerate(tickets(12, 500))]
    path = write_jsonl(Path("rows.jsonl"), rows * 2)
    assert evaluate(labeller, path, samples=0).gain.independent_rows == 12
    result = evaluate(labeller, path, samples=0, group_by="customer")
    assert result.gain.independent_rows == 3 and "1 time in 8" in " ".join(result.warnings)


@pytest.mark.slow
def test_a_fused_model_must_be_this_adapter(classifier):
    run, tiny = classifier / "adapters", classifier / "tiny"
    result = evaluate(run, fused=fuse(tiny, run, "fused"), samples=6, max_tokens=4)
    assert result.ok and result.to_json()["fused"]["gain_kept"] == pytest.approx(1, abs=1e-3)

    # Nearly the same loss, a far lower one, and none of the gain.
    for adapter, fused in (
        (earlier(classifier, 32, "close"), "fused"),
        (earlier(classifier, 2, "early"), "fused"),
        (run, tiny),
    ):
        result = evaluate(adapter, fused=fused, samples=0)
        assert result.verdict == "broken" and "mlx-dataprep ship" in result.failures[0]
        assert (result.fused_match.gain_kept or 0) < 1.5 and read_summary(Path(adapter))["verdict"] == "better"

    edit_json(Path("fused/config.json"), lambda config: config.update(eos_token_id=2))
    (failure,) = evaluate(run, fused="fused", samples=0).failures
    assert "does not stop at <|close|>" in failure
    with pytest.raises(ModelError, match="over the memory budget"):
        evaluate(run, fused="fused", memory="64KiB")
    with pytest.raises(ModelError, match="was not fused from"):
        evaluate(run, fused=build_model(Path("other"), num_hidden_layers=1))


@pytest.mark.slow
def test_rounding_to_16_bits_is_no_mismatch(classifier):
    mlx_lm.convert(str(fuse(classifier / "tiny", classifier / "adapters", "fused")), "half", dtype="bfloat16")
    assert evaluate(classifier / "adapters", fused="half", samples=0).ok


@pytest.mark.slow
def test_several_runs(classifier, labeller):
    runs = [earlier(classifier, 2, "early"), labeller]
    answer = evaluate(runs, samples=0).to_json()
    assert [each["adapter_path"] for each in answer["candidates"]] == ["early", "labeller"]
    assert (answer["best"], answer["lead"]["within_chance"], answer["gain"]["level"]) == ("labeller", False, 0.975)
    result = evaluate([labeller, classifier / "adapters"], samples=6, max_tokens=4)
    assert result.lead.within_chance and "within chance" in evaluation_text(result, colour=False)
    assert "within chance" in evaluation_page(result)


def test_answers_from_elsewhere_and_a_scorer_of_ones_own(labeller):
    Path("mine.py").write_text(
        "def short(answer, reference):\n    print('hi')\n    return len(answer) <= len(reference)\n"
    )
    said = [row["messages"][-1]["content"] for row in tickets(24, 42)]
    path = write_jsonl(Path("given.jsonl"), [{"answer": text} for text in ["I cannot tell.", " REED\n", *said[2:]]])
    demand = "given.short>=1"
    result = evaluate(
        labeller, answers=path, samples=6, scorer="mine.py:short", require=demand, save_answers="saved.jsonl"
    )
    given = result.scores["given"]
    assert given.metrics["accuracy"].value == given.metrics["short"].value == 23 / 24
    assert result.adapter.answers == 6 and result.verdict == "not-proven" and demand in result.failures[0]
    again = evaluate(labeller, answers="saved.jsonl", samples=0).scores["given"]
    assert again.metrics["accuracy"] == result.adapter.metrics["accuracy"]
    with pytest.raises(UsageError, match=r"valid\.jsonl:1, raised ZeroDivisionError"):
        evaluate(labeller, answers=path, samples=0, scorer=lambda answer: 1 / 0)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([{"answer": "a"}] * 23, "has 23 answers, and .* has 24 rows"),
        ([{"answer": "a"}, {"text": "a"}], r"given\.jsonl:2 has no answer"),
        ([{"answer": "a"}, b"{"], r"given\.jsonl:2: "),
        ([{"answer": "a", "row": 25}], "from 1 to 24"),
    ],
)
def test_a_faulty_file_of_answers(labeller, lines, message):
    with pytest.raises(SourceError, match=message):
        evaluate(labeller, answers=write_jsonl(Path("given.jsonl"), lines))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"require": "accuracy"}, "Quote it"),
        ({"require": "acuracy>0.5"}, "Did you mean 'accuracy'"),
        ({"require": "fused.accuracy>0.5"}, "Only these"),
        ({"scorer": "none.py:f"}, "no file"),
        ({"samples": -1}, "--samples"),
        ({"samples": 0, "few_shot": 2}, "needs answers"),
        ({"task": "labels"}, "--task"),
        ({"memory": "lots"}, "--memory"),
    ],
)
def test_misuse_is_refused(labeller, flags, message):
    with pytest.raises(UsageError, match=message):
        evaluate(labeller, **flags)


def test_saved_answers_replace_no_input(classifier):
    with pytest.raises(OutputError):
        evaluate(classifier / "adapters", rows := write_jsonl(Path("rows.jsonl"), tickets(3, 90)), save_answers=rows)


@pytest.mark.slow
def test_forgetting_is_measured_on_other_data(labeller):
    general = write_jsonl(Path("general.jsonl"), [chat(f"Question {n}?", "Quite so, my friend.") for n in range(12)])
    result = evaluate(labeller, general=general, samples=0, require="forgetting<=0")
    lost = result.side_effects.forgetting
    assert lost.rise.value == pytest.approx(lost.adapter / lost.base - 1) and lost.rise.rows == 12 and not result.ok
    for tolerance, warned in ((0, True), (2 * lost.rise.value, False)):
        warnings = evaluate(labeller, general=general, general_tolerance=tolerance, samples=0).warnings
        assert any("Forgetting" in each for each in warnings) is warned
