"""The rules by name, and what `--strict`, `--allow` and `--drop` make of them."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mlx_dataprep.errors import UsageError, did_you_mean
from mlx_dataprep.findings import Fault, Finding, Severity
from mlx_dataprep.settings.options import Options

LEFT_OUT = "The row is left out of the frozen copy and listed in its rejected.jsonl."
_STRICT_ERRORS = {"byte-order-mark", "blank-line", "foreign-encoding", "unknown-field"}
# The frozen copy never has these, so asking to drop them asks for nothing more.
_ALWAYS_LEFT_OUT = {"byte-order-mark", "blank-line"}


@dataclass(frozen=True)
class Rule:
    name: str
    stage: str
    finds: str
    harm: str
    hint: str
    warning: bool = False
    fatal: bool = False
    rows: bool = True


@cache
def rules() -> dict[str, Rule]:
    stages = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {name: Rule(name, stage, **text) for stage, named in stages.items() for name, text in named.items()}


def rule_named(name: str) -> Rule:
    if name not in rules():
        raise UsageError(f"There is no rule {name!r}.{did_you_mean(name, rules())} 'mlx-dataprep explain' lists them.")
    return rules()[name]


@dataclass(frozen=True)
class Waivers:
    strict: bool = False
    allow: frozenset[str] = frozenset()
    drop: frozenset[str] = frozenset()

    @classmethod
    def of(cls, options: Options) -> "Waivers":
        for rule in map(rule_named, options.allow):
            if rule.fatal:
                way = f"Use --drop {rule.name} to leave its rows out." if rule.rows else rule.hint
                raise UsageError(f"{rule.name} cannot be allowed, since no run survives it. {way}")
        for rule in map(rule_named, options.drop):
            if not rule.rows and rule.name not in _ALWAYS_LEFT_OUT:
                raise UsageError(f"{rule.name} is not about single rows, so there is nothing to drop. {rule.hint}")
        cleared = _ALWAYS_LEFT_OUT.intersection(options.drop)
        overflow = {"too-long"} if options.overflow != "error" else set()
        return cls(
            options.strict, frozenset({*options.allow, *cleared}), frozenset({*options.drop, *overflow} - cleared)
        )

    def severity(self, fault: Fault) -> Severity:
        if fault.rule in self.allow or fault.soft:
            return "warning"
        is_error = not rules()[fault.rule].warning or (self.strict and fault.rule in _STRICT_ERRORS)
        return "error" if is_error else "warning"

    def finding(self, fault: Fault, *, left_out: bool = False) -> Finding:
        """A fault of a row that is left out of the copy cannot harm the run."""
        hint = LEFT_OUT if left_out else fault.hint or rules()[fault.rule].hint
        severity = "warning" if left_out else self.severity(fault)
        return Finding(fault.rule, severity, fault.file, fault.line, fault.message, hint)
