"""Answers that are labels: their counts and rules, --stratify and --max-rows."""

import random
from collections import Counter
from pathlib import Path

import pytest
from support import chat, chats, found, read_jsonl, words, write_data, write_jsonl

from mlx_dataprep import check, freeze
from mlx_dataprep.rules.answer_labels import are_labels


def tickets(start=0, **counts):
    labels = [label for label, count in counts.items() for _ in range(count)]
    return [chat(f"Ticket {number}?", label) for number, label in enumerate(labels, start)]


def checked(rows, **settings):
    return check(write_jsonl(Path("t.jsonl"), rows), **settings)


def frozen(rows, name, **settings):
    copy = freeze(write_jsonl(Path(f"{name}.jsonl"), rows), name, **settings).copy
    splits = copy.manifest["splits"]
    return {split: sorted(map(str, read_jsonl(copy.path / f"{split}.jsonl"))) for split in splits}


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({"yes": 4, "No": 3, "no": 1}, True),
        ({str(n): 9 for n in range(1, 6)}, True),
        ({f"intent_{chr(97 + n % 26)}{'x' * (n // 26)}": 10 for n in range(77)}, True),
        ({"bug": 60, "billing": 39, words(30): 1}, True),
        ({"yes": 50}, False),
        ({str(n): 9 for n in range(100)}, False),
        ({'{"a": 1}': 9, '{"a": 2}': 9}, False),
        ({words(20, n): 9 for n in range(3)}, False),
        ({words(3, n): 1 for n in range(40)} | {"yes": 30}, False),
    ],
)
def test_which_answers_are_labels(answers, expected):
    assert are_labels(answers) == expected


def test_labels_are_counted_and_their_variants_found():
    variants = [chat(f"Late {n}?", text) for n, text in enumerate(["Late_fee", "late fee.", "late_fee ", "C#", "C"])]
    report = checked([*tickets(late_fee=20, bug=10), *variants])
    assert [line for rule, line in found(report) if rule == "label-variant"] == [31, 32, 33]
    assert list(report.splits["train"].labels.items())[:2] == [("late_fee", 21), ("bug", 10)]
    assert checked(chats(30)).splits["train"].labels is None


def test_a_typo_is_a_variant_and_a_rare_label_is_not():
    report = checked(tickets(billing=30, tier_1=30, biling=1, blilign=1, billnig=1, tier_2=1))
    assert [line for rule, line in found(report) if rule == "label-variant"] == [61, 63]


def test_a_secret_is_not_shown_as_a_label():
    key = "hf_" + "aB3dE5gH7j" * 4
    assert key not in str(checked([*tickets(bug=20, billing=20), chat("Key?", key)]).to_json())


def test_a_label_that_a_split_lacks():
    data = write_data(Path("data"), train=tickets(bug=9, billing=9), valid=tickets(50, bug=3, legal=3))
    messages = [each.message for each in check(data).findings if each.rule == "missing-label"]
    assert messages == ["No row of train has 'legal'.", "No row of valid has 'billing'."]
    assert not check(data, resplit=True, stratify=True, valid_size=3).counts


def test_imbalance():
    assert "label-imbalance" in checked(tickets(bug=95, billing=5)).counts
    assert not checked(tickets(bug=70, billing=30)).counts
    for bad, expected in ((2, True), (8, False)):
        rows = [{"prompt": f"{n}?", "completion": words(9, n), "label": n >= bad} for n in range(20)]
        assert ("label-imbalance" in checked(rows).counts) == expected


@pytest.mark.parametrize("seed", range(8))
def test_stratify_keeps_every_share(seed):
    generator = random.Random(seed)
    counts = {label: generator.choice([3, 10, 40, 150]) for label in "abcde"} | {"f": 60}
    settings = {"valid_size": 15, "test_size": 12, "max_rows": 40, "stratify": True, "data_seed": seed}
    splits, total = checked(tickets(**counts), **settings).splits, sum(counts.values())
    assert [split.rows for split in splits.values()] == [40, 15, 12]
    for split in splits.values():
        assert split.labels.keys() == counts.keys()
        rare = sum(count * split.rows < total for count in counts.values())
        assert all(abs(split.labels[label] - count * split.rows / total) <= 1 + rare for label, count in counts.items())


def test_stratify_keeps_groups_whole_and_earlier_rows_in_place():
    rows = [row | {"user": number // 2} for number, row in enumerate(tickets(bug=40, billing=20, legal=4))]
    settings = {"valid_size": 10, "stratify": True, "group_by": "user"}
    first = frozen(rows, "first", **settings)
    valid = read_jsonl(Path("first/valid.jsonl"))
    assert set(Counter(row["user"] for row in valid).values()) == {2}
    assert len({row["messages"][1]["content"] for row in valid}) == 3
    second = frozen([*rows, *tickets(100, spam=20)], "second", **settings | {"valid_size": 14}, splits_from="first")
    assert set(first["valid"]) < set(second["valid"]) and "spam" in str(second["valid"])


@pytest.mark.parametrize("stratify", [False, True])
def test_a_sample_depends_on_the_seed_and_not_on_the_order(stratify):
    rows, settings = tickets(bug=60, billing=40), {"max_rows": 20, "valid_size": 10, "stratify": stratify}
    sample = frozen(rows, "a", **settings)
    assert len(sample["train"]) == 20 and sample == frozen(rows[::-1], "b", **settings)
    assert sample["train"] != frozen(rows, "c", **settings, data_seed=1)["train"]
    assert sample["valid"] == frozen(rows, "d", **settings | {"max_rows": 500})["valid"]


def test_stratify_without_labels_says_so():
    assert "invalid-setting" in checked(chats(30), stratify=True, valid_size=3).errors
    Path("t.csv").write_text("text,label\n" + "".join(f"Ticket {n},{('bug', 'billing')[n % 2]}\n" for n in range(20)))
    assert check("t.csv", stratify=True, valid_size=2).suggestion.args == ["--type", "auto"]
