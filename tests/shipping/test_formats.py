"""What each format writes, judged by plain mlx-lm and by the formats' own conventions."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import pytest
from adapters import build_adapter, converted, edit_json, logprobs
from mlx.utils import tree_flatten
from model_families import build
from safetensors.numpy import load_file
from support import build_model

from mlx_dataprep.commands.ship import ship
from mlx_dataprep.commands.verify import verify
from mlx_dataprep.errors import OutputError, SourceError, UsageError

IDS = list(range(10, 40))


def gap(first, second):
    return float(mx.abs(first - second).max())


def config_of(folder, name="config.json"):
    return json.loads(Path(folder, name).read_text())


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("mlx", {}),
        ("hf", {}),
        ("mlx", {"kind": "full"}),
        ("hf", {"kind": "dora"}),
        ("hf", {"keys": ["model.embed_tokens", "lm_head"]}),
    ],
)
def test_a_merged_model_is_the_adapter(original, format, options):
    adapter = build_adapter("adapter", original, **options)
    result = ship(adapter, format=format)
    assert result.ok and result.proof.prompts == 3 and result.proof.agreement.effect > 0.05
    assert gap(logprobs("shipped", IDS), logprobs(original, IDS, adapter)) < 1e-4
    assert verify("shipped").id == result.id


def test_peft_has_whole_paths_and_its_own_conventions(original):
    adapter = build_adapter("adapter", original, num_layers=1, keys=["self_attn.q_proj"])
    assert ship(adapter, format="peft").ok
    config, path = config_of("shipped", "adapter_config.json"), "model.layers.1.self_attn.q_proj"
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (4, 80, [path])
    own, written = load_file(adapter / "adapters.safetensors"), load_file("shipped/adapter_model.safetensors")
    assert {name: array.tolist() for name, array in written.items()} == {
        f"base_model.model.{path}.lora_{half.upper()}.weight": own[f"{path}.lora_{half}"].T.tolist() for half in "ab"
    }


def as_published(folder, tokenizer, family, store, **config):
    """A tiny model of a family, with its tensors in the form that `store` gives them."""
    folder = Path(shutil.copytree(tokenizer, folder))
    model = build(family, vocab_size=448, **config)
    mx.save_safetensors(str(folder / "model.safetensors"), store(dict(tree_flatten(model.parameters()))))
    settings = vars(model.args) | {"model_type": family}
    (folder / "config.json").write_text(json.dumps(settings | {"eos_token_id": [2, 4]}))
    return folder


def transposed(tensors):
    return {name.removeprefix("model."): array.T if ".c_" in name else array for name, array in tensors.items()}


def unstacked(tensors):
    apart = {name: array for name, array in tensors.items() if "switch_mlp" not in name}
    for name in tensors.keys() - apart.keys():
        apart |= {name.replace("switch_mlp", f"experts.{n}"): array for n, array in enumerate(tensors[name])}
    return apart


@pytest.mark.parametrize(("family", "store"), [("gpt2", transposed), ("qwen3_moe", unstacked)])
def test_hf_follows_what_mlx_lm_rearranges_and_peft_refuses_it(original, family, store):
    model = as_published("model", original, family, store)
    adapter = build_adapter("adapter", model, strength=0.003)
    assert ship(adapter, format="hf").ok
    assert gap(logprobs("shipped", IDS), logprobs(model, IDS, adapter)) < 1e-3
    shapes = [{n: a.shape for n, a in load_file(Path(f, "model.safetensors")).items()} for f in (model, "shipped")]
    assert shapes[0] == shapes[1]
    with pytest.raises(UsageError, match=r"peft cannot hold .*(experts|another form)\. Use --format hf"):
        ship(adapter, format="peft", out="other")


def test_a_model_in_mlx_lms_own_layout_is_no_original(original):
    model = as_published("model", original, "qwen3_moe", dict)
    with pytest.raises(UsageError, match=r"own layout.*--base"):
        ship(build_adapter("adapter", model), format="hf")


def test_a_tied_head_that_is_stored_follows_the_embedding():
    model = build_model(Path("model"))
    edit_json(model / "config.json", tie_word_embeddings=True)
    adapter = build_adapter("adapter", model, keys=["model.embed_tokens"], strength=0.1)
    assert ship(adapter, format="hf").ok
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (model, "shipped"))
    head, embedding = (after[name] - before[name] for name in ("lm_head.weight", "model.embed_tokens.weight"))
    assert abs(head).max() > 0.01 and abs(head - embedding).max() < 1e-6
    with pytest.raises(UsageError, match="also the head"):
        ship(adapter, format="peft", out="other")


@pytest.mark.parametrize(("format", "kind", "named"), [("peft", "full", "full"), ("gguf", "dora", "DoRA")])
def test_what_a_format_cannot_hold_is_refused_by_name(original, format, kind, named):
    with pytest.raises(UsageError, match=f"cannot hold.*{named}.*--format hf"):
        ship(build_adapter("adapter", original, kind=kind), format=format)


def test_a_quantized_base_gets_the_fewest_bits_that_keep_the_gain(quantized, gentle):
    result = ship(gentle, format="mlx")
    assert result.ok and "4 bits" in result.rejected and result.proof.agreement.kept > 0.9
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (quantized, "shipped"))
    assert (before["lm_head.weight"] == after["lm_head.weight"]).all()  # what was not tuned is not rounded again
    base, tuned = logprobs(quantized, IDS), logprobs(quantized, IDS, gentle)
    assert gap(logprobs("shipped", IDS), tuned) < gap(base, tuned) / 2


@pytest.mark.parametrize(("bits", "quantization"), [(8, {"group_size": 32, "bits": 8, "mode": "affine"}), (16, None)])
def test_bits_apply_to_the_whole_model(quantized, bits, quantization):
    assert ship(build_adapter("adapter", quantized), format="mlx", bits=bits).ok
    assert config_of("shipped").get("quantization") == quantization


def test_changes_too_small_for_16_bits_are_kept_in_32(original):
    model = converted(original, "model", dtype=mx.bfloat16)
    result = ship(build_adapter("adapter", model, strength=3e-5), format="hf")
    assert result.ok and list(result.rejected) == ["bfloat16"] and config_of("shipped")["dtype"] == "float32"


def test_the_original_of_a_quantized_base(original, quantized):
    adapter = build_adapter("adapter", quantized)
    with pytest.raises(UsageError, match=r"is quantized.*--base"):
        ship(adapter, format="hf")
    with pytest.raises(UsageError, match="not the original"):
        ship(adapter, format="hf", base=quantized)
    result = ship(adapter, format="hf", base=original)
    assert result.ok and result.proof.agreement.rounding > 0.01
    assert gap(logprobs("shipped", IDS), logprobs(original, IDS, adapter)) < 1e-4


@pytest.mark.parametrize(
    "card",
    [
        "---\nbase_model:\n- org/first\n---\n# Title\n",
        "---\nbase_model: org/its-base\n---\nIt was converted to MLX format from [`org/first`](link).\n",
    ],
)
def test_the_card_names_the_original(original, card):
    shutil.copytree(original, "org/first")
    adapter = build_adapter("adapter", converted(original, "model", bits=8, card=card))
    assert ship(adapter, format="peft").model["id"] == "org/first"


def test_the_disk_is_checked_first(adapter, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(OutputError, match="has 1,000 bytes free"):
        ship(adapter, format="hf")
    assert not list(Path().iterdir())


def test_a_folder_is_never_replaced_and_never_half_written(adapter):
    def interrupt(event):
        if event.step.startswith("Hashing"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ship(adapter, format="mlx", progress=interrupt)
    assert not list(Path().iterdir())
    with pytest.raises(OutputError, match="not empty"):
        ship(adapter, format="mlx", out=adapter)


def test_weights_that_a_run_saves_meanwhile_are_not_shipped(original):
    adapter, later = build_adapter("adapter", original), build_adapter("later", original, seed=2)

    def save(event):
        if event.step == "Writing the weights" and not event.done:
            os.replace(later / "adapters.safetensors", adapter / "adapters.safetensors")

    with pytest.raises(SourceError, match="got new weights"):
        ship(adapter, format="peft", progress=save)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "guff"}, "Did you mean 'gguf'"),
        ({"format": "peft", "bits": 8}, "not --bits"),
        ({"format": "mlx", "bits": 7}, "--bits takes"),
        ({"format": "mlx", "system": "Another"}, "as it was trained"),
    ],
)
def test_wrong_flags(adapter, options, message):
    with pytest.raises(UsageError, match=message):
        ship(adapter, **options)


def test_without_llama_cpp(adapter, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="brew install llama"):
        ship(adapter, format="gguf", base_gguf="base.gguf")
