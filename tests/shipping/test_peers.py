"""Each family against the real transformers, PEFT and llama.cpp.

These run only if MLX_DATAPREP_PEERS names the folder that scripts/install_peers.sh filled.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
from adapters import build_adapter, converted, logprobs
from support import build_model, calling, chat, user

from mlx_dataprep.commands.ship import ship
from mlx_dataprep.commands.verify import verify
from mlx_dataprep.errors import UsageError
from mlx_dataprep.shipping import gguf_adapter
from mlx_dataprep.shipping.writers import gguf as gguf_writer

PEERS = Path(os.environ.get("MLX_DATAPREP_PEERS", "")).absolute()
JOBS = [PEERS / "venv/bin/python", Path(__file__).with_name("peer_jobs.py")]
FAMILIES = ("llama", "mistral", "qwen2.5", "qwen3", "qwen3.5", "gemma3", "gemma3-vision", "phi3")
IDS = list(range(10, 40))
PROMPT = "<|open|>system\nBe brief.<|close|>\n<|open|>user\nHi<|close|>\n<|open|>assistant\n"

pytestmark = [
    pytest.mark.peers,
    pytest.mark.skipif("MLX_DATAPREP_PEERS" not in os.environ, reason="set MLX_DATAPREP_PEERS"),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory, peer):
    """For each family, a checkpoint that transformers saved, and llama.cpp's own GGUF file of it."""
    folder = tmp_path_factory.mktemp("families")
    build_model(folder / "tokenizer")
    for family in FAMILIES:
        peer("build", folder=folder, family=family)
    return folder


@pytest.fixture(scope="module")
def peer():
    """Asks one process that has torch, since starting it is slow."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*JOBS, PEERS / "converter"], **pipes) as process:

        def ask(job, **request):
            request["job"] = job
            print(json.dumps(request, default=lambda path: str(path.absolute())), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


@pytest.fixture(autouse=True)
def _llama_cpp(monkeypatch):
    monkeypatch.setenv("PATH", str(PEERS / "llama.cpp/bin"), prepend=":")
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    yield
    assert not [child for child in psutil.Process().children(recursive=True) if "llama" in child.name()]


def gap(answer, model, adapter):
    """From a peer's log-probabilities to those of the adapter in plain mlx-lm."""
    return np.abs(np.array(answer["logprobs"]) - np.array(logprobs(model, IDS, adapter))).max()


def causes(result):
    assert not Path("shipped").exists()
    return [failure.cause for failure in result.failures]


@pytest.mark.parametrize("format", ["peft", "hf"])
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_and_peft(models, peer, family, format):
    model = models / family
    adapter = build_adapter("adapter", model, system="Be brief.")
    result = ship(adapter, format=format)
    assert result.ok and result.proof.agreement.effect > 0.1
    loaded = {"model": model, "adapter": result.path} if format == "peft" else {"model": result.path}
    answer = peer("run", **loaded, messages=[user("Hi")], ids=IDS)
    assert gap(answer, model, adapter) < 2e-3 and not answer["warnings"]
    assert (
        answer["prompt"] == PROMPT
        and json.loads((model / "config.json").read_text())["eos_token_id"] in answer["stops"]
    )


@pytest.mark.parametrize("options", [{"kind": "dora"}, {"keys": ["model.embed_tokens", "lm_head"]}])
def test_peft_with_dora_and_embeddings(models, peer, options):
    adapter = build_adapter("adapter", models / "qwen3", **options)
    answer = peer(
        "run", model=models / "qwen3", adapter=ship(adapter, format="peft").path, messages=[user("Hi")], ids=IDS
    )
    assert gap(answer, models / "qwen3", adapter) < 2e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp(models, family):
    rows = [chat("amber birch?", "cedar delta."), chat("tide", "reed", "wren", "海は青い。" * 4)]
    adapter = build_adapter("adapter", models / family, system="Be brief.", rows=rows)
    result = ship(adapter, format="gguf", base_gguf=models / f"{family}.gguf")
    assert result.ok and not result.proof.warnings and result.proof.runtime == "llama-server"
    assert result.proof.agreement.gap < 0.02 < result.proof.agreement.effect / 5
    assert set(result.files) == {"shipped-F16.gguf", "adapter.gguf", "Modelfile", "README.md"} and verify("shipped").ok


