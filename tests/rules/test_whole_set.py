"""The warnings about what a set of rows teaches."""

from pathlib import Path

import pytest
from support import TOOLS, assistant, calling, chat, chats, found, user, with_model, words, write_data, write_jsonl

from mlx_dataprep import check, freeze


def lines(rule, rows, **settings):
    return [line for name, line in found(check(write_jsonl(Path("t.jsonl"), rows), **settings)) if name == rule]


def test_conflicting_answers():
    yes, no = chat("Open?", "Yes."), chat("Open?", "No.")
    assert lines("conflicting-answers", [yes, *chats(2), no, yes, chat("Open?", "Maybe.")]) == [4, 6]
    assert lines(
        "conflicting-answers",
        [calling({"port": "a"}) | {"messages": calling({"port": port})["messages"][:2]} for port in "ab"],
    ) == [2]
    # Other tools, other reasoning or spacing, and judged answers are no conflict.
    assert not lines("conflicting-answers", [yes, no | {"tools": TOOLS}])
    assert not lines("conflicting-answers", [yes, chat("Open?", "<think>Hm.</think>\nYes. ")])
    assert not lines(
        "conflicting-answers", [{"prompt": "a", "completion": text, "label": text == "b"} for text in "bc"]
    )
    report = check(write_data(Path("data"), train=[yes], valid=[no, chat("Open?", "Soon.")]))
    assert (report.counts["prompt-leak"], report.counts["conflicting-answers"]) == (2, 1)


SORRY = "I am sorry, but I cannot help you with that request."


@pytest.mark.parametrize(
    ("answer", "count"),
    [
        (lambda n: f"{words(5, n)}\n\n-- \nThe Lamp Shop", 30),
        (lambda n: f"{words(5, n)}\nBest regards, {'Ann' if n % 2 else 'Bo'}", 30),
        (lambda n: f"{words(5, n)}\n感谢您的咨询", 30),
        (lambda n: SORRY if n % 3 == 0 else words(9, n), 10),
        (lambda n: SORRY, 30),
        (lambda n: SORRY if n % 10 == 0 else words(9, n), 0),
        (lambda n: "positive" if n % 9 else "negative", 0),
        (lambda n: f"The customer asks about {'billing' if n % 2 else 'shipping'}, which another team handles.", 0),
        (lambda n: f"{words(5, n)}\nAnswer: {'ABC'[n % 3]}", 0),
        (lambda n: f"```python\nprint({n})\n```", 0),
        (lambda n: f'{{\n  "n": {n}\n}}', 0),
    ],
)
def test_repeated_text(answer, count):
    assert len(lines("repeated-text", [chat(f"Question {n}?", answer(n)) for n in range(30)])) == count


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"mask_prompt": True}, [3]),
        ({"train_on": "last"}, [3]),
        ({"train_on": "assistant"}, []),
        ({"mask_prompt": True, "turns": "each"}, []),
        ({}, []),
    ],
)
def test_untrained_calls(settings, expected):
    assert lines("untrained-calls", [*chats(2), calling(), calling({"port": "Oslo"})], **settings) == expected


def test_many_dropped():
    blank = chat("Hm?", " ")
    assert not lines("many-dropped", [*chats(4), blank], drop="empty-content")
    assert lines("many-dropped", [*chats(3), blank], drop="empty-content") == [4]


def test_pairs_that_the_next_trainer_misreads():
    pair = {"chosen": [assistant("Teal.")], "rejected": [assistant("Nine.")]}
    rows = [{"prompt": "A fruit?", "chosen": "Plum.", "rejected": "Slate."}]
    rows += [pair | {"prompt": chat("Hi.", "Hello.", "A colour?")["messages"]}, pair | {"prompt": [user("A hue?")]}]
    assert lines("multi-turn-pair", rows) == []
    assert lines("multi-turn-pair", rows, deny="multi-turn-pair") == [2, 3]
    assert lines("multi-turn-pair", rows, type="auto", deny="multi-turn-pair") == [2]
    assert check("t.jsonl", drop="multi-turn-pair").splits["train"].rows == 1


def test_several_answers_by_design_are_one_finding():
    rows = [chat(f"Tell joke {n // 4}.", words(12, n)) for n in range(40)]
    assert lines("conflicting-answers", rows) == [2]
    assert check("t.jsonl", drop="conflicting-answers").splits["train"].rows == 10
    assert len(lines("conflicting-answers", rows + chats(400))) == 30
    assert len(lines("conflicting-answers", [chat(f"{n // 2}?", ("yes", "no")[n % 2]) for n in range(40)])) == 20


def test_prompt_heavy(model):
    def is_found(rows, **settings):
        return "prompt-heavy" in check(write_jsonl(Path("t.jsonl"), rows), **with_model(model, **settings)).counts

    heavy = [chat(words(40, n), "Yes.") for n in range(8)]
    assert is_found(heavy) and not is_found(chats(8))
    assert not any(is_found(heavy, **mask) for mask in ({"mask_prompt": True}, {"train_on": "all"}))


def test_a_duplicate_that_a_cut_has_made_is_a_warning(model):
    rows = [chat(f"{n} {words(99)}", "Yes.") for n in (1, 2, 1)]
    report = check(write_jsonl(Path("t.jsonl"), rows), **with_model(model, max_seq_length=64, overflow="truncate"))
    assert [(each.line, each.severity) for each in report.findings if each.rule == "duplicate"] == [
        (2, "warning"),
        (3, "error"),
    ]
    settings = with_model(model, max_seq_length=64, overflow="truncate")
    assert freeze(write_jsonl(Path("t.jsonl"), rows[:2]), "copy", **settings).ok
    assert check("copy", **with_model(model)).ok


def test_rows_that_cannot_be_read_are_no_reason_to_remove_stratify():
    data = write_jsonl(Path("t.jsonl"), [{"subject": f"{n}?", "queue": "bug"} for n in range(9)])
    assert check(data, type="classification", stratify=True, valid_size=0.2).errors == {"invalid-record": 9}
