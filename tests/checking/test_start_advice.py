from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from support import assistant, chat, system, user, words, write_data

from mlx_dataprep import check, freeze
from mlx_dataprep.frozen.sequences import Sequences
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight.layout import Batching
from mlx_dataprep.trainer.batches import Batcher

RULES = {"few-updates", "varying-start", "scattered-starts"}


def rows_with(prompt, count=64):
    return [
        {"messages": [system(prompt(n)), *chat(f"{n} {words(3, n)}?", words(2, -n))["messages"]]} for n in range(count)
    ]


def checked(model, rows, **settings):
    settings = {"train_on": "assistant", "num_layers": 2, "epochs": 1, "loss": "lean"} | settings
    report = check(write_data(Path("data"), train=rows), model=model, **settings)
    return report.plan, {finding.rule: finding for finding in report.findings if finding.rule in RULES}


def test_one_system_prompt_is_shared_with_nothing_to_say(model):
    plan, found = checked(model, rows_with(lambda n: words(200)))
    assert (plan.shared_start > 200, found) == (True, {})
    plan, found = checked(model, rows_with(lambda n: words(200)), shared_start=False)
    assert (plan.shared_start, found) == (0, {})


def test_a_date_at_the_top_is_pointed_out_and_one_at_the_end_is_not(model):
    plan, found = checked(model, rows_with(lambda n: f"Today is {n % 28 + 1} May {1990 + n}. {words(200)}"))
    assert (plan.shared_start, list(found)) == (0, ["varying-start"])
    plan, found = checked(model, rows_with(lambda n: f"{words(200)} Today is {n % 28 + 1} May {1990 + n}."))
    assert (plan.shared_start > 200, found) == (True, {})


def test_prompts_that_really_differ_get_no_advice(model):
    assert checked(model, rows_with(lambda n: words(200, n)))[1] == {}


def test_the_advice_on_scattered_starts_works(model):
    rows = rows_with(lambda n: words(200, n % 3))
    before, found = checked(model, rows)
    assert list(found) == ["scattered-starts"] and "--order prefix" in found["scattered-starts"].hint
    after, found = checked(model, rows, order="prefix")
    assert after.computed_tokens * 2 < before.computed_tokens and found == {}


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_advice_on_few_updates_works(model, accumulation):
    rows = rows_with(lambda n: words(200), 200)
    settings = {"order": "prefix", "batch_tokens": 2048, "grad_accumulation_steps": accumulation}
    plan, found = checked(model, rows, **settings)
    assert plan.batches < 10
    words_of_hint = found["few-updates"].hint.rstrip(".").split()[1:]
    changes = {flag[2:].replace("-", "_"): int(value) for flag, value in zip(*[iter(words_of_hint)] * 2, strict=True)}
    plan, found = checked(model, rows, **settings | changes)
    assert (20 <= plan.batches < 30, found) == (True, {})


@pytest.mark.parametrize("name", ["sft", "dpo", "kto"])
@pytest.mark.parametrize("batch_tokens", [None, 900])
def test_the_plan_counts_the_batches_that_the_trainer_makes(model, name, batch_tokens):
    rows = [
        {"prompt": [system(words(150, n % 2)), user(f"{n} {words(n % 9 + 1, n)}?")]}
        | (
            {"completion": [assistant(words(n % 5 + 1, n))], "label": n % 3 > 0}
            if name != "dpo"
            else {"chosen": [assistant(words(n % 5 + 1, n))], "rejected": [assistant(f"No {words(n % 7 + 1, n)}")]}
        )
        for n in range(41)
    ]
    settings = {"objective": name, "order": "prefix", "batch_tokens": batch_tokens, "num_layers": 2, "loss": "lean"}
    frozen = freeze(write_data(Path("data"), train=rows), model=model, **settings)
    batching = Batching(4, 2048, batch_tokens, 1, CheaperSteps(True, True, name != "sft"), by_start=True)
    batcher = Batcher(Sequences.open(frozen.copy.path, "train"), Objective(name), batching)
    batcher.reference = batcher.sizes.lengths[:, None] * [0.0, 0.0]
    batches, plan = list(islice(batcher.training(), len(batcher))), frozen.report.plan
    shapes = Counter(
        (each.tokens.shape, each.positions.shape, each.start, getattr(each.tails, "shape", 0)) for each in batches
    )
    assert (plan.batches, plan.padded_tokens) == (len(batches), sum(each.tokens.size for each in batches))
    assert (plan.distinct_shapes, plan.shared_start) == (len(shapes), max(each.start for each in batches))
    assert plan.shared_start > 150
