"""The fast engines against mlx-lm."""

import json
import random
from pathlib import Path

import pytest
from awkward_rows import agent_rows
from support import TEMPLATES, build_model, calling, chat, chats, trainer_view, with_model, words, write_data

from mlx_dataprep import check
from mlx_dataprep.commands.check import check_data, resolve_data
from mlx_dataprep.fastpath import encoders
from mlx_dataprep.fastpath.engine import FastEngine
from mlx_dataprep.fastpath.spot_checks import awkward_text
from mlx_dataprep.model.engine import Encoded
from mlx_dataprep.settings.merge import load_settings

pytestmark = pytest.mark.parity
TOKENS = ["<|open|>", "<|close|>", "<|eos|>", "<|clo", "amber"]


def awkward_chats(count, seed):
    generator = random.Random(seed)

    def text():
        return generator.choice(["", "x", "x"]) + awkward_text(generator, TOKENS, 5) + generator.choice(["", "y", "y"])

    return [chat(*(text() for _ in range(generator.choice([2, 2, 2, 4])))) for _ in range(count)]


def opened(data, model, **settings):
    return check_data(resolve_data([str(data)], load_settings(with_model(model, **settings))), suggesting=False)


def measured(data, model, **settings):
    with opened(data, model, **settings) as checked:
        return checked.report, list(
            zip(checked.table["tokens"].tolist(), checked.table["offset"].tolist(), strict=True)
        )


def assert_engines_agree(data, model, engine="fastokens", mask_prompt=True):
    truth = [(len(ids), offset) for ids, offset in trainer_view(model, data, mask_prompt)]
    fast, counts = measured(data, model, engine="fast", mask_prompt=mask_prompt)
    reference, reference_counts = measured(data, model, engine="reference", mask_prompt=mask_prompt)
    assert fast.engine == engine
    assert counts == reference_counts == truth
    assert (fast.findings, fast.splits) == (reference.findings, reference.splits)


@pytest.mark.parametrize("template", sorted(path.stem for path in TEMPLATES.iterdir()))
def test_awkward_chats(model_with, template):
    assert_engines_agree(write_data(Path("data"), train=awkward_chats(150, template)), model_with(template))


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
@pytest.mark.parametrize("template", sorted(path.stem for path in TEMPLATES.iterdir()))
def test_exact_masks_do_not_depend_on_the_engine(model_with, template, train_on):
    data, results = write_data(Path("data"), train=awkward_chats(40, template) + chats(9)), []
    for engine in ("fast", "reference"):
        with opened(data, model_with(template), engine=engine, train_on=train_on) as checked:
            rows = checked.table.tokens(checked.selection.splits["train"])
            results.append(([(ids.tolist(), trained.tolist()) for _, ids, trained in rows], checked.report.findings))
    assert results[0] == results[1]


ONE_BY_ONE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
    "{% for name, value in c.function.arguments | items if value is not number %} {{ name }}={{ value }}{% endfor %}"
    "{% endfor %}<|close|>{{ tools | tojson if loop.first }}{% endfor %}"
    "{{ '<|open|>assistant\n' if add_generation_prompt }}"
)
SPELLS_TOOLS = ONE_BY_ONE.replace(
    "{{ tools | tojson if loop.first }}",
    "{% for t in (loop.first and tools or []) %}<|user|>{{ t.function.name }}: {{ t.function.description[:9] }}"
    "{{ t.function.description[9:] if t.function.name[-1] != '2' }}{{ t.function.parameters }}{% endfor %}",
)


@pytest.mark.parametrize("mask", [{"mask_prompt": True}, {"train_on": "assistant", "max_seq_length": 400}])
@pytest.mark.parametrize(
    "template",
    [
        "plain",
        "strips-reasoning",
        "encodes-arguments",
        "joins-arguments",
        "results-inline",
        pytest.param(ONE_BY_ONE, id="arguments one by one"),
        pytest.param(SPELLS_TOOLS, id="tools field by field"),
    ],
)
def test_agent_rows_do_not_depend_on_the_engine(model_with, template, mask):
    data, results = write_data(Path("data"), train=agent_rows(60, template, TOKENS, shapes=6)), []
    for engine in ("fast", "reference"):
        with opened(data, model_with(template), engine=engine, max_findings=1000, **mask) as checked:
            table, report = checked.table, checked.report
            rows = table.tokens(checked.selection.splits["train"]) if "train_on" in mask else []
            masks = [(ids.tolist(), trained.tolist()) for _, ids, trained in rows]
            results.append(
                (report.findings, report.fallbacks, table["tokens"].tolist(), table["offset"].tolist(), masks)
            )
    assert results[0] == results[1]


