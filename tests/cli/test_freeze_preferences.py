"""The `train` command that `freeze` prints for preference data."""

import json
import shlex
from pathlib import Path

import pytest
from runs import read_record
from support import cli, words, write_jsonl

from mlx_dataprep import check

PAIRS = [{"prompt": f"{n} {words(3, n)}?", "chosen": words(3, -n), "rejected": words(3, 99 + n)} for n in range(1, 13)]


def test_the_command_carries_the_runs_settings():
    flags = ["--valid-size", 2, "--batch-size", 4, "--epochs", 2, "--optimizer", "sgd", "--objective", "orpo"]
    done = json.loads(cli("freeze", write_jsonl(Path("t.jsonl"), PAIRS), "--out", "a b", *flags, "--json").stdout)
    assert shlex.join(done["command"][1:]) == (
        "train 'a b' --batch-size 2 --epochs 2.0 --objective orpo --optimizer sgd --model MODEL"
    )
    assert done["download"] is None
    assert all(any(word in note for note in done["notes"]) for word in ("lowered to 2", "Replace MODEL"))


def test_a_run_setting_blocks_pairs_only_where_they_are_for_our_trainer(model):
    warned, refused = (check(PAIRS, model=model, **flags) for flags in ({}, {"objective": "dpo"}))
    assert warned.ok and warned.counts == refused.counts and refused.errors  # the model has fewer than 16 layers


@pytest.mark.slow
def test_the_printed_command_trains_labelled_rows(model):
    rows = [{"prompt": f"q{n}", "completion": words(2, n), "label": bool(n % 2)} for n in range(6)]
    done = cli("freeze", write_jsonl(Path("t.jsonl"), rows), "--model", model, "--valid-size", 2)
    trained = cli(*shlex.split(done.stdout.splitlines()[-1])[1:])
    assert trained.returncode == 0, trained.stdout + trained.stderr
    assert (read_record("adapters")["objective"], read_record("adapters")["last_iteration"]) == ("kto", 2)
