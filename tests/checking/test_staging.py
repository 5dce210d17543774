from pathlib import Path

import pytest
from support import chat, read_jsonl, write_jsonl

from mlx_dataprep.checking.intake import SAMPLE_ROWS
from mlx_dataprep.checking.staging import stage
from mlx_dataprep.errors import SourceError
from mlx_dataprep.settings.dataset import DatasetSpec

TARGET = Path("staged.jsonl")


def test_every_row_is_staged_or_bad_and_keeps_its_place():
    write_jsonl(Path("in/a.jsonl"), [{"question": "q", "answer": "a", "Doc": 7, "x": 1}, b"", b"{", {"question": "q"}])
    Path("in/b.csv").write_text("instruction,output,doc\n\ni,o,8\n")
    staged = stage(DatasetSpec("in", type="auto"), TARGET, keep=("doc",))
    assert read_jsonl(TARGET) == [chat("q", "a") | {"doc": 7}, chat("i", "o") | {"doc": "8"}]
    places = [(staged.files[index].name, line) for index, line in zip(staged.file_index, staged.lines, strict=True)]
    assert places == [("in/a.jsonl", 1), ("in/b.csv", 3)]
    assert [(bad.fault.rule, bad.fault.line, bad.raw) for bad in staged.bad] == [
        ("invalid-json", 3, b"{"),
        ("invalid-record", 4, b'{"question": "q"}'),
    ]
    assert (staged.rows, staged.type, staged.left_out) == (2, "qa, alpaca", ["x"])
    assert [fault.rule for fault in staged.faults] == ["blank-line"]


def test_without_a_type_only_the_container_changes():
    Path("a.json").write_text('[{"z": "é", "instruction": 1.0}, 5]', encoding="utf-16")
    assert stage(DatasetSpec("a.json"), TARGET).type is None
    assert TARGET.read_text(encoding="utf-8") == '{"z": "é", "instruction": 1.0}\n5\n'
    Path("a.csv").write_text("Prompt ;COMPLETION;Note\n007;NA;1,50\n")
    stage(DatasetSpec("a.csv"), TARGET)
    assert read_jsonl(TARGET) == [{"prompt": "007", "completion": "NA", "Note": "1,50"}]


def test_the_trainers_feature_names_are_read_and_written():
    write_jsonl(Path("a.jsonl"), [{"log": [{"from": "human", "value": "q"}]}])
    stage(DatasetSpec("a.jsonl", type="auto"), TARGET, features={"messages": "log"})
    assert read_jsonl(TARGET) == [{"log": chat("q")["messages"]}]


def test_a_mapped_column_may_first_appear_late():
    write_jsonl(
        Path("a.jsonl"), [{"question": "q", "answer": "a"}] * SAMPLE_ROWS + [{"question": "q", "answer": "a", "s": "s"}]
    )
    stage(DatasetSpec("a.jsonl", type="qa", mapping={"system": "s"}), TARGET)
    assert read_jsonl(TARGET)[-1]["messages"][0] == {"role": "system", "content": "s"}


def test_bad_rows_cannot_fill_the_memory(monkeypatch):
    monkeypatch.setattr("mlx_dataprep.checking.staging.MAX_BAD_BYTES", 2000)
    write_jsonl(Path("a.jsonl"), [b"oops"] * 10)
    with pytest.raises(SourceError, match=r"a\.jsonl:1: invalid-json"):
        stage(DatasetSpec("a.jsonl"), TARGET)


def test_a_row_that_grows_too_long_is_rejected_as_its_source_has_it():
    source = write_jsonl(Path("a.jsonl"), [{"question": "q" * 2000, "answer": "a"}])
    [bad] = stage(DatasetSpec("a.jsonl", type="qa"), TARGET, max_line_bytes=2040).bad
    assert (bad.fault.rule, bad.raw) == ("line-too-long", source.read_bytes().strip())
