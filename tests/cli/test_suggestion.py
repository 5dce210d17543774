"""The command that a failed check ends with."""

import json
import random
import subprocess
import sysconfig
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import assistant, calling, chat, chats, cli, system, user, with_model, words, write_data, write_jsonl

from mlx_dataprep import check, freeze
from mlx_dataprep.checking import block_checker
from mlx_dataprep.checking.check import run_check
from mlx_dataprep.cli.next_command import after_check, after_freeze
from mlx_dataprep.commands.check import check_data, resolve_arguments
from mlx_dataprep.judging.policy import RuleSet
from mlx_dataprep.reports.outline import context
from mlx_dataprep.settings.command_line import with_flags
from mlx_dataprep.settings.merge import OPTION_FIELDS, TRAINER_FIELDS, load_settings

# Each plants a fault in a sound row. The first ones can be fixed.
FIXABLE = [
    lambda row: {"messages": [user("Hello."), *row["messages"]]},
    lambda row: {"messages": [*row["messages"], user("Thanks!")]},
    lambda row: {"messages": [system("Be brief."), *row["messages"]]},
    lambda row: {"messages": [system("Be brief."), user("CafÃ©?"), *row["messages"], user("Bye."), user("Bye!")]},
]
HOPELESS = [
    lambda row: json.dumps(row).encode()[:-2],
    lambda row: {"messages": [row["messages"][0], assistant(" ")]},
    lambda row: {"messages": [row["messages"][0], assistant("a<|close|>b")]},
    lambda row: {"messages": [row["messages"][0], assistant(words(200))]},
    lambda row: {"text": row["messages"][0]["content"]},
    lambda row: {"messages": [*row["messages"], {"role": "narrator", "content": "Later."}]},
    lambda row: chats(1)[0],
]


def as_settings(args, settings):
    """`settings`, with the flags added as the command line would add them."""
    settings = dict(settings)
    for flag, value in zip(args[::2], args[1::2], strict=True):
        name = flag[2:].replace("-", "_")
        if isinstance((OPTION_FIELDS | TRAINER_FIELDS)[name].default, tuple):
            settings[name] = [*settings.get(name, []), value]
        else:
            settings[name] = int(value) if value.isdecimal() else value
    return settings


def follow(data, **settings):
    failed = check(data, **settings)
    assert not failed.ok and "--allow" not in failed.suggestion.args
    passed = check(data, **as_settings(failed.suggestion.args, settings))
    assert passed.ok and passed.suggestion is None
    assert sum(split.rows for split in passed.splits.values()) == failed.suggestion.rows_kept
    return failed.suggestion


@pytest.mark.parametrize("seed", range(16))
def test_following_it_passes_and_keeps_every_row_that_can_be_fixed(model_with, seed):
    generator, rows, sound = random.Random(seed), chats(40), 40
    for index in generator.sample(range(1, 40), generator.randint(1, 15)):
        plant = generator.choice(FIXABLE + HOPELESS)
        rows[index], sound = plant(rows[index]), sound - (plant in HOPELESS)
    rows.append(FIXABLE[0](chat("Last?", "Yes.")))
    template = generator.choice(["plain", "refuses-system", "drops-system", "opens-thinking"])
    settings = generator.choice(
        [{"mask_prompt": True}, {"train_on": "assistant"}, {"mask_prompt": True, "turns": "each"}]
    )
    settings |= {"engine": generator.choice(["fast", "reference"]), "max_seq_length": 128}
    settings |= generator.choice([{}, {"valid_size": 4}, {"near_duplicates": 0.9, "index_memory": 64}])
    assert (
        follow(write_jsonl(Path("t.jsonl"), rows), **with_model(model_with(template), **settings)).rows_kept
        == sound + 1
    )


