"""Puts one run's measurements and answers together into its result."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mlx_dataprep.evaluation import cautions, verdict
from mlx_dataprep.evaluation.answers import fault_of
from mlx_dataprep.evaluation.exam import Exam, Losses, Measured
from mlx_dataprep.evaluation.fused import FusedCheck
from mlx_dataprep.evaluation.grading import AnswerSheet, estimate_of
from mlx_dataprep.evaluation.held_out import HeldOut
from mlx_dataprep.evaluation.ranking import RankedRun
from mlx_dataprep.evaluation.results import MODELS, Evaluation, Gain, ModelScores, RowLoss, Sample
from mlx_dataprep.evaluation.scorers import MAIN_METRIC
from mlx_dataprep.evaluation.side_effects import side_effect_warnings, side_effects_of
from mlx_dataprep.evaluation.statistics import Groups
from mlx_dataprep.evaluation.verdict import Objection
from mlx_dataprep.model.engine import Engine
from mlx_dataprep.records import Json

_WORST_ROWS = 10


@dataclass(frozen=True)
class Assessment:
    held_out: HeldOut
    groups: Groups
    exam: Exam
    engine: Engine
    measured: dict[str, Measured]  # "base", "adapter" and perhaps "fused"
    sheets: dict[str, AnswerSheet]  # those, and perhaps "few_shot" and "given"
    max_tokens: int
    level: float
    fused: FusedCheck | None = None
    fused_tokenizer: list[Objection] = field(default_factory=list)

    def result(self, adapter_path: str, model: Json, data: Json, general: str, tolerance: float) -> Evaluation:
        """The adapter's own verdict. `general` names the data on which forgetting was measured."""
        base, adapter, sheet = self.measured["base"], self.measured["adapter"], self.sheets["adapter"]
        name, failures = verdict.decide(self._objections)
        effects = side_effects_of(base, adapter, general, tolerance)
        settings, rows = self.held_out.settings, self.exam.rows
        mask = settings.train_on or ("stock" if settings.mask_prompt else "none")
        return Evaluation(
            adapter_path=adapter_path,
            verdict=name,
            task=sheet.task,
            objective=self.exam.objective.name if self.exam.objective.is_preference else "sft",
            model=model,
            data=data
            | {"mask": mask if settings.train_on or not self.exam.objective.is_exact else "last"}
            | {"rows": len(rows), "trained_tokens": int(rows.targets().sum())},
            gain=self._gain,
            scores={name: self._scores(name) for name in MODELS if name in self.sheets},
            baselines=self._baselines,
            failures=failures,
            warnings=[*self._warnings(name == "better"), *side_effect_warnings(effects)],
            notes=[],
            rows_improved=int((adapter.loss.totals < base.loss.totals).sum()),
            worst_rows=list(self._worst_rows(base.loss, adapter.loss)),
            max_tokens=self.max_tokens,
            samples=list(self._samples()),
            side_effects=effects,
        )

    def with_demands(self, result: Evaluation, unmet: list[Objection]) -> Evaluation:
        """The verdict once a fused model and the `unmet` demands of --require count too."""
        objections, warnings = [*self._objections, *unmet], result.warnings
        if self.fused:
            match = self.fused.match(*(self.measured[name] for name in ("base", "adapter", "fused")))
            has_gain = (self._gain.relative or 0) >= verdict.LEAST_GAIN
            own = [
                *self.fused.loss_objections(match, self.measured["fused"], has_gain),
                *self.fused_tokenizer,
                *self.fused.answer_objections(*(self.sheets[name] for name in ("fused", "adapter", "base"))),
            ]
            faults = cautions.fault_warnings("the fused model", self.sheets["fused"], self.sheets["base"])
            warnings = warnings if own else [*self.fused.warnings(match), *faults, *warnings]
            objections, result = objections + own, replace(result, fused_match=match)
        name, failures = verdict.decide(objections)
        return replace(result, verdict=name, failures=failures, warnings=warnings)

    def ranked(self, result: Evaluation) -> RankedRun:
        measured, sheet = self.measured["adapter"], self.sheets["adapter"]
        if measured.reward_accuracy is not None:
            return RankedRun(result, measured.loss, "reward_accuracy", measured.reward_accuracy)
        name, scores = None if sheet.task == "text" else MAIN_METRIC[sheet.task], np.full(self.held_out.rows, np.nan)
        for prompt, score in zip(sheet.prompts, sheet.scores[name], strict=True) if name else ():
            scores[prompt.row] = np.fmin(scores[prompt.row], score)
        return RankedRun(result, measured.loss, name, scores)

    @cached_property
    def _gain(self) -> Gain:
        return verdict.gain_of(self.measured["base"].loss, self.measured["adapter"].loss, self.groups, self.level)

    @cached_property
    def _objections(self) -> list[Objection]:
        base, adapter, sheet = self.measured["base"], self.measured["adapter"], self.sheets["adapter"]
        found = list(verdict.loss_objections(base.loss.mean, adapter.loss.mean, self._gain))
        found = found or list(verdict.answer_loss_objections(base.answer_loss, adapter.answer_loss))
        broken = list(verdict.broken_objections("the adapter", sheet, self.sheets["base"]))
        # A preference says which answer is better, and not that the chosen one is the only right one.
        if not (self.exam.objective.is_preference and sheet.task == "text"):
            on_task = verdict.task_objections(sheet, self.sheets["base"], self.level)
            found += [each for each in on_task if each.verdict == "worse" or not broken]
        elif not broken:
            found += verdict.cut_off_objections(sheet)
        if len(sheet.answered) == sheet.cut_off:  # only answers can show that such a model still works
            found += [Objection("not-proven", text) for text in self._collapse]
        if adapter.reward_accuracy is not None and not found:
            guess = self._baselines.get("majority", 0.5) if self.exam.objective.is_labelled else 0.5
            found += verdict.reward_objections(float(adapter.reward_accuracy.mean()), guess)
        return broken + found

    @property
    def _collapse(self) -> list[str]:
        likelihoods = (self.measured[name].likelihood for name in ("base", "adapter"))
        return list(verdict.collapse_warnings(*likelihoods)) if self.exam.objective.is_preference else []

    def _warnings(self, passes: bool) -> Iterator[str]:
        sheet, base = self.sheets["adapter"], self.sheets["base"]
        if not any(verdict.broken_objections("", sheet, base)):
            yield from cautions.fault_warnings("the adapter", sheet, base)
        yield from self._collapse if len(sheet.answered) > sheet.cut_off else ()
        yield from cautions.cut_off_warnings(sheet, self.max_tokens)
        yield from cautions.few_rows_warnings(self._gain, self.held_out.rows)
        yield from cautions.few_answers_warnings(sheet, self.held_out.rows)
        if passes and "longer_answer" in self._baselines:
            accuracy = self._scores("adapter").metrics["reward_accuracy"]
            yield from cautions.length_warnings(accuracy, self._baselines["longer_answer"])
        elif passes and not self.exam.objective.is_preference:
            yield from cautions.task_warnings(sheet, base)
        yield from cautions.other_model_warnings(self.sheets)

    @cached_property
    def _baselines(self) -> dict[str, float]:
        """What a rule that needs no model would score."""
        found, rows = {}, self.exam.rows
        sheet = next(
            (each for each in (self.sheets["adapter"], self.sheets.get("given")) if each and each.answered), None
        )
        if sheet and sheet.task == "label" and (majority := sheet.labels.majority) is not None:
            found["majority"] = majority
        if self.exam.objective.is_labelled:
            found["majority"] = float(max(rows.labels.mean(), 1 - rows.labels.mean()))
        elif self.exam.objective.is_preference:
            chosen, rejected = rows.targets().T
            found["longer_answer"] = float((np.sign(chosen - rejected).mean() + 1) / 2)
        return found

    def _scores(self, name: str) -> ModelScores:
        sheet, measured = self.sheets[name], self.measured.get(name)
        scores = ModelScores(
            **sheet.rates,
            answers=len(sheet.answered),
            cut_off=sheet.cut_off,
            metrics=sheet.metrics,
            confusion=sheet.confusion,
        )
        if measured is None:
            return scores
        if measured.reward_accuracy is not None:
            reward = estimate_of(measured.reward_accuracy, self.groups)
            scores = replace(scores, metrics={"reward_accuracy": reward} | scores.metrics)
        padded = measured.padding and Losses(*(np.array(measured.loss) + np.array(measured.padding))).mean
        return replace(scores, loss=measured.loss.mean, loss_with_padding=padded or None)

    def _worst_rows(self, base: Losses, adapter: Losses) -> Iterator[RowLoss]:
        """The rows whose loss rose most, or fell least, with the adapter."""
        rows = np.flatnonzero(base.weights)
        change = np.nan_to_num((adapter.each - base.each)[rows], nan=np.inf)
        for row in rows[np.argsort(-change, kind="stable")[:_WORST_ROWS]].tolist():
            before, after = (float(loss) if np.isfinite(loss := each.each[row]) else None for each in (base, adapter))
            yield RowLoss(*self.held_out.place(row), int(self.exam.rows.take([row]).targets().sum()), before, after)

    def _samples(self) -> Iterator[Sample]:
        main = MAIN_METRIC[self.sheets["adapter"].task]
        shown = self.sheets["adapter"] if self.sheets["adapter"].answered else self.sheets.get("given")
        for number, prompt in enumerate(shown.prompts) if shown else ():
            if shown and shown.answers[number]:
                sheets = {name: self.sheets[name] for name in MODELS if name in self.sheets}
                answers = {name: answer for name, each in sheets.items() if (answer := each.answers[number])}
                scores = {name: float(each.scores[main][number]) for name, each in sheets.items()}
                yield Sample(
                    *self.held_out.place(prompt.row),
                    row=int(self.held_out.lines[prompt.row]) + 1,
                    turn=prompt.turn,
                    messages=prompt.messages,
                    prompt=self.engine.decode(prompt.ids),
                    reference=prompt.reference,
                    expects_call=bool(prompt.calls or prompt.unreadable_calls),
                    answers=answers,
                    faults={name: fault for name, answer in answers.items() if (fault := fault_of(prompt, answer))},
                    scores={name: score for name, score in scores.items() if not np.isnan(score)},
                )
