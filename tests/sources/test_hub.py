"""The real `datasets` and `huggingface_hub`, against local folders and a Hub on the loopback address."""

import json
from pathlib import Path

import pytest
from hub_server import COMMIT, loopback_hub
from support import chats, cli, read_jsonl, write_data, write_jsonl

from mlx_dataprep.checking.staging import stage
from mlx_dataprep.errors import SourceError
from mlx_dataprep.settings.dataset import DatasetSpec
from mlx_dataprep.settings.merge import load_settings
from mlx_dataprep.settings.mix import recipe_datasets
from mlx_dataprep.settings.options import Options
from mlx_dataprep.sources.hub import hub_specs, is_hub_name
from mlx_dataprep.sources.rows import Source

DATA = "".join(json.dumps(row) + "\n" for row in chats(3)).encode()


@pytest.fixture
def hub():
    with loopback_hub({"train.jsonl": DATA}) as server:
        yield server


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    from datasets import config

    monkeypatch.setattr(config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.slow
def test_a_dataset_is_read_at_its_commit_and_then_from_the_cache(hub, tmp_path):
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    online = cli("convert", "org/set", "--split", "train[:2]", "--out", "a.jsonl", env=env)
    assert f"org/set at commit {COMMIT}: 2 rows" in online.stdout, online.stderr
    assert read_jsonl(Path("a.jsonl")) == chats(2)

    env["HF_HUB_OFFLINE"] = "1"
    cached = cli("convert", "org/set", "--out", "b.jsonl", env=env)
    assert f"org/set at commit {COMMIT}: 3 rows" in cached.stdout, cached.stderr
    assert "using the cached commit" in cached.stderr
    other = cli("convert", "org/set", "--revision", "v2", "--out", "c.jsonl", env=env)
    assert (other.returncode, "HF_HUB_OFFLINE" in other.stderr) == (2, True)


@pytest.mark.parametrize(
    ("status", "said"),
    [(401, "hf auth login"), (403, "gated"), (404, "Check the name"), (429, "429"), (None, "did not answer")],
)
def test_a_refusal_names_its_cause(hub, monkeypatch, status, said):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    if status is None:
        monkeypatch.setattr("mlx_dataprep.sources.hub._TIMEOUT_SECONDS", 0.05)
    hub.status = status
    with pytest.raises(SourceError, match=said):
        list(Source(DatasetSpec("org/set")))


def test_a_mistyped_path_is_no_hub_name():
    Path("data").mkdir()
    assert [is_hub_name(name) for name in ("org/set", "data/sett", "x/a.jsonl", "./x", "x")] == [True] + [False] * 4


def test_each_split_goes_to_its_own():
    write_data(Path("set"), train=chats(3), validation=chats(2, 3))
    specs = hub_specs("set", Options())
    assert [(spec.into, [row.value for row in Source(spec)]) for spec in specs] == [
        ("train", chats(3)),
        ("valid", chats(2, 3)),
    ]


def test_loader_options_and_streaming_reach_datasets():
    write_data(Path("set"), a=chats(3), b=chats(2, 3))
    spec = DatasetSpec("set", load_options={"data_files": "b.jsonl", "streaming": True})
    assert [row.value for row in Source(spec)] == chats(2, 3)
    with pytest.raises(SourceError, match="Unknown split"):
        list(Source(DatasetSpec("set", hub=True, hub_split="tset")))


def test_hf_dataset_gives_the_rows_that_mlx_lm_would_load():
    from types import SimpleNamespace

    from mlx_lm.tuner.datasets import load_custom_hf_dataset

    write_jsonl(Path("set/train.jsonl"), [{"q": f"q{n}", "a": f"a{n}", "text": "other"} for n in range(20)])
    entry = {"path": "set", "prompt_feature": "q", "completion_feature": "a"}
    theirs = load_custom_hf_dataset(SimpleNamespace(hf_dataset=dict(entry), train=True, test=False), None)
    specs, faults, _ = recipe_datasets(load_settings({"hf_dataset": entry}))
    assert not faults
    for spec, split in zip(specs, theirs[:2], strict=True):
        staged = stage(spec, Path("staged.jsonl"))
        assert read_jsonl(staged.path) == [{"prompt": row["q"], "completion": row["a"]} for row in split._data]
        assert staged.left_out == ["text"]
