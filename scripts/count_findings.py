"""Count the content warnings in a folder of datasets, without a model and with each model given.

    python scripts/count_findings.py FOLDER [--model MODEL ...] [--lines]

Every data file is checked by itself with --type auto. Prints a Markdown table; --lines lists each finding instead, for
reading the rows with `mlx-dataprep show`.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from mlx_dataprep import DataprepError, Report, check

RULES = (
    "secret",
    "personal-data",
    "placeholder-text",
    "conflicting-answers",
    "repeated-text",
    "null-padding",
    "schema-mismatch",
    "untrained-calls",
    "doubled-markup",
    "reasoning-markup",
    "foreign-template",
    "calls-as-text",
    "lost-characters",
    "mojibake",
    *("unused-field", "untemplated-chat", "prompt-heavy", "empty-reasoning", "undeclared-tools", "missing-tool-result"),
    *("escaped-text", "export-residue", "repeated-message", "rounded-id", "label-variant", "label-imbalance"),
)
# No content rule sees a row that has one of these.
UNREADABLE = ("invalid-json", "invalid-record", "foreign-format", "unsupported-media")
SUFFIXES = (".jsonl", ".json", ".csv", ".parquet")


def reports(file: Path, models: list[str]) -> Iterator[tuple[str, Report]]:
    """The stock mask is used, since untrained-calls is about what that leaves out."""
    yield "none", check(file, type="auto")
    for model in models:
        yield Path(model).name, check(file, type="auto", model=model, mask_prompt=True, num_layers=1, batch_size=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", action="append", default=[])
    parser.add_argument("--lines", action="store_true")
    arguments = parser.parse_args()
    print("| File | Model | Rows | Not read | Findings |\n|---|---|--:|--:|---|")
    for file in sorted(path for path in arguments.folder.rglob("*") if path.suffix in SUFFIXES):
        name = file.relative_to(arguments.folder)
        try:
            for model, report in reports(file, arguments.model):
                counts = ", ".join(f"{rule} {report.counts[rule]}" for rule in RULES if rule in report.counts)
                unread = sum(report.counts.get(rule, 0) for rule in UNREADABLE)
                print(f"| {name} | {model} | {report.rows_checked:,} | {unread:,} | {counts} |", flush=True)
                for finding in report.findings if arguments.lines else ():
                    if finding.rule in RULES:
                        print(f"    {finding.line}: {finding.rule}: {finding.message}")
        except DataprepError as error:
            print(f"| {name} | | | | not checked: {error} |")


if __name__ == "__main__":
    main()
