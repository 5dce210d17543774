"""The demands of `--require`, such as `accuracy>=0.9` or `given.accuracy.low>0.8`."""

import operator
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass

from mlx_dataprep.errors import UsageError, did_you_mean
from mlx_dataprep.evaluation.results import MODELS, Evaluation
from mlx_dataprep.evaluation.scorers import scorers_of
from mlx_dataprep.evaluation.statistics import Interval
from mlx_dataprep.evaluation.verdict import Objection

_SIGNS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, "=": operator.eq, ">": operator.gt, "<": operator.lt}
_DEMAND = re.compile(
    rf"(?:(?P<model>{'|'.join(MODELS)})\.)?(?:metrics\.)?(?P<name>\w+)(?:\.(?P<part>value|low|high))?\s*"
    rf"(?P<sign>{'|'.join(_SIGNS)})\s*(?P<limit>-?(?:\d+\.?\d*|\.\d+)(?:e-?\d{{1,3}})?)\s*(?P<percent>%)?",
    re.IGNORECASE,
)
_OF_THE_ADAPTER = ("gain", "drift", "forgetting")
_MOST_UNJUDGED = 0.05  # the share of answers; a score over the others would flatter the model


@dataclass(frozen=True)
class Requirement:
    text: str
    model: str | None  # None: the adapter, and a fused model too
    name: str
    part: str
    sign: str
    limit: float
    is_percent: bool  # a gain is then a share of the base model's loss

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        if not (found := _DEMAND.fullmatch(text.strip().replace("≥", ">=").replace("≤", "<="))):
            raise UsageError(
                f"--require takes a comparison, not {text!r}. Quote it for the shell: --require 'accuracy>=0.9'"
            )
        limit = float(found["limit"]) / (100 if found["percent"] else 1)
        model, part = found["model"] and found["model"].lower(), (found["part"] or "value").lower()
        return cls(text.strip(), model, found["name"].lower(), part, found["sign"], limit, bool(found["percent"]))

    def validate(self, metrics: Collection[str], models: Collection[str]) -> None:
        """Refuse a demand on something that will not be measured, before the long work."""
        known = list(dict.fromkeys([*metrics, *(each.name for each in scorers_of(None)), "loss", *_OF_THE_ADAPTER]))
        if self.name not in map(str.lower, known):
            raise UsageError(
                f"--require names {self.name!r}, which is not measured here.{did_you_mean(self.name, known)} "
                f"Name one of {', '.join(known)}, or another --task."
            )
        if self.is_percent and self.name in ("loss", "drift"):
            raise UsageError(f"--require takes {self.name} as a plain number, not as a percentage. Remove the %.")
        if self.model and self.model not in models:
            raise UsageError(f"--require names the model {self.model!r}. Only these are measured: {', '.join(models)}.")

    def objections(self, result: Evaluation) -> Iterator[Objection]:
        models = [self.model] if self.model else ["adapter", "fused"]
        for model in ["adapter"] if self.name in _OF_THE_ADAPTER else filter(result.scores.__contains__, models):
            figure, whose = self._figure(result, model), f"--require '{self.text}' fails for {model}"
            value, count = asdict(figure)[self.part], result.scores[model].answers
            cut = result.scores[model].cut_off
            if cut > _MOST_UNJUDGED * count and self.name not in ("loss", "reward_accuracy", *_OF_THE_ADAPTER):
                yield Objection(
                    "not-proven", f"{whose}: {cut:,} of {count:,} answers were cut off. Raise --max-tokens."
                )
            elif value is None:
                why = "Require another figure." if count else "Raise --samples."
                yield Objection("not-proven", f"{whose}: that could not be judged. {why}")
            elif not _SIGNS[self.sign](round(value, 12), round(self.limit, 12)):
                yield Objection("not-proven", f"{whose}: it is {value:.4g}. Train further, or require less.")

    def _figure(self, result: Evaluation, model: str) -> Interval:
        scores, effects, gain = result.scores[model], result.side_effects, result.gain
        unit = (result.base.loss or 1) if self.is_percent else 1
        value, low, high = (each and each / unit for each in (gain.value, gain.low, gain.high))
        figures = {name.lower(): each for name, each in scores.metrics.items()} | {
            "gain": Interval(value, low, high),
            "drift": Interval(effects.drift),
            "forgetting": effects.forgetting.rise if effects.forgetting else Interval(),
        }
        return figures.get(self.name) or Interval(getattr(scores, self.name, None))