@pytest.mark.parametrize(
    ("rows", "settings", "args"),
    [
        ([{"instruction": f"{n}?", "output": "So."} for n in range(3)], {}, ["--type", "auto"]),
        ([*chats(3), {"instruction": "Why?", "output": "So."}], {}, ["--drop", "foreign-format"]),
        ([*chats(2), calling()], {"mask_prompt": True, "deny": ["untrained-calls"]}, ["--train-on", "assistant"]),
        ([{"text": words(300)}], {"max_seq_length": 64}, ["--overflow", "split"]),
        ([*chats(2), chat(words(300), "So.")], {"max_seq_length": 64}, ["--overflow", "drop"]),
        ([json.dumps(row).encode() + b"," * (n % 2) for n, row in enumerate(chats(4))], {}, ["--type", "auto"]),
        (chats(3), {"template_arg": ["a=1"]}, ["--train-on", "assistant"]),
        ([*chats(9), chat("a", "b") | {"label": False}], {}, ["--drop", "foreign-format"]),
        ([row | {"label": n > 1} for n, row in enumerate(chats(4))], {}, ["--type", "auto"]),
        (chats(3), {"batch_size": 4}, ["--batch-size", "3"]),
        (
            [*chats(5), chat("Mail?", "Write to ann@lampshop.org.")],
            {"deny": ["personal-data"]},
            ["--drop", "personal-data"],
        ),
    ],
)
def test_the_mildest_remedy_is_chosen(model, rows, settings, args):
    assert follow(write_jsonl(Path("t.jsonl"), rows), **with_model(model, **settings)).args == args


def test_text_rows_get_the_prompt_mask_turned_off():
    done = cli("check", write_jsonl(Path("t.jsonl"), [{"text": words(9)}]), "--mask-prompt")
    command = done.stdout.splitlines()[-1].split()
    assert (command[2:], cli(*command[1:]).returncode) == (["t.jsonl", "--no-mask-prompt"], 0)


def test_there_is_none_where_no_flag_helps(model):
    assert check(write_jsonl(Path("t.jsonl"), [chat("a", " ")])).suggestion is None
    Path("r.yaml").write_text("lora_layers: 4")
    assert check(write_jsonl(Path("t.jsonl"), chats(2) * 2), config="r.yaml").to_json()["suggestion"] is None


def test_a_trial_plans_with_the_rows_own_tokens(model):
    rows = [*chats(6), FIXABLE[0](chat("a", "b")), *chats(3, 9)]
    settings = with_model(model, train_on="assistant")
    resolved = resolve_arguments(write_jsonl(Path("t.jsonl"), rows), None, settings)
    fixed = resolve_arguments("t.jsonl", None, settings | {"fix": "all"})
    with check_data(resolved, suggesting=False) as failed, check_data(fixed) as whole:
        again = replace(fixed, inputs=failed.table.inputs)
        with run_check(again, RuleSet.every(), after=failed) as trial:
            ours, theirs = (
                [(ids.tolist(), mask.tolist()) for _, ids, mask in each.table.tokens(np.arange(len(rows)))]
                for each in (trial, whole)
            )
    assert ours == theirs


def test_only_the_faulty_rows_are_read_again(model, monkeypatch):
    parsed, parse_row = [], block_checker.parse_row
    monkeypatch.setattr(block_checker, "parse_row", lambda line, *rest: parsed.append(line) or parse_row(line, *rest))
    rows = [*chats(300), FIXABLE[0](chat("a", "b")), HOPELESS[1](chat("c", "d"))]
    report = check(write_jsonl(Path("t.jsonl"), rows), **with_model(model, engine="reference"))
    assert report.suggestion.args == ["--fix", "role-order", "--drop", "empty-content"]
    assert len(rows) < len(parsed) <= len(rows) + 2


def test_the_printed_command_runs_as_it_is(monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=":")
    write_data(Path("my data"), train=[*chats(9), chats(1)[0], HOPELESS[1](chat("a", "b"))])
    Path("r.yaml").write_text("dataprep: {drop: [duplicate]}")
    *_, sentence, effects, _, _, command = cli(
        "freeze", "-c", "r.yaml", "--system", "It's\n$HOME", "--out", "copy", "--", "my data"
    ).stdout.splitlines()
    assert sentence == "The command below passes, and keeps 9 of 11 rows."
    assert effects == "Rows: 9 fixed (system 9); 2 dropped (duplicate 1, empty-content 1)."
    assert subprocess.run(["bash", "-c", command], capture_output=True).returncode == 0
    assert json.loads(Path("copy/train.jsonl").read_text().splitlines()[0])["messages"][0] == system("It's\n$HOME")


