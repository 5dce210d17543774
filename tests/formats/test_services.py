"""Exports of assistants' apps, saved API calls, batches, traces and the logs of coding agents."""

import copy
import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
from source_rows import converted, texts, write_json, write_table, write_zip
from support import assistant, chat, read_jsonl, system, user, write_jsonl

from mlx_dataprep import DataprepError, check, freeze
from mlx_dataprep.commands.convert import convert_sources
from mlx_dataprep.formats.residue import without_citations
from mlx_dataprep.settings.dataset import DatasetSpec

FUNCTION = {"name": "tide", "description": "High water", "parameters": {"type": "object", "properties": {}}}


def call(number, **arguments):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": "tide", "arguments": arguments}}


def result(number, text):
    return {"role": "tool", "content": text, "tool_call_id": f"call{number:05}"}


def rows_of(staged):
    assert [row.fault for row in staged.bad] == []
    return read_jsonl(staged.path)


def node(role, *parts, kind="text", **more):
    return {"author": {"role": role}, "content": {"content_type": kind, "parts": list(parts)}, **more}


def chatgpt(*messages):
    nodes = {"0": {"parent": None, "message": None}}
    nodes |= {str(n): {"parent": str(n - 1), "message": message} for n, message in enumerate(messages, 1)}
    nodes["tried"] = {"parent": "1", "message": node("assistant", "No idea.", create_time=9e9)}
    return {"title": "Lamp", "mapping": nodes, "current_node": str(len(messages))}


CHATGPT = chatgpt(
    node("user", "Dark."),
    node("user", kind="user_editable_context", metadata={"is_visually_hidden_from_conversation": True}),
    node("assistant", kind="thoughts"),
    node("assistant", 'search("fuse")', recipient="web"),
    node("tool", "Results"),
    node("assistant", "Try the fuse. \ue200cite\ue202turn0search0\ue201"),
    node("user", {"content_type": "image_asset_pointer"}, "This one?", kind="multimodal_text"),
    node("assistant", "Yes."),
)


def test_chatgpt_gives_what_the_user_saw_on_the_kept_branch():
    staged = converted(write_json("conversations.json", [CHATGPT]))
    assert texts(staged) == [["Dark.", "Try the fuse."]]
    assert "2 tool steps; 1 message on other branches; 1 hidden message; 1 reasoning step; 1 ending" in staged.notes[0]
    assert texts(converted("conversations.json", "attachments=")) == [["Dark.", "Try the fuse.", "This one?", "Yes."]]


@pytest.mark.parametrize(
    "last",
    [
        node("assistant", "Try th", metadata={"finish_details": {"type": "interrupted"}}),
        node("assistant", "[Download](sandbox:/mnt/data/a.csv)"),
        node("assistant", "{}", recipient="canmore.create_textdoc"),
    ],
)
def test_chatgpt_trains_no_answer_that_is_cut_off_or_elsewhere(last):
    name = write_json("c.json", [chatgpt(node("user", "Dark."), node("assistant", "Sure."), last)])
    assert texts(converted(name)) == []
    assert not check(name, type="auto").ok


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("Safe【4:0†source】, at low doses [cite: 1, 2].", "Safe, at low doses."),
        ('Ask \ue200entity\ue202["people","Ann",0]\ue201 citeturn0news1turn0news2', "Ask Ann"),
        ("A[1] in 【注】 and \\cite{x}.", "A[1] in 【注】 and \\cite{x}."),
    ],
)
def test_citation_markers(text, clean):
    assert without_citations(text) == clean


def claude_message(id, parent, sender, *blocks, **more):
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    return {"uuid": id, "parent_message_uuid": parent, "sender": sender, "text": "", "content": blocks, **more}


CLAUDE = {
    "uuid": "c",
    "chat_messages": [
        claude_message("1", "0", "human", "Shorten it.", attachments=[{"file_name": "", "extracted_content": "Text"}]),
        claude_message("2", "1", "assistant", "No."),
        claude_message(
            *("3", "1", "assistant", {"type": "thinking", "thinking": "Hm."}, "Here", " it is:"),
            *({"type": "tool_use", "name": "artifacts", "input": {"content": "T."}}, {"type": "tool_result"}, "Done."),
        ),
        claude_message("4", "3", "human", "And this?", files=[{"file_name": "a.png"}]),
        claude_message("5", "4", "assistant", "A lamp."),
    ],
}


