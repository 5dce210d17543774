import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_dataprep.sources.json_text import BadJson, parse_json

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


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
