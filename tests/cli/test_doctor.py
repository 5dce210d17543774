import json
import re
from importlib import metadata

import psutil
import pytest
from support import cli

TOKEN = "hf_notARealTokenAtAll"


def test_doctor_reports_this_machine_and_never_the_token():
    text, report = (cli("doctor", *flags, env={"HF_TOKEN": TOKEN}) for flags in ([], ["--json"]))
    assert text.returncode == report.returncode == 0
    assert TOKEN not in text.stdout + text.stderr + report.stdout + report.stderr
    values = {check["name"]: check["value"] for check in json.loads(report.stdout)["checks"]}
    assert values["memory"] == psutil.virtual_memory().total
    assert values["mlx-lm"] == metadata.version("mlx-lm")
    assert (values["hub-login"], values["rosetta"]) == (True, False)
    assert all(name in text.stdout for name in values)


@pytest.mark.slow
def test_the_self_test_trains_resumes_and_measures(tmp_path):
    done = cli("doctor", "--self-test", env={"PYTHONPATH": ""})  # an imitated Mac would train the GPU's model on a CPU
    assert done.returncode == 0, done.stdout + done.stderr
    rows = {words[1]: words[0] for words in map(str.split, done.stdout.splitlines()) if len(words) > 1}
    assert all(rows[stage] == "ok" for stage in ("check", "trial", "train", "resume", "token-batches", "lean-loss"))
    assert rows["shared-start"] == rows["gated-delta"] == "ok"
    assert {rows["plan"], rows["lean-plan"]} <= {"ok", "warning"}
    assert len(re.findall(r"(?:[\d.,]+ [KMG]iB +){3}", done.stdout)) == 2  # estimated, trial and measured
    assert list(tmp_path.iterdir()) == []


def test_doctor_fails_when_mlx_does_not_start(tmp_path):
    (tmp_path / "mlx.py").write_text("raise ImportError('wrong architecture')")
    done = cli("doctor", env={"PYTHONPATH": str(tmp_path), "HF_TOKEN": TOKEN})
    assert done.returncode == 1
    assert "wrong architecture" in done.stdout
    assert "Traceback" not in done.stderr
