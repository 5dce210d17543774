"""Which rules a command applies, and what the user's flags make of their findings."""

import re
from dataclasses import dataclass, replace

from mlx_dataprep.errors import UsageError
from mlx_dataprep.findings import Fault, Finding, LeftOutFinding, Severity, quoted
from mlx_dataprep.judging.redaction import text_redactor
from mlx_dataprep.rules.registry import Reads, Rule, rule_named, rules
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.options import Options

ALL = "all"
LEFT_OUT = "The row is left out of the frozen copy and listed in its rejected.jsonl."
_ABOUT_THE_TRAINER = {"split-too-small", "untrainable-format", "prompt-heavy"}
_STRICT_ERRORS = {"foreign-container", "byte-order-mark", "blank-line", "foreign-encoding", "unknown-field"}
# The frozen copy never has these, so asking to drop them asks for nothing more.
ALWAYS_LEFT_OUT = {"byte-order-mark", "blank-line"}


# The rules that can keep a row from being converted. All other judging is left to `check`.
READING_RULES = (
    *("invalid-json", "duplicate-key", "nonstandard-constant", "invalid-encoding", "lone-surrogate"),
    *("line-too-long", "nesting-too-deep", "invalid-record", "unknown-role", "role-order", "no-final-answer"),
    *("invalid-tool-call", "unsupported-media"),
)


@dataclass(frozen=True)
class RuleSet:
    """The rules that one command applies."""

    names: frozenset[str]
    warn_only: frozenset[str] = frozenset()  # errors that do not block this command
    dropped: frozenset[str] = frozenset()  # rules whose rows this command leaves out without --drop

    @classmethod
    def every(cls) -> "RuleSet":
        return cls(frozenset(rules()))

    @classmethod
    def about_data(cls) -> "RuleSet":
        """Every rule but those about a training run: its settings, batches and machine."""
        return cls(
            frozenset(name for name, rule in rules().items() if rule.reads is not Reads.SETTINGS) - _ABOUT_THE_TRAINER
        )

    def with_warnings_for(self, *names: str) -> "RuleSet":
        """The same set, in which these rules' errors are warnings."""
        return replace(self, warn_only=self.warn_only.union(names))

    def dropping(self, *names: str) -> "RuleSet":
        """The same set, in which these rules' rows are left out."""
        return replace(self, dropped=self.dropped.union(names))


@dataclass(frozen=True)
class RulePolicy:
    """--strict, --allow, --deny, --drop and --fix, as rule names."""

    strict: bool = False
    allow: frozenset[str] = frozenset()
    drop: frozenset[str] = frozenset()
    deny: frozenset[str] = frozenset()
    fix: tuple[str, ...] = ()  # those that rewrite rows, in the registry's order
    may_leave_out: bool = False  # whether any setting can take a faulty row out

    @classmethod
    def of(cls, options: Options, rule_set: RuleSet | None = None) -> "RulePolicy":
        """Raises UsageError for a flag that cannot apply to the rule that it names."""
        _refuse_impossible(options)
        own = rule_set or RuleSet.every()
        cleared = ALWAYS_LEFT_OUT.intersection(options.drop)
        overflow = {"too-long"} if options.overflow != "error" else set()
        allow, drop = {*options.allow, *cleared, *own.warn_only}, {*options.drop, *overflow, *own.dropped} - cleared
        fix = [
            name
            for name, rule in rules().items()
            if rule.fix and (name in options.fix or (ALL in options.fix and not rule.fix_only_if_named))
        ]
        deny = rules() if ALL in options.deny else options.deny
        separates = options.resplit or any(rules()[name].fix_leaves_out for name in options.fix if name != ALL)
        return cls(
            options.strict, frozenset(allow), frozenset(drop), frozenset(deny), tuple(fix), bool(drop) or separates
        )

    @classmethod
    def for_check(cls, settings: Settings, rule_set: RuleSet) -> "RulePolicy":
        """As `of`, for settings that are complete. A --deny flag wins over a recipe's or a frozen copy's `allow`."""
        options = settings.options
        for name in ("drop", "deny"):
            if "near-duplicate" in settings.value(name) and not options.near_duplicates:
                raise UsageError(
                    f"--{name} near-duplicate needs a threshold. Add --near-duplicates 0.8 to check, freeze or train."
                )
        policy = cls.of(options, rule_set)
        if (both := set(options.allow).intersection(options.deny)) and "deny" in settings.flags:
            if "allow" in settings.flags:
                raise UsageError(f"--allow and --deny both name {min(both)}. Keep one.")
            return replace(policy, allow=policy.allow - both)
        return policy

    def leaves_out(self, fault: Fault) -> bool:
        return fault.leaves_out or fault.rule in self.drop

    def severity(self, fault: Fault) -> Severity:
        if fault.rule in self.allow:
            return "warning"
        is_error = not rules()[fault.rule].warning or (self.strict and fault.rule in _STRICT_ERRORS)
        return "error" if fault.rule in self.deny or (is_error and not fault.soft) else "warning"

    def finding(self, fault: Fault, *, left_out: bool = False) -> Finding:
        """A fault of a row that is left out of the copy cannot harm the run, so it is a warning."""
        fault = self.redacted(fault)
        hint = LEFT_OUT if left_out else fault.hint or self._hint(rules()[fault.rule])
        severity = "warning" if left_out else self.severity(fault)
        kind = LeftOutFinding if left_out else Finding
        return kind(fault.rule, severity, fault.file, fault.line, fault.message, hint)

    def redact(self, text: str) -> str:
        """The text without what --fix secret and --fix personal-data remove."""
        return redact(text) if (redact := text_redactor(self.fix)) else text

    def redacted(self, fault: Fault) -> Fault:
        """A fault can name a key, a column or a speaker, and that can be an email address."""
        return fault._replace(message=self.redact(fault.message), hint=self.redact(fault.hint)) if self.fix else fault

    def _hint(self, rule: Rule) -> str:
        if rule.name in self.fix:
            return f"--fix {rule.name} cannot cure this row. {edit_or_drop(rule.name)}"
        return rule.hint


def edit_or_drop(rule: str) -> str:
    return f"Edit the row, or use --drop {rule}."


def _refuse_impossible(options: Options) -> None:
    for rule in map(rule_named, options.allow):
        if rule.fatal:
            way = f"Use --drop {rule.name} to leave its rows out." if rule.rows else rule.hint
            raise UsageError(f"{rule.name} cannot be allowed, since no run survives it. {way}")
    for rule in map(rule_named, options.drop):
        if not rule.rows and rule.name not in ALWAYS_LEFT_OUT:
            raise UsageError(f"{rule.name} is not about single rows, so there is nothing to drop. {rule.hint}")
    for rule in (rule_named(name) for name in options.fix if name != ALL):
        if not rule.has_fix:
            fixable = ", ".join(name for name, each in rules().items() if each.has_fix)
            raise UsageError(f"{rule.name} has no fix. {rule.hint} --fix takes {fixable} and all.")
    for name in set(options.deny) - {ALL}:
        rule_named(name)
    for pattern in options.remove:
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise UsageError(
                f"--remove {quoted(pattern)} is not a valid regex: {error}. Escape literal characters."
            ) from None
