"""What a script that makes data can get wrong, beside sound rows that look like it."""

from pathlib import Path

import pytest
from support import chat, chats, words, write_jsonl

from mlx_dataprep import check

LABELS = ["spam", "not spam", "late_fee"]


def counts(rows, **settings):
    return check(write_jsonl(Path("t.jsonl"), rows), **settings).counts


def test_a_slot_that_was_never_filled_in():
    rows = [
        chat("Hi", "Dear {customer_name}, hello."),
        chat("Hello", "Call us on\n{{Support Phone Number}}."),
        chat("Who?", "{{ user.name }}"),
        chat("Answer briefly: {question}", "Lima."),
    ]
    assert counts(rows) == {"unfilled-slot": len(rows)}


def test_braces_that_are_meant():
    rows = [
        chat("In French: Hello {name}!", "Bonjour {name} !"),
        chat("Write a template for a reminder.", "Dear {name}, please pay."),
        chat("Greet in Python.", 'print(f"Hello {name} !")'),
        chat("Greet in Python, briefly.", "Use `Hello {name} `, or\n```\nHello {name}\n```"),
        chat("Hooks?", "import {useState} from 'react'"),
        chat("Speed?", r"It is \frac {distance} {time}."),
        chat("End with: So it is {answer}.", "So it is 4."),
    ]
    assert "unfilled-slot" not in counts(rows)


def test_answers_that_a_limit_cut_off():
    answers = [f"It is so. Then {words(10 + 9 * (n % 12), n)}" for n in range(36)]
    assert counts([chat(f"{n}?", text[:100]) for n, text in enumerate(answers)]) == {"cut-answers": 1}
    assert not counts([chat(f"{n}?", text) for n, text in enumerate(answers)])
    assert not counts([chat(f"{n}?", text[:100] + ".") for n, text in enumerate(answers)])


@pytest.mark.parametrize(
    ("prompt", "is_given_away"),
    [
        ("[{label}] Ticket {n}", True),
        ("Is it spam, not spam or late_fee? Ticket {n}\nQueue: {title}", True),
        ("Is it spam, not spam or late_fee? Ticket {n}", False),
        ("Ticket {n}", False),
    ],
)
def test_a_label_that_the_prompts_give_away(prompt, is_given_away):
    rows = [chat(prompt.format(n=n, label=each, title=each.title()), each) for n, each in enumerate(LABELS * 10)]
    assert ("label-in-prompt" in counts(rows)) == is_given_away


def test_the_hint_for_a_label_in_the_prompts_works():
    rows = [chat(f"[{label}] Ticket {n}", label) for n, label in enumerate(LABELS * 10)]
    assert not counts(rows, remove=[r"^\[.*?\] "])


def test_a_label_that_pandas_wrote_as_a_float_is_a_variant():
    rows = [chat(f"Ticket {n}", label) for n, label in enumerate(["0", "1", "10", "0.5"] * 6 + ["1.0"])]
    assert counts(rows) == {"label-variant": 1}


def test_a_field_is_reported_once_unless_unknown_fields_are_refused():
    rows = [row | {"system": "Be brief."} for row in chats(3)]
    assert counts(rows) == {"unused-field": 3}
    assert counts([row | {"id": 1} for row in rows]) == {"unused-field": 3, "unknown-field": 3}
    assert check(rows, deny="unknown-field").errors == {"unknown-field": 3}


def test_a_null_is_not_blamed_on_the_columns_names():
    rows = [{"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No." if n else None} for n in range(4)]
    [finding] = check(write_jsonl(Path("t.jsonl"), rows), type="preference").findings
    assert "--drop invalid-record" in finding.hint and "--map" not in finding.hint
