"""The result of an evaluation, and its JSON."""

from dataclasses import asdict, dataclass, field
from typing import Literal

from mlx_dataprep.display import Displayed
from mlx_dataprep.evaluation.answers import StoredAnswer
from mlx_dataprep.evaluation.grading import Confusion
from mlx_dataprep.evaluation.statistics import Interval
from mlx_dataprep.evaluation.tasks import Task
from mlx_dataprep.records import Json, Message

Verdict = Literal["better", "not-proven", "worse", "broken"]
MODELS = ("base", "few_shot", "adapter", "fused", "given")  # in the order in which they are shown


@dataclass(frozen=True)
class Gain:
    """The fall in loss from the base model to the adapter, with its interval."""

    value: float | None
    low: float | None
    high: float | None
    relative: float | None  # `value` as a share of the base model's loss
    level: float  # of the interval: 0.95, and more where several runs each have a chance to pass
    independent_rows: int  # related rows count as one
    rows_needed: int | None = None  # about how many rows would settle whether there is a gain


@dataclass(frozen=True)
class ModelScores:
    """One model's figures. A rate is from 0 to 1, or None where no answer tests it."""

    loss: float | None = None  # None if it is NaN or infinite, and for a model that only gave answers
    loss_with_padding: float | None = None  # the stock mask's loss as mlx_lm.lora reports it
    stop_rate: float | None = None
    repeat_rate: float | None = None
    empty_rate: float | None = None
    exact_match: float | None = None
    parsed_calls: float | None = None
    right_tool: float | None = None
    valid_calls: float | None = None
    answers: int = 0
    cut_off: int = 0  # those of them that --max-tokens left unjudged
    metrics: dict[str, Interval] = field(default_factory=dict)
    confusion: Confusion | None = None


@dataclass(frozen=True)
class Forgetting:
    """The loss on other data than the task's."""

    source: str
    base: float
    adapter: float
    rise: Interval  # as a share of `base`
    tolerance: float


@dataclass(frozen=True)
class Memorisation:
    training_loss: float  # the adapter's, on some of its training rows
    held_out_loss: float
    auc: float  # how well the fall in loss tells a training row from a held-out one: 0.5 not at all, 1 always
    rows: int


@dataclass(frozen=True)
class SideEffects:
    drift: float | None = None  # KL divergence of the adapter from the base model, per held-out token
    forgetting: Forgetting | None = None
    memorisation: Memorisation | None = None


@dataclass(frozen=True)
class FusedMatch:
    path: str
    gain_kept: float | None  # None if the adapter has no gain, or the fused model has another
    gap: float | None  # from the adapter's log-probabilities, as the proof of `ship` measures it
    allowed_gap: float | None


@dataclass(frozen=True)
class Lead:
    """How far the best run is ahead of the next."""

    over: str
    metric: str
    difference: Interval
    within_chance: bool


@dataclass(frozen=True)
class RowLoss:
    file: str
    line: int
    tokens: int
    base: float | None
    adapter: float | None

    @property
    def change(self) -> float | None:
        return None if self.base is None or self.adapter is None else self.adapter - self.base


@dataclass(frozen=True)
class Sample:
    """One prompt, with each model's answer."""

    file: str
    line: int
    row: int  # its line in the held-out split, from 1
    turn: int | None  # as in `Prompt`
    messages: list[Message]  # the conversation so far; empty for a text row
    prompt: str  # the text that the model was given
    reference: str
    expects_call: bool
    answers: dict[str, StoredAnswer]  # by the names in `MODELS`
    faults: dict[str, str]  # what makes a model's answer useless
    scores: dict[str, float]  # a model's score on the task's main metric


@dataclass(frozen=True)
class Evaluation(Displayed):
    """What `evaluate` found. Of several runs it describes the best, and `candidates` has them all."""

    adapter_path: str
    verdict: Verdict
    task: Task
    objective: str
    model: Json  # id and revision
    data: Json  # path, split, frozen_id, mask, rows, trained_tokens and rows_trained_on
    gain: Gain
    scores: dict[str, ModelScores] = field(repr=False)  # by the names in `MODELS`
    baselines: dict[str, float]
    failures: list[str]  # why it did not pass, each with a way forward
    warnings: list[str]
    notes: list[str]
    rows_improved: int
    worst_rows: list[RowLoss] = field(repr=False)
    max_tokens: int
    samples: list[Sample] = field(repr=False)
    side_effects: SideEffects
    fused_match: FusedMatch | None = None
    given_source: str | None = None
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict, repr=False)  # train_loss and val_loss
    saved_iteration: int | None = None
    candidates: list["Evaluation"] = field(default_factory=list, repr=False)
    lead: Lead | None = None

    @property
    def ok(self) -> bool:
        return self.verdict == "better"

    @property
    def base(self) -> ModelScores:
        return self.scores["base"]

    @property
    def adapter(self) -> ModelScores:
        return self.scores["adapter"]

    @property
    def best(self) -> str:
        return self.adapter_path

    def to_json(self) -> Json:
        scores = {name: asdict(each) for name, each in self.scores.items()}
        if self.fused_match:
            scores["fused"] |= asdict(self.fused_match)
        if self.given_source:
            scores["given"]["source"] = self.given_source
        result = {
            "schema": 1,
            **self._fields("ok", "verdict", "adapter_path", "task", "objective", "model", "data"),
            "gain": asdict(self.gain),
            **scores,
            "side_effects": asdict(self.side_effects),
            **self._fields("baselines", "failures", "warnings", "notes", "rows_improved", "max_tokens"),
            "worst_rows": list(map(asdict, self.worst_rows)),
            "samples": [
                {"file": each.file, "line": each.line, "prompt": each.prompt, "reference": each.reference}
                | {name: answer.to_json() for name, answer in each.answers.items()}
                for each in self.samples
            ],
        }
        if self.candidates:
            candidates = [each.to_json() for each in self.candidates]
            result["candidates"] = [{name: each[name] for name in each if name != "samples"} for each in candidates]
            result |= {"best": self.best, "lead": self.lead and asdict(self.lead)}
        return result

    def _fields(self, *names: str) -> Json:
        return {name: getattr(self, name) for name in names}
