"""The Bytes, Shape and Across-rows rules, which need no model."""

import json
from pathlib import Path

import pytest
from support import CALL, TOOLS, assistant, calling, chat, chats, found, system, user, write_data, write_jsonl

from mlx_dataprep import DataprepError, check


def row(*messages, **extra):
    return {"messages": list(messages), **extra}


def raw(record, old, new):
    return json.dumps(record).encode().replace(old, new)


Q, A = user("Why?"), assistant("So.")
ERRORS = [
    ("invalid-json", b'{"messages": ['),
    ("invalid-json", json.dumps(row(Q, A)).encode() * 2),
    ("invalid-json", raw(row(Q, A), b"So.", b"a\tb")),
    ("duplicate-key", raw(row(Q, A), b'"So."', b'"a", "content": "b"')),
    ("duplicate-key", raw(row(Q, A), b'"So."', b'"a", "content": "\\u0022\\u0022\\u0022\\u0022"')),
    ("duplicate-key", raw(row(Q, A), b'{"messages"', b'{"messages": 1, "messages"')),
    ("nonstandard-constant", raw(row(Q, A, n=1), b": 1", b": -Infinity")),
    ("invalid-encoding", raw(row(Q, A), b"So", b"\xe9")),
    ("lone-surrogate", raw(row(Q, A), b"So", b"\\ud83d")),
    ("nesting-too-deep", b"[" * 50_000),
    ("invalid-record", b"7"),
    ("invalid-record", {"messages": "hello"}),
    ("invalid-record", {"messages": []}),
    ("invalid-record", {"words": "hello"}),
    ("invalid-record", row(Q, "So.")),
    ("invalid-record", row(Q, {"content": "So."})),
    ("invalid-record", row(Q, assistant(42))),
    ("invalid-record", row(Q, assistant(["So."]))),
    ("invalid-record", row(Q, assistant("So.", weight=0.5))),
    ("invalid-record", row(Q, A, tools={"name": "x"})),
    ("foreign-format", {"instruction": "Why?", "output": "So."}),
    ("foreign-format", {"conversations": [{"from": "human", "value": "Why?"}]}),
    ("foreign-format", row(Q, assistant([{"type": "text", "text": "So."}]))),
    ("foreign-format", row(Q, A, label=False)),
    ("unsupported-media", row(user([{"type": "image_url", "image_url": {}}]), A)),
    ("mixed-formats", {"text": "hello"}),
    ("mixed-formats", row(Q, A, prompt="a", completion="b")),
    ("unknown-role", row(Q, {"role": "Assistant", "content": "So."})),
    ("role-order", row(Q, user("And?"), A)),
    ("role-order", row(system("Be."), A)),
    ("role-order", row(Q, A, system("Be."), Q, A)),
    ("role-order", row(Q, assistant("I recall."), {"role": "tool", "content": "1"}, A)),
    ("no-final-answer", row(Q, A, user("And?"))),
    ("empty-content", row(Q, assistant(None))),
    ("empty-content", row(user("\u3000\n"), A)),
    ("invalid-tool-call", calling('{"port": ')),
    ("invalid-tool-call", calling("[1]")),
    ("invalid-tool-call", row(Q, assistant("", tool_calls=[{"function": {"arguments": {}}}]))),
    ("invalid-tool-call", raw(calling(), b'"tool_call_id": "c1"', b'"tool_call_id": "c2"')),
    ("ignored-weight", row(Q, assistant("No.", weight=0), user("And?"), A)),
]
WARNINGS = [
    ("blank-line", b" \t"),
    ("byte-order-mark", b"\xef\xbb\xbf" + json.dumps(row(Q, A)).encode()),
    ("unknown-field", row(Q, A, source="web")),
    ("unknown-field", row(Q, assistant("So.", score=1))),
    ("invalid-tool-call", row(Q, assistant("", tool_calls=[CALL]), tools=[{"name": "other"}])),
    *(("mojibake", chat("Why?", text.encode().decode("cp1252"))) for text in ("it’s", "café", "привет", "中文", "🙂")),
    ("mojibake", chat("Why?", "caf\ufffd")),
]
SOUND = [
    row(Q, assistant("<tool_call>tide</tool_call>"), {"role": "tool", "content": ""}, A),
    calling(),
    calling('{"port": "Bergen"}'),
    row(Q, {"role": "assistant", "tool_calls": [CALL]}, tools=TOOLS),
    row({"role": "developer", "content": "Be."}, Q, assistant("So.", reasoning_content="Hm.", weight=1)),
    chat("«\xa0Déjà\xa0» „Spaß“ “AMANHÃ” CAFÉ… São Ângelo", 'Say "hi"\\ \u2028 \x00'),
    raw(row(Q, A), b"So.", b"\\ud83d\\ude42 \\u0022"),
    raw(row(Q, A), b", ", b",\r"),
]


