"""One message per row."""

import csv
import random
import re
import shlex
import sqlite3
from pathlib import Path

import pytest
from support import assistant, chat, read_jsonl, system, user, write_jsonl

import mlx_dataprep
from mlx_dataprep.checking.staging import stage
from mlx_dataprep.errors import OutputError, UsageError
from mlx_dataprep.findings import Remedy
from mlx_dataprep.settings.dataset import DatasetSpec, parse_mapping
from mlx_dataprep.settings.merge import load_settings

MAP = ("conversation=Ticket", "role=Author", "content=Body", "order=Sent", "user=customer", "assistant=agent")
DESK = [
    ("007", "Agent", "2026-03-01 09:10", "Try the fuse."),
    ("7", "customer", "2026-03-01 09:05", "Open today?"),
    ("007", "customer", "2026-03-01 09:00", "No light."),
    ("007", "note", "2026-03-01 09:02", "Private."),
    ("7", "agent", "2026-03-01 09:06", "Until six."),
]
JOINED = [chat("No light.", "Try the fuse."), chat("Open today?", "Until six.")]


def table(rows, name="desk.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("Ticket", "Author", "Sent", "Body"), *rows])
    return name


def staged(path, *pairs, **options):
    mapping = parse_mapping(load_settings({"map": pairs}).options.map)
    return stage(DatasetSpec(str(path), type="transcript", mapping=mapping), Path("out.jsonl"), **options)


def texts(result):
    return [[message["content"] for message in row["messages"]] for row in read_jsonl(result.path)]


def timed(*times):
    """A conversation whose texts count up, written in an order that is neither forwards nor backwards."""
    rows = [("1", "agent" if n % 2 else "customer", time, str(n)) for n, time in enumerate(times)]
    return [*rows[1:], rows[0]]


def test_interleaved_messages_are_joined_and_skipped_ones_counted():
    result = staged(table(DESK), *MAP, "skip=note", keep=("Ticket",))
    assert read_jsonl(result.path) == [JOINED[0] | {"Ticket": "007"}, JOINED[1] | {"Ticket": "7"}]
    assert (list(result.lines), result.bad, result.left_out) == ([2, 3], [], [])
    assert result.notes == [
        "desk.csv: joined 4 messages into 2 conversations.",
        "desk.csv: skipped 1 message ('note' 1).",
    ]


def test_any_shuffle_over_any_files_gives_the_same_conversations():
    rows = [(f"t{t}", "agent" if n % 2 else "customer", n, f"{t}.{n}") for t in range(30) for n in range(12)]
    random.Random(0).shuffle(rows)
    table(rows[:100], "parts/a.csv"), table(rows[100:], "parts/b.csv")
    assert sorted(texts(staged("parts", *MAP))) == sorted([f"{t}.{n}" for n in range(12)] for t in range(30))


def test_consecutive_turns_and_ties_stay_as_in_the_file():
    rows = [("1", who, "09:00", text) for who, text in (("customer", "b"), ("customer", "a"), ("agent", "c"))]
    assert read_jsonl(staged(table(rows), *MAP).path) == [{"messages": [user("b"), user("a"), assistant("c")]}]


@pytest.mark.parametrize(
    "times",
    [
        ("2", "9", "10"),
        ("999", "1,000", "1,001.5"),
        ("-1", "0,5", "1e1"),
        ("m2", "m9", "m10"),
        ("1234567890123456789", "1234567890123456790", "1234567890123456791"),
        ("2026-03-01T10:00:00+02:00", "2026-03-01T09:00:00Z", "2026-03-01 09:00:00.5 +0000 UTC"),
        ("2026/1/2 9:00", "2026/1/2 10:00", "2026/2/1 8:00"),
        ("12/31/2025 11:59 PM", "1/2/2026 12:05 AM", "2/1/2026 12:01\u202fp.m."),
        ("31/12/25 23:59", "02/01/26 00:05", "01/02/26"),
        ("2.1.2026 9.05", "2.1.2026, 10:00:01", "1.2.2026 08:00 Uhr"),
        ("1/2/2026 9:00", "1/2/2026 10:00", "1/2/2026 13:00"),
        ("February 28th, 2026 at 9:00 PM", "1 Mar 2026 08:00", "01-Apr-26 7:00 am"),
        ("Sun Mar 01 2026 09:30:00 GMT+0100 (CET)", "Sun, 01 Mar 2026 09:00:00 GMT", "Mar 1, 2026 4:10 AM EST"),
        ("2026-11-01 01:50 EDT", "2026-11-01 01:10 EST", "2026-11-01 02:00 EST"),
        ("2026年3月1日 上午9:10", "2026年3月1日 下午1:00", "2026年3月10日 08:00"),
        ("2026-03-01 09:00 IST", "2026-03-01 10:00 IST", "2026-03-01 1:00 PM IST"),
        ("2026-03-01 12:00 +0530 IST", "2026-03-01 07:00 UTC", "2026-03-01 08:00"),
        ("999999999", "1000000000", "1772355600.5"),
        ("0.500", "1.250", "3"),
        ("9:05 AM", "11:00", "1:00 PM"),
        ("0:05", "59:50", "1:00:05"),
        ("00:30", "12:00", "23:30"),
        ("Mon 9:00", "Monday 10:00", "Mon 1:00 PM"),
        ("26/02/25", "26/03/25", "26/04/26"),
        ("Feb 28 09:00", "Mar 1 08:00", "Apr 1 07:00"),
    ],
)
def test_order_by_number_or_time(times):
    assert texts(staged(table(timed(*times)), *MAP)) == [["0", "1", "2"]]


@pytest.mark.parametrize("numbers", [("999", "1.000", "1.001"), ("0,500", "1,250", "2,5")])
def test_separators_that_would_reorder_a_sorted_file_are_refused(numbers):
    rows = [("1", "customer", number, "text") for number in numbers]
    [bad] = staged(table(rows), *MAP).bad
    assert "two ways" in bad.fault.message
    assert not staged("desk.csv", *MAP, "order=").bad


def test_day_and_month_that_cannot_be_told_apart():
    unclear = timed("02/01/2026", "01/02/2026")
    [bad] = staged(table(unclear), *MAP).bad
    assert (bad.fault.line, "Day and month" in bad.fault.message) == (2, True)
    assert texts(staged("desk.csv", *MAP, "dates=day-first")) == [["0", "1"]]
    assert texts(staged("desk.csv", *MAP, "dates=month-first")) == [["1", "0"]]
    assert texts(staged(table([*unclear, ("2", "note", "01/13/2026", "")]), *MAP, "skip=note")) == [["1", "0"]]
    assert staged(table([*unclear, *[("2", "agent", day, "") for day in ("13/1/26", "1/13/26")]]), *MAP).bad
    assert "day, then month" in staged(table(timed("02.01.2026", "01.02.2026")), *MAP).notes[1]
    assert texts(staged(table(timed("26/01/31", "26/02/01")), *MAP, "dates=year-first")) == [["0", "1"]]


@pytest.mark.parametrize(
    ("times", "line"),
    [
        (("soon", "2"), 3),
        (("", "2"), 3),
        (("1", "2026-03-01"), 3),
        (("31/31/2026", "1/1/2026"), 3),
        (("Dec 31", "Jan 1"), 2),
        (("23:58", "00:02"), 2),
        (("2026-03-01 12:00 IST", "2026-03-01 07:00 UTC"), 2),
        (("1772355600000", "1772355660"), 2),
        (("Friday 11:00", "Monday 10:00"), 3),
        (("26/02/28 10:00", "26/03/01 10:00"), 2),
    ],
)
def test_an_order_that_cannot_be_read_fails_its_whole_conversation(times, line):
    result = staged(table([*timed(*times), *DESK]), *MAP, "skip=note")
    assert [(bad.fault.rule, bad.fault.line) for bad in result.bad] == [("invalid-record", line)]
    assert read_jsonl(result.path) == JOINED


@pytest.mark.parametrize(
    "speakers",
    [
        ("user=Ann,Bo", "assistant=Lee, Kim", "skip=note", "skip=bot"),
        ("user=*", "assistant=lee*", "skip=note,bot"),
    ],
)
def test_a_role_takes_several_names(speakers):
    rows = [("1", who, n, who) for n, who in enumerate(("ann", "bot", "Bo", "note", "Lee, Kim"))]
    result = staged(table(rows), *MAP[:4], *speakers)
    assert read_jsonl(result.path) == [{"messages": [user("ann"), user("Bo"), assistant("Lee, Kim")]}]


def test_an_unknown_speaker_is_offered_skip_and_its_conversation_is_dropped_whole():
    settings = {"type": "transcript", "map": MAP}
    [finding] = [each for each in mlx_dataprep.check(table(DESK), **settings).findings if each.severity == "error"]
    assert (finding.rule, finding.file, finding.line) == ("unknown-role", "desk.csv", 5)
    assert finding.hint.startswith("Try adding --map skip=note.")
    mlx_dataprep.freeze("desk.csv", out="copy", drop=["unknown-role"], **settings)
    assert read_jsonl(Path("copy/train.jsonl")) == JOINED[1:]
    assert [row["Body"] for row in read_jsonl(Path("copy/rejected.jsonl"))[0]["row"]] == [
        *("Try the fuse.", "No light.", "Private.")
    ]


@pytest.mark.parametrize(("column", "values"), [("public", (True, False, True)), ("Private", ("", "Yes", "0"))])
def test_a_column_can_mark_an_agents_message_as_a_note(column, values):
    turns = zip(("user", "assistant", "assistant"), ("q", "note", "a"), values, strict=True)
    write_jsonl(
        Path("a.jsonl"), [{"ticket": 1, "role": who, "body": text, column: value} for who, text, value in turns]
    )
    assert staged("a.jsonl").faults[0].remedies == (Remedy.safe(map=(f"{column.lower()}={column}",)),)
    result = staged("a.jsonl", f"{column}={column}")
    assert (read_jsonl(result.path), result.notes[-1]) == ([chat("q", "a")], "a.jsonl: skipped 1 private message.")


def test_skip_works_in_a_list_of_messages_too():
    write_jsonl(Path("a.jsonl"), [{"messages": [user("q"), {"role": "note", "content": "x"}, assistant("a")]}])
    assert "--map skip=note" in stage(DatasetSpec("a.jsonl", type="auto"), Path("out.jsonl")).bad[0].fault.hint
    result = stage(DatasetSpec("a.jsonl", type="auto", mapping={"skip": "note"}), Path("out.jsonl"))
    assert (read_jsonl(result.path), result.notes) == ([chat("q", "a")], ["a.jsonl: skipped 1 message ('note' 1)."])


def test_without_the_type_the_hint_is_the_whole_mapping():
    with pytest.raises(UsageError) as caught:
        stage(DatasetSpec(table(DESK), type="auto"), Path("out.jsonl"))
    flags = shlex.split(str(caught.value).partition("try: ")[2])
    assert flags[:2] == ["--type", "transcript"]
    assert read_jsonl(staged("desk.csv", *flags[3::2]).path) == JOINED
    assert stage(DatasetSpec("desk.csv"), Path("out.jsonl")).notes == [str(caught.value)]


def test_json_rows_with_nested_speakers_calls_and_a_system_column():
    def row(id, role, text, **more):
        return {"chat_id": id, "author": {"role": role}, "text": text, "name": "Ann", "brief": "Be kind.", **more}

    rows = [row(7, "user", 4.5), row("7", "assistant", None, tool_calls=[{"name": "f"}]), row(7, "tool", {"a": 1})]
    result = staged(write_jsonl(Path("a.jsonl"), rows), "system=brief")
    calls = [{"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}]
    answer = {"role": "tool", "content": '{"a": 1}', "tool_call_id": "call00001"}
    assert read_jsonl(result.path) == [
        {"messages": [system("Be kind."), user("4.5"), assistant("", tool_calls=calls), answer]}
    ]
    assert result.left_out == ["name"]


def test_what_stands_beside_a_mapped_path_is_named_as_left_out():
    rows = [{"ticket": 1, "by": {"kind": role, "id": 7, "phone": None}, "body": "x"} for role in ("user", "assistant")]
    write_jsonl(Path("nested.jsonl"), rows)
    assert staged("nested.jsonl", "role=by.kind").left_out == ["by.id"]
    assert staged("nested.jsonl", "role=by.kind", keep=("by.id",)).left_out == []


def test_a_recipe_groups_by_a_column():
    table([(f"t{n}", who, "", f"{who} {n}") for n in range(12) for who in ("customer", "agent")])
    Path("desk.csv").write_text(
        re.sub(r"t(\d+),(\w+),", lambda m: f"{m[0]}c{int(m[1]) % 3}", Path("desk.csv").read_text())
    )
    Path("r.yaml").write_text(
        "datasets:\n- {path: desk.csv, type: transcript, map: {user: [customer, 1], assistant: agent}}\n"
        "dataprep: {valid_size: 0.3, group_by: Sent}"
    )
    mlx_dataprep.freeze(config="r.yaml", out="copy")
    train, valid = ({row["Sent"] for row in read_jsonl(Path(f"copy/{name}.jsonl"))} for name in ("train", "valid"))
    assert (len(train), len(valid), train & valid) == (2, 1, set())


@pytest.mark.parametrize(
    ("pairs", "said"),
    [
        (("conversation=Tiket",), "Did you mean 'Ticket'"),
        (("order=When",), "no row has 'When'"),
        (("content=",), "needs --map content=COLUMN"),
        (("dates=dmy",), "day-first"),
        (("user=agent", "assistant=agent"), "both user and assistant"),
    ],
)
def test_a_wrong_mapping_is_refused(pairs, said):
    with pytest.raises(UsageError, match=said):
        staged(table(DESK), *pairs)


def test_rows_without_a_conversation_and_endless_conversations(monkeypatch):
    monkeypatch.setattr("mlx_dataprep.formats.message_store.OVERRUN_BYTES", 1000)
    result = staged(table([("", "agent", 1, "x"), *[("1", "agent", 1, "x")] * 99]), *MAP, max_line_bytes=200)
    assert [(bad.fault.rule, bad.fault.line) for bad in result.bad] == [("invalid-record", 2), ("line-too-long", 3)]
    assert "may lack a message" in result.notes[-1]


def test_a_full_scratch_disk_is_a_clear_error(monkeypatch):
    def small(*arguments, connect=sqlite3.connect, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 4")
        return database

    monkeypatch.setattr(sqlite3, "connect", small)
    with pytest.raises(OutputError, match="TMPDIR"):
        staged(table(DESK * 500), *MAP)
