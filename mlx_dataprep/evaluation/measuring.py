"""Runs one model over an exam, through the same objective as the trainer."""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.evaluation.exam import Exam, Losses, Measured
from mlx_dataprep.evaluation.statistics import Values
from mlx_dataprep.frozen.sequences import MaskedSequence, Sequences
from mlx_dataprep.objectives import forward
from mlx_dataprep.objectives.batch import RowScores
from mlx_dataprep.objectives.comparison import refusals
from mlx_dataprep.objectives.lean_loss import trained_positions
from mlx_dataprep.objectives.objective import Objective
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight.layout import Batching
from mlx_dataprep.progress import Progress
from mlx_dataprep.trainer.batches import Batcher

_WORTH_SHARING = 4096  # on fewer tokens, testing the shared start would cost more than it saves
_FLOOR = -60  # the log-probability of a token that a model rules out


def measure(model: Any, exam: Exam, reference: Measured | None, label: str, progress: Progress) -> Measured:
    """`reference` is what a preference's rewards are measured against. None means that this model is the reference."""
    by_token = exam.objective.name == "stock" or exam.answer_tokens is not None
    shares = not by_token and int(exam.rows.lengths.sum()) > _WORTH_SHARING
    wanted = CheaperSteps(True, shares, shares and exam.objective.is_preference)
    steps = wanted.without(refusals(model, exam.objective, wanted))
    progress.count(f"Loss of {label}", len(exam.rows))
    measured = (
        _by_token(model, exam, steps.lean, progress) if by_token else _by_row(model, exam, steps, reference, progress)
    )

    progress.count(f"Side effects of {label}", len(exam.probes) + sum(map(len, exam.others.values())))
    others, distributions = {}, []
    for name, rows in exam.others.items():
        if rows:
            batching = Batching(1, exam.settings.limit, steps=CheaperSteps(steps.lean))
            batcher = Batcher(Sequences.of([row] for row in rows), Objective("sft"), batching)
            others[name] = _likelihood(batcher.log_probs(model, progress.advance))
    for row in exam.probes:
        distributions.append(_distributions(model, row, lean=steps.lean))
        progress.advance(1)
    return replace(measured, distributions=distributions, others=others)


def token_losses(model: Any, row: MaskedSequence, *, lean: bool = False) -> Values:
    """The loss of each trained token."""
    if not row.trained[1:].any():
        return np.zeros(0)
    losses = np.array(forward.token_losses(model, *_inputs(row), lean=lean), np.float64)
    mx.clear_cache()  # rows differ in length, so cached buffers would pile up unused
    return losses


def _by_token(model: Any, exam: Exam, lean: bool, progress: Progress) -> Measured:
    """For a supervised loss that has parts to be told apart."""
    sums = np.zeros((3, 2, len(exam.rows)))  # totals and counts, of the trained tokens, the padding and the answers
    for number, (row, *_) in enumerate(exam.rows):
        # The stock loss also counts one padding token after a row. It is no answer token, so it is kept apart.
        padded = MaskedSequence(np.append(row.ids, 0), np.append(row.trained, True)) if exam.is_padded(row) else row
        places, losses = np.flatnonzero(row.trained[1:]) + 1, token_losses(model, padded, lean=lean)
        own, padding = losses[: len(places)], losses[len(places) :]
        answers = own[np.isin(places, np.flatnonzero(exam.answer_tokens[number]))] if exam.answer_tokens else own[:0]
        sums[:, :, number] = [(part.sum(), len(part)) for part in (own, padding, answers)]
        progress.advance(1)
    padded_loss, answer_loss = (Losses(*part) if part[1].any() else None for part in sums[1:])
    return Measured(Losses(*sums[0]), Losses(*sums[0]), padded_loss, answer_loss)


def _by_row(model: Any, exam: Exam, steps: CheaperSteps, reference: Measured | None, progress: Progress) -> Measured:
    batching = Batching(1, exam.settings.limit, steps=steps)
    scores = Batcher(exam.rows, exam.objective, batching).log_probs(model, progress.advance)
    figures = exam.objective.row_figures(scores, (reference or scores).log_probs)
    weights = figures["weight"].astype(np.float64)
    return Measured(
        Losses(figures["loss"] * weights, weights),
        _likelihood(scores),
        reward_accuracy=figures.get("reward_accuracy"),
        log_probs=scores.log_probs,
    )


def _likelihood(scores: RowScores) -> Losses:
    """The plain loss of each row's first sequence, unless that is labelled bad."""
    return Losses(
        -scores.log_probs[:, 0].astype(np.float64) * scores.good, scores.counts[:, 0].astype(np.float64) * scores.good
    )


def _distributions(model: Any, row: MaskedSequence, *, lean: bool) -> NDArray[np.float16]:
    logits = forward.logits_at(model, *_inputs(row), lean=lean).astype(mx.float32)
    return np.array(mx.maximum(logits - mx.logsumexp(logits, axis=-1, keepdims=True), _FLOOR).astype(mx.float16))


def _inputs(row: MaskedSequence) -> tuple[Any, Any]:
    return mx.array(row.ids.astype(np.int32))[None], mx.array(trained_positions(row.trained[None]))
