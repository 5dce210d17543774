"""Rows in two splits, and the ways to part them."""

import random
from pathlib import Path

import pytest
from support import chat, chats, read_jsonl, write_data

from mlx_dataprep import check, freeze

FIXES = ["split-leak", "prompt-leak"]


def prompts(rows):
    return {row["messages"][0]["content"] for row in rows}


@pytest.mark.parametrize("seed", range(10))
def test_the_fixes_leave_held_out_rows_whole_and_untrained(seed):
    generator, pool = random.Random(seed), [chat(f"{n // 2}?", f"{n}.") for n in range(60)]
    splits = {name: generator.sample(pool, size) for name, size in (("train", 30), ("valid", 5), ("test", 5))}
    splits["train"] += splits["train"][:3]
    result = freeze(write_data(Path("data"), **splits), "copy", fix=FIXES, allow="duplicate")
    held_out = prompts(splits["valid"] + splits["test"])
    splits["train"] = [row for row in splits["train"] if not prompts([row]) & held_out]
    assert {name: read_jsonl(Path(f"copy/{name}.jsonl")) for name in splits} == splits
    assert (
        len(read_jsonl(Path("copy/rejected.jsonl"))) == 33 - len(splits["train"]) == result.report.changes["rejected"]
    )


def test_the_fix_must_be_named_and_hides_nothing():
    data = write_data(Path("data"), train=chats(9), valid=chats(1) * 2 + chats(4, 20), test=chats(4, 23))
    assert "split-leak" in check(data, fix="all").errors
    report = check(data, fix="split-leak")
    assert report.errors == {"duplicate": 1}
    assert [each.file for each in report.findings if each.rule == "split-leak" and not each.left_out] == [
        "data/test.jsonl"
    ]


def test_a_leak_is_taken_out_of_train():
    data = write_data(Path("data"), train=chats(20), test=[*chats(2), chat(*prompts(chats(1, 5)), "Other.")])
    suggestion = check(data).suggestion
    assert suggestion.args == ["--fix", "split-leak", "--fix", "prompt-leak"]
    assert (suggestion.rows_dropped, suggestion.dropped) == (3, {"prompt-leak": 1, "split-leak": 2})


@pytest.mark.parametrize("train", [chats(40), chats(40, 50)])
def test_splits_that_are_copies_are_split_again(train):
    data = write_data(Path("data"), train=train, valid=chats(40), test=chats(40))
    suggestion = check(data).suggestion
    assert suggestion.args == ["--resplit"] and suggestion.rows_moved and not suggestion.warnings
    result = freeze(data, "copy", resplit=True)
    rows = [read_jsonl(Path(f"copy/{name}.jsonl")) for name in ("train", "valid", "test")]
    count = len(prompts(train + chats(40)))
    assert [len(each) for each in rows] == [count * 0.8, count * 0.1, count * 0.1]
    assert len(set().union(*map(prompts, rows))) == count
    assert freeze("copy").copy.id == result.copy.id
