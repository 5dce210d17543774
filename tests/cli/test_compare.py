"""`compare`: one dataset, several models."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import chat, chats, cli, system, words, write_jsonl

from mlx_dataprep import DataprepError, check, freeze
from mlx_dataprep.commands.compare import _for_model, compare_models
from mlx_dataprep.reports.comparison import comparison_text, write_comparison
from mlx_dataprep.settings.merge import load_settings

SETTINGS = {"num_layers": 2, "batch_size": 1, "max_seq_length": 64, "memory": "8GiB"}


@pytest.fixture
def data():
    rows = [*chats(5), chat("Long?", words(99)), {"messages": [system("Be brief."), *chat("a", "b")["messages"]]}]
    return write_jsonl(Path("t.jsonl"), rows)


def test_the_reports_are_checks_and_a_pipe_is_enough(data, model, model_with):
    models = [str(model), str(model_with("refuses-system"))]
    flags = [word for name, value in SETTINGS.items() for word in (f"--{name.replace('_', '-')}", value)]
    flags += ["--model", models[0], "--model", models[1], "--json", "--report", "out.md"]
    done = cli("compare", "/dev/stdin", *flags, input=data.read_text())
    assert done.returncode == 0, done.stderr
    alone = [check(data, model=name, **SETTINGS).to_json() for name in models]
    for found, expected in zip(json.loads(done.stdout.replace("/dev/stdin", "t.jsonl"))["models"], alone, strict=True):
        assert all(found[key] == expected[key] for key in ("ok", "model", "splits", "findings", "counts", "plan"))
    assert "| error template-error | - | 1 |" in Path("out.md").read_text()


def test_the_table_and_the_page(data, model, model_with):
    shutil.copytree(model, "<b>@one")
    names = ["<b>@one", str(model_with("refuses-system"))]
    result = compare_models([str(data)], names, load_settings(SETTINGS | {"overflow": "drop"}))
    lines = [line.split() for line in comparison_text(result).splitlines()]
    assert ["Check", "PASSED", "FAILED"] in lines
    assert ["Tokens", *(f"{report.splits['train'].tokens.total:,}" for report in result.reports)] in lines
    write_comparison(result, Path("out.html"))
    assert "&lt;b&gt;@one" in Path("out.html").read_text()
    assert "<b>@one" not in Path("out.html").read_text()


def test_each_model_gets_its_hours(data, model):
    def text(**flags):
        settings = load_settings(SETTINGS | {"overflow": "drop", "iters": 10**6} | flags)
        return comparison_text(compare_models([str(data)], [str(model)], settings))

    assert re.search(r"^Time +[\d.]+ to [\d.]+ hours$", text(machine="m4-16gb"), re.MULTILINE)
    assert "--machine m4-16gb" in text()


def test_a_frozen_copy_brings_its_settings(model, model_with):
    freeze(write_jsonl(Path("t.jsonl"), chats(4)), "copy", model=model, mask_prompt=True, **SETTINGS)
    result = compare_models(["copy"], [str(model), str(model_with("prints-date"))], load_settings({"num_layers": 2}))
    assert [(each.mask, each.max_seq_length, len(each.notes)) for each in result.reports] == [
        ("stock", 64, 0),
        ("stock", 64, 1),
    ]


def test_revisions():
    Path("r.yaml").write_text("model: org/a\ndataprep: {revision: v1}")
    settings = load_settings({}, "r.yaml")
    found = [_for_model(settings, name) for name in ("org/a", "org/b", "org/a@refs/pr/2")]
    assert [(each.trainer.model, each.options.revision) for each in found] == [
        ("org/a", "v1"),
        ("org/b", None),
        ("org/a", "refs/pr/2"),
    ]
    for names in ([], ["org/a@"], [".@v1"]):
        with pytest.raises(DataprepError, match=r"--model|no revisions"):
            compare_models(["t.jsonl"], names, settings)
