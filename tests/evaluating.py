"""What the tests of `eval` share: rows with labels, ways to spoil an adapter, and answers without a model."""

import json
import sys
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from support import chat

from mlx_dataprep.evaluation.answers import StoredAnswer
from mlx_dataprep.evaluation.grading import AnswerSheet
from mlx_dataprep.evaluation.samples import Prompt
from mlx_dataprep.evaluation.scorers import scorers_of

TOPICS = [("amber", "tide"), ("birch", "reed"), ("cedar", "wren")]


def tickets(count, start=0):
    return [chat(f"{n}{f' {TOPICS[n % 3][0]}' * 3}", TOPICS[n % 3][1]) for n in range(start, start + count)]


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def change_weights(adapter, change):
    weights = {name: change(each) for name, each in mx.load(str(adapter / "adapters.safetensors")).items()}
    mx.eval(weights)
    mx.save_safetensors(str(adapter / "adapters.safetensors"), weights)


def fuse(model, adapter, out):
    from mlx_lm.fuse import main

    words = ["fuse", "--model", model, "--adapter-path", adapter, "--save-path", out]
    with patch.object(sys, "argv", list(map(str, words))):
        main()
    return out


def stored(text, **fields):
    usual = {"tokens": 1, "stopped": True, "cut_off": False, "repeats": False, "prints_turn_end": False}
    usual |= {"calls": [], "tries_to_call": bool(fields.get("calls")), "exact_match": None, "call": None}
    return StoredAnswer(text, text.strip(), **usual | fields)


def sheet(task, references, answers, groups=None, schema=None):
    """References are texts or prompts, and answers are texts or stored answers."""
    prompts = [Prompt(n, [1], [1], each, each) if isinstance(each, str) else each for n, each in enumerate(references)]
    answers = [stored(each) if isinstance(each, str) else each for each in answers]
    groups = np.arange(len(prompts)) if groups is None else np.array(groups)
    return AnswerSheet(task, prompts, groups, answers, scorers_of(task, schema))
