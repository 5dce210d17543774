import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dataprep.sources.json_text import BadJson, parse_json, read_line

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None)
@given(VALUES, st.booleans())
def test_agrees_with_the_standard_library(value, escaped):
    text = json.dumps(value, ensure_ascii=escaped)
    assert repr(parse_json(text)) == repr(parse_json(text.encode())) == repr(json.loads(text))


@pytest.mark.parametrize(
    ("data", "rule", "said"),
    [
        (b'{"a": "secret" "b"}', "invalid-json", "column 16"),
        (b'{"a": "secret', "invalid-json", "column 7"),
        (b'{"a": ', "invalid-json", "ends too early"),
        (b"{'a': 'secret'}", "invalid-json", "single quote"),
        (b"```json", "invalid-json", "code fence"),
        (b"\xef\xbb\xbf{}", "invalid-json", "byte-order mark"),
        (b"1" * 5000, "invalid-json", "digits"),
        (b'{"m": [{"a": "secret", "a": 2}]}', "duplicate-key", "'a'"),
        (b"[NaN]", "nonstandard-constant", "NaN"),
        (b"[-Infinity]", "nonstandard-constant", "-Infinity"),
        (b"[1e999]", "nonstandard-constant", "Infinity"),
        (b'"secret\xe9"', "invalid-encoding", "Byte 8"),
        (b'"\xed\xa0\x80"', "invalid-encoding", "Byte 2"),
        (b'["secret\\ud83d"]', "lone-surrogate", "ud83d"),
        (b'{"\\uDC00": 1}', "lone-surrogate", "udc00"),
        ('"\ud800"', "lone-surrogate", "ud800"),
        (b"[" * 101 + b"]" * 101, "nesting-too-deep", "100"),
        (b'{"a":' * 200_000, "nesting-too-deep", "100"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_names_the_fault_without_quoting_the_text(data, rule, said):
    with pytest.raises(BadJson) as caught:
        parse_json(data)
    assert caught.value.fault.rule == rule
    assert said in str(caught.value)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("text", ['"\\ud83d\\ude00"', '"\\\\ud83d"', "[" * 100 + "]" * 100, '"' + "[" * 500 + '"'])
def test_look_alikes_pass(text):
    assert parse_json(text) == json.loads(text)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.from_regex(r"-?(0|[1-9][0-9]{0,40})(\.[0-9]{1,40})?([eE][+-]?[0-9]{1,2})?", fullmatch=True))
def test_numbers_equal_the_trainers(text):
    assert repr(read_line(f"[{text}]".encode(), 999).value) == repr([json.loads(text)])


@pytest.mark.parametrize(
    ("line", "start", "value", "rules"),
    [
        (b'\xef\xbb\xbf{"a": 1}\r\n', 3, {"a": 1}, []),
        (b"null", 0, None, []),
        (b'{"a": 1, "a": 2}', 0, {"a": 2}, ["duplicate-key"]),
        (b'{"a": 1, "a": "\\u0022\\u0022"}', 0, {"a": '""'}, ["duplicate-key"]),
        (b"[Infinity]", 0, [float("inf")], ["nonstandard-constant"]),
    ],
)
def test_a_line_with_a_value(line, start, value, rules):
    read = read_line(line, 99)
    assert (read.has_value, read.start, read.value, [f.rule for f in read.faults]) == (True, start, value, rules)


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        (b" \r", "blank-line"),
        (b"1" * 100, "line-too-long"),
        (b'[NaN, "\\ud800"]', "lone-surrogate"),
        (b"{", "invalid-json"),
    ],
)
def test_a_line_without_one(line, rule):
    read = read_line(line, 99)
    assert (read.has_value, [fault.rule for fault in read.faults]) == (False, [rule])


@pytest.mark.parametrize("keep_spelling", [False, True])
@pytest.mark.parametrize("inner", [b"", b"1.50", b'"text"', b"NaN"])
def test_the_nesting_limit_is_exact(inner, keep_spelling):
    def is_read(depth, limit):
        return read_line(
            b'{"a": 1.0, "b":' + b"[" * (depth - 1) + inner + b"]" * (depth - 1) + b"}", 10**6, limit, keep_spelling
        ).has_value

    assert is_read(100, 100) and is_read(150, None)
    assert not is_read(101, 100) and not is_read(100_000, None)


def test_numbers_can_keep_their_spelling():
    text = "[4.10, 1E3, 0.5, 7]"
    values = pickle.loads(pickle.dumps(parse_json(text, keep_spelling=True)))
    assert list(map(str, values)) == ["4.10", "1E3", "0.5", "7"]
    assert json.dumps(values) == json.dumps(json.loads(text))
