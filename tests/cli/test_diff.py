"""`diff`: two versions of a dataset."""

import json
import shutil
from pathlib import Path

import pytest
from support import build_model, chat, chats, cli, system, with_model, words, write_data, write_jsonl

from mlx_dataprep import DataprepError, freeze
from mlx_dataprep.commands.diff import KINDS, diff_versions
from mlx_dataprep.commands.split import split_sources
from mlx_dataprep.settings.merge import load_settings


def diff(old, *new, config=None, **flags):
    return diff_versions(str(old), list(map(str, new)), load_settings(flags, config))


def counts(result):
    return {kind: result.counts[kind] for kind in KINDS if result.counts[kind]}


def test_each_kind_of_change_with_its_lines():
    rows = chats(8)
    freeze(write_data(Path("data"), train=rows[:6], valid=rows[6:]), "copy")
    assert cli("diff", "copy", "data").stdout.splitlines()[-1].startswith("EQUAL")
    edited = chat(rows[1]["messages"][0]["content"], "A new answer.")
    write_data(Path("data"), train=[rows[0], b"", edited, *rows[3:7], *chats(1, 50), b"{"], valid=rows[7:])
    done = cli("diff", "copy", "data", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["equal"]) == (1, False)
    assert found["counts"] == {"added": 2, "removed": 1, "changed": 1, "moved": 1, "unchanged": 5}
    lines = {kind: [[p and p["line"] for p in each.values()] for each in own] for kind, own in found["rows"].items()}
    assert lines == {"added": [[None, 8], [None, 9]], "removed": [[3, None]], "changed": [[2, 3]], "moved": [[1, 7]]}
    text = cli("diff", "copy", "data").stdout
    assert "valid -> train  data/train.jsonl:7, was valid.jsonl:1 (copy/valid.jsonl:1)" in text
    assert "A new answer" not in text + done.stdout


def test_spelling_and_order_of_lines_are_no_change():
    rows = [row | {"id": "é"} for row in chats(5)]
    respelled = [json.dumps(row, sort_keys=True, separators=(",", ":")).encode() + b"\r" for row in reversed(rows)]
    result = diff(write_jsonl(Path("a.jsonl"), rows), write_jsonl(Path("b.jsonl"), respelled))
    assert (result.equal, result.notes) == (True, ["The rows are the same, but in another order."])
    assert counts(diff("a.jsonl", write_jsonl(Path("c.jsonl"), [*rows, rows[0]]))) == {"added": 1}


def test_rows_that_cannot_be_converted_are_compared_too():
    good = {"instruction": "a", "output": "b"}
    files = [write_jsonl(Path(f"{n}.jsonl"), [b"{%d" % n, good]) for n in range(2)]
    assert counts(diff(*files, type="alpaca")) == {"added": 1, "removed": 1}


def test_a_new_system_prompt_shows_the_rows_that_it_moves():
    freeze(write_jsonl(Path("t.jsonl"), chats(100)), "old", test_size=20)
    write_jsonl(Path("t.jsonl"), [{"messages": [system("Be brief."), *row["messages"]]} for row in chats(100)])
    result = diff("old", "t.jsonl")
    assert (counts(result).keys(), result.counts["changed"]) == ({"changed", "moved"}, 100)
    assert all(each.old.source_line == each.new.line for each in result.rows["changed"])
    assert counts(diff("old", "t.jsonl", splits_from="old")) == {"changed": 100}


@pytest.mark.parametrize(
    "settings",
    [
        {"drop": ["duplicate", "invalid-json"], "valid_size": 0.2, "test_size": 4, "data_seed": 3, "order": "shuffle"},
        {"drop": "duplicate,invalid-json", "turns": "each", "mask_prompt": True, "order": "length", "batch_size": 4},
        {"drop": "invalid-json", "allow": "duplicate", "overflow": "drop", "max_seq_length": 64, "train_on": "last"},
        {"drop": "duplicate,invalid-json", "fix": "all", "system": "Be brief.", "remove": "amber", "valid_size": 3},
        {"drop": "duplicate,invalid-json", "type": "auto", "splits_from": "earlier", "valid_size": 8},
    ],
)
def test_a_copy_equals_the_sources_that_made_it(model, settings):
    rows = [*chats(30), *chats(1), b"{", chat("Long?", words(90), "And?", "Done.")]
    freeze(write_jsonl(Path("e.jsonl"), chats(20)), "earlier", valid_size=5, data_seed=9)
    settings = with_model(model) | settings
    assert freeze(write_jsonl(Path("t.jsonl"), rows), "copy", **settings).ok
    assert diff("copy", "t.jsonl", **settings).equal
    assert diff("t.jsonl", "copy").equal, "without flags, the copy's own settings apply"
    assert diff("copy", "copy").equal


