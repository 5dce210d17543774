"""Runs the scorers over stored answers, and makes metrics with intervals of their scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlx_dataprep.evaluation.answers import StoredAnswer
from mlx_dataprep.evaluation.samples import Prompt
from mlx_dataprep.evaluation.scorers import Scorer, scorers_of
from mlx_dataprep.evaluation.statistics import Groups, Interval, Values, mean_estimate, resampled_share, share_estimate
from mlx_dataprep.evaluation.tasks import Task
from mlx_dataprep.rules.answer_labels import label_of

Confusion = dict[str, dict[str, int]]  # from reference to answer to count

_LONGEST_KEY = 80


@dataclass(frozen=True)
class AnswerSheet:
    """One model's answers to the prompts, and their scores."""

    task: Task
    prompts: Sequence[Prompt]
    groups: Groups  # of the prompts
    answers: Sequence[StoredAnswer | None]  # None where this model was not asked
    scorers: Sequence[Scorer]  # the task's and the user's

    @cached_property
    def answered(self) -> list[tuple[Prompt, StoredAnswer]]:
        return [(prompt, answer) for prompt, answer in zip(self.prompts, self.answers, strict=True) if answer]

    @property
    def cut_off(self) -> int:
        return sum(answer.cut_off for _, answer in self.answered)

    @cached_property
    def scores(self) -> dict[str, Values]:
        """By metric, each prompt's score. NaN where there is none."""
        return {each.name: self.run(each, self.prompts) for each in self.scorers}

    @cached_property
    def rates(self) -> dict[str, float | None]:
        """The rates that every task reports."""
        return {each.name: _mean(self.run(each, self.prompts)) for each in scorers_of(None)}

    def run(self, scorer: Scorer, prompts: Sequence[Prompt]) -> Values:
        scores = [
            scorer.score(prompt, answer) if answer and (scorer.reads_cut_off or not answer.cut_off) else None
            for prompt, answer in zip(prompts, self.answers, strict=True)
        ]
        return np.array([np.nan if score is None else score for score in scores], np.float64)

    def mean(self, name: str) -> float | None:
        return _mean(self.scores[name])

    @cached_property
    def metrics(self) -> dict[str, Interval]:
        if not self.answered:
            return {}
        metrics = [(each.name, estimate_of(self.scores[each.name], self.groups)) for each in self.scorers]
        metrics[1:1] = [("macro_f1", self._macro_f1())] if self.task == "label" else []
        return dict(metrics)

    @cached_property
    def labels(self) -> "LabelCodes":
        judged = [n for n, answer in enumerate(self.answers) if answer and not answer.cut_off]
        said = [answer.said for answer in self.answers if answer and not answer.cut_off]
        return LabelCodes.of([self.prompts[n].expected for n in judged], said, self.groups[judged])

    @property
    def confusion(self) -> Confusion | None:
        if self.task != "label" or not self.answered:
            return None
        labels, matrix = self.labels, Confusion()
        for (reference, answer), count in sorted(Counter(zip(labels.references, labels.answers, strict=True)).items()):
            row, key = matrix.setdefault(labels.names[reference], {}), labels.names[answer]
            row[key] = row.get(key, 0) + count
        return matrix

    def _macro_f1(self) -> Interval:
        """The mean F1 of the labels that the references have."""
        references, answers, size = self.labels.references, self.labels.answers, len(self.labels.names)

        def weighted(weights: Values) -> float:
            due, given = np.bincount(references, weights, size), np.bincount(answers, weights, size)
            right = np.bincount(references, weights * (references == answers), size)
            return float((2 * right[due > 0] / (due + given)[due > 0]).mean())

        return resampled_share(weighted, self.labels.groups) if len(references) else Interval()


@dataclass(frozen=True)
class LabelCodes:
    """References and answers as numbers into `names`, which has the references' labels first, in order."""

    names: list[str]
    references: Groups
    answers: Groups
    groups: Groups

    @classmethod
    def of(cls, references: list[str], answers: list[str], groups: Groups) -> "LabelCodes":
        spelling: dict[str, str] = {}
        for text, _ in Counter(references).most_common():
            spelling.setdefault(label_of(text), text)
        spelling = dict(sorted(spelling.items()))
        for text in answers:
            spelling.setdefault(label_of(text), text if len(text) <= _LONGEST_KEY else f"{text[:_LONGEST_KEY]}...")
        code = {label: number for number, label in enumerate(spelling)}
        columns = (np.array([code[label_of(text)] for text in texts], np.int64) for texts in (references, answers))
        return cls(list(spelling.values()), next(columns), next(columns), groups)

    @property
    def majority(self) -> float | None:
        """The accuracy of always giving the commonest of these references."""
        return float(np.bincount(self.references).max() / len(self.references)) if len(self.references) else None


def estimate_of(scores: Values, groups: Groups) -> Interval:
    """The mean of the scores that are not NaN. Those that are only ever right, half right or wrong are a share."""
    known = ~np.isnan(scores)
    if known.any() and np.isin(scores[known], (0, 0.5, 1)).all():
        return share_estimate(float(scores[known].mean()), groups[known])
    return mean_estimate(scores, known.astype(np.float64), groups)


def _mean(scores: Values) -> float | None:
    return None if np.isnan(scores).all() else float(np.nanmean(scores))
