"""The one list of rules.

A rule is a function under `@rule(...)`, in any module of this package. Its name is the rule's name, its docstring says
what it finds, and it yields a `Fault` for each case. What it `Reads` decides its argument and when it runs. That is
all that the checker and its fast paths know about it, so a new rule applies everywhere.

Faults that turn up during other work, such as parsing JSON or planning a run, are listed with `declare`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mlx_dataprep.errors import UsageError, did_you_mean
from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.model.engine import TokenizerInfo
from mlx_dataprep.records import Json

if TYPE_CHECKING:
    from mlx_dataprep.rules.inputs import Row

RuleFunction = TypeVar("RuleFunction", bound=Callable[[Any], Iterable[Any]])


class Reads(Enum):
    """What a rule looks at. A fast path shares a verdict only between rows that are equal in that respect."""

    BYTES = "Bytes"  # a line or a file, as it is read
    STRUCTURE = (
        "Structure"  # a `Row`'s keys, types, roles, tools, calls and pairs; of a plain chat's text, if it is blank
    )
    TEXT = "Text"  # anything in a `Row`
    TEMPLATE = "Template and mask"  # a `Rendered` row: what the template adds, drops and trains, whatever the words
    TOKENS = "Tokens"  # anything in a `Rendered` row
    LENGTH = "Length"  # a row's `Size`
    DATASET = "The whole set"  # the `Dataset`
    SETTINGS = "Settings and machine"
    FILES = "Frozen copies and exports"


class Level(IntEnum):
    HARMLESS = 0  # a warning that does not spoil the model
    WARNING = 1
    ERROR = 2
    FATAL = 3  # an error that cannot be allowed, since the trainer would crash


@dataclass(frozen=True)
class Rule:
    name: str
    reads: Reads
    level: Level
    finds: str
    harm: str
    hint: str
    check: Callable[[Any], Iterable[Any]] | None = None
    # A row that breaks the rule, as a record or a line; a list of rows for a rule about the whole set.
    example: Json | bytes | list[Json] | None = None
    example_settings: Mapping[str, Any] = field(default_factory=dict)
    rows: bool = True  # whether it finds single rows, which --drop can leave out
    needs_model: bool = False  # a TEXT rule that uses `Row.engine` says so
    # Optional, for speed: an RE2 pattern that matches wherever a TEXT or TOKENS rule can find something. It is searched
    # in all of a row's texts, with a NUL before and after each. Rows without a match skip the rule.
    screen: str | Callable[[TokenizerInfo], str] | None = None
    fix: "Callable[[Row], Iterable[Json]] | None" = None  # yields fixed records, best first; the first that cures wins
    fix_leaves_out: bool = False  # a DATASET rule whose --fix takes rows out; it is never part of --fix all
    fix_is_safe: bool = False  # the fix keeps what a row means, so it may be suggested
    fix_only_if_named: bool = False
    redact: Callable[[str], str] | None = None  # removes what the rule finds from text that is written outside the copy
    remedies: tuple[Remedy, ...] = ()  # for the faults that carry none. They stand for `{}` in the declared hint.
    spoils_model: bool = True  # False for a rule about the run, whose findings do not change what is learned
    before_split: bool = False  # a DATASET rule that runs before rows are held out

    @property
    def has_fix(self) -> bool:
        return bool(self.fix) or self.fix_leaves_out

    @property
    def may_harm(self) -> bool:
        return self.spoils_model and self.level > Level.HARMLESS

    @property
    def warning(self) -> bool:
        return self.level <= Level.WARNING

    @property
    def fatal(self) -> bool:
        return self.level is Level.FATAL


_RULES: dict[str, Rule] = {}


def declare(name: str, reads: Reads, level: Level, **details: Any) -> None:
    """Add a rule to the registry. `details` are the other fields of `Rule`."""
    if name in _RULES:
        raise ValueError(f"The rule {name} is declared twice.")
    implied: dict[str, Any] = {
        "rows": reads not in (Reads.SETTINGS, Reads.FILES),
        "needs_model": reads in (Reads.TEMPLATE, Reads.TOKENS, Reads.LENGTH),
    }
    if remedies := details.get("remedies"):
        details["hint"] = Fault(name, "").offering(*remedies, hint=details["hint"]).hint
    _RULES[name] = Rule(name, reads, level, **implied | details)
    rules.cache_clear()


def rule(reads: Reads, level: Level, **details: Any) -> Callable[[RuleFunction], RuleFunction]:
    """Add the decorated function to the registry. `details` are the other fields of `Rule`."""

    def register(check: RuleFunction) -> RuleFunction:
        finds = " ".join((check.__doc__ or "").partition("\n\n")[0].split())
        declare(check.__name__.replace("_", "-"), reads, level, finds=finds, check=check, **details)
        return check

    return register


@cache
def rules() -> dict[str, Rule]:
    """Every rule by name, in the order in which rules run and are listed."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    stages = list(Reads)

    def position(each: Rule) -> tuple[int, int, str]:
        """Within a module, rules keep the order in which they are written."""
        return stages.index(each.reads), -each.level, getattr(each.check, "__module__", "")

    ordered = sorted(_RULES.values(), key=position)
    return {each.name: each for each in ordered}


def rule_named(name: str) -> Rule:
    if name not in rules():
        raise UsageError(f"There is no rule {name!r}.{did_you_mean(name, rules())} 'mlx-dataprep explain' lists them.")
    return rules()[name]


def remedies_of(fault: Fault) -> tuple[Remedy, ...]:
    return fault.remedies or rules()[fault.rule].remedies


def safe_remedy(fault: Fault) -> Remedy | None:
    return next((each for each in remedies_of(fault) if each.keeps_meaning), None)


def edit_names() -> list[str]:
    """All that can change a row's content, as changes.jsonl names it. A row's `fixes` has a bit for each."""
    return ["remove", "system", *(name for name, each in rules().items() if each.fix)]


def edits_in(bits: int) -> list[str]:
    """The edits that a row's `fixes` stands for."""
    return [name for bit, name in enumerate(edit_names()) if bits >> bit & 1]


def chat(*texts: str) -> Json:
    """A row for a rule's example, whose texts alternate between the user and the assistant."""
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}
