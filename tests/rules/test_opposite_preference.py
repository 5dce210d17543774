"""Preference rows that cancel each other."""

from pathlib import Path

import pytest
from support import found, write_jsonl

from mlx_dataprep import check


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def labelled(prompt, answer, label):
    return {"prompt": prompt, "completion": answer, "label": label}


RANKED = [pair("Fruit?", "Plum.", "Leek."), pair("Fruit?", "Leek.", "Slate."), pair("Stone?", "Slate.", "Leek.")]
LABELLED = [labelled("Fruit?", "Plum.", True), labelled("Fruit?", "Slate.", False), labelled("Stone?", "Slate.", True)]


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        (RANKED, []),
        (LABELLED, []),
        ([*RANKED, pair("Fruit?", "Slate. ", "Leek.")], [2, 4]),
        ([*LABELLED, labelled("Fruit?", "Plum.", False)], [1, 4]),
        ([pair("Fruit?", "Plum.", "Plum."), *RANKED], []),
    ],
)
def test_only_rows_that_oppose_each_other_are_named(rows, lines):
    report = check(write_jsonl(Path("train.jsonl"), rows))
    assert [line for rule, line in found(report, "warning") if rule == "opposite-preference"] == lines


def test_a_drop_leaves_out_both_rows():
    data = write_jsonl(Path("train.jsonl"), [*RANKED, pair("Fruit?", "Slate.", "Leek.")])
    assert check(data, drop="opposite-preference").dropped == {"opposite-preference": 2}