def test_claude_in_its_archive():
    old = {"uuid": "d", "chat_messages": [{"sender": "human", "text": "Hi"}, {"sender": "assistant", "text": "Hello"}]}
    files = {"conversations.json": [{"uuid": "e", "chat_messages": []}, CLAUDE, old], "users.json": [{"uuid": "u"}]}
    assert texts(converted(write_zip("export.zip", files))) == [
        ["Text\n\nShorten it.", "Here it is:\n\nT.\n\nDone."],
        ["Hi", "Hello"],
    ]
    report = check("export.zip")
    assert (report.findings[0].file, report.suggestion.args) == ("export.zip/conversations.json", ["--type", "auto"])


def said(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


RESPONSES = {
    "instructions": "Be brief.",
    "tools": [{"type": "function", **FUNCTION}, {"type": "web_search"}],
    "input": [
        {"role": "developer", "content": "Use metres."},
        user([{"type": "input_text", "text": "Two ports:"}, {"type": "input_text", "text": "Leith, Oban"}]),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look up."}]},
        {"type": "function_call", "call_id": "a", "name": "tide", "arguments": '{"port": "Leith"}'},
        {"type": "function_call", "call_id": "b", "name": "tide", "arguments": '{"port": "Oban"}'},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "15:00"}]},
        {"type": "function_call_output", "call_id": "a", "output": "14:10"},
    ],
    "output": [{"type": "reasoning", "summary": []}, {"type": "web_search_call"}, said("Soon.")],
}


def test_responses_items():
    calls = assistant("", reasoning_content="Look up.", tool_calls=[call(1, port="Leith"), call(2, port="Oban")])
    messages = [system("Be brief.\n\nUse metres."), user("Two ports:\n\nLeith, Oban"), calls]
    messages += [result(1, "14:10"), result(2, "15:00"), assistant("Soon.")]
    tools = [{"type": "function", "function": FUNCTION}]
    assert rows_of(converted(write_jsonl(Path("a.jsonl"), [RESPONSES]))) == [{"messages": messages, "tools": tools}]


@pytest.mark.parametrize(
    "change",
    [
        {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}},
        {"error": {"code": "server_error"}},
        {"output": [assistant([{"type": "refusal", "refusal": "No."}])]},
        {"output": []},
        {"previous_response_id": "resp_1"},
    ],
)
def test_a_response_that_is_not_a_whole_answer_is_reported_and_never_trained(change):
    data = write_jsonl(Path("a.jsonl"), [{"input": "Hi", "output": [said("Hello")]}, RESPONSES | change])
    report = freeze(data, "copy", type="auto").report
    assert read_jsonl(Path("copy/train.jsonl")) == [chat("Hi", "Hello")]
    assert [(each.rule, each.line) for each in report.findings] == [("failed-answer", 2)]
    assert not check(data, type="auto", deny=["failed-answer"]).ok


def openai_result(id, text, finish="stop", **more):
    body = {"choices": [{"message": assistant(text, **{"refusal": None} | more), "finish_reason": finish}]}
    return {"custom_id": str(id), "response": {"status_code": 200, "body": body}, "error": None}


def anthropic_result(id, text, stop="end_turn"):
    message = assistant([{"type": "text", "text": text, "citations": None}], type="message", stop_reason=stop)
    return {"custom_id": str(id), "result": {"type": "succeeded", "message": message}}


OPENAI_BATCH = [
    *(openai_result(5, "Five."), openai_result(0, "Zero."), openai_result(1, "On", "length")),
    *(openai_result(2, None, refusal="No."), {"custom_id": "3", "response": None, "error": {"code": "batch_expired"}}),
    {"custom_id": "5", "response": {"status_code": 500, "body": {"error": {}}}},
]
ANTHROPIC_BATCH = [
    *(anthropic_result(5, "Five."), anthropic_result(0, "Zero."), anthropic_result(1, "On", "max_tokens")),
    *(anthropic_result(2, "", "refusal"), {"custom_id": "3", "result": {"type": "errored"}}),
]


@pytest.mark.parametrize(("key", "results"), [("body", OPENAI_BATCH), ("params", ANTHROPIC_BATCH)])
def test_a_batch_is_joined_by_id(key, results):
    requests = [{"custom_id": str(n), key: {"model": "m", "messages": [user(f"{n}?")]}} for n in range(6)]
    files = [write_jsonl(Path("batch/a.jsonl"), requests), write_jsonl(Path("batch/test-results.jsonl"), results)]
    wanted = [chat("0?", "Zero."), chat("5?", "Five.")]
    for number, data in enumerate((files, "batch")):
        report = freeze(data, f"copy{number}", type="auto").report
        assert read_jsonl(Path(f"copy{number}/train.jsonl")) == wanted
        assert [each.line for each in report.findings if each.rule == "failed-answer"] == [2, 3, 4, 5]
    assert convert_sources([DatasetSpec(str(file), type="auto") for file in files], Path("out.jsonl")).ok
    assert read_jsonl(Path("out.jsonl")) == wanted
    assert not check(files[0], type="auto").ok and not check(files[1], type="auto").ok
    write_jsonl(Path("batch/b.jsonl"), [{"custom_id": "0", key: {"messages": [user("Another batch?")]}}])
    assert [row.fault.message for row in converted("batch").bad] == ["Different requests have this id."]


