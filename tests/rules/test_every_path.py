"""Each row rule finds its own example on every path through the checker, and under every command that applies it."""

import json
import re
from itertools import islice
from pathlib import Path

import pytest
from support import chat, chats, cli, with_model, words, write_jsonl

from mlx_dataprep import check, freeze
from mlx_dataprep.commands.check import check_data, resolve_arguments, resolve_data
from mlx_dataprep.commands.show import preview
from mlx_dataprep.commands.split import split_sources
from mlx_dataprep.fastpath import encoders
from mlx_dataprep.findings import Fault
from mlx_dataprep.judging.policy import READING_RULES
from mlx_dataprep.model.engine import THINK_TAG
from mlx_dataprep.progress import SILENT
from mlx_dataprep.rules import registry
from mlx_dataprep.rules.registry import Level, Reads, rule, rules
from mlx_dataprep.settings.merge import load_settings
from mlx_dataprep.sources.blocks import BLOCK_BYTES

ROW_RULES = [each for each in rules().values() if each.rows and each.reads is not Reads.DATASET]
SET_RULES = [each for each in rules().values() if each.reads is Reads.DATASET and each.example]
# A rule about a template needs one that has the fault. Every other rule gets the sound one.
MODELS = {
    "template-error": ("refuses-system", {}),
    "content-dropped": ("drops-system", {}),
    "arguments-double-encoded": ("encodes-arguments", {}),
    "template-date": ("prints-date", {}),
    "double-bos": ("plain", {"add_bos": True}),
    "answer-masked": ("opens-thinking", {}),
    "answer-in-reasoning": ("leaves-thinking-open", {}),
    "prompt-trained": ("late-system", {}),
    "prompt-mismatch": ("merges-newlines", {}),
    "lost-characters": ("plain", {"lacks_a_byte": True}),
    "no-stop-token": ("no-stop", {}),
}
SOUND = 40


def name_of(each):
    return each.name


@pytest.fixture
def model_for(model_with):
    return lambda each: model_with(MODELS.get(each.name, ("plain",))[0], **MODELS.get(each.name, (None, {}))[1])


@pytest.fixture(params=[None, "reference", *encoders.ENCODERS])
def engine(request, monkeypatch):
    """None stands for no model. A fast engine is chosen by making the ones before it refuse."""
    for name in encoders.ENCODERS if request.param in encoders.ENCODERS else ():
        if name == request.param:
            break
        monkeypatch.setitem(encoders.ENCODERS, name, None)
    return request.param


def lines_of(findings, name):
    return {finding.line for finding in findings if finding.rule == name}


def repeated(example):
    """Sound rows, then the example many times, so that most copies can share a verdict and escape the spot checks."""
    return write_jsonl(Path("train.jsonl"), [*chats(SOUND), *[example] * 60]), set(range(SOUND + 1, SOUND + 61))


def check_with(engine, model, data, **settings):
    if engine:
        settings = with_model(model, engine="reference" if engine == "reference" else "fast", **settings)
    with check_data(resolve_arguments(data, None, settings), suggesting=False) as checked:
        assert checked.report.engine == engine
        return checked.report


@pytest.mark.parametrize("each", ROW_RULES, ids=name_of)
def test_every_engine_finds_the_example(each, engine, model_for):
    data, faulty = repeated(each.example)
    report = check_with(engine, model_for(each), data, **each.example_settings)
    expected = faulty if engine or not each.needs_model else set()
    assert lines_of(report.findings, each.name) & faulty == expected
    assert each.reads is Reads.TEMPLATE or lines_of(report.findings, each.name) <= faulty


@pytest.mark.parametrize("engine", ["fastokens"], indirect=True)
def test_a_lone_faulty_row_is_found_wherever_it_stands_among_sound_ones(engine, model_for):
    """Rows are screened in groups, so a screen must not rely on where the searched text starts or ends."""
    screened = [each for each in ROW_RULES if each.screen and each.name not in MODELS]
    rows, expected, sound = [], set(), iter(chats(len(screened) * 11 * 10))
    for each in screened:
        for _ in range(11):
            rows += [*islice(sound, 10), each.example]
            expected.add((each.name, len(rows)))
    data = write_jsonl(Path("train.jsonl"), rows)
    report = check_with(engine, model_for(screened[0]), data, max_findings=len(rows))
    assert expected <= {(finding.rule, finding.line) for finding in report.findings}


