"""The proof fails on each kind of wrong export, names its cause, and publishes nothing."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest
from adapters import build_adapter, edit_json, edit_tensors, logprobs
from support import chats

from mlx_dataprep.commands.ship import ship
from mlx_dataprep.errors import ModelError
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.progress import SILENT
from mlx_dataprep.shipping import proof, readback
from mlx_dataprep.shipping.agreement import Agreement
from mlx_dataprep.shipping.checkpoint import Checkpoint
from mlx_dataprep.shipping.readings import AnswerToken, LogProbs, ProofRow
from mlx_dataprep.shipping.writers import writer_for

WEIGHTS, PEFT_WEIGHTS = "model.safetensors", "adapter_model.safetensors"


def causes(result):
    assert not Path("shipped").exists() and result.path is None and result.to_json()["ok"] is False
    return [failure.cause for failure in result.failures]


def changed(file, part, change):
    def edit(tensors):
        return {name: change(array) if part in name else array for name, array in tensors.items()}

    return lambda folder, base: edit_tensors(folder / file, edit)


def renamed(file, old, new):
    def edit(tensors):
        return {name.replace(old, new): array for name, array in tensors.items()}

    return lambda folder, base: edit_tensors(folder / file, edit)


def replaced(file, old, new):
    return lambda folder, base: (folder / file).write_text((folder / file).read_text().replace(old, new))


def setting(file, **values):
    return lambda folder, base: edit_json(folder / file, **values)


def unmerged(folder, base):
    shutil.copy(base / WEIGHTS, folder)


def fewer_merges(folder, base):
    tokenizer = ModelFiles("", None, folder).read_json("tokenizer.json")
    edit_json(folder / "tokenizer.json", model=tokenizer["model"] | {"merges": tokenizer["model"]["merges"][:5]})


def no_stop(folder, base):
    edit_json(folder / "generation_config.json", eos_token_id=2)
    edit_json(folder / "tokenizer_config.json", eos_token="<|eos|>")


SPOILED = {
    "not merged": ("mlx", unmerged, "lost-adapter"),
    "not merged for transformers": ("hf", unmerged, "lost-adapter"),
    "norms shifted": ("hf", changed(WEIGHTS, "layernorm", lambda array: array + 1), "wrong-weights"),
    "rows reordered": ("hf", changed(WEIGHTS, "1.self_attn.q_proj", lambda array: array[::-1]), "wrong-weights"),
    "not numbers": ("mlx", changed(WEIGHTS, "model.norm", lambda array: array * mx.nan), "wrong-weights"),
    "other positions": ("hf", setting("config.json", rope_theta=2.0), "wrong-weights"),
    "another layout": ("hf", renamed(WEIGHTS, "model.", "language_model.model."), "unreadable"),
    "cut short": ("mlx", lambda folder, base: (folder / WEIGHTS).write_bytes(b"\0" * 9), "unreadable"),
    "scale as alpha": ("peft", setting("adapter_config.json", lora_alpha=20), "lost-adapter"),
    "alpha too large": ("peft", setting("adapter_config.json", lora_alpha=100), "wrong-weights"),
    "names that PEFT skips": ("peft", renamed(PEFT_WEIGHTS, "base_model.model.", ""), "lost-adapter"),
    "a target missing": ("peft", replaced("adapter_config.json", "1.mlp.up_proj", "9.mlp.up_proj"), "wrong-weights"),
    "not transposed": ("peft", changed(PEFT_WEIGHTS, "lora_", mx.transpose), "unreadable"),
    "another template": ("hf", replaced("chat_template.jinja", "assistant\\n", "assistant: "), "wrong-prompt"),
    "another tokenizer": ("peft", fewer_merges, "wrong-tokens"),
    "no stop token": ("mlx", no_stop, "no-stop"),
    "a stop that only mlx-lm knows": ("hf", setting("generation_config.json", eos_token_id=2), "no-stop"),
}


@pytest.mark.parametrize(("format", "spoil", "cause"), SPOILED.values(), ids=SPOILED)
def test_a_wrong_export_fails(original, adapter, monkeypatch, format, spoil, cause):
    writer = writer_for(format)
    write = writer.write

    def write_wrongly(self, folder, precision):
        write(self, folder, precision)
        spoil(folder, original)

    monkeypatch.setattr(writer, "write", write_wrongly)
    assert causes(ship(adapter, format=format)) == [cause]


def test_too_few_bits_lose_a_gentle_adapter(gentle):
    result = ship(gentle, format="mlx", bits=4)
    assert causes(result) == ["too-coarse"] and "--bits" in result.failures[0].hint


@pytest.mark.parametrize(
    ("gap", "rounding", "kept", "loss", "cause"),
    [
        (0.32, 0.48, 0.97, 1.75, None),
        (1.19, 1.19, 0.84, 1.98, "too-coarse"),
        (3.0, 4.0, 1.0, 6.0, "too-coarse"),
    ],
    ids=["SmolLM2 at Q4_K_M", "SmolLM2 at Q2_K", "a base that rounding has broken"],
)
def test_the_bases_own_rounding_excuses_only_so_much(gap, rounding, kept, loss, cause):
    found = Agreement(30, gap, 3.86, rounding, 3.0, kept, 0.02, {"base": 6.83, "adapter": 1.72, "shipped": loss})
    precision = proof.Precision("Q", 4, is_quantized=True)
    allowed = proof._allowed_gap(found, precision, is_exact=False)
    fault = proof._weights_mismatch(found, allowed, precision, is_exact=False)
    assert (fault and fault.cause) == cause


@pytest.mark.parametrize(
    ("is_supervised", "added", "found"), [(True, 0.02, []), (True, 0.3, ["too-coarse"]), (False, 0.3, [])]
)
def test_rounding_may_not_cost_half_of_the_gain(is_supervised, added, found):
    """The adapter's whole effect arrives, on a base whose loss has risen by `added`."""
    rows = [ProofRow("", [], None, [], [AnswerToken(1, True, False)] * 400)]

    def reading(loss):
        return LogProbs.of([(range(6), [-loss, -3, -4, -5, -6, -7], -loss)] * 400)

    expected = proof.Expected(rows, SimpleNamespace(stops={}), reading(1.2), reading(1.0), False, is_supervised)
    precision = proof.Precision("3 bits", 3, is_quantized=True)
    result = proof.prove_weights(expected, reading(1.0 + added), "", reading(1.2 + added), precision)
    assert [each.cause for each in result.mismatches] == found