def langchain(kind, text):
    return {"lc": 1, "id": ["langchain", "schema", "messages", kind], "kwargs": {"content": text}}


TRACES = [
    ([user("Hi")], assistant("Hello")),
    (json.dumps([user("Hi")]), json.dumps("Hello")),
    ({"messages": [user("Hi")], "model": "m"}, openai_result(0, "Hello")["response"]["body"]),
    ({"args": [], "kwargs": {"messages": [user("Hi")]}}, [{"type": "text", "text": "Hello"}]),
    (
        {"messages": [[langchain("HumanMessage", "Hi")]]},
        {"generations": [[{"message": langchain("AIMessage", "Hello")}]]},
    ),
    (
        {"messages": [user("Hi")]},
        {"messages": [{"type": "human", "content": "Hi"}, {"type": "ai", "content": "Hello"}]},
    ),
]


@pytest.mark.parametrize(("request_", "response"), TRACES)
def test_traces_with_messages_in_cells(request_, response):
    cells = [json.dumps(request_), json.dumps(response)]
    rows = [["GENERATION", "DEFAULT", *cells], ["SPAN", "DEFAULT", *cells], ["GENERATION", "ERROR", *cells]]
    staged = converted(write_table("traces.csv", ["type", "level", "input", "output"], *rows))
    assert (rows_of(staged), [fault.line for fault in staged.faults]) == ([chat("Hi", "Hello")], [4])


def test_a_cell_that_was_cut_short_is_not_trained_as_text():
    cells = [json.dumps([user("Hi")]), json.dumps(assistant("Hello"))]
    staged = converted(
        write_table("a.csv", ["input", "output"], cells, [cells[0][:-5], "Hello"], [cells[0], cells[1][:-5]])
    )
    assert (staged.rows, [row.fault.line for row in staged.bad]) == (1, [3, 4])


def test_an_answer_that_the_request_started_is_whole():
    request = {"custom_id": "0", "params": {"messages": [user("As JSON?"), assistant("{")]}}
    staged = converted(write_jsonl(Path("a.jsonl"), [request, anthropic_result(0, '"a": 1}')]))
    assert texts(staged) == [["As JSON?", '{"a": 1}']]


def test_a_conversation_that_is_the_subject_of_a_question_is_no_trace():
    row = [json.dumps(chat("Hi", "Hello")["messages"]), "A greeting."]
    assert texts(converted(write_table("a.csv", ["input", "output"], row))) == [row]


def event(id, parent, role, content, turn=None, **more):
    message = {"role": role, "content": content} | ({"id": turn} if turn else {})
    return {"uuid": id, "parentUuid": parent, "sessionId": "s", "type": role, "message": message, **more}


def use(id, port):
    return [{"type": "tool_use", "id": id, "name": "tide", "input": {"port": port}, "caller": {"type": "direct"}}]


CLAUDE_CODE = [
    {"type": "summary", "summary": "Tides", "leafUuid": "x"},
    event("m", None, "user", "<command-name>/clear</command-name>"),
    event("q", "m", "user", "Both ports?<system-reminder>Hidden.</system-reminder>"),
    event("undone", "q", "assistant", [{"type": "text", "text": "No."}], "t0"),
    event("a1", "q", "assistant", [{"type": "thinking", "thinking": "Look up.", "signature": "x"}], "t1"),
    event("a2", "a1", "assistant", use("A", "Leith"), "t1"),
    event("r1", "a2", "user", [{"type": "tool_result", "tool_use_id": "A", "content": "14:10"}]),
    event("a3", "a2", "assistant", use("B", "Oban"), "t1"),
    event("side", None, "user", "Search.", isSidechain=True),
    event("r2", "a3", "user", [{"type": "tool_result", "tool_use_id": "B", "content": "15:00"}]),
    {"type": "system", "uuid": "hook", "parentUuid": "r2", "sessionId": "s"},
    event("end", "hook", "assistant", [{"type": "text", "text": "Soon."}], "t2"),
    event("more", "end", "user", "And tomorrow?"),
    event("failed", "more", "assistant", [{"type": "text", "text": "API Error"}], isApiErrorMessage=True),
]
CODEX = [
    {"type": "session_meta", "payload": {"id": "s"}},
    *(
        {"type": "response_item", "payload": {"type": "message"} | item}
        for item in (
            {"role": "developer", "content": "Rules."},
            user([{"type": "input_text", "text": "<environment_context>cwd</environment_context>"}]),
            user([{"type": "input_text", "text": "Both ports?"}]),
            *RESPONSES["input"][2:],
            *(said("Soon."), user("Undo me."), said("Undone.")),
        )
    ),
    {"type": "event_msg", "payload": {"type": "agent_message", "message": "Soon."}},
    {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}},
]