def twin(value, number, key=None):
    """A row of the same shape with other words: the same keys, roles, tags and spacing around its texts."""
    if isinstance(value, dict):
        return {name: twin(item, number, name) for name, item in value.items()}
    if isinstance(value, list):
        return [twin(item, number, key) for item in value]
    if not isinstance(value, str) or key in ("role", "type", "name", "id", "tool_call_id", "required", "arguments"):
        return value
    runs = re.split(f"({THINK_TAG})", value)
    runs[::2] = [run.replace(run.strip(), f"{words(3, number)} {number}.", bool(run.strip())) for run in runs[::2]]
    return "".join(runs)


def disagreements(group, model):
    """The rules that the fast engine applies otherwise than the reference, on their examples among sound twins."""
    rows = [twin(each.example, n) if n % 3 or n < 12 else each.example for each in group for n in range(30)]
    data, settings = write_jsonl(Path("train.jsonl"), rows), group[0].example_settings | {"max_findings": len(rows)}
    fast, reference = (
        {(each.rule, each.line, each.message) for each in check_with(engine, model, data, **settings).findings}
        for engine in ("fastokens", "reference")
    )
    assert {each.name for each in group} <= {name for name, _, _ in reference}
    return {name for name, _, _ in fast ^ reference}


def by_conditions(wanted):
    """Groups of the rules whose examples need the same model and settings."""
    groups = {}
    for each in wanted:
        groups.setdefault(repr((MODELS.get(each.name), each.example_settings)), []).append(each)
    return list(groups.values())


@pytest.mark.parametrize(
    "group", by_conditions(each for each in ROW_RULES if isinstance(each.example, dict)), ids=lambda each: each[0].name
)
def test_each_rule_reads_no_more_than_it_declares(group, model_for):
    """A fast path shares verdicts between rows of one shape, as far as a rule's `Reads` allows."""
    assert not disagreements(group, model_for(group[0]))


@pytest.mark.usefixtures("scratch_registry")
@pytest.mark.parametrize("reads", [Reads.STRUCTURE, Reads.TEMPLATE])
def test_a_rule_that_reads_words_undeclared_is_caught(model, reads):
    @rule(reads, Level.WARNING, harm="None.", hint="None.", example=chat("What is it?", "A teapot."))
    def mentions_teapot(row):
        """An answer that mentions a teapot."""
        if "teapot" in row.example.messages[-1]["content"]:
            yield Fault("mentions-teapot", "The answer mentions a teapot.")

    assert disagreements([rules()["mentions-teapot"]], model) == {"mentions-teapot"}