def test_findings_are_ordered_by_harm():
    rows = [row | {"id": n} for n, row in enumerate(chats(30))] + [chat("CafÃ©?", "So."), chat("a", " ")]
    said = cli("check", write_jsonl(Path("t.jsonl"), rows)).stdout
    titles = [line.split(":")[0] for line in said.splitlines() if line.startswith(("error", "warning"))]
    assert titles == ["error empty-content", "warning mojibake", "warning unknown-field"]
    assert "\nwarning unknown-field: t.jsonl:1 and 29 more: mlx-lm does not read 'id'." in said
    assert "in 32 rows. May harm the model: mojibake. " in said


def test_a_fix_stays_if_only_a_dropped_row_needs_it():
    rows = [*chats(9), FIXABLE[1](chats(1)[0])]
    assert follow(write_jsonl(Path("t.jsonl"), rows)).args == ["--fix", "no-final-answer", "--drop", "duplicate"]


def test_no_fix_is_suggested_for_a_row_that_is_dropped_anyway():
    rows = [*chats(9), FIXABLE[0](chat("a", " "))]
    assert follow(write_jsonl(Path("t.jsonl"), rows)).args == ["--drop", "empty-content"]


@pytest.mark.parametrize("earlier", [["--num-layers", "40"], ["--num-layers=40"]])
def test_a_suggested_value_takes_the_earlier_ones_place(earlier):
    flags = ["--num-layers", "2", "--drop", "b", "--fit"]
    command = with_flags(["check", "--fit", "--drop", "a", *earlier, "--seed", "1", "--", "--fit"], flags)
    assert command == ["check", "--drop", "a", "--seed", "1", *flags, "--", "--fit"]


@pytest.mark.parametrize("labels", [["bug", "billing"], ["bug", "billing", "sales"]])
def test_it_does_not_pass_by_dropping_a_whole_label(labels):
    rows = [chat(f"Ticket {n}?", label) for n, label in enumerate(labels * 12)]
    assert follow(write_jsonl(Path("t.jsonl"), [*rows, *[chat(" ", "bug")] * 6])).rows_kept == len(rows)
    assert check(write_jsonl(Path("t.jsonl"), [*rows, *[chat(" ", "refund")] * 6])).suggestion is None


def test_the_prompts_of_pairs_are_not_said_to_be_trained(model):
    rows = [{"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No."} for n in range(4)]
    report = check(write_jsonl(Path("t.jsonl"), rows), **with_model(model))
    assert dict(context(report))["Limit"].endswith("only the answers are trained")


def test_rows_that_a_fix_makes_chats_are_not_dropped_for_their_format(model_with):
    template = "{% for m in messages %}<|open|>{{ m.role }}\n{% if m.thinking %}{{ m.thinking }}: {% endif %}"
    model = model_with(template + "{{ m.content }}<|close|>{% endfor %}")
    rows = [{"prompt": f"{n}?", "completion": "<think>Well.</think>So." if n < 2 else "So."} for n in range(6)]
    settings = with_model(model, deny=["reasoning-markup"])
    assert follow(write_jsonl(Path("t.jsonl"), rows), **settings).rows_kept == 6


def help_desk(*more, tickets=6):
    turns = [("customer", "Is lamp {} in stock?"), ("Staff note", "Ask {}."), ("agent", "Lamp {} is.")]
    lines = [f"{n},{who},{text.format(n)}" for who, text in turns for n in range(tickets)]
    Path("desk.csv").write_text("\n".join(["Ticket,Author,Body", *lines, *more]))
    return "desk.csv"


@pytest.mark.parametrize("settings", [{}, {"type": "transcript"}, {"type": "transcript", "map": ["user=customer"]}])
@pytest.mark.parametrize("tickets", [6, 600])
def test_a_help_desks_export_is_joined_if_every_speaker_has_a_likely_role(settings, tickets):
    suggestion = follow(help_desk("0,visitor,Thanks!", tickets=tickets), **settings)
    assert suggestion.rows_kept == tickets and "--drop" not in suggestion.args
    assert {"skip=Staff note", "assistant=agent", "user=visitor", "no-final-answer"} <= {*suggestion.args}


