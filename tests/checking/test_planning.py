"""The plan as a check makes it, from real rows."""

import json
from pathlib import Path

import pytest
from support import build_model, chat, chats, words, write_data, write_jsonl

from mlx_dataprep import check


def rules(report):
    return [(finding.rule, finding.severity) for finding in report.findings]


@pytest.fixture
def data():
    return write_data(Path("data"), train=chats(8))


@pytest.fixture
def tiny(model):
    return {"model": model, "num_layers": 2, "batch_size": 1}


@pytest.mark.parametrize(
    ("settings", "warned"),
    [({"epochs": 10}, False), ({"epochs": 11}, True), ({"iters": 88}, True), ({"iters": 80}, False)],
)
def test_many_epochs_with_and_without_a_model(data, tiny, settings, warned):
    expected = [("many-epochs", "warning")] * warned
    assert rules(check(data, **tiny, **settings)) == rules(check(data, batch_size=1, **settings)) == expected


def test_the_default_length_is_judged_only_with_a_model(data, tiny):
    assert rules(check(data)) == []
    assert "the default of 1,000" in check(data, **tiny).findings[0].message
    assert rules(check(data, **tiny, early_stop=3, valid_size=2)) == []


@pytest.mark.parametrize(
    ("settings", "rule", "words"),
    [
        ({"keep_best": True}, "invalid-setting", "--valid-size"),
        ({"early_stop": 2, "valid_size": 2, "val_batches": 0}, "invalid-setting", "--val-batches -1"),
        ({"keep_best": True, "valid_size": 2}, "ignored-setting", "--steps-per-eval 4"),
        ({"early_stop": 4, "valid_size": 2, "steps_per_eval": 10}, "ignored-setting", "can never stop"),
        ({"loss": "lean"}, "invalid-setting", "--train-on"),
        ({"batch_tokens": 500}, "invalid-setting", "--train-on"),
        ({"batch_tokens": 500, "train_on": "all", "batch_size": 2, "iters": 2}, "ignored-setting", "batch_size"),
    ],
)
def test_settings_that_need_another(data, tiny, settings, rule, words):
    finding = check(data, **tiny | {"iters": 40} | settings).findings[0]
    assert finding.rule == rule
    assert words in f"{finding.message} {finding.hint}"


def test_enough_validations_raise_nothing(data, tiny):
    assert rules(check(data, **tiny, iters=40, early_stop=3, valid_size=2, steps_per_eval=10)) == []


def test_a_row_longer_than_the_token_budget(model):
    data = write_jsonl(Path("train.jsonl"), [*chats(2), chat(words(150), "Yes.")])
    settings = {"model": model, "num_layers": 2, "train_on": "assistant", "epochs": 1}
    (finding,) = check(data, **settings, batch_tokens=100).findings
    assert (finding.rule, finding.severity, finding.line) == ("invalid-setting", "error", 3)
    assert rules(check(data, **settings, batch_tokens=int(finding.hint.split()[2].rstrip(",")))) == []
    assert check(data, **settings, batch_tokens=100, max_seq_length=100, overflow="drop").ok


def test_only_ids_that_rows_use_must_be_in_the_embedding(model):
    size = json.loads((model / "config.json").read_text())["vocab_size"]
    model = build_model(Path("model"), plain_tokens=["<added>"], vocab_size=size)
    settings = {"model": model, "num_layers": 2, "batch_size": 1, "iters": 1}
    assert rules(check(write_jsonl(Path("a.jsonl"), chats(2)), **settings)) == []
    (finding,) = check(write_jsonl(Path("b.jsonl"), [*chats(2), chat("Is <added> new?", "Yes.")]), **settings).findings
    assert (finding.rule, finding.severity, finding.line) == ("invalid-setting", "error", 3)


PAIRS = [{"prompt": f"{n} {words(30, n)}?", "chosen": "Yes.", "rejected": "No, never."} for n in range(4)]
LABELLED = [{"prompt": f"{words(5, n)}?", "completion": words(3, -n), "label": n % 2 == 0} for n in range(4)]


@pytest.mark.parametrize(
    ("rows", "settings", "objective", "batches"),
    [
        (PAIRS, {"batch_size": 2}, "dpo", 2),
        (PAIRS, {"objective": "simpo", "gamma": 1, "batch_tokens": 4000}, "simpo", 1),
        (LABELLED, {"batch_size": 2, "beta": 0.2}, "kto", 2),
        (LABELLED, {"objective": "sft"}, "sft", 2),
    ],
)
def test_preference_rows_get_a_plan_with_no_flag_for_the_mask(tiny, rows, settings, objective, batches):
    report = check(write_jsonl(Path("train.jsonl"), rows), **tiny | settings, iters=2)
    assert (report.ok, report.plan.objective, report.plan.batches) == (True, objective, batches)
    assert not {"invalid-setting", "ignored-setting"} & report.counts.keys()
    assert report.plan.peak_bytes > report.plan.least_bytes


@pytest.mark.parametrize(
    ("rows", "settings", "rule", "severity"),
    [
        (chats(4), {"objective": "dpo"}, "invalid-setting", "error"),
        (PAIRS, {"objective": "kto"}, "invalid-setting", "error"),
        (LABELLED, {"objective": "orpo"}, "invalid-setting", "error"),
        (LABELLED, {}, "invalid-setting", "warning"),  # a batch of one row
        (chats(4), {"beta": 0.1}, "ignored-setting", "warning"),
        (PAIRS, {"gamma": 0}, "ignored-setting", "warning"),
    ],
)
def test_an_objective_must_suit_the_rows_and_its_settings(rows, settings, rule, severity):
    report = check(write_jsonl(Path("train.jsonl"), rows), batch_size=1, **settings)
    assert (rule, severity) in rules(report)
    assert report.suggestion is None


def test_pairs_among_other_rows_fail_without_a_crash(tiny):
    for rows in ([*PAIRS, *chats(1)], [*chats(4), PAIRS[0]]):
        assert not check(write_jsonl(Path("train.jsonl"), rows), **tiny).ok


def test_fit_says_what_it_chose(data, tiny):
    settings = tiny | {"batch_size": 8, "epochs": 2}
    report = check(data, **settings, fit=True, memory=str(check(data, **settings).plan.needed_bytes // 2))
    size = report.plan.fitted["batch_size"]
    assert f"--grad-checkpoint --batch-size {size} --grad-accumulation-steps {8 // size}." in report.notes[0]
    assert (report.findings, report.plan.epochs) == ([], 2)
