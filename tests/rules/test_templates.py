"""The Tokens and Mask rules, on one small template for each trap, with both engines."""

import json
from pathlib import Path

import pytest
from support import assistant, build_model, calling, chat, chats, found, system, user, with_model, words, write_jsonl

from mlx_dataprep import check
from mlx_dataprep.rules.registry import Reads, rules

PLAIN = chat("Name a tree.", "A birch.")
SYSTEM = {"messages": [system("Be a forester today."), *PLAIN["messages"]]}
THOUGHT = chat("Name a tree.", "<think>\nHm.\n</think>\n\nA birch.")
EARLIER_THOUGHT = chat("Hi.", "<think>Hm.</think>Hello.", "Name a tree.", "A birch.")
AS_TEXT = calling('{"port": "Bergen"}')


def structured(result):
    row = calling({})
    row["messages"][2]["content"] = result
    return row


# The template, a row, its errors, and its warnings.
CASES = [
    ("plain", PLAIN, [], []),
    ("plain", THOUGHT, [], []),
    ("plain", chat("assistant", "assistant"), [], []),
    ("plain", chat(" \n padded \n", "\n你好🙂 "), [], []),
    ("plain", calling(), [], ["untrained-turns"]),
    ("plain", AS_TEXT, [], ["untrained-turns"]),
    ("plain", calling({"json": '{"json": "x"}'}), [], ["untrained-turns"]),
    ("plain", chat("a", "b<|close|>c"), ["special-token-in-content"], []),
    ("plain", calling({"port": "<|open|>"}), ["special-token-in-content"], ["untrained-turns"]),
    ("plain", {"messages": [user("a"), assistant("b", reasoning_content="Hm.")]}, ["content-dropped"], []),
    ("plain", chat("a", words(300)), ["too-long"], []),
    ("plain", chat(words(300), "b"), ["too-long", "no-trained-tokens"], []),
    ("opens-thinking", chat("Name a tree.", words(20)), ["answer-masked"], []),
    ("opens-thinking", chat(words(20), words(20)), ["answer-masked"], []),
    ("opens-thinking", THOUGHT, [], []),
    ("merges-newlines", chat(" Name a tree.\n", "\nA birch. "), [], ["prompt-mismatch"]),
    ("no-stop", PLAIN, ["no-stop-token"], []),
    ("no-control-tokens", PLAIN, [], []),
    ("drops-system", SYSTEM, ["content-dropped"], []),
    ("drops-system", {"messages": [system("tree"), user("tree"), assistant("tree")]}, ["content-dropped"], []),
    ("drops-system", calling(), ["content-dropped"], ["untrained-turns"]),
    ("refuses-system", SYSTEM, ["template-error"], []),
    ("strips-reasoning", PLAIN, [], ["empty-reasoning"]),
    ("strips-reasoning", THOUGHT, [], []),
    ("strips-reasoning", EARLIER_THOUGHT, [], ["content-dropped", "empty-reasoning", "untrained-turns"]),
    ("late-system", SYSTEM, ["prompt-trained"], []),
    ("encodes-arguments", calling(), [], ["untrained-turns"]),
    ("encodes-arguments", AS_TEXT, ["arguments-double-encoded"], ["untrained-turns"]),
    ("joins-arguments", calling(), ["template-error"], []),
    ("results-as-text", structured({"height": 3.2}), ["content-dropped"], ["untrained-turns"]),
    ("results-as-text", structured(1), ["content-dropped"], ["untrained-turns"]),
    ("results-as-text", calling({"on": True, "days": 1}), ["content-dropped"], ["untrained-turns"]),
    ("results-as-text", calling({}), [], ["untrained-turns"]),
    (
        "results-as-text",
        calling({}, tools=[{"name": "tide", "parameters": {"port": {}}}]),
        ["content-dropped"],
        ["untrained-turns"],
    ),
    ("results-inline", structured({"type": "sea", "height": [3.2, "m"], "high": True}), [], ["untrained-turns"]),
    ("edits-text", chat("Hi /brief", "<aside>Hm.</aside>b", "c", "d"), [], ["content-dropped", "untrained-turns"]),
    ("edits-text", chat("Open src/briefs/a.py", "b"), ["content-dropped"], []),
    ("edits-text", chat("2*3", "b"), [], ["content-dropped"]),
    ("prints-date", PLAIN, [], ["template-date"]),
    ("cuts-text", PLAIN, [], []),
    ("cuts-text", chat("x" * 40, "b"), [], []),
    ("cuts-text", chat(words(20), "b"), ["content-dropped"], []),
]


def check_rows(model, rows, **settings):
    defaults = {"mask_prompt": True, "max_seq_length": 256}
    return check(write_jsonl(Path("train.jsonl"), rows), **with_model(model, **defaults | settings))


@pytest.mark.parametrize("engine", ["reference", "fast"])
@pytest.mark.parametrize("template", sorted({case[0] for case in CASES}))
def test_each_trap(model_with, template, engine):
    cases = [case[1:] for case in CASES if case[0] == template]
    # Twice, since the fast engine reuses the verdict on a row for the next of its shape.
    report = check_rows(model_with(template), [row for row, _, _ in cases] * 2, engine=engine, allow="duplicate")
    assert report.engine == ("fastokens" if engine == "fast" else "reference")
    for line, (_, errors, warnings) in enumerate(cases * 2, 1):
        own = [each for each in report.findings if each.line == line and rules()[each.rule].reads is not Reads.DATASET]
        seen = [[each.rule for each in own if each.severity == severity] for severity in ("error", "warning")]
        assert seen == [errors, warnings], line


