"""The rules doubled-markup, reasoning-markup, answer-in-reasoning, foreign-template and calls-as-text."""

import json
import random
from functools import cache
from pathlib import Path

import pytest
from support import CALL, assistant, calling, chat, chats, system, user, with_model, write_jsonl

from mlx_dataprep import check
from mlx_dataprep.checking.edits import Editor
from mlx_dataprep.checking.parsed_row import judge_record
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.model.files import resolve_model
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.rules.registry import rule_named
from mlx_dataprep.rules.row_settings import RowSettings

FIXES = ("doubled-markup", "reasoning-markup")
NAMES = (*FIXES, "foreign-template", "calls-as-text")


def template(body):
    return "{% for m in messages %}<|open|>{{ m.role + '\n' }}" + body + "<|close|>{% endfor %}"


TEMPLATES = {
    "channel": template("{% if m.thinking %}analysis: {{ m.thinking }} final: {% endif %}{{ m.content }}"),
    "opens": template("{% if loop.last %}<think>{% endif %}{{ m.content }}"),
    "wraps": template(
        "{% if m.role == 'tool' %}<tool_response>\n{{ m.content }}\n</tool_response>"
        "{% else %}{{ m.content }}{% endif %}"
        "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    ),
    "labels": "{% for m in messages %}{{ m.role | title }}: {{ m.content }}<|close|>\n{% endfor %}",
    "inst": "{% for m in messages %}{{ ('[INST] %s [/INST]' if m.role == 'user' else '%s') % m.content }}{% endfor %}",
}
BLOCK = "<think>\nAdd them up.\n</think>\n\n"


@pytest.fixture(scope="module")
def rules_for(model_with):
    @cache
    def build(name):
        engine = name and ReferenceEngine(resolve_model(str(model_with(TEMPLATES.get(name, name)))), False)
        return RowRules(RowSettings(fix=FIXES if engine else ()), engine)

    return build


def faults(rules, record):
    return [fault for fault in judge_record(record, rules).faults if fault.rule in NAMES]


def fixed(rules, record):
    return Editor(rules).edited(judge_record(record, rules)).example.record


def answering(text, **fields):
    return {"messages": [user("Two and two?"), assistant(text, **fields)]}


def with_result(text):
    row = calling()
    row["messages"][2]["content"] = text
    return row


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("strips-reasoning", answering(BLOCK + "Four."), None),
        ("strips-reasoning", answering("Add them up.\n</think>\n\nFour."), None),
        ("strips-reasoning", answering("Four.", reasoning_content="Add them up."), None),
        ("strips-reasoning", answering("Write <think> to begin."), None),
        ("strips-reasoning", chat("What is </think>?", "A tag."), None),
        ("plain", answering(BLOCK + "Four."), None),
        ("plain", answering("Write </think> on its own line."), None),
        ("plain", answering("So:\n```\n<think>\n```"), None),
        ("channel", answering("Use `<think>` and `</think>`."), None),
        ("opens", answering("Add them up.\n</think>\n\nFour."), None),
        ("plain", answering("<think>\nAdd them and then"), "never closes"),
        ("strips-reasoning", answering(BLOCK + "Four.\n<think>\nOr"), "never closes"),
        ("plain", answering("<think>\n" + BLOCK + "Four."), "twice"),
        ("plain", answering(BLOCK + BLOCK + "Four."), "twice"),
        ("strips-reasoning", answering("Four.", reasoning_content=BLOCK), "twice"),
        ("opens", answering(BLOCK + "Four."), "opened already"),
        ("channel", answering(BLOCK + "Four."), "visible"),
        ("channel", chat("Two and two?", BLOCK + "Four.", "Sure?", "Yes."), "visible"),
        ("strips-reasoning", answering("<thinking>Add them up.</thinking>Four."), "visible"),
        ("strips-reasoning", answering("Write </think> on its own line."), "cuts"),
        ("strips-reasoning", answering("Use `<think>` and `</think>`."), "cuts"),
        ("strips-reasoning", answering(BLOCK + "End it with </think>."), "cuts"),
    ],
)
def test_think_tags_are_judged_by_what_the_template_does(rules_for, name, row, cause):
    found = faults(rules_for(name), row)
    assert [(fault.rule, cause in fault.message) for fault in found] == [("reasoning-markup", True)] * bool(cause)