@pytest.mark.parametrize(("part", "size"), [("q_proj", 0.3), ("layernorm", 0.02)])
def test_a_fine_tune_of_the_original_is_another_base(original, gentle, part, size):
    sibling = Path(shutil.copytree(original, "sibling"))
    changed(WEIGHTS, part, lambda array: array * (1 + size * mx.random.normal(array.shape)))(sibling, None)
    assert causes(ship(gentle, format="peft", base=sibling)) == ["another-base"]


def test_an_adapter_that_changes_nothing_is_refused(original):
    with pytest.raises(ModelError, match="changes nothing"):
        ship(build_adapter("adapter", original, strength=0), format="mlx")
    assert not Path("shipped").exists()


def test_an_adapter_that_changes_next_to_nothing_is_not_offered_for_upload(original):
    result = ship(build_adapter("adapter", original, strength=1e-6), format="mlx")
    assert result.ok and "no more than rounding" in result.warnings[0] and "may run on" in result.warnings[-1]
    assert [command[1] for command in result.next_commands] == ["eval"]


def refusing(tools):
    raise RenderError("no tools")


@pytest.mark.parametrize(
    ("respell", "found"),
    [
        (lambda tools: [tool | {"function": tool["function"] | {"strict": True}} for tool in tools], []),
        (lambda tools: None, ["wrong-prompt"]),
        (refusing, ["wrong-prompt"]),
    ],
    ids=["respelled", "left out", "refused"],
)
def test_a_server_may_respell_tools_but_not_lose_them(original, monkeypatch, respell, found):
    prompt = readback.FolderRuntime.prompt
    monkeypatch.setattr(readback.FolderRuntime, "respells_tools", True)
    monkeypatch.setattr(
        readback.FolderRuntime, "prompt", lambda self, messages, tools: prompt(self, messages, tools and respell(tools))
    )
    tools = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]
    result = ship(build_adapter("adapter", original, rows=[row | {"tools": tools} for row in chats(3)]), format="mlx")
    assert [each.cause for each in result.failures] == found and result.proof.prompts == 0
    assert any("its own way" in text for text in result.warnings) == (not found)


def test_an_adapter_of_nan_is_refused(original):
    with pytest.raises(ModelError, match="not numbers"):
        ship(build_adapter("adapter", original, strength=mx.nan), format="peft")


@pytest.mark.parity
def test_layer_by_layer_equals_plain_mlx_lm(original, adapter, monkeypatch):
    monkeypatch.setattr(readback, "_BATCH_POSITIONS", 30)
    sequences = [list(range(9, 9 + length)) for length in (7, 12, 20)]
    rows = [
        ProofRow("", [], None, ids, [AnswerToken(at, True, False) for at in (3, len(ids) - 1)]) for ids in sequences
    ]
    checkpoint = Checkpoint(ModelFiles("", None, original))
    reading = readback.read_model(lambda: checkpoint.load(adapter), rows, "", SILENT)
    plain = [logprobs(original, ids, adapter)[at - 1, ids[at]].item() for ids in sequences for at in (3, len(ids) - 1)]
    assert reading.answer == pytest.approx(plain, abs=1e-5)


def test_text_rows(original):
    rows = [{"text": row["messages"][1]["content"] * 9} for row in chats(3)]
    result = ship(build_adapter("adapter", original, rows=rows), format="hf")
    assert result.ok and result.proof.prompts == 3 and result.proof.stopping.answers == 0
