"""Workers, blocks, the index on disk and the cache change no result."""

import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import build_model, chat, chats, found, read_jsonl, with_model, words, write_data, write_jsonl

from mlx_dataprep import DataprepError, check, freeze
from mlx_dataprep.checking.workers import Pool
from mlx_dataprep.sources import blocks


@pytest.fixture
def data(monkeypatch):
    """Several blocks' worth of rows, with faults in each."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**18)
    rows = [chat(f"{n % 3000} {words(60, n % 3000)}", words(n % 3000 % 90 + 1)) for n in range(3300)]
    rows[7::500] = [b"{", b"", chat("a", words(999)), chat("<|open|>", "b"), b"\xff", chat("x", " "), b"[]"]
    return write_data(Path("data"), train=rows, valid=[rows[1], *chats(4)])


@pytest.mark.slow
def test_workers_engine_and_index_change_nothing(data, model):
    drop = ["invalid-json", "invalid-encoding", "invalid-record", "duplicate", "split-leak", "empty-content"]
    settings = with_model(model, mask_prompt=True, max_seq_length=160, overflow="truncate", cache=False)
    settings |= {"drop": [*drop, "special-token-in-content"], "max_findings": 20}
    ways = [{"workers": 1, "engine": "reference"}, {"workers": 3, "index_memory": "8KB"}]
    one, other = (freeze(data, f"out{n}", **settings | way) for n, way in enumerate(ways))
    assert (one.report.engine, other.report.engine) == ("reference", "fastokens")
    assert one.report.findings == other.report.findings
    assert one.report.counts["duplicate"] == 299
    assert one.copy.manifest_sha256 == other.copy.manifest_sha256


def test_a_line_too_long_to_hold_is_skipped_and_kept_whole(monkeypatch):
    import base64

    monkeypatch.setattr(blocks, "BLOCK_BYTES", 256)
    rows = [*chats(5), b"x" * 5000, *chats(5, start=5), b"{"]
    result = freeze(
        write_jsonl(Path("t.jsonl"), rows), "out", max_line_bytes=1000, drop=["line-too-long", "invalid-json"]
    )
    assert found(result.report) == [("line-too-long", 6), ("invalid-json", 12)]
    assert read_jsonl(Path("out/train.jsonl")) == chats(10)
    assert base64.b64decode(read_jsonl(Path("out/rejected.jsonl"))[0]["base64"]).strip() == b"x" * 5000


def imports_of(statement):
    code = f"import sys, mlx_dataprep as m; {statement}; print(*sys.modules)"
    return set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split())


def test_no_model_needs_no_heavy_import():
    write_jsonl(Path("t.jsonl"), chats(3))
    assert not imports_of("assert m.check('t.jsonl').ok") & {
        "mlx",
        "mlx_lm",
        "transformers",
        "huggingface_hub",
        "jinja2",
    }


def test_a_repeated_check_loads_no_tokenizer(model):
    check(write_jsonl(Path("t.jsonl"), chats(3)), **with_model(model))
    assert not imports_of(f"assert m.check('t.jsonl', **{with_model(str(model))}).ok") & {"mlx", "transformers"}


def test_the_cache_follows_data_settings_and_tokenizer():
    model, path = build_model(Path("model")), write_jsonl(Path("t.jsonl"), [chat("aaaaaaaa", words(20))])
    settings = with_model(model, mask_prompt=True)
    assert check(path, **settings).ok
    assert not check(path, **settings, max_seq_length=8).ok
    times = path.stat()
    write_jsonl(path, [chat("<|open|>", words(20))])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert check(path, **settings).errors == {"special-token-in-content": 1}
    build_model(model, "opens-thinking")
    assert "answer-masked" in check(path, **settings).errors


def test_the_cache_survives_damage_is_bounded_and_can_be_turned_off(data, model):
    cache, settings = Path(os.environ["MLX_DATAPREP_CACHE"], "results"), with_model(model, workers=1)
    expected = check(data, **settings, cache=False)
    assert not cache.exists()
    assert check(data, **settings) == expected
    for number, path in enumerate(cache.iterdir()):
        content = path.read_bytes()
        path.write_bytes(content[:9] if number % 2 else content[:-1] + bytes([content[-1] ^ 1]))
    assert check(data, **settings) == expected
    assert check(data, **settings, cache_size="50KB") == expected
    assert sum(path.stat().st_size for path in cache.iterdir()) < 60_000


def test_a_worker_that_dies_is_an_error_not_a_hang():
    with pytest.raises(DataprepError, match="worker process died"), Pool(2) as pool:
        list(pool.map(signal.raise_signal, [signal.SIGCHLD, signal.SIGKILL, signal.SIGCHLD]))


def test_workers_run_this_copy_of_the_package_whatever_else_is_installed(tmp_path, monkeypatch):
    (tmp_path / "other/mlx_dataprep").mkdir(parents=True)
    (tmp_path / "other/mlx_dataprep/__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "other"))
    with Pool(2) as pool:
        assert list(pool.map(inspect.getfile, [Pool])) == [inspect.getfile(Pool)]