def test_an_opening_block_moves_to_the_field_that_the_template_reads(rules_for):
    rules = rules_for("channel")
    moved = fixed(rules, answering(BLOCK + "Four, then </think>."))
    assert moved == answering("Four, then </think>.", thinking="Add them up.")
    assert fixed(rules, moved) == moved and not faults(rules, moved)
    assert fixed(rules, {"prompt": "Two and two?", "completion": BLOCK + "Four."}) == answering(
        "Four.", thinking="Add them up."
    )
    other = fixed(rules_for("strips-reasoning"), answering("<thinking>Add them up.</thinking>Four."))
    assert other == answering("Four.", reasoning_content="Add them up.")


@pytest.mark.parametrize(
    "row",
    [
        answering("<think>\nAdd them and then"),
        answering(BLOCK),
        answering("<think>\n" + BLOCK + "Four."),
        answering(BLOCK + "Four.", thinking="Count."),
    ],
)
def test_other_tags_are_left_alone(rules_for, row):
    assert faults(rules_for("channel"), row)
    assert fixed(rules_for("channel"), row) == row


def written_call():
    row = calling()
    row["messages"][1]["content"] = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"
    return row


@pytest.mark.parametrize(
    ("name", "row", "plain"),
    [
        ("wraps", with_result("<tool_response>\n06:10\n</tool_response>"), calling()),
        ("wraps", with_result(" <tool_response><tool_response>06:10</tool_response></tool_response>"), calling()),
        ("wraps", written_call(), calling()),
        ("labels", chat("User: Hi", "Assistant: Hello"), chat("Hi", "Hello")),
        ("inst", chat("[INST] Hi [/INST]", "Hello"), chat("Hi", "Hello")),
    ],
)
def test_the_templates_own_markup_is_found_and_removed(rules_for, name, row, plain):
    assert [fault.rule for fault in faults(rules_for(name), row)] == ["doubled-markup"]
    assert fixed(rules_for(name), row) == plain
    assert "doubled-markup" not in [fault.rule for fault in faults(rules_for("plain"), row)]


def test_markup_that_the_template_does_not_add_there_stays(rules_for):
    rules = rules_for("wraps")
    assert not faults(rules, chat("<tool_response>06:10</tool_response>", "<b>Soon.</b>"))
    assert not faults(rules, with_result("<html>06:10</html>"))
    two = with_result("<tool_response>1</tool_response>\n<tool_response>2</tool_response>")
    assert faults(rules, two) and fixed(rules, two) == two


CONVERSATION = chat("Hi", "Hello")


@pytest.mark.parametrize("name", [None, "plain"])
@pytest.mark.parametrize(
    "text",
    [
        *("Lima.<|eot_id|>", "<|im_start|>user\nHi", "<start_of_turn>model\nHi", "<｜Assistant｜>Hi", "Lima.</s>"),
        *(json.dumps(CONVERSATION), json.dumps(CONVERSATION["messages"], indent=2), str(CONVERSATION["messages"])),
        json.dumps([{"from": "human", "value": "Hi"}]),
        "\n\nHuman: Hi\n\nAssistant: Hello",
        "Below is a task.\n\n### Instruction:\nGreet.\n\n### Response:",
    ],
)
def test_foreign_markers_and_serialized_conversations(rules_for, name, text):
    assert [fault.rule for fault in faults(rules_for(name), chat(text, "Yes."))] == ["foreign-template"]


@pytest.mark.parametrize(
    "row",
    [
        answering("Llama 2 wraps a question in `[INST]`."),
        answering("It was <s>ten</s>"),
        answering("parse = a <|> b"),
        answering('{"role": "admin", "content": "all"}'),
        answering(f"Send this:\n```json\n{json.dumps(CONVERSATION)}\n```"),
        chat("Summarize:\nUser: Hi\nAssistant: Hello", "A greeting."),
        with_result(json.dumps(CONVERSATION)),
        answering("Done.<|user|>"),  # this model's own, which special-token-in-content reports
    ],
)
def test_text_that_only_resembles_a_template(rules_for, row):
    assert not faults(rules_for("plain"), row)


def test_a_formatted_text_row_is_wrong_only_for_another_template(rules_for):
    row = {"text": "[INST] Hi [/INST] Hello"}
    assert [bool(faults(rules_for(name), row)) for name in (None, "inst", "plain")] == [False, False, True]
    assert faults(rules_for(None), {"text": json.dumps(CONVERSATION)})


def test_the_hint_removes_every_marker_of_the_row(rules_for):
    row = {"messages": [system("<<SYS>>Be brief.<</SYS>>"), user("[INST]Hi[/INST]"), assistant("Hello<|eot_id|>")]}
    (fault,) = faults(rules_for(None), row)
    removing = RowRules(RowSettings(remove=(fault.hint.split("'")[1],)))
    assert fixed(removing, row) == {"messages": [system("Be brief."), user("Hi"), assistant("Hello")]}


