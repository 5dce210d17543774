"""Seeded properties of check and freeze together."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import calling, chat, chats, read_jsonl, trainer_view, with_model

from mlx_dataprep import DataprepError, check, freeze
from mlx_dataprep.checking.parsed_row import parse_row
from mlx_dataprep.fastpath.simple_chat_parser import SimpleChatParser
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.rules.registry import Reads, rules
from mlx_dataprep.rules.row_settings import RowSettings

SEEDED = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
KEYS = "messages role content tools tool_calls function name arguments text prompt completion chosen rejected"
KEYS = [*KEYS.split(), "weight", "label", "segments", "system", "type", "id", "tool_call_id", "reasoning_content"]
TEXTS = st.text(max_size=8) | st.sampled_from(["user", "assistant", "tool", "<|close|>", "</think>", "{}", "a " * 60])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4),
    max_leaves=8,
)
SEEDS = [chat("a", "b"), chat("a", "b", "c", "d"), calling(), calling("{}"), {"prompt": "a", "completion": "b"}]
SEEDS += [{"text": "a"}, {"prompt": "a", "chosen": "b", "rejected": "c"}, {"segments": [{"text": "a", "label": True}]}]
SEEDS += [
    {"prompt": chat("a")["messages"], "chosen": chat("a", "b")["messages"][1:], "rejected": calling()["messages"][1:]}
]


@st.composite
def lines(draw):
    """A sound row with one value replaced, or with a few bytes replaced."""
    row = node = json.loads(json.dumps(draw(st.sampled_from(SEEDS))))
    while True:
        key = draw(
            st.sampled_from([*node, *node, draw(st.sampled_from(KEYS))] if isinstance(node, dict) else range(len(node)))
        )
        child = node.get(key) if isinstance(node, dict) else node[key]
        if not (child and isinstance(child, dict | list) and draw(st.integers(0, 4))):
            break
        node = child
    node[key] = draw(TEXTS | VALUES)
    data = json.dumps(row).encode()
    if not draw(st.integers(0, 5)):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=3)).replace(b"\n", b"") + data[at + 1 :]
    return data


@pytest.mark.parity
@settings(max_examples=60, **SEEDED)
@given(st.lists(lines(), max_size=12), st.sampled_from(["drop", "truncate", "split"]), st.booleans(), st.booleans())
@pytest.mark.slow
def test_what_is_frozen_trains_and_no_row_is_lost(model, rows, overflow, lenient, each):
    from mlx_lm.tuner.trainer import iterate_batches

    folder = Path(tempfile.mkdtemp(dir="."))
    rows = [json.dumps(row).encode() for row in chats(13)] + rows
    (folder / "t.jsonl").write_bytes(b"\n".join(rows))
    waivable = [rule for rule in rules().values() if rule.rows and not rule.warning]
    allow = [
        rule.name for rule in waivable if lenient and not rule.fatal and rule.reads in (Reads.BYTES, Reads.STRUCTURE)
    ]
    options = with_model(
        model, mask_prompt=True, max_seq_length=200, overflow=overflow, turns="each" if each else "keep"
    )
    options |= {"allow": allow, "drop": [rule.name for rule in waivable if rule.name not in allow], "order": "shuffle"}
    result = freeze(folder / "t.jsonl", folder / "out", **options)
    if not result.ok:
        assert set(result.report.errors) == {"invalid-record"}, "only an allowed row that cannot be read may block"
        return
    view = trainer_view(model, folder / "out", mask_prompt=True)
    assert all(offset < len(ids) <= 200 for ids, offset in view)
    assert len(list(iterate_batches(view, 1, 200))) == len(view)
    listed = [
        row for name in ("origins", "rejected") for path in folder.glob(f"out/{name}.jsonl") for row in read_jsonl(path)
    ]
    assert {row.get("source_line") or row["line"] for row in listed} == {
        n for n, row in enumerate(rows, 1) if row.strip()
    }


@settings(max_examples=150, **SEEDED)
@given(
    st.lists(lines() | st.binary(max_size=20), max_size=8), st.sampled_from([{}, {"strict": True}, {"train_on": "all"}])
)
@pytest.mark.slow
def test_no_bytes_cause_a_traceback(model, rows, options):
    Path("t.jsonl").write_bytes(b"\n".join(rows))
    try:
        report = check("t.jsonl", **with_model(model, tool_arguments="object", **options))
    except DataprepError as error:
        assert "t.jsonl" in str(error)
    else:
        assert all(finding.hint for finding in report.findings)
        json.dumps(report.to_json(), allow_nan=False)


@settings(max_examples=400, **SEEDED)
@given(lines())
def test_the_quick_reader_takes_only_what_the_thorough_one_finds_sound(line):
    plain = SimpleChatParser(rules := RowRules(RowSettings())).parse(line, [line], ())
    if plain.lines:
        unit = parse_row(line, rules)
        assert (unit.faults, unit.flags, unit.hashes) == ([], 0, plain.hashes())
        assert unit.example.messages == plain.example(0).messages
