"""The metrics of each task, and the verdict on answers."""

import json
from fractions import Fraction

import numpy as np
import pytest
from evaluating import sheet, stored
from support import TOOLS, calling, chat, words

from mlx_dataprep.evaluation import cautions, verdict
from mlx_dataprep.evaluation.calls import Call
from mlx_dataprep.evaluation.exam import Losses
from mlx_dataprep.evaluation.held_out import spread
from mlx_dataprep.evaluation.numbers import final_number
from mlx_dataprep.evaluation.samples import Prompt
from mlx_dataprep.evaluation.tasks import detect_task
from mlx_dataprep.formats.native import Features, to_example
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.answer_schema import AnswerSchema


def values(answers):
    return {name: each.value for name, each in answers.metrics.items()}


def verdict_on(task, references, answers, base=None):
    own, base = sheet(task, references, answers), sheet(task, references, base or ["?"] * len(answers))
    return verdict.decide([*verdict.broken_objections("it", own, base), *verdict.task_objections(own, base)])[0]


@pytest.mark.parametrize("seed", range(3))
def test_label_metrics_equal_scikit_learns(seed):
    from sklearn import metrics

    random, labels = np.random.default_rng(seed), ["billing", "error", "other", "rare"]
    references = random.choice(labels, 80, p=[0.5, 0.3, 0.15, 0.05]).tolist()
    answers = [each if random.random() < 0.6 else str(random.choice([*labels[:3], "unsure"])) for each in references]
    graded, present = sheet("label", references, [f" {each.title()}\n" for each in answers]), sorted(set(references))
    assert values(graded) == {
        "accuracy": pytest.approx(metrics.accuracy_score(references, answers)),
        "macro_f1": pytest.approx(metrics.f1_score(references, answers, labels=present, average="macro")),
    }
    matrix = [[graded.confusion[own].get(said, 0) for said in present] for own in present]
    assert matrix == metrics.confusion_matrix(references, answers, labels=present).tolist()
    assert sum(sum(row.values()) for row in graded.confusion.values()) == 80
    assert graded.labels.majority == max(map(references.count, labels)) / 80
    assert all(each.low < each.value < each.high for each in graded.metrics.values())


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7 eggs\n#### 1,234", 1234),
        ("#### 18\nThat took 3 steps.", 18),
        ("#### Step 1\nAdd 2 and 3 to get 5.", 5),
        ("She makes $18.00.", 18),
        ("The answer is **-$5**, after 3 days.", -5),
        ("Answer: 3 + 4 = 7", 7),
        (r"So \boxed{\frac{3}{4}} of 8", "3/4"),
        (r"\boxed{12{,}000}", 12000),
        ("1 000 000", 10**6),
        ("1.000,5", "1000.5"),
        ("12,34,567", 1234567),
        ("3,5 km", "3.5"),
        ("1, 2, 3", 3),
        ("pages 10-12", 12),
        ("−2½", "-5/2"),
        ("about .5", "1/2"),
        ("1.5e3", 1500),
        ("2.5 million", 2500000),
        ("75%", 75),
        ("16 m²", 16),
        ("答案是１８个", 18),
        ("one hundred and forty-two", 142),
        ("No idea.", None),
        ("9" * 5000, None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == (number and Fraction(number))


def test_numbers_are_equal_or_wrong():
    references = ["#### 1000000", "#### 1/3", "#### 0", "#### 0.0000001"]
    scores = sheet("number", references, ["1000001", "0.3333333", "0.0", "0.0000002"]).scores["accuracy"]
    assert scores.tolist() == [0, 1, 1, 0]


def test_json_is_compared_as_values():
    reference = json.dumps({"city": "Bergen", "days": 2, "to": {"sea": True, "tags": ["a", "b"]}})
    answers = [
        '{"to":{"tags":["a","b"],"sea":true},"days":2.0,"city":"Bergen"}',
        reference.replace("true", "1"),
        reference.replace("2", "NaN"),
        '{"days": "2"}',
    ]
    schema = AnswerSchema({"type": "object", "required": ["city"]})
    expected = {"valid_json": 3 / 4, "accuracy": 1 / 4, "field_accuracy": (1 + 3 / 4) / 4, "fits_schema": 2 / 4}
    assert values(sheet("json", [reference] * 4, answers, schema=schema)) == expected
    assert values(sheet("json", [reference], [reference]))["fits_schema"] is None


def test_calls_are_compared_as_values_in_any_order():
    one, other = Call("tide", {"days": 2}), Call("wind", {"days": 1})
    due, not_due = (
        Prompt(0, [1], [1], "", "", tools=TOOLS, calls=[one, other]),
        Prompt(0, [1], [1], "a", "a", [], TOOLS),
    )
    made = [[other, one], [one, one], [one, Call("wind", {"days": True})], [one], [], []]
    graded = sheet("calls", [due] * 3 + [not_due] * 3, [stored("a", calls=calls) for calls in made])
    assert (values(graded)["accuracy"], values(graded)["unneeded_calls"]) == (1 / 3, 1 / 3)


@pytest.mark.parametrize(
    ("other", "made", "expected"),
    [("wind", "wind", "better"), ("wind", "tide", "broken"), (None, None, "better"), (None, "tide", "broken")],
)
def test_always_calling_one_tool_is_no_pass(other, made, expected):
    """Every second row needs the `other` tool, or none, and gets the one that is `made`. All arguments are right."""

    def calls(n, odd):
        return [Call(name, {"days": n})] if (name := odd if n % 2 else "tide") else []

    due = [Prompt(n, [1], [1], "a", "a", tools=TOOLS, calls=calls(n, other)) for n in range(40)]
    verdicts = ["valid" if n % 2 == 0 or made == other else "wrong-tool" for n in range(40)]
    answers = [stored("a", calls=calls(n, made), call=verdicts[n] if due[n].calls else None) for n in range(40)]
    assert verdict_on("calls", due, answers) == expected


def test_text_gets_sacrebleus_chrf():
    from sacrebleu import sentence_chrf

    expected = {"chrf": sentence_chrf("at six", ["at six today"]).score / 100, "length_ratio": 0.5}
    assert values(sheet("text", ["at six today"], ["at six"])) == expected


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        ("label", lambda n: ["Billing", "error"][n % 2]),
        ("label", lambda n: str(n % 5)),
        ("number", lambda n: str(37 * n)),
        ("number", lambda n: f"Add them.\n#### {n % 2}"),
        ("json", lambda n: json.dumps({"n": n % 2})),
        ("text", lambda n: f"The ferry leaves from pier {n} at noon."),
        ("text", lambda n: "yes"),
    ],
)
def test_the_task_is_told_from_the_answers(task, answer):
    rows = [to_example(chat(str(n), answer(n)), Kind.CHAT, Features()) for n in range(40)]
    assert detect_task(rows, [], False) == detect_task(rows[:3], rows[3:], False) == task
    assert detect_task([to_example(calling(), Kind.CHAT, Features())], rows, False) == "calls"


