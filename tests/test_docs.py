"""The manual is true: its commands run, its links lead somewhere, and its generated parts are current."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import cli

import mlx_dataprep
from mlx_dataprep.reports.rules import rule_manual
from mlx_dataprep.settings.merge import load_settings

ROOT = Path(__file__).parent.parent
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:sh|python)")], ids=lambda page: page.stem)
def test_the_commands_of_a_page_run(page, model, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=":")
    monkeypatch.setenv("MODEL", str(model))
    assert cli("init").returncode == 0
    for command in (
        ["bash", "-ec", "".join(blocks(page, "sh"))],
        [sys.executable, "-c", "".join(blocks(page, "python"))],
    ):
        done = subprocess.run(command, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_readmes_output_is_real():
    command, shown = next(block for block in blocks(ROOT / "README.md", "console") if "FAILED" in block).split("\n", 1)
    assert cli(*command.split()[2:], cwd=ROOT).stdout == shown


def test_links():
    readme = (ROOT / "README.md").read_text("utf-8")
    index = (ROOT / "docs/reference/README.md").read_text("utf-8")
    for page in PAGES:
        assert str(page.relative_to(ROOT)) in readme or (
            page.parent.name == "reference" and f"({page.name})" in index
        ), page
    for page in (ROOT / "README.md", *PAGES):
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
            target = page.parent / (name or page.name)
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {name}#{anchor}"


def test_the_rules_page_is_current():
    assert (ROOT / "docs/reference/rules.md").read_text("utf-8") == rule_manual(), "run scripts/write_rules_doc.py"


def test_the_public_names_exist_and_are_documented():
    page = (ROOT / "docs" / "library.md").read_text("utf-8")
    assert all(getattr(mlx_dataprep, name) and (name in page or name == "__version__") for name in mlx_dataprep.__all__)


def test_the_quickstart_passes_the_gate(model):
    assert all(not load_settings({}, recipe).faults for recipe in (ROOT / "recipes").glob("*.yaml"))
    assert cli("check", "-c", "recipes/quickstart.yaml", "--model", model, "--strict", cwd=ROOT).returncode == 0
