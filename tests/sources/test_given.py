"""Rows that a Python program hands over."""

from pathlib import Path

import numpy as np
import pytest
from support import chat, chats, found, read_jsonl, write_jsonl

from mlx_dataprep import DataprepError, check, freeze


def data_frame(rows):
    return pytest.importorskip("pandas").DataFrame(rows, index=range(100, 100 + len(rows)))


def dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize("kind", [list, tuple, iter, data_frame, dataset])
def test_rows_are_checked_by_their_number_and_freeze_as_their_file_does(kind):
    report = check(kind([*chats(2), chat("Why?", "")]))
    assert found(report, "error") == [("empty-content", 3)]
    assert (report.findings[0].file, report.suggestion.args) == ("<rows>", ["--drop", "empty-content"])
    rows = list(dataset(chats(3))) if kind is dataset else chats(3)  # older releases of datasets sort the keys
    from_file = freeze(write_jsonl(Path("a.jsonl"), rows), "a").copy
    assert freeze(kind(chats(3)), "b").copy.id == from_file.id


def test_a_map_of_splits_takes_rows_and_paths():
    rows = ({"question": f"{n}?", "answer": np.int64(n)} for n in range(2))
    assert freeze({"train": rows, "validation": write_jsonl(Path("v.jsonl"), chats(1))}, "copy", type="auto").ok
    assert read_jsonl(Path("copy/train.jsonl")) == [chat("0?", "0"), chat("1?", "1")]
    assert found(check({"train": chats(2), "test": chats(1)}), "error") == [("split-leak", 1)]


def test_a_tables_gaps_and_arrays_are_plain_json():
    pandas = pytest.importorskip("pandas")
    rows = [{"messages": np.array(row["messages"])} for row in chats(2)]
    frame = pandas.DataFrame(rows).assign(score=[1.5, np.nan], day=[pandas.Timestamp("2026-03-01"), pandas.NaT])
    assert freeze(frame.assign(n=pandas.array([1, None])), "copy").ok
    extras = {"score": 1.5, "day": "2026-03-01T00:00:00", "n": 1}
    assert read_jsonl(Path("copy/train.jsonl")) == [chats(1)[0] | extras, chats(2)[1]]


def test_class_labels_are_their_names_and_an_unlabelled_row_is_a_finding():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    rows = datasets.Dataset.from_dict({"text": ["Fine.", "Broken.", "Hm."], "label": [1, 0, -1]}, features)
    assert ("invalid-record", 3) in found(freeze(rows, "copy", type="auto", drop=["invalid-record"]).report)
    assert read_jsonl(Path("copy/train.jsonl")) == [chat("Fine.", "good"), chat("Broken.", "bad")]


def test_a_row_that_is_not_json_is_a_finding():
    loop = {}
    loop["self"] = loop
    rows = [*chats(1), {"text": object()}, loop, chat("Hi", "\ud83d"), chats(2)[1] | {"score": float("nan")}, None]
    rules = ["invalid-record", "invalid-record", "lone-surrogate", "nonstandard-constant", "invalid-record"]
    assert found(check(rows), "error") == list(zip(rules, range(2, 7), strict=True))


@pytest.mark.parametrize(("data", "said"), [(7, "Pass a path"), (chat("Hi", "Hello"), "not a split"), ({}, "no split")])
def test_what_holds_no_rows_is_a_usage_error(data, said):
    with pytest.raises(DataprepError, match=said):
        check(data)
