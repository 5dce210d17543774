"""The rules' own text, for `explain` and for the manual."""

import json
from collections.abc import Iterator
from itertools import groupby

from mlx_dataprep.rules.registry import Level, Rule, rules

_EXAMPLE_CHARACTERS = 400
_INTRODUCTION = """\
# Rules

<!-- Written by scripts/write_rules_doc.py from the registry in mlx_dataprep/rules. -->

`mlx-dataprep explain RULE` says what harm a fault does, how to fix it, and which of
[`--fix`, `--drop`, `--allow` and `--deny`](../fixing.md) the rule takes.

An error blocks `freeze` and `train`. A warning can spoil the model, and is named in the verdict. A harmless one gets a
single line, and is a `warning` in JSON too.

- `--strict` takes only rows of `messages` with a `role` and non-blank text: an optional `system`, then `user` and
  `assistant` in turn, in UTF-8 JSONL without a byte-order mark or blank lines, 256 KiB a line. Each breach is an error.
- `adapter-exists`, `disk-space` and `out-of-memory` are faults of one machine. They block a `train` that is about to
  train, or a check against `--machine` or `--memory`, and otherwise warn."""


def _severity(rule: Rule) -> str:
    return "harmless" if rule.level is Level.HARMLESS else "warning" if rule.warning else "error"


def _flags(rule: Rule) -> list[str]:
    """The remedies that the rule takes."""
    can_allow = not rule.fatal and not rule.warning
    return ["--fix"] * rule.has_fix + ["--drop"] * rule.rows + ["--allow"] * can_allow + ["--deny"] * rule.warning


def rule_lines(rule: Rule) -> Iterator[str]:
    yield f"{rule.name} ({_severity(rule)}; {rule.reads.value.lower()})"
    yield ""
    yield f"Finds:    {rule.finds}"
    yield f"Harm:     {rule.harm}"
    yield f"Fix:      {rule.hint}"
    if flags := _flags(rule):
        yield f"Flags:    {', '.join(f'{flag} {rule.name}' for flag in flags)}"
    rows = rule.example if isinstance(rule.example, list) else [rule.example] * bool(rule.example)
    for number, row in enumerate(rows[:2]):
        text = row.decode(errors="backslashreplace") if isinstance(row, bytes) else json.dumps(row, ensure_ascii=False)
        shown = text if len(text) <= _EXAMPLE_CHARACTERS else f"{text[:_EXAMPLE_CHARACTERS]}..."
        yield f"{'' if number else 'Example:':<10}{shown}"


def rule_list() -> Iterator[str]:
    width = max(map(len, rules()))
    for stage, own in groupby(rules().values(), lambda rule: rule.reads.value):
        yield stage
        yield from (f"  {_severity(rule)[0].upper()} {rule.name:<{width}}  {rule.finds}" for rule in own)
    yield "\nE blocks, W warns of harm, H is harmless. 'mlx-dataprep explain RULE' says more."


def rule_manual() -> str:
    """The whole of docs/reference/rules.md."""
    lines = [_INTRODUCTION]
    for stage, own in groupby(rules().values(), lambda rule: rule.reads.value):
        lines += ["", f"## {stage}", "", "| Rule | Severity | Finds |", "|---|---|---|"]
        lines += (f"| `{rule.name}` | {_severity(rule)} | {rule.finds} |" for rule in own)
    return "\n".join(lines) + "\n"