@pytest.mark.parametrize("with_a_model", [False, True])
def test_workers_find_the_examples_in_a_large_file(model, with_a_model):
    wanted = [each for each in ROW_RULES if not each.example_settings and each.name not in MODELS]
    wanted = [each for each in wanted if with_a_model or not each.needs_model]
    filler = [chat(f"{n} {'amber birch ' * 40}", f"{n}.") for n in range(2 * BLOCK_BYTES // 500)]
    data = write_jsonl(Path("train.jsonl"), [*filler, *(each.example for each in wanted)])
    report = check(data, workers=2, **with_model(model) if with_a_model else {})
    assert report.engine == ("fastokens" if with_a_model else None)
    for line, each in enumerate(wanted, len(filler) + 1):
        assert line in lines_of(report.findings, each.name), each.name


@pytest.mark.parametrize("each", ROW_RULES, ids=name_of)
def test_freeze_train_show_and_split_find_the_example(each, model_for):
    data = write_jsonl(Path("train.jsonl"), [*chats(3), each.example])
    flags = with_model(model_for(each), **each.example_settings)
    assert 4 in lines_of(freeze(data, "copy", **flags).report.findings, each.name)
    resolved = resolve_data([str(data)], load_settings(flags))
    with check_data(resolved, training=True, suggesting=False) as checked:
        assert 4 in lines_of(checked.report.findings, each.name)
    shown = preview(resolved.request, resolved.model, resolved.settings, "train", 4, SILENT)
    assert each.name in [fault.rule for part in shown for fault in part.faults]
    if not each.needs_model and each.name != "foreign-format":  # split converts that
        assert 4 in lines_of(split_sources([str(data)], Path("parts"), load_settings(flags)).findings, each.name)


def test_convert_and_export_find_the_examples_of_their_rules(model):
    wanted = [rules()[name] for name in READING_RULES if rules()[name].reads is Reads.BYTES]
    write_jsonl(Path("train.jsonl"), [*chats(3), *(each.example for each in wanted)])
    said = cli("convert", "train.jsonl", "--out", "out.jsonl", "--max-line-bytes", 2000).stdout
    assert all(f"error {each.name}\n  train.jsonl:{line}: " in said for line, each in enumerate(wanted, 4)), said

    wanted = [
        each
        for each in ROW_RULES
        if each.level >= Level.ERROR and not each.example_settings and each.name not in MODELS
    ]
    wanted = [each for each in wanted if each.name not in ("foreign-format", "ignored-weight")]  # export handles these
    write_jsonl(Path("train.jsonl"), [*chats(30), *(each.example for each in wanted)])
    done = cli("export", "train.jsonl", "--format", "bin", "--out", "bins", "--model", model, "--json")
    found = {(finding["rule"], finding["line"]) for finding in json.loads(done.stdout)["findings"]}
    assert {(each.name, line) for line, each in enumerate(wanted, 31)} <= found


@pytest.mark.parametrize("each", SET_RULES, ids=name_of)
def test_every_engine_finds_the_example_of_a_rule_about_the_set(each, engine, model):
    first, *others = each.example
    is_leak = each.name.endswith("-leak")
    data = [write_jsonl(Path("train.jsonl"), [first] if is_leak else each.example)]
    data += [write_jsonl(Path("valid.jsonl"), others)] if is_leak else []
    assert lines_of(check_with(engine, model, data, **each.example_settings).findings, each.name) - {None}


@pytest.fixture
def scratch_registry(monkeypatch):
    monkeypatch.setattr(registry, "_RULES", dict(rules()))
    yield
    monkeypatch.undo()
    rules.cache_clear()


@pytest.mark.usefixtures("scratch_registry")
@pytest.mark.parametrize("screen", [None, "(?i)teapot"])
def test_a_new_rule_takes_one_function(model, engine, screen):
    @rule(Reads.TEXT, Level.WARNING, harm="It is short and stout.", hint="Pour it out.", screen=screen)
    def mentions_teapot(row):
        """An answer that mentions a teapot."""
        if "teapot" in row.example.messages[-1]["content"]:
            yield Fault("mentions-teapot", "The answer mentions a teapot.")

    @rule(Reads.TOKENS, Level.WARNING, harm="None.", hint="None.", screen=screen)
    def teapot_tokens(row):
        """A row whose tokens spell a teapot."""
        if "teapot" in row.engine.decode(row.ids):
            yield Fault("teapot-tokens", "The tokens spell a teapot.")

    rows = [chat(f"What is {n}?", "A teapot." if n % 3 else "A kettle.") for n in range(1, 200)]
    report = check_with(engine, model, write_jsonl(Path("train.jsonl"), rows), cache=False)
    faulty = {n for n in range(1, 200) if n % 3}
    assert lines_of(report.findings, "mentions-teapot") == faulty
    assert lines_of(report.findings, "teapot-tokens") == (faulty if engine else set())


def test_every_rule_explains_itself():
    for each in rules().values():
        assert each.finds and each.harm and each.hint, each.name
        assert each.example or each.reads is Reads.DATASET or not each.rows, each.name
        assert not each.fix or f"--fix {each.name}" in each.hint, each.name