@pytest.mark.parametrize(
    ("template", "row", "form"), [("encodes-arguments", AS_TEXT, "object"), ("joins-arguments", calling(), "string")]
)
def test_the_hint_names_the_form_of_arguments_that_works(model_with, template, row, form):
    report = check_rows(model_with(template), [row])
    assert f"--tool-arguments {form}" in next(each.hint for each in report.findings if each.severity == "error")
    assert check_rows(model_with(template), [row], tool_arguments=form).ok


@pytest.mark.parametrize("template", ["opens-thinking", "no-stop"])
def test_the_hinted_exact_mask_passes(model_with, template):
    assert "--train-on" in check_rows(model_with(template), [chat("a", words(20))]).findings[0].hint
    report = check_rows(model_with(template), [chat("a", words(20))], train_on="last")
    assert report.ok
    assert ("one is added to 1 row" in "".join(report.notes)) == (template == "no-stop")


@pytest.mark.parametrize(
    ("template", "rule"), [("refuses-system", "template-error"), ("drops-system", "content-dropped")]
)
def test_a_hint_offers_the_fix_only_where_it_cures(model_with, template, rule):
    late = {"messages": [*PLAIN["messages"], *SYSTEM["messages"]]}
    findings = [each for each in check_rows(model_with(template), [SYSTEM, late]).findings if each.rule == rule]
    assert [(each.line, "--fix" in each.hint) for each in findings] == [(1, True), (2, False)]
    assert check_rows(model_with(template), [SYSTEM, late], fix=rule).counts[rule] == 1


def test_a_template_error_quotes_no_conversation(model_with):
    finding = check_rows(model_with("refuses-system"), [SYSTEM]).findings[0]
    assert "No system role" in finding.message
    assert "forester" not in finding.message
    assert "first user message" in finding.hint


def test_a_model_without_a_template_takes_only_text(model_with):
    assert check_rows(model_with(None), chats(2)).errors == {"no-template": 1}
    assert check_rows(model_with(None), [{"text": "a"}], mask_prompt=False).ok
    assert check_rows(model_with(None), [{"text": "a"}]).errors == {"invalid-setting": 1}


def test_text_rows(model_with):
    rows = [{"text": "<|bos|>birch"}, {"text": "birch<|eos|>"}, {"text": "a<|close|>b"}]
    report = check_rows(model_with("plain", add_bos=True), rows, mask_prompt=False)
    assert found(report, "error") == [("double-bos", 1)]
    assert found(report, "warning") == [("special-token-in-content", 1), ("special-token-in-content", 3)]


def test_role_tokens_count_as_control_tokens_even_when_not_marked_special(model_with):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|close|>{% endfor %}"
    model = model_with(template, plain_tokens=("<user>", "<assistant>", "<b>", "<think>", "</think>", "b"))
    report = check_rows(model, [chat("a <user>", "b"), chat("a <b>", "<think>x</think>b")])
    assert found(report) == [("special-token-in-content", 1)]


def test_a_stop_token_that_only_sometimes_forms():
    model = build_model(Path("model"))
    described = json.loads((model / "tokenizer.json").read_text())
    next(token for token in described["added_tokens"] if token["content"] == "<|close|>")["single_word"] = True
    (model / "tokenizer.json").write_text(json.dumps(described))
    rows = [chat("a.", "Done."), chat("b.", "Done")]
    assert found(check_rows(model, rows, engine="fast"), "error") == [("no-stop-token", 2)]
    assert check_rows(model, rows, train_on="last").changes == {"stop_token_added": 1}


def test_marks_need_a_mask_that_honours_them(model):
    marked = {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d"), user("e"), assistant("f")]}
    assert check_rows(model, [marked], turns="each").splits["train"].rows == 2
    assert check_rows(model, [marked], turns="each").ok
    segments = [{"segments": [{"label": False, "text": "a"}, {"label": True, "text": " b"}]}]
    assert check_rows(model, segments, allow="ignored-weight").errors == {"untrainable-format": 1}
    assert found(check_rows(model, segments, train_on="assistant"), "warning") == [("no-stop-token", 1)]


def test_earlier_answers_without_a_stop_token_are_reported(model_with):
    model = model_with(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    assert found(check_rows(model, [chat("a", "b", "c", "d"), PLAIN], train_on="assistant")) == [("no-stop-token", 1)]


def test_beyond_the_context(model_with):
    report = check_rows(model_with("plain", max_position_embeddings=64), [chat("a", words(80)), PLAIN])
    assert found(report) == [("exceeds-context", 1)]


def test_both_sides_of_a_pair_are_measured(model):
    rows = [
        {"prompt": "a", "chosen": words(290), "rejected": words(300, 1)},
        {"prompt": "b", "chosen": "c", "rejected": "<|open|>"},
    ]
    assert found(check_rows(model, rows), "error") == [("too-long", 1), ("special-token-in-content", 2)]
