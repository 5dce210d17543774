"""--fix, --system, --remove and --deny."""

import json
from pathlib import Path

import pytest
from support import (
    assistant,
    calling,
    chat,
    chats,
    cli,
    found,
    read_jsonl,
    system,
    user,
    with_model,
    words,
    write_jsonl,
)

from mlx_dataprep import DataprepError, check, freeze

Q, A = user("Why?"), assistant("So.")
KEY = "AKIA" + "Z4TQ7M2XW5RJ3PB6"


def row(*messages, **extra):
    return {"messages": list(messages), **extra}


def frozen(rows, out="copy", **settings):
    result = freeze(write_jsonl(Path(f"{out}.jsonl"), rows), out, **settings)
    assert result.ok, result.report.findings
    return read_jsonl(Path(out, "train.jsonl"))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (row(user("Hi."), Q, A, id=7), row(user("Hi.\n\nWhy?"), A, id=7)),
        (row(system("a"), system("b"), Q, A, A, A), row(system("a\n\nb"), Q, assistant("So.\n\nSo.\n\nSo."))),
        (row(Q, A, user("Thanks."), user("Bye.")), row(Q, A)),
        (row(Q, assistant("So.", weight=1), A), row(Q, assistant("So.\n\nSo.", weight=1))),
        (row(Q, A, Q, {"role": "tool", "content": "1"}), row(Q, A)),
        (chat("Un cafÃ©?", "Itâ€™s “hot”, ﬁne."), chat("Un café?", "It’s “hot”, ﬁne.")),
        (
            {"prompt": [Q, Q], "chosen": [A], "rejected": [assistant("No."), Q]},
            {"prompt": [user("Why?\n\nWhy?")], "chosen": [A], "rejected": [assistant("No.")]},
        ),
    ],
)
def test_fixes_that_need_no_model(before, after):
    assert frozen([before], fix="all") == [after]
    assert read_jsonl(Path("copy.jsonl")) == [before]
    assert frozen([after], "again", fix="all") == [after]
    assert not Path("again/changes.jsonl").exists()


@pytest.mark.parametrize(
    "stubborn",
    [
        row(Q, assistant("So.", weight=0), A),
        row(Q, assistant("So.", reasoning_content="Hm."), A),
        row(Q, assistant("<think>Hm.</think>So."), A),
        row(Q, calling()["messages"][1], A),
        row(user("Hi.") | {"name": "ann"}, Q | {"name": "bo"}, A),
        row(Q, Q, A, system("Late."), Q, A),
    ],
)
def test_a_fix_that_does_not_cure_leaves_the_row_as_it_was(stubborn):
    settings = {"fix": "role-order", "allow": ["ignored-weight"]}
    report = check(write_jsonl(Path("t.jsonl"), [stubborn]), **settings)
    assert ("role-order", 1) in found(report, "error")
    assert "cannot cure" in next(each.hint for each in report.findings if each.rule == "role-order")
    assert frozen([stubborn], fix="role-order", allow=["role-order", "ignored-weight"]) == [stubborn]


def test_changes_are_listed_recorded_and_shown(model):
    rows = [*chats(2), row(Q, Q, A, Q)]
    result = freeze(write_jsonl(Path("t.jsonl"), rows), "copy", fix=["no-final-answer", "role-order"], turns="each")
    assert read_jsonl(Path("copy/changes.jsonl")) == [
        {"file": "t.jsonl", "line": 3, "fixes": ["role-order", "no-final-answer"]}
    ]
    assert result.report.fixed == {"role-order": 1, "no-final-answer": 1}
    assert result.copy.manifest["waivers"]["fix"] == ["no-final-answer", "role-order"]
    shown = cli("show", "t.jsonl", "--line", 3, "--model", model, "--fix", "all").stdout
    assert "Why?\n\nWhy?" in shown and "changed by role-order, no-final-answer" in shown


def test_fixed_rows_are_judged_again():
    report = check(write_jsonl(Path("t.jsonl"), [row(Q, A), row(Q, A, Q)]), fix="no-final-answer")
    assert found(report) == [("duplicate", 2)]


