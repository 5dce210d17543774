"""The result of a check."""

from dataclasses import asdict, dataclass, field
from typing import Any

from mlx_dataprep.display import Displayed
from mlx_dataprep.findings import Finding
from mlx_dataprep.preflight.plan import Plan

SCHEMA = 1


@dataclass(frozen=True)
class ModelInfo:
    id: str
    revision: str | None
    template_sha256: str | None


@dataclass(frozen=True)
class TokenCounts:
    """A split's tokens. `total` and the lengths count before the trainer cuts rows, and `trained` after."""

    total: int
    trained: int
    min: int
    p50: int
    p90: int
    p99: int
    max: int


@dataclass(frozen=True)
class Lengths:
    answers_partly_lost: int
    answers_wholly_lost: int
    histogram: list[dict[str, int]]  # `rows` with more than `above` and up to `up_to` tokens
    limits: list[dict[str, int]]  # the `rows` that are whole at a `limit`, and the `tokens` within it
    keeps_99: int
    keeps_all: int
    longest: list[dict[str, Any]]


@dataclass(frozen=True)
class SplitReport:
    """The rows that the frozen copy has, or would have. Without a model there are only `rows` and `format`."""

    rows: int
    format: str | None
    overflow: int | None = None
    tokens: TokenCounts | None = None
    lengths: Lengths | None = None
    labels: dict[str, int] | None = None  # rows by label, where the answers are labels


@dataclass(frozen=True)
class SourceShare:
    path: str
    type: str | None
    weight: float
    rows: int
    trained: int | None


@dataclass(frozen=True)
class Suggestion:
    """Flags that make the same command pass, and what the command then does."""

    args: list[str]
    rows_kept: int  # in all splits together
    rows_fixed: int = 0
    rows_dropped: int = 0
    rows_split: int = 0
    rows_truncated: int = 0
    rows_moved: int = 0  # to another split
    fixed: dict[str, int] = field(default_factory=dict)  # rows, by rule
    dropped: dict[str, int] = field(default_factory=dict)
    warnings: dict[str, int] = field(default_factory=dict)  # those that remain and may harm the model
    notes: list[str] = field(default_factory=list)
    rows_checked: int = 0  # by that command, which may join or split the rows of the sources


@dataclass(frozen=True)
class Report(Displayed):
    ok: bool
    findings: list[Finding]  # at most `max_findings` errors and as many warnings for each rule
    counts: dict[str, int]
    errors: dict[str, int]  # the part of `counts` that blocks
    model: ModelInfo | None = None
    splits: dict[str, SplitReport] = field(default_factory=dict)
    plan: Plan | None = None
    max_seq_length: int | None = None
    mask: str | None = None  # none, stock, or the value of --train-on
    engine: str | None = None
    fallbacks: list[str] = field(default_factory=list)
    rows_checked: int = 0
    changes: dict[str, int] = field(default_factory=dict)  # rows truncated, split, fixed, left out and so on
    dropped: dict[str, int] = field(default_factory=dict)  # rows left out, by rule
    sources: list[SourceShare] = field(default_factory=list)  # of train
    notes: list[str] = field(default_factory=list)
    fixed: dict[str, int] = field(default_factory=dict)  # rows changed, by rule, `system` or `remove`
    suggestion: Suggestion | None = None

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}
