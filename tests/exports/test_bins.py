import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from support import build_model, chat, chats, cli, read_jsonl, words, write_data, write_jsonl
from tokenizers import Tokenizer

from mlx_dataprep.errors import UsageError

TEXTS = [f"{n} {words(5 + n % 7, n)} 汉字 é\n" for n in range(30)]
ROWS = [{"text": text} for text in TEXTS]


@pytest.fixture
def stream(tokenizer, eos):
    return lambda texts: [id for each in tokenizer.encode_batch(texts) for id in (*each.ids, eos)]


def ids(name, dtype="<u2"):
    return np.fromfile(name, dtype).tolist()


def places(result):
    return [(each["rule"], each["severity"], each["line"]) for each in result["findings"]]


def test_splits_hold_exactly_the_tokenizers_ids(export, run, model, stream):
    write_data(Path("data"), train=ROWS[:25], valid=ROWS[25:])
    result = export("data", "--format", "bin", "--model", model, "--out", "out")
    assert (ids("out/train.bin"), ids("out/val.bin")) == (stream(TEXTS[:25]), stream(TEXTS[25:]))
    assert result["export"]["splits"]["valid"]["documents"] == 5
    assert result["export"]["splits"]["valid"]["tokens"] == len(stream(TEXTS[25:]))
    assert "VERIFIED" in run("verify", "out")
    assert TEXTS[26] + "<|eos|>" in run("show", "out", "--split", "valid", "--line", 2)
    assert TEXTS[25] in run("show", "out/val.bin")


@pytest.mark.slow
def test_workers_on_a_fast_engine_keep_the_order_and_the_lines(export, model, stream):
    texts = [f"{n} {TEXTS[n % 30] * 20}" for n in range(4500)]
    write_jsonl(Path("big.jsonl"), [*({"text": text} for text in texts), {"text": ""}])
    result = export("big.jsonl", "--format", "bin", "--model", model, "--out", "out", "--workers", 2)
    assert result["engine"] == "fastokens"
    assert places(result) == [("empty-content", "warning", 4501)]
    assert ids("out/train.bin") == stream(texts)


