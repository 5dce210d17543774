import gzip
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest
import zstandard
from support import COMMAND, chat, cli, read_jsonl, write_jsonl

GOOD = {"instruction": "q", "input": "", "output": "a", "id": 1}
OUT = Path("out.jsonl")


def files():
    return sorted(os.listdir())


def test_says_what_it_chose_and_left_out_and_keeps_duplicates():
    write_jsonl(Path("-我的 data.jsonl"), [GOOD, GOOD])
    Path("b.csv").write_text("Question;Answer\n你好;007\n", encoding="utf-8")
    result = cli("convert", "--out", OUT, "--", "-我的 data.jsonl", "b.csv", env={"LC_ALL": "C"})
    assert result.returncode == 0
    assert "2 rows read as alpaca (detected)\n  fields left out: id\nb.csv: 1 row read as qa" in result.stdout
    assert read_jsonl(OUT) == [chat("q", "a"), chat("q", "a"), chat("你好", "007")]


def test_bad_rows_are_all_named_and_can_be_dropped():
    write_jsonl(Path("a.jsonl"), [GOOD, b"{oops", {"instruction": "private"}, GOOD])
    OUT.write_text("earlier")
    failed = cli("convert", "a.jsonl", "--out", OUT, "--drop", "invalid-json")
    assert failed.returncode == 1
    assert "error invalid-record\n  a.jsonl:3: The row has no value for 'output'." in failed.stdout
    assert "private" not in failed.stdout
    assert (OUT.read_text(), files()) == ("earlier", ["a.jsonl", "out.jsonl"])

    assert cli("convert", "a.jsonl", "--out", OUT, "--drop", "invalid-json,invalid-record").returncode == 0
    assert len(read_jsonl(OUT)) == 2
    rejected = read_jsonl(Path("out.rejected.jsonl"))
    assert [(row["line"], row.get("raw"), row.get("row")) for row in rejected] == [
        (2, "{oops", None),
        (3, None, {"instruction": "private"}),
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["a.jsonl", "--out", "a.jsonl"], 2, "would replace the input"),
        (["a.jsonl", "--out", "link.jsonl"], 2, "would replace the input"),
        ([".", "--out", "./pairs.jsonl"], 2, "would replace the input"),
        (["a.jsonl", "pairs.jsonl", "--out", OUT], 2, "Convert them separately"),
        (["a.jsonl", "--out", "out.parquet"], 2, "out.jsonl"),
        (["a.jsonl", "--out", OUT, "--drop", "invalid-jsno"], 2, "Did you mean 'invalid-json'"),
        (["a.jsonl", "--out", OUT, "--type", "sharegpt"], 1, "looks like alpaca"),
        (["a.jsonl", "--out", OUT, "--keep", "idd"], 2, "Did you mean 'id'"),
        (["empty.json", "--out", OUT], 1, "empty-dataset"),
    ],
)
def test_a_refusal_changes_nothing(arguments, status, said):
    write_jsonl(Path("a.jsonl"), [GOOD])
    write_jsonl(Path("pairs.jsonl"), [{"prompt": "q", "chosen": "a", "rejected": "b"}])
    Path("link.jsonl").symlink_to("a.jsonl")
    Path("empty.json").write_text("[]")
    before = {name: Path(name).read_bytes() for name in files()}
    result = cli("convert", *arguments)
    assert result.returncode == status
    assert said in result.stdout + result.stderr
    assert {name: Path(name).read_bytes() for name in files()} == before


def test_rows_can_go_to_a_pipe():
    result = cli("convert", "/dev/stdin", "--out", "/dev/stdout", input=json.dumps(GOOD))
    assert json.loads(result.stdout) == chat("q", "a")


@pytest.mark.parametrize("name", ["-", "/dev/stdout", "/dev/fd/1"])
def test_redirected_output_is_appended(name):
    write_jsonl(Path("a.jsonl"), [GOOD])
    with write_jsonl(OUT, [chat("old", "row")]).open("ab") as stream:
        subprocess.run([*COMMAND, "convert", "a.jsonl", "--out", name], stdout=stream, check=True)
    assert read_jsonl(OUT) == [chat("old", "row"), chat("q", "a")]


def test_a_failure_groups_its_findings_and_appends_nothing():
    write_jsonl(Path("a.jsonl"), [GOOD] * 50 + [{"instruction": "q"}] * 40)
    with write_jsonl(OUT, [chat("old", "row")]).open("ab") as stream:
        done = subprocess.run([*COMMAND, "convert", "a.jsonl", "-o", "-"], stdout=stream, stderr=subprocess.PIPE)
    assert (done.returncode, read_jsonl(OUT)) == (1, [chat("old", "row")])
    assert b"error invalid-record: 40 findings\n  a.jsonl:51, 52" in done.stderr
    assert len(done.stderr.splitlines()) < 12


def test_a_killed_run_leaves_no_output_and_a_rerun_clears_up():
    os.mkfifo("pipe")
    draft = Path(".out.jsonl.partial")
    with subprocess.Popen([*COMMAND, "convert", "pipe", "--out", OUT]) as process, open("pipe", "w") as pipe:
        pipe.write((json.dumps(GOOD | {"output": "a" * 200}) + "\n") * 6000)
        pipe.flush()
        while process.poll() is None and not draft.stat().st_size:
            time.sleep(0.01)
        write_jsonl(Path("a.jsonl"), [GOOD])
        assert "Another run" in cli("convert", "a.jsonl", "--out", OUT).stderr
        process.kill()
    assert draft.exists()
    assert not OUT.exists()
    assert cli("convert", "a.jsonl", "--out", OUT).returncode == 0
    assert files() == ["a.jsonl", "out.jsonl", "pipe"]


def test_a_full_disk_leaves_nothing():
    write_jsonl(Path("a.jsonl"), [GOOD] * 200)
    result = cli(
        "convert", "a.jsonl", "--out", OUT, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))
    )
    assert (result.returncode, files()) == (2, ["a.jsonl"])
    assert "out.jsonl: File too large" in result.stderr


def long_line(path, start):
    with path.open("wb") as stream:
        stream.write(start)
        stream.truncate(1_500_000_000)  # sparse, so it takes no disk


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce a limit on address space")
@pytest.mark.parametrize(
    ("name", "write", "said"),
    [
        ("a.jsonl", lambda path: long_line(path, b'{"text": "'), "line-too-long"),
        ("a.json", lambda path: long_line(path, b'[{"text": "'), "line-too-long"),
        ("a.json", lambda path: path.write_bytes(b"[" * 10**7), "nesting-too-deep"),
        ("a.jsonl.gz", lambda path: path.write_bytes(gzip.compress(b"{}\n" * 10**6) * 2000), "expands"),
        ("a.jsonl.zst", lambda path: path.write_bytes(zstandard.compress(b"\n" * 10**7) * 2000), "expands"),
    ],
)
@pytest.mark.slow
def test_boundless_input_is_refused_within_a_gibibyte(name, write, said):
    write(Path(name))
    result = cli(
        "convert", name, "--out", OUT, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
    )
    assert result.returncode in (1, 2)
    assert said in result.stdout + result.stderr
    assert files() == [name]
