"""What can make a transcript's conversations wrong, and that no suggestion hides it."""

import random
from pathlib import Path

import pytest
from source_rows import converted, texts, write_table
from support import read_jsonl

from mlx_dataprep import check, freeze
from mlx_dataprep.formats.speakers import is_certain, likely_roles

HEADER = ["Ticket", "Author", "Sent", "Body"]
SPEAKERS = ("user=customer", "assistant=agent")
FIRST = [[1, "customer", "2026-03-01 09:00", "Dark."], [1, "agent", "2026-03-01 09:10", "Try the fuse."]]


def transcript(name, *pairs, **options):
    return converted(name, *SPEAKERS, *pairs, type="transcript", **options)


@pytest.mark.parametrize("order", ["Time", "Date", "Date+Time"])
def test_a_date_and_a_time_order_together(order):
    rows = [[1, "agent", "09:20", "02/13/2026", "c"], [1, "agent", "16:00", "02/12/2026", "b"]]
    name = write_table(
        "a.csv", ["Ticket", "Author", "Time", "Date", "Body"], *rows, [1, "customer", "15:00", "02/12/2026", "a"]
    )
    staged = transcript(name, f"order={order}")
    assert (texts(staged), staged.left_out) == ([["a", "b", "c"]], [])


def test_a_spreadsheets_count_of_days_is_a_date():
    rows = [[1, "agent", "09:20", 46083, "b"], [1, "customer", "15:00", 46082, "a"]]
    name = write_table("a.csv", ["Ticket", "Author", "Time", "Date", "Body"], *rows)
    assert texts(transcript(name, "order=Time")) == [["a", "b"]]


def test_a_file_that_is_out_of_order_is_reported_until_the_user_decides():
    name = write_table("a.csv", HEADER, *reversed(FIRST))
    assert [str(fault.remedies[0]) for fault in transcript(name).faults] == ["--map order=Sent"]
    assert transcript(name, "order=").faults == transcript(write_table("b.csv", HEADER, *FIRST)).faults == []


@pytest.mark.parametrize(
    ("column", "note", "other", "flag", "is_safe"),
    [
        ("Visibility", "Internal", "public", "private=Visibility", True),
        ("Is public", "no", "yes", "public=Is public", True),
        ("Type", "note", "fax", "private=Type:note", False),
        ("Art", "Notiz", "Antwort", "private=Art:Notiz", False),
    ],
)
def test_a_column_that_marks_notes_is_named(column, note, other, flag, is_safe):
    rows = [[*FIRST[0], other], [1, "agent", "2026-03-01 09:05", "No refund.", note], [*FIRST[1], other]]
    name = write_table("a.csv", [*HEADER, column], *rows)
    [fault] = transcript(name).faults
    assert {each.keeps_meaning for each in fault.remedies if each.changes == {"map": (flag,)}} == {is_safe}
    assert texts(transcript(name, flag)) == [["Dark.", "Try the fuse."]]
    assert transcript(name, "private=").faults == []
    assert (check(name).suggestion is not None) == is_safe
    if column != "Art":
        assert not check(name, type="transcript", map=SPEAKERS, fix=["role-order"]).ok


@pytest.mark.parametrize(
    ("speaker", "role", "certain"),
    [
        ("Customer Service", "assistant", True),
        ("end-user", "user", True),
        ("Internal note", "skip", True),
        ("Client Success Manager", "assistant", False),
        ("Auto reply", "skip", False),
        ("Autumn Userman", None, False),
        ("Customer Relations", None, False),
    ],
)
def test_what_a_speakers_name_says(speaker, role, certain):
    assert (likely_roles([speaker]), is_certain(speaker)) == ([(role, speaker)] if role else [], certain)


@pytest.mark.parametrize("pairs", [("order=Sent",), ("order=",)])
@pytest.mark.parametrize("files", [["a.csv", "b.csv"], ["a.csv", "a.csv"]])
def test_overlapping_exports(pairs, files):
    later = [[1, "customer", "2026-03-08 09:00", "Dark."], [1, "agent", "2026-03-08 09:10", "Still?"]]
    write_table(f"all/{files[0]}", HEADER, *FIRST)
    write_table(f"all/{files[1]}", HEADER, *FIRST * (files[0] == files[1]), *FIRST, *later)
    assert [fault.rule for fault in transcript("all", *pairs).faults] == ["repeated-message"]
    fixed = transcript("all", *pairs, fix=["repeated-message"])
    assert (texts(fixed), fixed.faults) == ([["Dark.", "Try the fuse.", "Dark.", "Still?"]], [])


def test_a_person_who_says_the_same_twice_is_no_repeat():
    rows = [[1, who, "2026-03-01 09:00", text] for who, text in [("customer", "Yes"), ("agent", "Sure?")] * 2]
    assert transcript(write_table("a.csv", HEADER, *rows[:3]), "order=Sent").faults == []


