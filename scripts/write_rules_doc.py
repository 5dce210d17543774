"""Writes docs/reference/rules.md from the rule catalogue. A test fails when the page is out of date."""

from pathlib import Path

from mlx_dataprep.reports.rules import rule_manual

if __name__ == "__main__":
    Path(__file__).parent.parent.joinpath("docs/reference/rules.md").write_text(rule_manual(), "utf-8")