@pytest.mark.parametrize(("name", "events"), [("claude_code", CLAUDE_CODE), ("codex", CODEX)])
def test_an_agents_log_is_one_conversation(name, events):
    staged = converted(write_jsonl(Path("log.jsonl"), events))
    calls = assistant("", reasoning_content="Look up.", tool_calls=[call(1, port="Leith"), call(2, port="Oban")])
    messages = [user("Both ports?"), calls, result(1, "14:10"), result(2, "15:00"), assistant("Soon.")]
    assert (staged.type, rows_of(staged)) == (name, [{"messages": messages}])
    assert f"--type {name}" in check("log.jsonl").findings[0].hint


def test_an_interrupted_answer_is_not_trained():
    said = [("user", "Tidy up."), ("assistant", "I will delete ev"), ("user", "[Request interrupted by user]")]
    said += [("user", "Only the logs."), ("assistant", "Done.")]
    events = [event(str(n + 1), str(n), role, text) for n, (role, text) in enumerate(said)]
    assert texts(converted(write_jsonl(Path("log.jsonl"), events))) == [["Tidy up.\n\nOnly the logs.", "Done."]]


def test_an_answer_keeps_the_command_that_asked_for_it():
    events = [event("1", None, "user", "Hi"), event("2", "1", "assistant", "Hello")]
    events += [event("3", "2", "user", "<command-name>/review</command-name>")]
    events += [event("4", "3", "user", "Review the change.", isMeta=True), event("5", "4", "assistant", "Fine.")]
    assert texts(converted(write_jsonl(Path("log.jsonl"), events))) == [["Hi", "Hello", "Review the change.", "Fine."]]


@pytest.mark.parametrize("body", [{}, {"choices": []}, {"object": "list", "data": [{"embedding": []}], "usage": {}}])
def test_a_result_without_an_answer_is_not_trained_as_one(body):
    rows = [
        {"custom_id": "0", "body": {"input": "Hi"}},
        {"custom_id": "0", "response": {"status_code": 200, "body": body}},
    ]
    staged = converted(write_jsonl(Path("a.jsonl"), rows))
    assert (staged.rows, [fault.rule for fault in staged.faults]) == (0, ["failed-answer"])


def test_anthropic_blocks_of_a_user_stay_apart_and_a_caller_is_no_argument():
    blocks = [{"type": "text", "text": text} for text in ("Read this", "Tide?")]
    row = {"messages": [user(blocks), assistant([*blocks, *use("t1", "Leith")])]}
    [[asked, answered]] = (each["messages"] for each in rows_of(converted(write_jsonl(Path("a.jsonl"), [row]))))
    assert (asked["content"], answered["content"]) == ("Read this\n\nTide?", "Read thisTide?")
    assert answered["tool_calls"][0]["function"] == {"name": "tide", "arguments": {"port": "Leith"}}


SAMPLES = {
    "chatgpt": [CHATGPT],
    "claude": [CLAUDE],
    "responses": [RESPONSES],
    "batch": [{"custom_id": "0", "body": RESPONSES}, OPENAI_BATCH[1], ANTHROPIC_BATCH[1]],
    "traces": [{"input": request, "output": response} for request, response in TRACES],
    "claude_code": CLAUDE_CODE,
    "codex": CODEX,
}


def damaged(value, chance):
    """The value with some of its parts removed, or replaced by one of another type."""
    if chance.random() < 0.04:
        return copy.deepcopy(chance.choice([None, 1, True, "", "x", [], {}, [[]], [None], {"type": []}, [{}]]))
    if isinstance(value, dict):
        return {key: damaged(item, chance) for key, item in value.items() if chance.random() > 0.02}
    return [damaged(item, chance) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("name", SAMPLES)
def test_no_damaged_export_causes_a_traceback(name):
    chance, read = random.Random(0), 0
    for _ in range(30):
        data = write_jsonl(Path("a.jsonl"), [damaged(row, chance) for row in SAMPLES[name]])
        with suppress(DataprepError):
            read += converted(data, type=chance.choice([name, "auto"])).rows
    assert read