def test_calls_in_the_text_name_the_type_that_reads_them(rules_for):
    row = answering(written_call()["messages"][1]["content"])
    assert [fault.rule for fault in faults(rules_for(None), row)] == ["calls-as-text"]
    assert not faults(rules_for(None), answering("Calls go between <tool_call> tags."))


@pytest.mark.parametrize(("name", "text"), [("opens", BLOCK + "Four."), ("channel", "Add them up.\n</think>\n\nFour.")])
def test_where_the_fix_cannot_help_the_hint_does(rules_for, name, text):
    (fault,) = faults(rules_for(name), answering(text))
    removing = RowRules(RowSettings(remove=(fault.hint.split("'")[1],)))
    cleaned = fixed(removing, answering(text))
    assert cleaned["messages"][1]["content"].endswith("Four.") and not faults(rules_for(name), cleaned)


@pytest.mark.parametrize("name", [None, "wraps", "labels", "strips-reasoning"])
def test_whatever_a_rule_finds_its_screen_matches(rules_for, name):
    rules, rng = rules_for(name), random.Random(0)
    wanted = [rule_named(each) for each in (*NAMES, "placeholder-text") if name or not rule_named(each).needs_model]
    parts = [BLOCK, "<think>", "</think>", "[THINK]", "<a:think>", "<tool_response>", "</tool_response>", "<tool_call>"]
    parts += ["User:", "\nAssistant:", "<|open|>user", "[INST]", "</s>", json.dumps(CONVERSATION), "nan", "{", "`", "a"]
    parts += ["### Instruction:", "### Response:", " ", "\n", "\xa0"]
    seen = set()
    for _ in range(1200):
        record = calling()
        rng.choice(record["messages"])["content"] = "".join(rng.choices(parts, k=rng.randint(1, 3)))
        row = judge_record(record, rules)
        unscreened = {fault.rule for fault in rules.text(row.example, wanted)}
        assert unscreened <= {fault.rule for fault in row.faults}, record
        seen |= unscreened
    assert seen == {each.name for each in wanted}


def test_the_fix_is_not_offered_where_the_template_would_refuse_its_result(rules_for):
    refusal = "{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('Not both.') }}{% endif %}"
    rules = rules_for(template(refusal + "{% if m.thinking %}analysis: {{ m.thinking }} {% endif %}{{ m.content }}"))
    (with_text,), (alone,) = (faults(rules, answering(BLOCK + text, tool_calls=[CALL])) for text in ("Wait.", ""))
    assert "not both" in with_text.hint and not alone.hint


@pytest.mark.parametrize("engine", ["reference", "fast"])
def test_only_answers_inside_an_open_block_are_in_the_reasoning(model_with, engine):
    plain = chats(6)
    closed = [chat(f"{n}?", f"Let me see.</think>{n}.") for n in range(6)]
    switched_off = [{"messages": [system("/no_think"), *row["messages"]]} for row in chats(6, 50)]
    data = write_jsonl(Path("t.jsonl"), [*plain, *closed, *switched_off])
    for template, lines in (("leaves-thinking-open", range(1, 7)), ("opens-thinking", ()), ("strips-reasoning", ())):
        findings = check(data, **with_model(model_with(template), engine=engine)).findings
        assert [each.line for each in findings if each.rule == "answer-in-reasoning"] == list(lines)


@pytest.mark.parametrize(
    ("is_off", "flag", "cure"),
    [
        ("'/no_think' in messages[0].content", "--system /no_think", {"system": "/no_think"}),
        ("not enable_thinking", "--template-arg", {"template_arg": ["enable_thinking=false"]}),
    ],
)
def test_the_hint_names_the_switch_that_the_template_reads(model_with, is_off, flag, cure):
    source = template("{% if loop.last %}<think>{% if IS_OFF %}</think>{% endif %}{% endif %}{{ m.content }}")
    source += "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    data, model = write_jsonl(Path("t.jsonl"), chats(4)), model_with(source.replace("IS_OFF", is_off))

    def hints(**settings):
        findings = check(data, **with_model(model, train_on="assistant", **settings)).findings
        return {each.hint for each in findings if each.rule == "answer-in-reasoning"}

    (hint,) = hints(template_arg=["enable_thinking=true"])
    assert (flag in hint, hint.count(" --system") + hint.count(" --template-arg")) == (True, 1)
    assert not hints(**cure)
