"""Finding a model, with the real huggingface-hub against a Hub on the loopback address."""

import json
from pathlib import Path

import pytest
from hub_server import COMMIT, loopback_hub
from support import chat, chats, cli, write_data

from mlx_dataprep import DataprepError, check
from mlx_dataprep.model import files, fingerprint


@pytest.fixture
def hub(model, monkeypatch, tmp_path):
    from huggingface_hub import constants

    with loopback_hub({path.name: path.read_bytes() for path in model.iterdir()}) as server:
        server.env = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        server.env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", server.env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


@pytest.mark.slow
def test_weights_come_only_after_a_pass_and_the_cache_serves_offline(hub):
    write_data(Path("bad"), train=[*chats(4), chat("a", "<|close|>")])
    write_data(Path("good"), train=chats(4))
    train = ["train", "--model", "org/tiny", "--num-layers", 2, "--iters", 1, "--json"]
    refused = cli(*train, "bad", env=hub.env)
    assert (refused.returncode, json.loads(refused.stdout)["model"]["revision"]) == (1, COMMIT), refused.stderr
    assert not any("safetensors" in path for path in hub.requests)
    assert not Path("adapters").exists()

    hub.status = 429
    for offline in "01":
        done = cli("check", *train[1:], "good", env=hub.env | {"HF_HUB_OFFLINE": offline})
        assert (done.returncode, json.loads(done.stdout)["model"]["revision"]) == (0, COMMIT), done.stderr
        assert "cached commit" in done.stderr

    hub.status = 200
    assert cli(*train, "good", env=hub.env).returncode == 0
    assert json.loads(Path("adapters/adapter_config.json").read_text())["model"].endswith(COMMIT)


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (401, "RepoNotFound", "Check the spelling"),
        (404, "RepoNotFound", "Check the spelling"),
        (401, "GatedRepo", "is gated"),
        (403, "", "refused"),
        (404, "RevisionNotFound", "no revision 'v2'"),
        (429, "", "limiting requests"),
        (503, "", "Cannot reach"),
        (None, "", "Cannot reach"),
    ],
)
def test_each_refusal_has_its_own_line(hub, monkeypatch, status, code, said):
    monkeypatch.setattr(files, "_TIMEOUT_SECONDS", 60 if status else 0.2)
    hub.status, hub.headers = status, {"X-Error-Code": code}
    with pytest.raises(DataprepError, match=said) as caught:
        files.resolve_model("org/tiny", "v2")
    assert "\n" not in str(caught.value)


def test_offline_without_a_cache(hub):
    done = cli(
        "check", write_data(Path("d"), train=chats(4)), "--model", "org/tiny", env=hub.env | {"HF_HUB_OFFLINE": "1"}
    )
    assert (done.returncode, "HF_HUB_OFFLINE" in done.stderr, hub.requests) == (2, True, [])


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ({}, "tokenizer"),
        ({"config.json": "{"}, "config.json"),
        ({"config.json": '{"model_type": "llama"}'}, "tokenizer"),
    ],
)
def test_a_folder_that_is_no_model(content, said):
    Path("model").mkdir()
    for name, text in content.items():
        Path("model", name).write_text(text)
    with pytest.raises(DataprepError, match=said):
        check(write_data(Path("d"), train=chats(4)), model="model")


@pytest.mark.parametrize("sampled", [False, True])
def test_a_local_models_identity_follows_its_weights_alone(model, monkeypatch, sampled):
    import mlx.core as mx

    if sampled:
        monkeypatch.setattr(fingerprint, "_READ_WHOLE", 0)
        monkeypatch.setattr(fingerprint, "_WINDOW_BYTES", 16)
    weights = mx.load(str(model / "model.safetensors"))

    def identity(*shards):
        folder = Path(str(len(list(Path().iterdir()))))
        folder.mkdir()
        for number, shard in enumerate(shards):
            mx.save_safetensors(str(folder / f"model-{number}.safetensors"), dict(shard), {"copy": folder.name})
        return files.resolve_model(str(folder)).identity

    tensors = list(weights.items())
    base = files.resolve_model(str(model)).identity
    assert identity(tensors) == identity(tensors[5:], tensors[:5]) == base
    tuned = {identity(weights | {name: tensor + 1e-3}) for name, tensor in tensors}
    assert len(tuned - {base}) == len(tensors)
    assert identity() is None
    assert files.ModelFiles("org/tiny", COMMIT, model).identity == COMMIT


def test_the_fingerprints_formula_is_fixed(monkeypatch):
    header = json.dumps({"w": {"dtype": "U8", "shape": [51200], "data_offsets": [0, 51200]}}).encode()
    path = Path("model.safetensors")
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(256)) * 200)
    assert fingerprint.fingerprint([path]) == "weights-dcdbafaf1af51594"
    monkeypatch.setattr(fingerprint, "_READ_WHOLE", 0)
    assert fingerprint.fingerprint([path]) == "weights-37a4fffda92ce07a"


@pytest.mark.parametrize("content", [b"", b"\xff" * 99, b"\2\0\0\0\0\0\0\0[]"])
def test_damaged_weights_have_an_identity(content):
    Path("model.safetensors").write_bytes(content)
    assert files.resolve_model(".").identity.startswith("weights-")