@pytest.mark.parametrize(
    ("id", "is_rounded"),
    [
        ("1.23457E+17", True),
        ("1,23457E+17", True),
        ("123456789012345000", True),
        ("123456789012345678", False),
        ("1E5", False),
        ("NULL", True),
    ],
)
def test_rounded_ids(id, is_rounded):
    name = write_table(
        "a.csv", HEADER, *([id, *row[1:]] for row in (FIRST[0], [1, "customer", "2026-03-01 09:01", "Hi"], FIRST[1]))
    )
    report = check(name, type="transcript", map=SPEAKERS)
    assert ("rounded-id" in report.counts, report.suggestion is None) == (is_rounded, is_rounded)
    assert check(name, type="transcript", map=SPEAKERS, fix=["all"]).ok != is_rounded


def test_a_note_that_is_marked_in_its_text_is_never_joined():
    name = write_table("a.csv", HEADER, FIRST[0], [1, "agent", "2026-03-01 09:05", "[Internal note] Stall."], FIRST[1])
    assert check(name).suggestion is None
    assert not check(name, type="transcript", map=SPEAKERS, fix=["role-order"]).ok
    [flag] = transcript(name).faults[0].remedies[0].changes["map"]
    assert texts(transcript(name, flag)) == [["Dark.", "Try the fuse."]]


def test_a_file_without_times_that_runs_backwards():
    name = write_table("a.csv", ["Ticket", "Author", "Body"], *([1, row[1], row[3]] for row in reversed(FIRST)))
    assert transcript(name).is_in_doubt and "order=reversed" in transcript(name).notes[-1]
    assert texts(transcript(name, "order=reversed")) == [["Dark.", "Try the fuse."]]


def test_a_live_chats_greeting_can_be_left_out():
    name = write_table("a.csv", HEADER, [1, "agent", "2026-03-01 08:59", "How can I help?"], *FIRST)
    assert "greeting=" in check(name).suggestion.args
    assert texts(transcript(name, "greeting=")) == [["Dark.", "Try the fuse."]]


def messy_export(chance):
    """Write known conversations as a help desk might, and return their texts."""
    customer = chance.choice(["customer", "End user", "Visitor"])
    staff = chance.choice([["agent"], ["Agent", "Customer Service"], ["Support"], ["Support", "Customer Relations"]])
    times = chance.choice([["Sent"], ["Time", "Date"], ["Date", "Time"], ["Zeitpunkt"], ["Created", "Comment time"]])
    mark = chance.choice(
        [None, "speaker", ("Visibility", "internal", "public"), ("Public", "FALSE", "TRUE"), ("Kind", "aside", "sent")]
    )
    is_rounded, with_ties = chance.random() < 0.1, chance.random() < 0.15
    rows, known = [], []
    for ticket in range(6):
        id, minute, turns = "1.23457E+17" if is_rounded and ticket < 2 else f"T{ticket}", 900 + ticket, []
        for turn in range(2 * chance.randint(1, 3)):
            parts = [f"Words {ticket} {turn} {part}." for part in range(chance.choice([1, 1, 1, 2]))]
            turns.append("\n\n".join(parts))
            notes = [None] * (mark is not None and turn % 2 and chance.random() < 0.4)
            for text in (*notes, *parts):
                minute += chance.choice([0, 7, 400] if with_ties else [7, 400])
                date, time = f"2026-03-{1 + minute // 1440:02}", f"{minute // 60 % 24:02}:{minute % 60:02}"
                stamps = {"Date": date, "Time": time, "Created": "2026-03-01 08:00"}
                who = (
                    "Internal note"
                    if not text and mark == "speaker"
                    else chance.choice(staff)
                    if turn % 2
                    else customer
                )
                marks = [mark[2 if text else 1]] if isinstance(mark, tuple) else []
                stamp = [stamps.get(name, f"{date} {time}") for name in times]
                rows.append([id, who, *stamp, text or f"Secret {len(rows)}.", *marks])
        known.append(turns)
    rows = chance.choice([rows, rows[::-1], chance.sample(rows, len(rows)), rows[: len(rows) // 2] + rows])
    write_table(
        "export.csv", ["Ticket", "Author", *times, "Body", *(mark[:1] if isinstance(mark, tuple) else ())], *rows
    )
    return known


def test_a_suggestion_gives_the_known_conversations_back_or_there_is_none():
    followed = 0
    for seed in range(24):
        known = messy_export(random.Random(seed))
        if suggestion := check("export.csv").suggestion:
            flags = {}
            for flag, value in zip(suggestion.args[::2], suggestion.args[1::2], strict=True):
                flags.setdefault(flag[2:], []).append(value)
            assert freeze("export.csv", f"copy{seed}", **flags | {"type": flags["type"][0]}).ok
            rows = read_jsonl(Path(f"copy{seed}/train.jsonl"))
            assert sorted([each["content"] for each in row["messages"]] for row in rows) == known, (
                seed,
                suggestion.args,
            )
            followed += 1
    assert followed >= 6