def test_the_verdict_on_labels():
    skewed, even = ["a"] * 18 + ["b"] * 2, ["a", "b"] * 12
    assert verdict_on("label", skewed, skewed) == verdict_on("label", even, even[:20] + ["a"] * 4) == "better"
    assert verdict_on("label", skewed, ["a"] * 20) == "broken"
    assert verdict_on("label", skewed, ["b"] * 3 + skewed[3:]) == "not-proven"  # below the majority
    assert verdict_on("label", even, even[:14] + even[:10][::-1]) == "not-proven"  # above it, by luck
    assert verdict_on("label", ["a"] * 20, ["a"] * 20) == "not-proven"
    assert verdict_on("label", even, even[:16] + even[:8][::-1], base=even) == "worse"


@pytest.mark.parametrize(
    "useless", [stored(" "), stored("x", repeats=True), stored("x", stopped=False), stored("x", prints_turn_end=True)]
)
def test_mostly_useless_answers_are_broken(useless):
    references = [f"pier {n}" for n in range(10)]
    assert verdict_on("text", references, [useless] * 6 + references[6:]) == "broken"
    assert verdict_on("text", references, [useless] * 4 + references[4:]) == "better"


def test_an_answer_that_the_limit_cut_off_is_not_judged():
    cut = [stored("The", stopped=False, cut_off=True)] * 4
    graded = sheet("text", ["The one", "The other"] * 2, cut)
    assert graded.rates["stop_rate"] is None and values(graded)["chrf"] is None
    assert verdict_on("text", ["The one", "The other"] * 2, cut) == "not-proven"
    references = [f"Pip says: {words(3, n)}" for n in range(7)]
    assert verdict_on("text", references, [*cut, *references[4:]]) == "better"
    assert {verdict_on(task, ["1", "2"] * 2, cut) for task in ("label", "number", "json", "calls")} == {"not-proven"}