def test_no_role_is_suggested_for_an_unknown_speaker():
    report = check(help_desk("0,Maria,Refund this one."))
    assert report.suggestion is None
    assert "--map user=customer --map assistant=agent" in report.findings[0].hint


def test_calls_written_as_tags_are_converted_where_they_are_errors():
    call = assistant('<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>')
    rows = [{"messages": [user(f"{n}?"), call]} for n in range(3)]
    assert follow(write_jsonl(Path("t.jsonl"), rows), deny=["calls-as-text"]).args == ["--type", "hermes"]


KEY = "hf_" + "aB3dE5gH7j" * 4


@pytest.mark.parametrize(
    "data",
    [
        lambda: write_jsonl(Path("t.jsonl"), [*chats(9), json.dumps(chat("Key?", KEY)).encode()[:-2]]),
        lambda: write_jsonl(Path("t.jsonl"), [*chats(9), {"messages": KEY}]),
        lambda: write_jsonl(Path("t.jsonl"), [*chats(9), chat(*(m["content"] for m in chats(1)[0]["messages"]), KEY)]),
        lambda: write_jsonl(Path("t.jsonl"), [{"instruction": "Why?", "output": "So.", "by": by} for by in ("", KEY)]),
    ],
)
def test_it_drops_no_secret_into_rejected_jsonl(data):
    args = check(path := data()).suggestion.args
    assert freeze(path, "copy", **as_settings(args, {})).ok
    assert "[SECRET]" in (rejected := Path("copy/rejected.jsonl").read_text()) and KEY not in rejected


def test_a_long_row_is_no_reason_to_rewrite_its_calls(model):
    call = assistant('<tool_call>\n{"name": "tide",' + " " * 300 + '"arguments": {}}\n</tool_call>')
    rows = [*chats(9), {"messages": [user("When?"), call]}]
    assert "--type" not in follow(write_jsonl(Path("t.jsonl"), rows), **with_model(model, max_seq_length=256)).args


@pytest.mark.parametrize(("text", "fixes"), [("CafÃ©?", []), (KEY[:34], ["--fix", "secret"])])
def test_large_data_gets_only_the_trials_that_matter(monkeypatch, text, fixes):
    monkeypatch.setattr("mlx_dataprep.commands.trials._SMALL_BYTES", 0)
    rows = [*chats(9), chat(text, "So."), *chats(1)]
    assert follow(write_jsonl(Path("t.jsonl"), rows)).args == [*fixes, "--drop", "duplicate"]


def test_it_says_when_a_few_split_conversations_dominate(model):
    long = chat(*(words(6, n) for n in range(40)))
    suggestion = follow(write_jsonl(Path("t.jsonl"), [*chats(12), long]), **with_model(model, max_seq_length=64))
    assert (suggestion.args, suggestion.rows_split) == (["--overflow", "split"], 1)
    assert "1 of 13 conversations dominate" in suggestion.notes[1]
    longest = check("t.jsonl", **with_model(model)).splits["train"].tokens.max
    assert "without the turns before" in suggestion.notes[0] and f"--max-seq-length {longest} " in suggestion.notes[0]


def test_a_long_pair_may_lose_old_turns_but_no_part_of_its_question(model):
    prompts = [["A?"], ["B?"], [words(99), "So.", "C?"], [words(99)]]
    sides = {"chosen": [assistant("Yes.")], "rejected": [assistant("No.")]}
    rows = [{"prompt": chat(*texts)["messages"], **sides} for texts in prompts]
    suggestion = follow(write_jsonl(Path("t.jsonl"), rows), **with_model(model, max_seq_length=64))
    assert suggestion.args == ["--overflow", "truncate", "--drop", "prompt-cut"]
    assert (suggestion.rows_truncated, suggestion.rows_dropped) == (1, 1)


def test_it_does_not_pass_by_dropping_most_rows():
    empty = [chat(f"{n}?", " ") for n in range(5)]
    assert check(write_jsonl(Path("t.jsonl"), [*chats(4), *empty])).suggestion is None
    assert follow(write_jsonl(Path("t.jsonl"), chats(4) * 5)).rows_dropped == 16


