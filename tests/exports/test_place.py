"""An export is whole or absent, and `verify` tells when it is not what it was."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import write_jsonl

import mlx_dataprep
from mlx_dataprep.errors import OutputError, SourceError, UsageError
from mlx_dataprep.exports.place import Destination
from mlx_dataprep.frozen.manifest import describe, seal

OUTPUTS = {"folder": ("--format", "bin", "--out", "out/p"), "prefix": ("--output-prefix", "out/p")}
# Dies, with no chance to tidy up, just before its nth rename.
_KILLED = """
import os, signal, sys
from mlx_dataprep.cli.app import main
left = [int(sys.argv.pop(1))]
def hook(event, arguments):
    if event == "os.rename" and ".partial" in str(arguments[0]):
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
main()
"""


@pytest.fixture
def source(model):
    write_jsonl(Path("a.jsonl"), [{"text": "amber birch"}, {"text": "cedar"}])
    return "a.jsonl", "--model", model


def rules(path):
    return [(problem.rule, Path(problem.file).name) for problem in mlx_dataprep.verify(path).problems]


def reseal(folder, prefix, **changes):
    manifest = json.loads(Path(folder, f"{prefix}manifest.json").read_text())
    manifest["files"] = {name: describe(Path(folder, name)) for name in manifest["files"]}
    body = {key: value for key, value in manifest.items() if key not in ("id", "versions")}
    seal(Path(folder), "export", body | changes, prefix)


@pytest.mark.parametrize(("output", "rename"), [("folder", 1), ("prefix", 1), ("prefix", 2)])
def test_a_killed_run_leaves_nothing_to_train_on_and_a_rerun_clears_up(export, source, output, rename):
    if output == "prefix":
        export(*source, *OUTPUTS[output], "--append-eod")
    command = [sys.executable, "-c", _KILLED, str(rename), "export", *source, *OUTPUTS[output]]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert {name for name in os.listdir("out") if not name.startswith(".")} <= {"p_text_document.bin"}
    export(*source, *OUTPUTS[output])
    assert not [name for name in os.listdir("out") if name.startswith(".")]
    assert mlx_dataprep.verify("out/p").ok


@pytest.mark.parametrize(
    ("output", "place"), [("folder", Destination(Path("out/p"))), ("prefix", Destination.under("out/p"))]
)
def test_a_second_run_on_one_output_is_refused(export, source, output, place):
    with place.draft([], []), pytest.raises(OutputError, match="Another run"):
        export(*source, *OUTPUTS[output])


def test_an_input_is_never_replaced(export, model):
    data = write_jsonl(Path("out/p_rejected.jsonl"), [{"text": "amber"}, {"text": ""}])
    before = data.read_bytes()
    for output in (("--output-prefix", "out/p"), ("--format", "bin", "--out", "out")):
        with pytest.raises(OutputError, match="would replace the input"):
            export(data, "--model", model, *output)
    assert (os.listdir("out"), data.read_bytes()) == ([data.name], before)


def test_a_folder_takes_the_same_export_again_but_no_other(export, source):
    assert export(*source, *OUTPUTS["folder"]) == export(*source, *OUTPUTS["folder"])
    write_jsonl(Path("a.jsonl"), [{"text": "delta"}])
    with pytest.raises(OutputError, match="something different"):
        export(*source, *OUTPUTS["folder"])


def test_a_failed_run_leaves_the_earlier_export(export, source):
    earlier = export(*source, *OUTPUTS["prefix"])["export"]["id"]
    write_jsonl(Path("a.jsonl"), [{"text": "delta"}, b"{"])
    export(*source, *OUTPUTS["prefix"], status=1)
    result = mlx_dataprep.verify("out/p")
    assert (result.ok, result.id) == (True, earlier)


def test_verify_and_show_find_prefixes(export, run, source):
    for name in ("p", "p_2"):
        export(*source, "--output-prefix", f"out/{name}")
    Path("out/p_2_text_document.bin").write_bytes(b"")
    changed = [("changed-file", "p_2_text_document.bin")]
    assert [rules(f"out/{name}") for name in ("p", "p_text_document", "p_2", "")] == [[], [], changed, changed]
    os.remove("out/p_manifest.json")
    assert rules("out/p") == [("invalid-manifest", "p_manifest.json")]
    with pytest.raises(SourceError, match="several exports"):
        run("show", "out")
    with pytest.raises(SourceError, match="does not end where"):
        run("show", "out/p_2")
    with pytest.raises(UsageError, match="has 2 documents"):
        run("show", "out/p_2", "--line", 3)


@pytest.mark.parametrize("offset", [0, 9, 17, 18, 26, 34, 38, 42, 50, 58, 66, 74])
def test_an_index_that_disagrees_with_itself_fails_under_a_fresh_hash(export, source, offset):
    export(*source, *OUTPUTS["prefix"])
    index = bytearray(Path("out/p_text_document.idx").read_bytes())
    index[offset] += 3
    Path("out/p_text_document.idx").write_bytes(index)
    reseal("out", "p_")
    assert rules("out/p") == [("invalid-index", "p_text_document.idx")]


def test_bins_are_held_to_their_bounds_and_manifest(export, source):
    export(*source, *OUTPUTS["folder"])
    Path("out/p/train.bounds").write_bytes(bytes(24))
    reseal("out/p", "")
    assert rules("out/p") == [("invalid-index", "train.bounds")]
    reseal("out/p", "", splits={"train": {"files": {"ids": "../../a.jsonl", "bounds": "train.bounds"}}})
    assert rules("out/p") == [("invalid-manifest", "manifest.json")]


def test_show_takes_data_beside_an_export_for_data(export, run, model):
    for name in ("train.jsonl", "p_raw.jsonl"):
        write_jsonl(Path("data", name), [{"text": "amber"}])
    export("data", "--model", model, "--output-prefix", "data/p")
    assert run("show", "data", "--model", model).startswith("data/train.jsonl:1")
    assert run("show", "data/p_raw.jsonl", "--model", model).startswith("data/p_raw.jsonl:1")
