"""Faults of the machine: kills, full disks, closed streams, concurrent runs, odd paths and huge input."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from support import COMMAND, chat, chats, cli, write_jsonl

from mlx_dataprep import DataprepError, freeze, verify
from mlx_dataprep.storage.atomic import locked

# Kills the command just before its nth change to the working folder.
KILLER = """
import os, sys
from mlx_dataprep.cli.app import main
left = int(sys.argv.pop(1))
def hook(event, arguments):
    global left
    if event in ("open", "os.rename", "os.chmod", "os.remove"):
        if "out" in str(arguments[0]).partition(os.getcwd())[2] and (left := left - 1) == 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
main()
"""


@pytest.fixture
def source():
    return write_jsonl(Path("t.jsonl"), chats(20))


def limited(kind, size):
    return lambda: resource.setrlimit(kind, (size, size))


@pytest.mark.parametrize("command", ["freeze", pytest.param("split", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_kill_at_any_point_leaves_a_whole_result_or_none(source, command, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    arguments, outcomes = [command, str(source), "--out", "out"], set()
    for step in range(1, 99):
        killer = [sys.executable, "-c", KILLER, str(step), *arguments]
        if subprocess.run(killer, capture_output=True, env=os.environ | {"TMPDIR": str(scratch)}).returncode == 0:
            break
        outcomes.add(Path("out").exists() and verify("out").ok)
        assert not Path("out").exists() or verify("out").ok
    assert outcomes == {False, True}
    assert {path.name for path in Path().iterdir()} == {"out", "t.jsonl"}
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("command", ["freeze", "split"])
def test_a_full_disk_leaves_nothing(source, command):
    # Under the limit, Python would leave truncated bytecode files behind.
    no_bytecode = {"PYTHONDONTWRITEBYTECODE": "1"}
    done = cli(command, source, "--out", "out", env=no_bytecode, preexec_fn=limited(resource.RLIMIT_FSIZE, 500))
    assert (done.returncode, done.stderr.startswith("error: Cannot write")) == (2, True)
    assert [path.name for path in Path().iterdir()] == ["t.jsonl"]


def test_a_folder_that_cannot_be_written(source):
    Path("closed").mkdir(mode=0o555)
    # Permissions do not hold root back, but a file in a folder's place does.
    done = cli("freeze", source, "--out", "t.jsonl/out" if os.geteuid() == 0 else "closed/out")
    assert (done.returncode, "Choose a place that you can write to" in done.stderr) == (2, True)


def test_two_runs_aimed_at_one_output(source):
    with locked(Path("out").absolute()):
        done = cli("freeze", source, "--out", "out")
    assert (done.returncode, "Another run is writing" in done.stderr) == (2, True)
    assert cli("freeze", source, "--out", "out").returncode == 0


def test_an_output_that_is_an_input(source, model):
    before = source.read_bytes()
    Path("link.md").symlink_to(source)
    for flags in (["--report", "link.md"], ["--rows", source, "--model", model]):
        done = cli("check", source, *flags)
        assert (done.returncode, "would replace the input" in done.stderr) == (2, True)
    assert source.read_bytes() == before


def test_a_closed_pipe(source):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "check", source, "--json"], stdout=writer, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_rows_can_come_from_a_pipe(source):
    assert cli("freeze", "/dev/stdin", "--out", "out", input=source.read_text()).returncode == 0
    assert Path("out/train.jsonl").read_bytes() == source.read_bytes()


@pytest.mark.slow
def test_odd_paths_in_the_c_locale(model):
    write_jsonl(Path("-数据 a/train.jsonl"), [*chats(3), chat("你好", "🙂")])
    locale = {"LC_ALL": "C", "LANG": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    flags = ["--model", model, "--num-layers", 2, "--iters", 1, "--out=-冻 b", "--adapter-path=-适 c"]
    done = cli("train", *flags, "--", "-数据 a", env=locale)
    assert done.returncode == 0, done.stderr
    assert "-冻 b" in done.stdout
    assert Path("-适 c/adapters.safetensors").exists()
    assert "🙂" in cli("show", "--line", 4, "--", "-冻 b", env=locale).stdout


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not enforce a limit on address space")
@pytest.mark.slow
def test_a_huge_line_is_refused_within_a_gibibyte():
    with open("t.jsonl", "wb") as stream:
        stream.write(b'{"text": "')
        stream.truncate(1_100_000_000)
    done = cli("check", "t.jsonl", preexec_fn=limited(resource.RLIMIT_AS, 2**30))
    assert (done.returncode, "t.jsonl:1: The line is over 16 MiB" in done.stdout) == (1, True), done.stderr


@pytest.mark.parametrize("closed", [(1,), (0, 2)])
def test_closed_streams_change_no_status(source, closed):
    def status(*arguments):
        done = cli(*arguments, preexec_fn=lambda: list(map(os.close, closed)))
        assert "Traceback" not in done.stderr
        return done.returncode

    assert (status("freeze", source, "--out", "out"), status("check", "nothing.jsonl")) == (0, 2)
    assert verify("out").ok


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_stdout(source):
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "check", source], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.startswith("error: Cannot write the output")) == (2, True)


@pytest.mark.parametrize("path", ["loop", "loop/inside", "~no-such-user/x"])
@pytest.mark.parametrize("name", ["data", "out", "model", "config", "splits_from"])
def test_a_path_that_leads_nowhere(source, name, path):
    Path("loop").symlink_to("loop")
    with pytest.raises(DataprepError, match=path):
        freeze(**{"data": source, name: path})
    assert {each.name for each in Path().iterdir()} == {"loop", "t.jsonl"}


@pytest.mark.parametrize("command", [["init"], ["split", "t.jsonl", "--out"], ["check", "t.jsonl", "--report"]])
def test_an_output_never_makes_a_folder_named_like_a_home(source, command, tmp_path):
    assert cli(*command, "~no-such-user/x.md").returncode == 2
    assert cli(*command, "~/x.md", env={"HOME": str(tmp_path / "home")}).returncode == 0
    assert {each.name for each in Path().iterdir()} == {"home", "t.jsonl"}


INTERRUPTER = """
import signal, sys
module, wrapped = sys.argv.pop(1), sys.argv.pop(1) == "True"
def hook(event, arguments):
    if event == "import" and arguments[0] == module:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("an extension failed to load") if wrapped else KeyboardInterrupt
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(hook)
from mlx_dataprep.cli.app import main
main()
"""


@pytest.mark.parametrize(("module", "wrapped"), [("typer", False), ("numpy", False), ("numpy", True)])
def test_ctrl_c_during_an_import(source, module, wrapped):
    done = subprocess.run(
        [sys.executable, "-c", INTERRUPTER, module, str(wrapped), "check", source], capture_output=True
    )
    assert (done.returncode, done.stderr.strip()) == (130, b"")


def test_rows_are_appended_to_a_redirected_stdout(source, model):
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        flags = ["--model", model, "--num-layers", "2", "--rows", "/dev/stdout"]
        assert subprocess.run([*COMMAND, "check", source, *flags], stdout=log).returncode == 0
    first, *rows = Path("log").read_text().splitlines()
    assert (first, rows[19][:8]) == ("earlier", '{"split"')
    assert any(line.startswith("PASSED") for line in rows[20:])