def test_an_unsafe_remedy_is_left_to_the_user(model_with):
    rows = [*chats(9), chat("Open?", "Yes."), chat("Open?", "No.")]
    assert check(write_jsonl(Path("t.jsonl"), rows), deny="conflicting-answers").suggestion is None
    assert check("t.jsonl", **with_model(model_with(None))).suggestion is None


def test_it_names_the_warnings_that_remain():
    rows = [*chats(9), *chats(1), chat("Capital?", "nan"), FIXABLE[1](chat("Open?", "Yes."))]
    suggestion = follow(write_jsonl(Path("t.jsonl"), rows))
    assert (suggestion.rows_fixed, suggestion.rows_dropped, suggestion.warnings) == (1, 1, {"placeholder-text": 1})


def test_no_hint_offers_a_fix_that_cannot_cure_its_row():
    rows = [FIXABLE[1](chat("Open?", "Yes.")), {"messages": [system("Be brief."), user("Open?")]}]
    report = check(write_jsonl(Path("t.jsonl"), rows))
    assert ["--fix" in each.hint for each in report.findings if each.rule == "no-final-answer"] == [True, False]


def test_no_list_repeats_a_line(model):
    row = chat(*(f"{n} {words(30, n)}" for n in range(8))) | {"id": 1}
    report = check(write_jsonl(Path("t.jsonl"), [row]), **with_model(model, turns="each", train_on="last"))
    assert report.counts["unknown-field"] == len(report.splits["train"].lengths.longest) == 1


def test_a_pass_ends_with_the_next_command(model):
    data = write_jsonl(Path("my t.jsonl"), chats(4))
    last = cli("check", data, "--report", "r.md", "--fix", "all").stdout.splitlines()[-1]
    assert last == "  mlx-dataprep check 'my t.jsonl' --fix all --model MODEL"
    report = check(data, **with_model(model))
    assert after_check(report, ["check", "--rows=r.jsonl", "--", "d"]) == ["mlx-dataprep", "train", "--", "d"]
    flags = {"valid_size": 1, "batch_size": 1}
    copy = freeze(data, "copy", **flags).copy
    assert after_freeze(copy, load_settings(flags))[1:] == ["train", "copy", "--batch-size", "1", "--model", "MODEL"]


def test_it_does_not_pass_by_dropping_every_call_or_every_bad_answer(model_with):
    model = model_with("{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endfor %}")
    calls = [calling() for _ in range(6)]
    for number, row in enumerate(calls):
        row["messages"][0] = user(f"Tide {number}?")
    assert follow(write_jsonl(Path("t.jsonl"), [*chats(12), calls[0]]), **with_model(model)).rows_kept == 12
    assert check(write_jsonl(Path("t.jsonl"), [*chats(12), *calls]), **with_model(model)).suggestion is None
    rated = [{"prompt": f"{n}?", "completion": f"So {n}." if n < 12 else " ", "label": n < 12} for n in range(18)]
    assert follow(write_jsonl(Path("t.jsonl"), rated[:14])).rows_kept == 12
    assert check(write_jsonl(Path("t.jsonl"), rated)).suggestion is None


def test_it_says_that_a_whole_file_is_dropped():
    data = write_data(Path("data"), a=chats(12), b=[chat(f"Why {n}?", " ") for n in range(6)])
    assert "Every row of data/b.jsonl is dropped." in follow(data, type="auto").notes


def test_it_tells_the_templates_faults_from_the_rows(model_with):
    turn = "{% if m.role in ('user', 'assistant') %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{% endif %}"
    settings = with_model(model_with("{% for m in messages %}" + turn + "{% endfor %}"))
    reasoned = [{"messages": [user(f"{n}?"), assistant("So.") | {"reasoning_content": "Well."}]} for n in range(6)]
    suggestion = follow(write_jsonl(Path("t.jsonl"), [*chats(12), *reasoned]), **settings)
    assert suggestion.notes[0].startswith("6 rows are dropped only because this model's template")
    narrated = [{"messages": [{"role": "narrator", "content": "Later."}, *row["messages"]]} for row in chats(6)]
    suggestion = follow(write_jsonl(Path("t.jsonl"), [*chats(12), *narrated]), **settings)
    assert suggestion.args == ["--drop", "unknown-role"] and not suggestion.notes
