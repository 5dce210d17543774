"""`eval` on real runs of a tiny model."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from evaluating import change_weights, edit_json, fuse
from mlx_lm.tuner import trainer
from mlx_lm.tuner.datasets import CacheDataset, load_local_dataset
from runs import launched, summary
from support import assistant, build_model, chat, chats, user, words, write_jsonl

from mlx_dataprep import freeze
from mlx_dataprep.commands.check import DamagedCopy
from mlx_dataprep.commands.eval import evaluate
from mlx_dataprep.commands.eval_inputs import FaultyData
from mlx_dataprep.errors import ModelError, SourceError, UsageError
from mlx_dataprep.reports.evaluation import evaluation_text
from mlx_dataprep.reports.evaluation_page import write_page

SCHEMA = {"type": "object", "properties": {"days": {"type": "integer"}}, "required": ["days"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|close|>{{ mark | default('') }}{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


def tool_row(number):
    call = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": {"days": 2}}}
    result = {"role": "tool", "tool_call_id": "c", "content": "six"}
    messages = [user(f"tide {chr(97 + number)}?"), assistant("", tool_calls=[call]), result, assistant("reed")]
    return {"messages": messages, "tools": TOOLS}


@pytest.fixture(scope="module")
def exact(trained):
    """A run with an exact mask and a template argument, on rows that the adapter learns by heart."""

    def prepare():
        build_model(Path("tiny"), TEMPLATE)
        write_jsonl(Path("rows.jsonl"), map(tool_row, range(24)))

    settings = {"train_on": "assistant", "template_arg": ["mark=~"], "valid_size": 3, "allow": ["content-dropped"]}
    return trained(prepare, data="rows.jsonl", iters=100, learning_rate=1e-3, **settings)


def row_loss(model, ids, trained):
    each = nn.losses.cross_entropy(model(mx.array([ids[:-1]])), mx.array([ids[1:]]))[0]
    return (each * mx.array(trained[1:])).sum().item(), sum(trained[1:])


def mean_loss(model, rows):
    sums, counts = zip(*(row_loss(model, *row) for row in rows), strict=True)
    return pytest.approx(sum(sums) / sum(counts), rel=1e-5)


@pytest.mark.parity
def test_losses_and_answers_are_those_of_mlx_lm_alone(stock):
    result = evaluate(stock / "adapters", samples=2, max_tokens=6)
    assert result.gain.low > 0 and (result.data["split"], result.data["rows"]) == ("test", 5)
    for name, path in (("base", None), ("adapter", str(stock / "adapters"))):
        model, tokenizer = mlx_lm.load(str(stock / "tiny"), adapter_path=path)
        rows = CacheDataset(load_local_dataset(stock / "data", tokenizer, SimpleNamespace(mask_prompt=True))[2])
        masked = [(ids, [at >= offset for at in range(len(ids))]) for ids, offset in map(rows.__getitem__, range(5))]
        scores = result.scores[name]
        assert scores.loss == mean_loss(model, masked)
        assert scores.loss_with_padding == pytest.approx(trainer.evaluate(model, rows, 1, -1), rel=1e-5)
        assert scores.valid_calls is None
        ids, offset = rows[result.samples[0].line - 1]
        written = [each.token for each in mlx_lm.stream_generate(model, tokenizer, ids[:offset], max_tokens=6)]
        assert result.samples[0].answers[name].text == tokenizer.decode(written).removesuffix("<|close|>")
    total, count = row_loss(model, *masked[result.worst_rows[0].line - 1])
    assert (result.worst_rows[0].file, result.worst_rows[0].adapter) == ("test.jsonl", pytest.approx(total / count))
    changes = [row.change for row in result.worst_rows]
    assert changes == sorted(changes, reverse=True)


def test_an_exact_mask_with_calls_and_template_arguments(exact):
    result = evaluate(exact / "adapters", max_tokens=24)
    model, tokenizer = mlx_lm.load(str(exact / "tiny"), adapter_path=str(exact / "adapters"))
    rows = []
    for line in {row.line for row in result.worst_rows}:
        parts = [
            (f"<|open|>user\ntide {chr(96 + line)}?<|close|>~<|open|>assistant\n", False),
            ('tide{"days": 2}<|close|>', True),
            ("~<|open|>tool\nsix<|close|>~<|open|>assistant\n", False),
            ("reed<|close|>", True),
            ("~", False),
        ]
        pairs = [(id, trained) for text, trained in parts for id in tokenizer.encode(text)]
        rows.append(tuple(map(list, zip(*pairs, strict=True))))
    assert (result.data["split"], len(rows), result.adapter.loss) == ("valid", 3, mean_loss(model, rows))
    assert len(result.samples) == 6 and all("<|close|>~" in sample.prompt for sample in result.samples)
    rates = ("stop_rate", "exact_match", "valid_calls", "repeat_rate", "loss_with_padding")
    assert [getattr(result.adapter, name) for name in rates] == [1, 1, 1, 0, None]
    assert (result.base.exact_match, result.base.valid_calls, result.task, result.ok) == (0, 0, "calls", True)
    assert [result.adapter.metrics[name].value for name in ("accuracy", "unneeded_calls")] == [1, 0]

    lines = (exact / "rows.jsonl").read_bytes().splitlines()
    again = write_jsonl(Path("again.jsonl"), [lines[row.line - 1] for row in result.worst_rows])
    assert evaluate(exact / "adapters", again, samples=0).adapter.loss == pytest.approx(result.adapter.loss)


@pytest.mark.slow
def test_fusing_into_4_bits_loses_a_gentle_adapter(stock, adapter):
    mlx_lm.convert(str(stock / "tiny"), "small", quantize=True, q_group_size=32)
    (adapter / "run.json").unlink()
    change_weights(adapter, lambda each: each * 0.1)
    result = evaluate(adapter, model="small", fused=fuse("small", adapter, "fused"), samples=0)
    assert result.verdict == "broken", (result.fused_match, result.gain)
    assert "Quantizing" in result.failures[0]


def test_drift_is_the_kl_divergence_and_memorising_is_told(stock, exact):
    rows = write_jsonl(Path("rows.jsonl"), [chat("amber?", "tide reed")])
    before, after = (mlx_lm.load(str(stock / "tiny"), adapter_path=path) for path in (None, str(stock / "adapters")))
    ids = before[1].apply_chat_template(chat("amber?", "tide reed")["messages"], return_dict=False)
    start = len(before[1].apply_chat_template([user("amber?")], add_generation_prompt=True, return_dict=False))
    base, tuned = (nn.log_softmax(model(mx.array([ids[:-1]]))[0, start - 1 :]) for model, _ in (before, after))
    drift = evaluate(stock / "adapters", rows, samples=0).side_effects.drift
    assert drift == pytest.approx(nn.losses.kl_div_loss(tuned, base).mean().item(), rel=0.01)

    result = evaluate(exact / "adapters", rows, samples=0)
    assert result.side_effects.memorisation.auc == 1 and any("memorised" in each for each in result.warnings)


def test_a_model_of_another_identity_is_refused(stock):
    other = Path(shutil.copytree(stock / "tiny", "other"))
    assert evaluate(stock / "adapters", model="other", samples=0).ok
    weights = {name: each * 1.01 for name, each in mx.load(str(stock / "tiny" / "model.safetensors")).items()}
    mx.save_safetensors(str(other / "model.safetensors"), weights)
    with pytest.raises(ModelError, match="its weights differ"):
        evaluate(stock / "adapters", model="other")
    with pytest.raises(ModelError, match=r"tokenizer_config\.json differs"):
        evaluate(stock / "adapters", model=build_model(Path("third"), "drops-system"))


def test_a_folder_from_another_machine(stock, adapter):
    def move(record):
        for name in ("model", "data", "adapter_path"):
            record["settings"][name] = record["settings"][name].replace(str(stock), "/gone")

    edit_json(adapter / "run.json", move)
    with pytest.raises(ModelError, match="--model"):
        evaluate(adapter)
    with pytest.raises(SourceError, match="--data"):
        evaluate(adapter, model=stock / "tiny")
    expected = evaluate(adapter, stock / "data", model=stock / "tiny", samples=0)
    for name in ("tiny", "frozen"):
        shutil.copytree(stock / name, name)
    assert evaluate(adapter, samples=0).adapter == expected.adapter

    held_out = next(Path("frozen").glob("*/test.jsonl"))
    os.chmod(held_out, 0o644)
    held_out.write_bytes(held_out.read_bytes().replace(b"200", b"201"))
    with pytest.raises(DamagedCopy):
        evaluate(adapter)


def test_a_released_record_and_an_adapter_without_one(stock, adapter):
    released = json.loads((Path(__file__).parents[1] / "stored/schema-1/run/run.json").read_text())
    released["settings"]["model"] = str(stock / "tiny")
    (adapter / "run.json").write_text(json.dumps(released))
    result = evaluate(adapter, Path(__file__).parents[1] / "stored/schema-1/copy", samples=0)
    assert (result.data["split"], result.data["trained_tokens"]) == ("valid", 16)
    assert result.worst_rows[0].file == "rows.jsonl" and "no fingerprint" in result.notes[0]

    (adapter / "run.json").unlink()
    assert evaluate(adapter, samples=0).adapter == evaluate(stock / "adapters", samples=0).adapter


def test_other_data(stock, adapter):
    cut = evaluate(adapter, max_seq_length=20, samples=0).data
    assert cut["split"] == "test" and cut["trained_tokens"] < evaluate(adapter, samples=0).data["trained_tokens"]

    faulty = write_jsonl(Path("faulty.jsonl"), [b"{", *chats(1, 300)])
    with pytest.raises(FaultyData, match=r"faulty\.jsonl:1"):
        evaluate(adapter, faulty)
    assert evaluate(adapter, faulty, drop=["invalid-json"], samples=0).worst_rows[0].line == 2

    texts = write_jsonl(Path("texts.jsonl"), [{"text": words(9)}])
    result = evaluate(adapter, texts, max_tokens=3)
    model, tokenizer = mlx_lm.load(str(stock / "tiny"))
    ids = [*tokenizer.encode(words(9)), tokenizer.eos_token_id]
    assert result.base.loss == mean_loss(model, [(ids, [True] * len(ids))])
    assert result.base.exact_match is None and result.samples[0].prompt + result.samples[0].reference == words(9)

    pairs = write_jsonl(Path("pairs.jsonl"), [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    with pytest.raises(UsageError, match="preference rows"):
        evaluate(adapter, pairs)


@pytest.mark.slow
def test_a_run_on_a_frozen_copy_keeps_what_shaped_its_rows(stock):
    model = stock / "tiny"
    settings = {"system": "Be brief.", "turns": "each", "mask_prompt": True, "num_layers": 2, "batch_size": 1}
    freeze(write_jsonl(Path("rows.jsonl"), chats(6, 400)), model=model, valid_size=2, out="copy", **settings)
    record = launched(model, data="copy", iters=1, batch_size=1)
    assert record.shaping == {"system": "Be brief.", "turns": "each"}
    assert "--system-prompt 'Be brief.'" in summary()

    result = evaluate("adapters", write_jsonl(Path("new.jsonl"), [chat("a", "b", "c", "d")]), max_tokens=1)
    assert result.data["rows"] == 2 and all("Be brief." in sample.prompt for sample in result.samples)
    assert evaluate("adapters", train_on="last", samples=0).data["rows"] == 2
    assert evaluate(stock / "adapters", "copy", samples=0).data["rows"] == 2  # a run without --turns each


def test_a_run_that_dropped_near_duplicates_takes_other_data(stock, adapter):
    dropping = {"drop": ["near-duplicate"], "near_duplicates": 0.9}
    edit_json(adapter / "run.json", lambda record: record["settings"]["dataprep"].update(dropping))
    assert evaluate(adapter, stock / "data/test.jsonl", samples=0).data["rows"] == 5


@pytest.mark.parametrize("name", ["adapters.safetensors", "adapter_config.json"])
def test_a_damaged_adapter(adapter, name):
    (adapter / name).write_text("[")
    with pytest.raises(ModelError, match="Cannot load the adapter"):
        evaluate(adapter)
    (adapter / name).unlink()
    with pytest.raises(SourceError, match=f"has no {name}"):
        evaluate(adapter)


def test_rows_stay_text(adapter):
    rows = write_jsonl(Path("<i>.jsonl"), [chat("<script>a</script>", "<b>", "\x1b[2J<img src=x>", "</div>\u202e")])
    result = evaluate(adapter, rows, max_tokens=2)
    write_page(result, Path("page.html"))
    page = Path("page.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "<polyline" in page
    assert not any(text in page for text in ("<script", "<img", "<i>", "\u202e"))
    assert not any(text in evaluation_text(result, colour=False) for text in ("\x1b", "\u202e"))