def check_third(line, **settings):
    return check(write_jsonl(Path("train.jsonl"), [*chats(2), line, *chats(2, start=2)]), **settings)


@pytest.mark.parametrize(("rule", "line"), ERRORS, ids=[rule for rule, _ in ERRORS])
def test_an_error_names_its_line_and_no_other(rule, line):
    report = check_third(line)
    assert found(report, "error") == [(rule, 3)]
    assert not report.ok
    assert check_third(line, drop=rule).ok


@pytest.mark.parametrize(("rule", "line"), WARNINGS, ids=[rule for rule, _ in WARNINGS])
def test_a_warning_does_not_block(rule, line):
    report = check_third(line)
    assert found(report) == [(rule, 3)]
    assert report.ok


@pytest.mark.parametrize("line", SOUND, ids=range(len(SOUND)))
def test_sound_rows_have_no_finding(line):
    assert check_third(line).findings == []


@pytest.mark.parametrize(
    ("rule", "line"),
    [
        ("blank-line", b""),
        ("byte-order-mark", b"\xef\xbb\xbf" + json.dumps(row(Q, A)).encode()),
        ("unknown-field", row(Q, A, id=1)),
        ("unknown-field", row(Q, assistant("So.", name="x"))),
        ("unknown-role", calling()),
        ("invalid-record", {"prompt": "a", "completion": "b"}),
        ("line-too-long", chat("Why?", "x" * 2**18)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_strict(rule, line):
    assert (rule, 3) in found(check_third(line, strict=True), "error")


def test_every_fault_is_found_in_one_pass():
    report = check(write_jsonl(Path("train.jsonl"), [line for _, line in ERRORS[:20]]), allow="duplicate")
    assert found(report, "error") == [(rule, line) for line, (rule, _) in enumerate(ERRORS[:20], 1)]


def test_duplicates_ignore_key_order_and_spacing_but_not_the_text():
    reordered = {"id": 7, "messages": [dict(reversed(message.items())) for message in chat("é", "b")["messages"]]}
    rows = [chat("é", "b"), json.dumps(reordered).encode(), chat("e\u0301", "b"), chat("é", "B"), chat("é", "b ")]
    report = check(write_jsonl(Path("train.jsonl"), [*rows, chat("é", "b") | {"tools": TOOLS}]))
    assert found(report, "error") == [("duplicate", 2)]
    assert "train.jsonl:1" in report.findings[-1].message


def test_leaks_are_found_across_formats():
    valid = [
        {"prompt": "a", "completion": "b"},
        {"prompt": "c", "completion": "other"},
        {"prompt": "e", "completion": "b"},
    ]
    report = check(write_data(Path("data"), train=[chat("a", "b"), chat("c", "d")], valid=valid))
    assert found(report) == [("split-leak", 1), ("prompt-leak", 2)]
    assert {finding.file for finding in report.findings} == {"data/valid.jsonl"}


def test_a_dropped_row_is_no_original():
    assert found(check_third(chat("a", "b") | {"id": 1}, drop="unknown-field")) == [("unknown-field", 3)]
    rows = [chat("a", "b") | {"id": 1}, chat("a", "b")]
    assert "duplicate" not in check(write_jsonl(Path("t.jsonl"), rows), drop="unknown-field").counts


def test_the_odd_row_out_is_blamed_even_when_it_is_first():
    assert found(check(write_jsonl(Path("t.jsonl"), [{"text": "a"}, *chats(3)]))) == [("mixed-formats", 1)]


def test_feature_keys():
    Path("r.yaml").write_text("prompt_feature: q\ncompletion_feature: a\n")
    data = write_jsonl(Path("t.jsonl"), [{"q": "Why?", "a": "So."}])
    assert not check(data).ok
    assert check(data, config="r.yaml").splits["train"].format == "prompt/completion"


def test_preference_pairs():
    def pair(chosen, rejected):
        return {"prompt": "Why?", "chosen": chosen, "rejected": rejected}

    rows = [pair("a", "b"), pair("a", "a "), pair("a", ""), pair("long " * 99, "b"), pair("a", "c"), chat("a", "b")]
    expected = [("identical-pair", 2), ("empty-content", 3), ("length-gap", 4), ("mixed-formats", 6)]
    assert found(check(write_jsonl(Path("t.jsonl"), rows))) == expected


def test_empty_and_small_splits():
    data = write_data(Path("data"), train=chats(4), valid=chats(2, start=4), test=[])
    assert check(data).errors == {"empty-dataset": 1}
    write_jsonl(data / "test.jsonl", chats(1, start=9))
    assert check(data).ok
    assert check(data, batch_size=2).ok, "the trainer does not batch a test split that it is not asked to use"
    assert check(data, batch_size=2, train=True, test=True).errors == {"split-too-small": 1}


def test_counts_stay_whole_when_findings_are_capped():
    report = check(write_jsonl(Path("t.jsonl"), [b"{"] * 30 + chats(1)), max_findings=5)
    assert report.counts == {"invalid-json": 30}
    assert found(report) == [("invalid-json", line) for line in range(1, 6)]


def test_what_would_crash_the_trainer_cannot_be_allowed():
    with pytest.raises(DataprepError, match="--drop invalid-json"):
        check_third(b"{", allow="invalid-json")
    with pytest.raises(DataprepError, match="Did you mean 'duplicate'"):
        check_third(b"{", allow="duplicates")
    assert check_third(raw(row(Q, A, n=1), b": 1", b": NaN"), allow="nonstandard-constant").ok
    assert not check_third(raw(row(Q, A, n=1), b"1}", b'NaN, "s": "\\ud83d"}'), allow="nonstandard-constant").ok
    assert not check_third(row(Q, assistant("a", tool_calls=3)), allow="invalid-tool-call").ok


def test_one_message_per_row_is_not_taken_for_plain_text_in_silence():
    rows = [{"ticket": 1, "author": who, "text": f"Said the {who}."} for who in ("customer", "agent")]
    assert "--type transcript" in check(write_jsonl(Path("t.jsonl"), rows)).findings[0].hint


def test_dropping_invalid_records_still_drops_the_shapes_that_it_dropped_before_they_were_detected():
    strays = [
        {"contents": [{"role": "user", "parts": [{"text": "a"}]}]},
        {"query": "q", "answers": '[{"name": "f", "arguments": {}}]', "tools": '[{"name": "f"}]'},
        {"system": "SYSTEM: x", "chat": "USER: a\n\nASSISTANT: b"},
        {"ticket_id": 1, "author": "a", "body": "b"},
    ]
    path = write_jsonl(Path("t.jsonl"), [*chats(20), *strays])
    assert check(path).errors == {"foreign-format": 4}
    assert (report := check(path, drop="invalid-record")).ok and report.dropped == {"invalid-record": 4}
    assert check(path, drop="foreign-format").ok
    assert not check(write_jsonl(path, [*chats(2), {"instruction": "a", "output": "b"}]), drop="invalid-record").ok