@pytest.mark.parametrize("engine", ["reference", "fast"])
@pytest.mark.parametrize(
    ("template", "before", "after"),
    [
        ("refuses-system", row(system("Be."), user("Hi."), Q, A), row(user("Be.\n\nHi.\n\nWhy?"), A)),
        ("drops-system", row(system("Be."), Q, A), row(user("Be.\n\nWhy?"), A)),
        (
            "drops-system",
            {"system": "Be.", "prompt": "a", "chosen": "b", "rejected": "c"},
            {"prompt": "Be.\n\na", "chosen": "b", "rejected": "c"},
        ),
        ("joins-arguments", calling({"port": "é"}), calling('{"port": "é"}')),
        ("encodes-arguments", calling('{"port": "é"}'), calling({"port": "é"})),
        ("plain", row(system("Be."), Q, A), row(system("Be."), Q, A)),
    ],
)
def test_a_row_is_rewritten_until_the_template_takes_it(model_with, template, engine, before, after):
    assert frozen([before], **with_model(model_with(template), fix="all", engine=engine, train_on="assistant")) == [
        after
    ]


def test_json_text_in_arguments_is_not_double_encoding(model_with):
    def both(first, second):
        calls = [{"function": {"name": "tide", "arguments": each}} for each in (first, second)]
        return row(Q, assistant("", tool_calls=calls))

    rows = [
        both({"text": '{"text": 1}'}, {"text": "x"}),
        both({"text": "{}"}, {}),
        both('{"text": "{\\"text\\": 1}"}', {}),
    ]
    report = check(write_jsonl(Path("t.jsonl"), rows), **with_model(model_with("encodes-arguments")))
    assert found(report, "error") == [("arguments-double-encoded", 3)]


def test_a_system_message_goes_to_rows_without_one(model_with):
    own = row(system("Mine."), Q, A)
    assert frozen([row(Q, A), own], system="Be.") == [row(system("Be."), Q, A), own]
    assert frozen([{"prompt": "Why?", "completion": "So."}], "pairs", system="Be.") == [row(system("Be."), Q, A)]
    settings = with_model(model_with("refuses-system"), system="Be.", fix="template-error")
    once = frozen([row(Q, A)], "once", **settings)
    assert once == [row(user("Be.\n\nWhy?"), A)] == frozen(once, "twice", **settings)


def test_remove_cuts_every_message_but_tool_results():
    signed = calling()
    for message in signed["messages"][2:]:
        message["content"] += "\n-- Shop, 12"
    (got,) = frozen([signed], remove=[r"\n-- Shop, \d{1,3}"])
    assert [each["content"] for each in got["messages"][2:]] == ["06:10\n-- Shop, 12", "Soon."]
    assert frozen([{"text": "a <br> b"}], "text", remove="<br> ") == [{"text": "a b"}]
    assert check("text.jsonl", remove="<hr>").counts == {"ignored-setting": 1}
    with pytest.raises(DataprepError, match="not a valid regex"):
        check("text.jsonl", remove="(")


