"""Rows that train without an error and teach the wrong thing, and the sound rows that look like them."""

from pathlib import Path

import pytest
from support import CALL, TOOLS, assistant, calling, chat, chats, read_jsonl, system, user, with_model, write_jsonl

from mlx_dataprep import check, freeze
from mlx_dataprep.checking.parsed_row import judge_record
from mlx_dataprep.judging.row_rules import RowRules
from mlx_dataprep.rules.escapes import unescaped
from mlx_dataprep.rules.row_settings import RowSettings

RULES = RowRules(RowSettings())


def reported(record):
    return {fault.rule for fault in judge_record(record, RULES).faults}


def fixed(rows, rule, **settings):
    return read_jsonl(freeze(write_jsonl(Path("train.jsonl"), rows), fix=rule, **settings).copy.path / "train.jsonl")


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        (r"Do this:\n\n- Boil water.\n- Add caf\u00e9.", "Do this:\n\n- Boil water.\n- Add café."),
        (r"Dear Ann,\nThanks.\r\nBo", "Dear Ann,\nThanks.\r\nBo"),
        (r"\u4f60\u597d \ud83d\ude00", "你好 😀"),
        (r"```python\ndef f():\n    print(\"a\\n\")\n```", '```python\ndef f():\n    print("a\\n")\n```'),
        (r'Run this:\n\nprintf("Hi\n");', 'Run this:\n\nprintf("Hi\\n");'),
        ("Summarise:\n" + r"One.\nTwo.", "Summarise:\nOne.\nTwo."),
    ],
)
def test_text_that_was_escaped_twice_is_decoded(text, plain):
    assert "escaped-text" in reported(chat("Which?", text))
    assert fixed([chat("Which?", text)], "escaped-text") == [chat("Which?", plain)]


@pytest.mark.parametrize(
    "text",
    [
        *(r'printf("One\nTwo\n");', r"print('a\nB')", r"Use \n for a new line, and \u00e9 for é.", r"`a\nB`"),
        *(r"C:\new\Notes\nB", r"Open D:\notes\n1.txt", r"$a \neq b$, so.\nabla f = 0", r"sed s/\n/ /g", r"[^\n]+"),
        *(r"Search for \n\n and replace it with \n in vim.", r"echo -e Hi.\nBye", r"TITLE=Hello.\nWelcome"),
        *(r'{"text": "One.\nTwo."}', "```sh\necho -e One\\nTwo\n```", "    s = One\\nTwo"),
    ],
)
def test_code_paths_and_latex_keep_their_backslashes(text):
    assert unescaped(text) == text


def test_a_tools_result_may_hold_escapes():
    row = calling()
    row["messages"][2]["content"] = r"One.\nTwo."
    assert "escaped-text" not in reported(row)


def test_citation_markers_are_removed_unless_the_row_teaches_to_cite():
    cited = chat("Safe?", "It is safe [cite: 12] in small doses【4:0†source】.")
    assert fixed([cited], "export-residue") == [chat("Safe?", "It is safe in small doses.")]
    assert "export-residue" not in reported({"messages": [system("Cite as [cite: 1]."), *cited["messages"]]})
    assert "export-residue" not in reported(chat("What is `[cite: 12]`?", "A marker."))


def test_a_stub_is_not_offered_a_fix():
    [finding] = check(write_jsonl(Path("train.jsonl"), [chat("Look!", "<Media omitted>")])).findings
    assert finding.rule == "export-residue" and "--fix" not in finding.hint


def test_a_call_needs_its_tool_in_the_tools_or_the_prompt():
    messages = calling()["messages"]
    assert "undeclared-tools" in reported({"messages": messages})
    assert "undeclared-tools" in reported({"messages": [system("You know every tide table."), *messages]})
    assert "undeclared-tools" not in reported({"messages": [system('Tools: [{"name": "tide"}]'), *messages]})
    assert "undeclared-tools" not in reported(calling())


@pytest.mark.parametrize(
    ("after", "is_missing"),
    [
        ([{"role": "tool", "content": "6:10"}, assistant("Done.")], True),
        ([user("Well?"), assistant("Done.")], True),
        ([{"role": "tool", "content": "6:10"}] * 2 + [assistant("Done.")], False),
        ([{"role": "tool", "content": '["6:10", "7:20"]'}, assistant("Done.")], False),
        ([user("<tool_response>6</tool_response>" * 2), assistant("Done.")], False),
        ([], False),
    ],
)
def test_each_call_needs_a_result_before_the_next_answer(after, is_missing):
    row = {"messages": [user("Both?"), assistant("", tool_calls=[CALL, CALL]), *after], "tools": TOOLS}
    assert ("missing-tool-result" in reported(row)) == is_missing