@pytest.mark.parametrize("mask", [{"mask_prompt": True}, {"train_on": "assistant"}])
@pytest.mark.parametrize("template", ["encodes-arguments", ONE_BY_ONE, SPELLS_TOOLS], ids=["JSON", "values", "tools"])
def test_agent_rows_of_one_shape_share_a_rendering(model_with, monkeypatch, template, mask):
    calls = [calling({"port": words(3, n) + str(n)}) for n in range(100)]
    thoughts = [chat(f"Question {n}?", f"<think>\n{words(9, n)}\n</think>\n\nYes.") for n in range(100)]
    rendered, render = [], FastEngine.render
    monkeypatch.setattr(FastEngine, "render", lambda *given, **named: rendered.append(1) or render(*given, **named))
    report, _ = measured(write_data(Path("data"), train=calls + thoughts), model_with(template), engine="fast", **mask)
    assert (report.engine, report.rows_checked) == ("fastokens", 200)
    assert len(rendered) < 150  # the probes and the first rows; one by one, each row would take three


@pytest.mark.parametrize("mask_prompt", [False, True])
def test_every_format(model, mask_prompt):
    completions = [{"prompt": words(5, n), "completion": words(3, -n)} for n in range(9)]
    for name, rows in (("tools", [calling(), calling('{"a": 1}'), *chats(3)]), ("completions", completions)):
        assert_engines_agree(write_data(Path(name), train=rows), model, mask_prompt=mask_prompt)


def test_awkward_text_rows(model_with):
    generator = random.Random(1)
    rows = [{"text": awkward_text(generator, TOKENS)} for _ in range(300)]
    assert_engines_agree(write_data(Path("data"), train=rows), model_with("plain", add_bos=True), mask_prompt=False)


def test_a_sentencepiece_tokenizer_whose_role_tokens_swallow_newlines():
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(33, 127)), "▁", "▁▁", "▁a", "▁am", "er"]
    merges = [("▁", "▁"), ("▁", "a"), ("▁a", "m"), ("e", "r")]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([AddedToken(f"<|{name}|>", rstrip=True) for name in ("bos", "eos", "open", "close")])
    template = "{% for m in messages %}<|open|>\n{{ m.content }}<|close|>\n{% endfor %}"
    template += "{{ '<|open|>\n' if add_generation_prompt }}"
    model = build_model(Path("model"), template, eos_token_id=tokenizer.token_to_id("<|close|>"))
    tokenizer.save(str(model / "tokenizer.json"))
    assert_engines_agree(write_data(Path("awkward"), train=awkward_chats(200, 2)), model)
    assert check(
        write_data(Path("sound"), train=[*chats(5), chat("\n a", "\n b")]), **with_model(model, mask_prompt=True)
    ).ok


@pytest.mark.parametrize(("trigger", "where"), [("\x0b", "the built-in probes"), ("yarrow", "a row of the data")])
def test_an_engine_that_disagrees_is_replaced(model, monkeypatch, trigger, where):
    def faulty(path):
        encode = encoders.ENCODERS["tokenizers"](path)
        return lambda texts: Encoded.of(encode([text.replace(trigger, "")]).ids for text in texts)

    monkeypatch.setitem(encoders.ENCODERS, "fastokens", faulty)
    data = write_data(Path("data"), train=[chat(f"yarrow {n}", "b") for n in range(50)])
    assert_engines_agree(data, model, engine="tokenizers")
    assert measured(data, model, engine="fast")[0].fallbacks[0] == f"fastokens disagrees with mlx-lm on {where}"


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_a_template_runs_in_the_sandbox(engine):
    template = (
        "{% for m in messages %}{{ m.content }}{{ m.__class__.__mro__ if 'jade' in m.content }}<|close|>{% endfor %}"
    )
    data = write_data(Path("data"), train=[chat("a", "b"), chat("jade", "b")])
    report = check(data, **with_model(build_model(Path("model"), template), engine=engine))
    assert [(each.rule, each.line) for each in report.findings if each.severity == "error"] == [("template-error", 2)]
    assert "unsafe" in report.findings[0].message


def test_remote_code_runs_only_when_trusted(tmp_path):
    from support import cli

    model = build_model(Path("model"))
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom transformers import PreTrainedTokenizerFast\n"
    (model / "own.py").write_text(code + "class Own(PreTrainedTokenizerFast): pass\n")
    config = json.loads((model / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    command = ["check", write_data(Path("data"), train=chats(4)), "--model", model, "--num-layers", 2]
    cli(*command, env={"HF_HOME": str(tmp_path / "hf")})
    assert not (tmp_path / "ran").exists()
    assert cli(*command, "--trust-remote-code", env={"HF_HOME": str(tmp_path / "hf")}).returncode == 0
    assert (tmp_path / "ran").exists()