@pytest.mark.parametrize(("size", "dtype"), [(2**16, "uint16"), (2**16 + 1, "uint32")])
def test_the_last_id_is_never_wrapped(export, model, size, dtype):
    folder = build_model(Path("wide"))
    described = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = described["model"]["vocab"]
    vocabulary |= {f"filler{n}": n for n in range(len(vocabulary), size - 1)}
    (folder / "tokenizer.json").write_text(json.dumps(described))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["LAST"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_jsonl(Path("a.jsonl"), [{"text": "LAST"}])
    assert export("a.jsonl", "--format", "bin", "--model", folder, "--out", "out")["export"]["dtype"] == dtype
    assert ids("out/train.bin", dtype) == [size - 1, 2]


def test_valid_size_holds_out_what_split_does(export, run, model, stream):
    write_jsonl(Path("a.jsonl"), [*ROWS, ROWS[0]])
    run("split", "a.jsonl", "--out", "parts", "--valid-size", 5)
    export("a.jsonl", "--format", "bin", "--model", model, "--out", "out", "--valid-size", 5)
    for split, name in (("train", "train"), ("valid", "val")):
        assert ids(f"out/{name}.bin") == stream([row["text"] for row in read_jsonl(Path(f"parts/{split}.jsonl"))])


def test_other_containers_are_merged_in_order(export, model, stream):
    Path("a.txt").write_text("one\ntwo\n")
    Path("b.csv").write_text("id,text\n1,three\n")
    Path("c.jsonl.gz").write_bytes(gzip.compress(b'{"text": "four"}\n'))
    Path("d.json").write_text('[\n{"text": "five"},\n"six"]')
    export("a.txt", "b.csv", "c.jsonl.gz", "d.json", "--format", "bin", "--model", model, "--out", "out")
    assert ids("out/train.bin") == stream(["one", "two", "three", "four", "five", "six"])


def test_a_pipe_is_read_whole(model, stream):
    data = "".join(json.dumps(row) + "\n" for row in ROWS)
    assert not cli("export", "/dev/stdin", "--format", "bin", "--model", model, "--out", "out", input=data).returncode
    assert ids("out/train.bin") == stream(TEXTS)


@pytest.mark.parametrize("extra", [(), ("--drop", "duplicate")], ids=["streamed", "checked"])
def test_bad_rows_block_until_dropped_and_are_then_listed(export, model, stream, extra):
    rows = [ROWS[0], b"{broken", {"text": " "}, {"other": "x"}, b'{"text": "a", "text": "b"}', {"text": "x" * 300}]
    write_jsonl(Path("a.jsonl"), [*rows, *ROWS[1:]])
    command = ("a.jsonl", "--format", "bin", "--model", model, "--out", "out", "--max-line-bytes", 200, *extra)
    errors = {2: "invalid-json", 4: "invalid-record", 5: "duplicate-key", 6: "line-too-long"}
    expected = {("empty-content", "warning", 3), *((rule, "error", line) for line, rule in errors.items())}
    assert set(places(export(*command, status=1))) == expected
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl"]

    export(*command, "--allow", "duplicate-key", "--drop", "invalid-json,invalid-record,line-too-long")
    assert ids("out/train.bin") == stream([TEXTS[0], "b", *TEXTS[1:]])
    assert [row["line"] for row in read_jsonl(Path("out/rejected.jsonl"))] == [2, 3, 4, 6]


@pytest.mark.parametrize("rows", [[], [{"text": ""}]])
def test_no_text_is_an_error(export, model, rows):
    write_jsonl(Path("a.jsonl"), rows)
    assert "empty-dataset" in export("a.jsonl", "--format", "bin", "--model", model, "-o", "out", status=1)["counts"]


def test_long_rows_stay_whole_unless_a_limit_is_given(export, model, stream):
    texts = [words(5000), "short"]
    write_jsonl(Path("a.jsonl"), [{"text": text} for text in texts])
    command = ("a.jsonl", "--format", "bin", "--model", model)
    export(*command, "--out", "whole")
    export(*command, "--out", "short", "--max-seq-length", 100, "--overflow", "drop")
    assert (ids("whole/train.bin"), ids("short/train.bin")) == (stream(texts), stream(["short"]))
    assert export(*command, "--out", "no", "--max-seq-length", 100, status=1)["counts"]["too-long"] == 1


def test_chats_go_through_the_template_and_can_have_a_mask(export, run, model, eos):
    from mlx_lm.utils import load_tokenizer

    rows = [*chats(3), chat(words(3000), "long")]
    write_jsonl(Path("a.jsonl"), rows)
    export("a.jsonl", "--format", "bin", "--model", model, "--out", "out", "--train-on", "last")
    reference = load_tokenizer(str(model))
    rendered = [reference.apply_chat_template(row["messages"], return_dict=False) for row in rows]
    assert ids("out/train.bin") == [id for own in rendered for id in (*own, eos)]
    trained = np.fromfile("out/train.bin", "<u2")[np.fromfile("out/train.trained", bool)]
    answers = "".join(row["messages"][-1]["content"] + "<|close|>" for row in rows)
    assert reference.decode(trained.tolist()).replace("<|eos|>", "") == answers
    assert "[trained]long<|close|>" in run("show", "out", "--line", 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--out", "o"), "Choose --format"),
        (("--format", "bin"), "Name one output"),
        (("--format", "bin", "--out", "o"), "Add --model"),
        (("--format", "bin", "--output-prefix", "o"), "is for --format megatron"),
        (("--output-prefix", "o", "--dataset-impl", "lazy"), "Use mmap"),
        (("--output-prefix", "o", "--tokenizer-type", "GPT2BPE"), "is not one of"),
        (("--output-prefix", "o", "--tokenizer-type", "GPT2BPETokenizer"), "needs --vocab-file"),
        (("--output-prefix", "o", "--handler-name", "GeneralInstructHandler"), "'GeneralInstructionHandler'"),
        (("--output-prefix", "o", "--overflow", "drop"), "Add --max-seq-length"),
    ],
)
def test_usage_errors_name_the_way_forward(export, arguments, message):
    write_jsonl(Path("a.jsonl"), ROWS)
    with pytest.raises(UsageError, match=message):
        export("a.jsonl", *arguments)


@pytest.mark.parametrize("name", ["deep.jsonl", "deep.jsonl.gz"])
@pytest.mark.parametrize("flags", [[], ["--valid-size", 3]])
def test_a_deeply_nested_field_does_not_stop_an_export(export, model, name, flags):
    text = "".join(f'{json.dumps(row)[:-1]}, "meta": {"[" * 150}{"]" * 150}}}\n' for row in ROWS).encode()
    Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    result = export(name, "--format", "bin", "--model", model, "--out", "out", *flags)
    assert sum(split["documents"] for split in result["export"]["splits"].values()) == len(ROWS)


def test_warnings_about_content_are_left_to_check_unless_named(export, model):
    write_jsonl(Path("a.jsonl"), [*chats(5), chat("Same?", "Yes."), chat("Same?", "No.")])
    flags = ["a.jsonl", "--format", "bin", "--model", model]
    assert export(*flags, "--out", "all")["counts"] == {}
    assert "conflicting-answers" in export(*flags, "--out", "fewer", "--drop", "conflicting-answers")["dropped"]


def test_no_hint_says_to_do_nothing_beside_a_row_that_is_left_out(run, model):
    Path("a.jsonl").write_text('{"text": "a <|eos|> b"}\n\n{"text": ""}\n')
    said = run("export", "a.jsonl", "--format", "bin", "--model", model, "--out", "out")
    assert "Left out." in said and "Nothing needs" not in said


def test_documents_export_one_for_each_file(export, model, stream):
    Path("docs").mkdir()
    for name, text in zip(("a.md", "dev-setup.md", "unit-test.md"), TEXTS, strict=False):
        Path("docs", name).write_text(text * 2)
    for source, out in (("docs", "one"), ("docs/*.md", "two")):
        export(source, "--format", "bin", "--model", model, "--out", out)
        assert ids(f"{out}/train.bin") == stream([text * 2 for text in TEXTS[:3]])