def test_a_question_about_mojibake_keeps_its_garbage():
    rows = [chat("Why do I see Ã© instead of é?", "Your page is read wrongly."), chat("Why cafÃ©?", "It is not UTF-8.")]
    assert fixed([*rows, chat("Where?", "In the cafÃ©.")], "mojibake") == [*rows, chat("Where?", "In the café.")]


@pytest.mark.parametrize("text", ["TODO", "...", "\u200b", "Error code: 429 - {'error': 1}", "ChatCompletion(id='c1')"])
def test_a_stand_in_for_an_answer_is_reported(text):
    assert "placeholder-text" in reported(chat("Why?", text))
    assert "placeholder-text" not in reported(chat("Why?", f"It prints {text}"))


@pytest.mark.parametrize(
    ("title", "is_error"), [("502 Bad Gateway", True), ("Just a moment...", True), ("Pong", False)]
)
def test_a_servers_error_page_is_no_answer(title, is_error):
    page = f"<!DOCTYPE html>\n<html><head><title>{title}</title></head></html>"
    assert ("placeholder-text" in check([chat("Why?", page)]).counts) == is_error


def test_a_set_that_only_repeats_its_prompts_is_reported():
    echoes = [chat(f"Sentence {n}.", f"Sentence {n}.") for n in range(80)]
    assert "echoed-prompts" in check(echoes).counts
    assert "echoed-prompts" not in check([*echoes[:10], *chats(10)]).counts


BRIEF = {"messages": [system("Be brief."), *chat("Why?", "So.")["messages"]]}
WRITTEN = [
    ("Be brief.\nUser: Why?\nAssistant: So.", BRIEF),
    ("<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nWhy? [/INST] So. </s>", BRIEF),
    ("Q: Why?\nA: Because.", chat("Why?", "Because.")),
    ("Question: Why? Answer: Because.", chat("Why?", "Because.")),
    ("**User:** Hi\n\n**Assistant:** Hello\nUser: Why?\nAssistant: So.", chat("Hi", "Hello", "Why?", "So.")),
    ("### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n3", chat("Add.\n\n1 2", "3")),
    ("table: t\nQ: Rows?\nA: SELECT 1", chat("table: t\nQ: Rows?", "SELECT 1")),
    ("<|open|>user Why?<|close|><|open|>assistant Because.", chat("Why?", "Because.")),
    ("<s>[INST] Why? [/INST] Because.</s>", chat("Why?", "Because.")),
]


def test_chats_written_as_text_become_messages(model):
    assert fixed(
        [{"text": text} for text, _ in WRITTEN], "untemplated-chat", **with_model(model, allow="duplicate")
    ) == [row for _, row in WRITTEN]


def test_only_a_certain_conversion_is_offered_and_sound_text_is_not_reported(model, model_with):
    from mlx_lm.utils import load_tokenizer

    exact = load_tokenizer(model).apply_chat_template(chat("Why?", "So.")["messages"], tokenize=False)
    texts = ["<|open|>user\nWhy?\nassistant\nBecause.", exact, "A lamp has a fuse.", "Q: Which?\nA: red\nB: blue"]
    path = write_jsonl(Path("train.jsonl"), [{"text": text} for text in texts])
    [finding] = [each for each in check(path, **with_model(model)).findings if each.rule == "untemplated-chat"]
    assert finding.line == 1 and "--fix" not in finding.hint
    assert "untemplated-chat" not in check(path, **with_model(model_with(None))).counts


THINKING = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}<think>\n"
    "{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}{{ m.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.mark.parametrize("engine", ["fast", "reference"])
@pytest.mark.parametrize("mask", [{}, {"mask_prompt": True}, {"train_on": "assistant"}])
def test_an_empty_think_block_is_reported_and_its_remedy_works(model_with, mask, engine):
    reasoned = {"messages": [user("Two and two?"), assistant("Four.", reasoning_content="Add them.")]}
    path, settings = (
        write_jsonl(Path("train.jsonl"), [*chats(3), reasoned]),
        with_model(model_with(THINKING, plain_tokens=("<think>", "</think>")), engine=engine),
    )
    assert check(path, **settings, **mask).counts["empty-reasoning"] == 3
    cured = check(path, **settings, train_on="assistant", template_arg="enable_thinking=false")
    assert "empty-reasoning" not in cured.counts