def test_a_system_text_that_a_fix_moved_into_the_question(model_with):
    data, settings = write_jsonl(Path("t.jsonl"), chats(9)), with_model(model_with("refuses-system"), fix="all")
    assert freeze(data, "old", system="Be brief.", valid_size=3, **settings).report.fixed["template-error"] == 9
    assert diff("old", data).equal
    assert counts(diff("old", data, system="Be kind.", splits_from="old")) == {"changed": 9}


def test_a_recipe_with_weights():
    write_jsonl(Path("a.jsonl"), chats(20))
    Path("b.csv").write_text("question,answer\n" + "".join(f'"q\n{n}",a{n}\n' for n in range(10)))
    recipe = "datasets: [{path: a.jsonl, weight: 0.5}, {path: b.csv, type: auto, weight: 2.5}]\n"
    Path("r.yaml").write_text(recipe + "val_set_size: 0.2")
    freeze(None, "copy", config="r.yaml")
    assert diff("copy", config="r.yaml").equal
    assert diff("copy", "copy", config="r.yaml").equal
    Path("b.csv").write_text(Path("b.csv").read_text().replace("a3", "other"))
    assert {(each.new.file, each.new.line) for each in diff("copy", config="r.yaml").rows["changed"]} == {("b.csv", 8)}
    Path("r.yaml").write_text(recipe)
    assert [(each.name, each.old, each.new) for each in diff("copy", config="r.yaml").settings] == [
        ("valid_size", 0.2, None)
    ]


def test_a_splits_folder_on_either_side():
    rows = [{"instruction": f"q{n % 19}", "output": "a"} for n in range(20)]
    split_sources([str(write_jsonl(Path("t.jsonl"), rows))], Path("parts"), load_settings({}))
    assert diff("parts", "t.jsonl").equal
    freeze("parts", "copy", drop="duplicate")
    assert diff("copy", "parts").equal
    assert diff("copy", "parts", drop="duplicate").equal


def test_changes_of_model_template_and_settings(model):
    data = write_jsonl(Path("t.jsonl"), chats(4))
    freeze(data, "copy", **with_model(shutil.copytree(model, "tiny")))

    def names(**flags):
        result = diff("copy", data, **flags)
        assert not counts(result)
        return [each.name for each in result.settings]

    assert names(model=model) == []
    assert names(mask_prompt=True, max_seq_length=99) == ["mask_prompt", "max_seq_length"]
    build_model(Path("tiny"), "prints-date")
    assert names() == ["template", "tokenizer"]
    build_model(Path("tiny"), hidden_size=16)
    assert names() == ["model", "tokenizer"]
    shutil.rmtree("tiny")
    assert (names(), "not compared" in diff("copy", data).notes[0]) == ([], True)


def test_what_cannot_be_compared_is_an_error_and_no_difference(model):
    data = write_jsonl(Path("t.jsonl"), [*chats(4), chat("Long?", words(99))])
    freeze(data, "copy", **with_model(shutil.copytree(model, "tiny"), overflow="drop", max_seq_length=64))
    shutil.rmtree("tiny")
    with pytest.raises(DataprepError, match="depend on the local model tiny"):
        diff("copy", data)
    with pytest.raises(DataprepError, match="leaves nothing to train on"):
        diff(data, data, valid_size=9)
    Path("copy/train.jsonl").chmod(0o644)
    Path("copy/train.jsonl").write_text("")
    assert cli("diff", "copy", data).returncode == cli("diff", data, "nothing.jsonl").returncode == 2


def test_data_is_read_with_the_copys_map_and_encoding():
    Path("desk.csv").write_text("ticket,role,content\n1,buyer,Привет\n1,assistant,Hello\n", "cp1251")
    freeze("desk.csv", "copy", type="transcript", map=["user=buyer"], encoding="cp1251")
    assert diff("copy", "desk.csv").equal
    assert not diff("copy", "desk.csv", encoding="koi8-r").equal
    assert not counts(diff("copy", shutil.copy("copy/train.jsonl", "rows.jsonl")))


def test_a_forgotten_recipe_is_pointed_out():
    Path("desk.csv").write_text("ticket,role,content\n1,buyer,Hi\n1,assistant,Hello\n")
    Path("r.yaml").write_text("datasets: [{path: desk.csv, type: transcript, map: {user: buyer}}]")
    freeze(None, "copy", config="r.yaml")
    assert "made with a recipe" in cli("diff", "copy", "desk.csv").stdout
    assert cli("diff", "copy", "-c", "r.yaml").returncode == 0