def test_an_adapter_that_learned_only_the_form():
    references = [f"#### {n}" for n in range(12)]
    assert verdict_on("number", references, [f"#### {n + 50}" for n in range(12)]) == "not-proven"
    assert verdict_on("number", references, [f"{n} cats make 7" for n in range(12)]) == "broken"
    rows = [json.dumps({"kind": "order", "id": n}) for n in range(12)]
    assert verdict_on("json", rows, [each.replace("}", ".5}") for each in rows]) == "not-proven"
    assert verdict_on("json", rows, rows[:8] + rows[:4]) == "better"
    texts = [f"Pip says: {words(3, n)}" for n in range(12)]
    base = sheet("text", texts, ["?"] * 12)
    assert any(cautions.task_warnings(sheet("text", texts, texts[::-1]), base))
    assert not any(cautions.task_warnings(sheet("text", texts, texts), base))


def test_the_right_tool_with_made_up_arguments_is_not_proven():
    due = [Prompt(n, [1], [1], "", "", tools=TOOLS, calls=[Call("tide", {"days": n})]) for n in range(12)]
    for shift, expected in ((0, "better"), (50, "not-proven")):
        made = [stored("a", calls=[Call("tide", {"days": n + shift})], call="valid") for n in range(12)]
        assert verdict_on("calls", due, made) == expected


def test_chosen_answers_that_became_far_less_likely_are_told():
    def warns(before, after):
        return any(verdict.collapse_warnings(*(Losses(np.array([each]), np.ones(1)) for each in (before, after))))

    assert warns(0.2, 6.8) and not warns(0.2, 0.6) and not warns(6.0, 7.5)


def test_a_label_that_is_never_right_is_named():
    references = ["a", "b", "c"] * 8
    own, base = sheet("label", references, ["a", "b", "a"] * 8), sheet("label", references, ["?"] * 24)
    assert "right: 'c'." in next(cautions.task_warnings(own, base))


def test_a_sample_does_not_fall_in_step_with_alternating_labels():
    rows = spread(1000, 500)
    assert len(set(rows)) == 500 and 200 < sum(row % 2 for row in rows) < 300
    assert spread(3, 10) == [0, 1, 2] and spread(3, 0) == spread(0, 3) == []


@pytest.mark.parametrize(("task", "form"), [("json", '{"kind": "order", "faults": [%d]}'), ("number", "#### %d")])
def test_a_guess_does_not_pass_where_nearly_all_references_are_the_same(task, form):
    references = [form % n for n in [0] * 37 + [1, 2, 3]]
    assert verdict_on(task, references, [form % n for n in [1, 2, 3] * 3 + [0] * 31]) == "not-proven"
    assert verdict_on(task, references, [*references[:-1], references[0]]) == "better"
    assert verdict_on(task, references[:20], references[:20]) == "better"


def test_a_pass_says_that_no_call_was_tested():
    not_due = [Prompt(n, [1], [1], f"So {n}.", f"So {n}.", [], TOOLS) for n in range(12)]
    graded = sheet("calls", not_due, [each.expected for each in not_due])
    assert "accuracy was not measured" in next(cautions.task_warnings(graded, graded))
