"""The rules' own text, for `explain` and for the manual."""

from collections.abc import Iterator
from itertools import groupby

from mlx_dataprep.rules.catalog import Rule, rules


def _severity(rule: Rule) -> str:
    return "warning" if rule.warning else "error"


def _waivers(rule: Rule) -> list[str]:
    return ["--allow"] * (not rule.fatal and not rule.warning) + ["--drop"] * rule.rows


def rule_lines(rule: Rule) -> Iterator[str]:
    yield f"{rule.name} ({_severity(rule)}, {rule.stage} stage)"
    yield ""
    yield f"Finds:  {rule.finds}"
    yield f"Harm:   {rule.harm}"
    yield f"Fix:    {rule.hint}"
    if waivers := _waivers(rule):
        yield f"Waive:  {', '.join(f'{flag} {rule.name}' for flag in waivers)}"


def rule_list() -> Iterator[str]:
    width = max(map(len, rules()))
    for stage, own in groupby(rules().values(), lambda rule: rule.stage):
        yield stage
        yield from (f"  {_severity(rule)[0].upper()} {rule.name:<{width}}  {rule.finds}" for rule in own)
    yield "\nE blocks, W warns. 'mlx-dataprep explain RULE' says more."


def rule_manual() -> str:
    """The tables of docs/rules.md."""
    lines = []
    for stage, own in groupby(rules().values(), lambda rule: rule.stage):
        lines += ["", f"## {stage}", "", "| Rule | Finds | Harm | Fix |", "|---|---|---|---|"]
        for rule in own:
            kind = ", ".join([_severity(rule), *(f"`{flag}`" for flag in _waivers(rule))])
            lines.append(f"| `{rule.name}`<br>{kind} | {rule.finds} | {rule.harm} | {rule.hint} |")
    return "\n".join(lines) + "\n"