@pytest.mark.slow
def test_a_fixed_secret_is_in_no_file_that_is_written(model, monkeypatch):
    monkeypatch.setenv("MLX_DATAPREP_CACHE", "cache")
    leak = chat("Which key?", f"This one:\n{KEY}")
    broken = json.dumps(leak).encode()[:-3]
    write_jsonl(Path("t.jsonl"), [leak, leak, row(Q, Q, assistant(KEY)), broken, row(Q, A, **{KEY: 1})])
    flags = ["t.jsonl", "--model", model, "--num-layers", 2, "--batch-size", 1, "--fix", "role-order"]
    assert cli("check", *flags).returncode == 1  # fills the cache
    flags += ["--fix", "secret", "--drop", "duplicate,invalid-json,unknown-field", "--report", "r.md", "--excerpts"]
    done = cli("freeze", *flags, "--out", "copy")
    assert done.returncode == 0 and KEY not in done.stdout
    assert len(read_jsonl(Path("copy/rejected.jsonl"))) == 3
    assert [path.name for path in Path().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == [
        "t.jsonl"
    ]


@pytest.mark.parametrize("gap", ["\n", "\n" * 40, " \t" * 20])
def test_splitting_a_text_loses_no_whitespace(model, gap):
    texts = [f"{words(count, count)}{gap}" for count in range(25, 40)]
    pieces = frozen(
        [{"text": text} for text in texts], **with_model(model, overflow="split", max_seq_length=64, allow="duplicate")
    )
    assert "".join(piece["text"] for piece in pieces) == "".join(texts)
    assert all(piece["text"].strip() for piece in pieces)


def test_whitespace_over_the_limit_is_listed_as_rejected(model):
    text = "amber" + "\t" * 200 + "birch"
    frozen([{"text": text}], **with_model(model, overflow="split", max_seq_length=32))
    assert read_jsonl(Path("copy/rejected.jsonl"))[0]["row"] == {"text": text}


def test_a_marker_does_not_merge_groups():
    rows = [each | {"email": f"buyer{n % 10}@lampshop.org"} for n, each in enumerate(chats(20))]
    report = check(write_jsonl(Path("t.jsonl"), rows), fix="personal-data", group_by="email", valid_size=4)
    assert (report.ok, report.fixed, report.splits["valid"].rows) == (True, {"personal-data": 20}, 4)


def test_deny_makes_a_warning_an_error():
    data = write_jsonl(Path("t.jsonl"), [row(Q, A, id=1), *chats(9)])
    assert check(data).ok
    assert (
        found(check(data, deny="unknown-field"), "error")
        == found(check(data, deny="all"), "error")
        == [("unknown-field", 1)]
    )
    assert check(data, deny="all", allow="unknown-field").ok
    assert check(data, deny="unknown-field", drop="unknown-field").ok
    Path("allows.yaml").write_text("dataprep: {allow: [unknown-field]}")
    Path("denies.yaml").write_text("dataprep: {deny: [unknown-field]}")
    assert not check(data, config="allows.yaml", deny="unknown-field").ok
    assert check(data, config="denies.yaml", allow="unknown-field").ok


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"fix": "duplicate"}, "has no fix"),
        ({"fix": "role-ordre"}, "Did you mean 'role-order'"),
        ({"deny": "secrets!"}, "There is no rule"),
        ({"deny": "duplicate", "allow": "duplicate"}, "Keep one"),
        ({"drop": "near-duplicate"}, "--near-duplicates 0.8"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(settings, said):
    with pytest.raises(DataprepError, match=said):
        check(write_jsonl(Path("t.jsonl"), chats(2)), **settings)


def test_template_arguments_need_an_exact_mask_and_reach_the_tokens(model_with):
    model = model_with(
        "{% if loud %}LOUD{% endif %}{% for m in messages %}<|open|>{{ m.content }}<|close|>{% endfor %}"
    )
    data = write_jsonl(Path("t.jsonl"), chats(1))
    assert check(data, **with_model(model, template_arg="loud=true")).errors == {"invalid-setting": 1}
    quiet, loud = (
        freeze(data, **with_model(model, train_on="last", template_arg=f"loud={on}")) for on in ("false", "true")
    )
    assert loud.report.splits["train"].tokens.total > quiet.report.splits["train"].tokens.total
    assert loud.copy.manifest["settings"]["template_arg"] == ["loud=true"]
    assert not loud.report.findings
    assert (
        "Did you mean 'loud'"
        in check(data, **with_model(model, train_on="last", template_arg="lout=1")).findings[0].message
    )


def test_denying_a_rule_that_cannot_run_without_a_model_is_reported():
    report = check(write_jsonl(Path("t.jsonl"), chats(2)), deny=["doubled-markup", "secret"])
    assert [each.message for each in report.findings] == ["--deny doubled-markup needs the model's template."]


@pytest.mark.parametrize(
    ("beside_a_call", "hint"), [("", "--allow content-dropped."), ("{{ raise_exception('No.') }}", "Remove the text")]
)
def test_no_fix_is_offered_for_text_beside_a_call(model_with, beside_a_call, hint):
    call = "{% if m.content %}" + beside_a_call + "{% endif %}{{ m.tool_calls | tojson }}"
    turn = "{% if m.tool_calls %}" + call + "{% else %}{{ m.content }}{% endif %}"
    model = model_with("{{ tools | tojson }}{% for m in messages %}<|open|>" + turn + "<|close|>{% endfor %}")
    sample = calling()
    sample["messages"][1]["content"] = "Let me look."
    report = check(write_jsonl(Path("t.jsonl"), [sample]), **with_model(model))
    (error,) = [each for each in report.findings if each.severity == "error"]
    assert hint in error.hint and "--fix" not in error.hint