def test_the_converter_reads_a_merged_qwen3_5(models, peer):
    """Its norms are the trap: mlx-lm adds 1 to them, and so does the converter."""
    adapter = build_adapter("adapter", models / "qwen3.5")
    peer("convert", source=ship(adapter, format="hf", out="hf").path, target=Path("converted.gguf"))
    assert ship(adapter, format="gguf", base_gguf=models / "qwen3.5.gguf").ok
    converted, merged = (
        {each.name: np.array(each.data, np.float32) for each in gguf.GGUFReader(path).tensors}
        for path in ("converted.gguf", "shipped/shipped-F16.gguf")
    )
    assert converted.keys() == merged.keys()
    assert all(np.abs(converted[name] - merged[name]).max() < 1e-3 for name in merged)


def test_tools_and_a_tuned_embedding(models):
    adapter = build_adapter("adapter", models / "llama", keys=["model.embed_tokens"], rows=[calling()], strength=0.05)
    assert ship(adapter, format="gguf", base_gguf=models / "llama.gguf").ok


def test_a_date_that_llama_cpp_would_set(models):
    model = Path(shutil.copytree(models / "llama", "model"))
    template = model / "chat_template.jinja"
    template.write_text("{{ date_string if date_string is defined else '26 Jul' }}" + template.read_text())
    assert ship(build_adapter("adapter", model), format="gguf", base_gguf=models / "llama.gguf").ok


def test_quantized_on_either_side(models):
    adapter = build_adapter("adapter", converted(models / "qwen3", "model", bits=4))
    assert ship(adapter, format="gguf", base_gguf=models / "qwen3.gguf", quantize="q8_0").precision == "Q8_0"
    subprocess.run(["llama-quantize", models / "qwen3.gguf", "base.gguf", "Q4_0"], check=True)
    assert ship(adapter, format="gguf", base_gguf="base.gguf", out="other").ok
    with pytest.raises(UsageError, match="no type 'Q4_KM'"):
        ship(adapter, format="gguf", base_gguf="base.gguf", quantize="Q4_KM", out="third")


def test_too_coarse_a_quantization(models):
    adapter = build_adapter("adapter", models / "qwen3", strength=1e-4)
    assert causes(ship(adapter, format="gguf", base_gguf=models / "qwen3.gguf", quantize="Q4_0")) == ["too-coarse"]


@pytest.mark.parametrize("other", ["qwen2.5", "llama", "qwen3.5"])
def test_another_base(models, other):
    result = ship(build_adapter("adapter", models / "qwen3"), format="gguf", base_gguf=models / f"{other}.gguf")
    assert causes(result) == ["another-base"]


def not_reordered(path, adapter, placements, base):
    plain = {name: each._replace(rows=np.sort(each.rows)) for name, each in placements.items()}
    gguf_adapter.write_adapter(path, adapter, plain, base)


def empty(path, adapter, placements, base):
    gguf_adapter.write_adapter(path, type(adapter)(**vars(adapter) | {"factors": {}}), placements, base)


def metadata_with(**changes):
    plain = gguf_writer.chat_metadata
    return lambda chat, base: plain(chat, base) | {f"tokenizer.{k.replace('__', '.')}": v for k, v in changes.items()}


@pytest.mark.parametrize(
    ("name", "wrong", "cause"),
    [
        ("write_adapter", not_reordered, "wrong-weights"),
        ("write_adapter", empty, "lost-adapter"),
        ("chat_metadata", metadata_with(chat_template="{{ messages[-1].content }}"), "wrong-prompt"),
        ("chat_metadata", metadata_with(ggml__add_bos_token=True), "wrong-tokens"),
        ("chat_metadata", metadata_with(ggml__eot_token_id=2, ggml__eos_token_id=2), "no-stop"),
    ],
)
def test_a_wrong_gguf_fails(models, monkeypatch, name, wrong, cause):
    monkeypatch.setattr(gguf_writer, name, wrong)
    result = ship(build_adapter("adapter", models / "llama"), format="gguf", base_gguf=models / "llama.gguf")
    assert causes(result) == [cause]


def test_ctrl_c_ends_the_server(models):
    servers = []

    def interrupt(event):
        if event.step == "Running the shipped model in llama-server":
            servers.extend(each for each in psutil.Process().children() if each.name() == "llama-server")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ship(
            build_adapter("adapter", models / "llama"),
            format="gguf",
            base_gguf=models / "llama.gguf",
            progress=interrupt,
        )
    assert len(servers) == 1 and not servers[0].is_running() and os.listdir() == ["adapter"]
