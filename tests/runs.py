"""What the tests of training share: real runs, and ways to look at them."""

import json
import os
import subprocess
import sysconfig
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from safetensors.numpy import load_file

from mlx_dataprep.commands.train import TrainListener, train_on
from mlx_dataprep.progress import Progress
from mlx_dataprep.reports.run import run_text
from mlx_dataprep.runs.folder import RunFolder
from mlx_dataprep.runs.record import Record
from mlx_dataprep.runs.status import run_status
from mlx_dataprep.settings.merge import load_settings

SCRIPTS = Path(sysconfig.get_path("scripts"))
ENDLESS = ["--iters", "100000", "--save-every", "50", "--steps-per-report", "5"]


def train_command(model, *arguments):
    """The trial is off unless it is asked for, as it is by default only on a CPU."""
    words = (SCRIPTS / "mlx-dataprep", "train", "--model", model, "--num-layers", 2, "--no-trial", *arguments)
    return list(map(str, words))


def run(command, cwd=None, env=None):
    env = os.environ | (env or {})
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=600)


def train(model, *arguments, expect=0, cwd=None, env=None):
    """All runs share a cache, which spares most of their checks the import of transformers."""
    cache = {"MLX_DATAPREP_CACHE": str(Path(model).parent / "cache-of-runs")}
    done = run(train_command(model, *arguments), cwd, cache | (env or {}))
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


class Notes(Progress):
    def __init__(self):
        self.text = ""

    def note(self, message):
        self.text += message + "\n"


def attempted(model, notes=None, data="data", config=None, dry_run=False, **settings):
    """`train` with its supervisor in this process, which saves a start of Python. `notes` gets all of its output."""
    notes = notes or Notes()
    given = load_settings({"model": model, "num_layers": 2, "trial": False} | settings, config)
    listener = TrainListener(notes, lambda output: notes.note(output.decode(errors="replace")))
    return train_on([data] if data else [], given, listener, dry_run=dry_run)


def launched(model, notes=None, **settings):
    """The record of a run that must finish."""
    result = attempted(model, notes := notes or Notes(), **settings)
    assert result.record and result.record.outcome == "finished", (result, result.report.findings, notes.text)
    return result.record


def summary(path="adapters", record=None):
    folder = RunFolder(Path(path))
    return run_text(run_status(folder, record or folder.current_record()))


def metric(folder, name):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [(line["iteration"], line[name]) for line in lines if name in line]


@contextmanager
def started(command):
    """A process, with its output in out.txt and err.txt, which does not outlive the test."""
    with open("out.txt", "wb") as out, open("err.txt", "wb") as err:
        process = subprocess.Popen(command, stdout=out, stderr=err)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def descendants(pid):
    return psutil.Process(pid).children(recursive=True)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def read_record(folder, name="run.json"):
    return json.loads(Path(folder, name).read_text())


def same_weights(first, second):
    one, other = load_file(first), load_file(second)
    return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in one)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def make_record(**fields):
    settings = {
        "model": "/snapshots/c0ffee",
        "iters": 100,
        "fine_tune_type": "lora",
        "num_layers": 2,
        "lora_parameters": {"rank": 8, "scale": 20.0, "dropout": 0.0},
        "trust_remote_code": False,
        "dataprep": {"revision": None},
    } | fields.pop("settings", {})
    defaults = {
        "frozen_id": "abc",
        "manifest_sha256": "0" * 64,
        "model": {"id": "org/name", "revision": "c0ffee"},
        "started": "2025-01-01T00:00:00+00:00",
    }
    return Record(settings=settings, **defaults | fields)
