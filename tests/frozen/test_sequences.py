"""Preference rows as masked sequences, from the source to the reader that the trainer and eval share."""

from itertools import groupby
from pathlib import Path

import pytest
from support import CALL, TOOLS, assistant, chat, chats, found, system, user, with_model, words, write_jsonl

from mlx_dataprep import check, freeze
from mlx_dataprep.commands.check import resolve_data
from mlx_dataprep.commands.show import preview
from mlx_dataprep.frozen.manifest import identity
from mlx_dataprep.frozen.sequences import MaskedSequence, Sequences, has_sequences
from mlx_dataprep.model.files import resolve_model
from mlx_dataprep.model.reference import load_tokenizer
from mlx_dataprep.progress import SILENT
from mlx_dataprep.settings.merge import load_settings

HISTORY = [system("Be."), *chat("Hi", "Hello", "A fruit?")["messages"]]
PAIR = {"prompt": HISTORY, "chosen": [assistant("Plum.")], "rejected": [assistant("Slate, or zinc.")]}


def frozen(model, rows, **settings):
    result = freeze(write_jsonl(Path("source.jsonl"), rows), "out", **with_model(model, **settings))
    assert result.ok, result.report.findings
    return result


def texts(model, is_trained=True):
    """For each row and side, the runs of trained or of masked text."""
    tokenizer = load_tokenizer(resolve_model(str(model)), False)

    def runs(side):
        grouped = groupby(zip(side.ids.tolist(), side.trained, strict=True), lambda each: each[1])
        return [tokenizer.decode([id for id, _ in run]) for flag, run in grouped if flag == is_trained]

    return [list(map(runs, row)) for row in Sequences.open(Path("out"), "train")]


@pytest.mark.parametrize("engine", ["reference", "fast"])
@pytest.mark.parametrize("flags", [{}, {"train_on": "all"}, {"mask_prompt": True}])
def test_only_each_sides_answer_is_trained(model, engine, flags):
    rows = [PAIR, {"prompt": "A tree?", "chosen": "Birch, or cedar.", "rejected": "Otter."}]
    report = frozen(model, rows, engine=engine, **flags).report
    assert "multi-turn-pair" not in report.counts
    assert texts(model) == [
        [["Plum.<|close|>"], ["Slate, or zinc.<|close|>"]],
        [["Birch, or cedar.<|close|>"], ["Otter.<|close|>"]],
    ]
    assert Sequences.open(Path("out"), "train").labels.tolist() == [[True, False]] * 2


def test_a_side_gets_the_stop_token_that_the_template_leaves_out(model_with):
    frozen(model := model_with("no-stop"), [PAIR])
    assert texts(model) == [[["Plum.<|user|>"], ["Slate, or zinc.<|user|>"]]]


def test_an_answer_with_a_call_is_trained_without_the_result(model):
    result = {"role": "tool", "tool_call_id": "c1", "content": "06:10"}
    frozen(model, [PAIR | {"chosen": [assistant("", tool_calls=[CALL]), result, assistant("Soon.")], "tools": TOOLS}])
    assert texts(model)[0][0] == ['call tide {"port": "Bergen", "days": 2}<|close|>', "Soon.<|close|>"]


def test_sides_may_differ_in_their_reasoning_alone(model, model_with):
    sides = {side: [assistant("Plum.", reasoning_content=side)] for side in ("chosen", "rejected")}
    data = write_jsonl(Path("t.jsonl"), [PAIR | sides])
    assert check(data).ok
    assert found(check(data, **with_model(model)), "error") == [("content-dropped", 1)]


def test_the_rejected_side_is_judged(model):
    rows = [PAIR | {"rejected": [assistant(words(99))]}, PAIR | {"rejected": [assistant("No.", weight=0)]}]
    errors = found(check(write_jsonl(Path("t.jsonl"), rows), **with_model(model, max_seq_length=80)), "error")
    assert {("too-long", 1), ("no-trained-tokens", 2)} <= set(errors)


def test_truncating_keeps_both_answers_and_one_prompt(model):
    long = {"prompt": words(99), "chosen": "Plum.", "rejected": words(20, 1)}
    result = frozen(model, [long, long | {"rejected": words(99, 2)}], max_seq_length=64, overflow="truncate")
    assert texts(model) == [[["Plum.<|close|>"], [f"{words(20, 1)}<|close|>"]]]
    chosen, rejected = texts(model, is_trained=False)[0]
    assert chosen == rejected
    assert ("prompt-cut", 1) in found(result.report)
    assert result.report.dropped == {"too-long": 1}


def test_kto_rows_keep_their_labels(model):
    frozen(model, [{"prompt": f"{n}?", "completion": f"{n}.", "label": n != 1} for n in range(3)])
    rows = Sequences.open(Path("out"), "train")
    assert [[side.is_good for side in row] for row in rows] == [[True], [False], [True]]
    assert rows.good().numbers.tolist() == [0, 2]
    assert texts(model)[1] == [["1.<|close|>"]]


def test_the_sequences_of_pairs_leave_the_id_as_it_was_without_them(model):
    manifest = frozen(model, [PAIR]).copy.manifest
    assert identity(manifest | {"files": {"train.jsonl": manifest["files"]["train.jsonl"]}}) == manifest["id"]


def test_a_flag_that_names_multi_turn_pair_still_applies():
    data = write_jsonl(Path("t.jsonl"), [PAIR, {"prompt": "a", "chosen": "b", "rejected": "c"}])
    assert check(data, deny="all").ok and check(data, allow="multi-turn-pair").ok
    assert check(data, deny="multi-turn-pair").errors == {"multi-turn-pair": 1}
    assert check(data, drop="multi-turn-pair").splits["train"].rows == 1


def test_show_has_both_sides(model):
    resolved = resolve_data([str(write_jsonl(Path("t.jsonl"), [PAIR]))], load_settings(with_model(model)))
    shown = preview(resolved.request, resolved.model, resolved.settings, "train", 1, SILENT)
    trained = {each.title: "".join(t.text for t in each.tokens if t.fate == "trained") for each in shown}
    assert trained == {"t.jsonl:1, chosen": "Plum.<|close|>", "t.jsonl:1, rejected": "Slate, or zinc.<|close|>"}


def test_supervised_rows_have_one_sequence_and_only_under_an_exact_mask(model):
    assert not has_sequences(freeze(write_jsonl(Path("t.jsonl"), chats(2)), **with_model(model)).copy.path, "train")
    frozen(model, [{"messages": [user("a"), assistant("b")]}], train_on="last")
    assert texts(model) == [[["b<|close|>"]]]


def test_a_limit_cuts_each_side():
    sides = [MaskedSequence([1, 2, 3], [True] * 3), MaskedSequence([1, 4], [False, True], is_good=False)]
    rows = Sequences.of([sides, sides[::-1]], limit=2).take([1])
    assert [side.ids.tolist() for side in rows[0]] == [[1, 4], [1, 2]]
    assert (rows.targets().tolist(), rows.numbers.tolist()) == ([[1, 1]], [1])
