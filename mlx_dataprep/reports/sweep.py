"""A sweep as text: its plan, its table and its curves."""

import string

from mlx_dataprep.findings import plural
from mlx_dataprep.reports.curves import curves_text
from mlx_dataprep.reports.plan import time_range
from mlx_dataprep.reports.terminal import grid_lines
from mlx_dataprep.runs.record import Candidate
from mlx_dataprep.training.sweep import ranks_by_accuracy, settings_text
from mlx_dataprep.training.sweep_plan import SweepPlan

_CURVES = 9
_MARKS = f"{string.digits[1:]}{string.ascii_letters}#%&"  # one for each candidate, in the order given
_OUTCOMES = {"running": "still in", "beaten": "", "non-finite": "out: NaN", "out-of-memory": "out: memory"}


def sweep_plan_text(plan: SweepPlan) -> str:
    rounds = ", then ".join(f"{count:,} to iteration {end:,}" for count, end in plan.rounds)
    cost = f"{plural(plan.iterations, 'iteration')}, or {plan.iterations / plan.rounds[-1][1]:.2g} times one run"
    hours = f": {time_range(*plan.seconds)}." if plan.seconds else ". For the hours, add --machine or --trial."
    return f"Sweep of {plural(len(plan.candidates), 'candidate')}: {rounds}.\nThat is {cost}{hours}"


def sweep_lines(candidates: list[Candidate]) -> list[str]:
    """The candidates' curves, and a table with the winner and those that came furthest first."""
    ranked = sorted(candidates, key=_standing)
    marked = [(_MARKS[candidates.index(each)], each) for each in ranked]
    # A rate that is far too high would flatten every other curve.
    ceiling = 2 * min((each.curve[0][1] for each in ranked if each.curve), default=0)
    ceiling = max([ceiling, *(loss for _, loss in ranked[0].curve)])
    series = {mark: [(at, min(loss, ceiling)) for at, loss in each.curve] for mark, each in reversed(marked[:_CURVES])}
    curves = curves_text("Training loss of each candidate", series)
    table = [["", "settings", "iterations", "validation loss after each round", ""]]
    for mark, each in marked:
        scores = {
            f"{at.iteration}": f"{at.val_loss:.4g}"
            + ("" if at.reward_accuracy is None else f" ({at.reward_accuracy:.0%})")
            for at in each.rounds
        }
        outcome = _OUTCOMES.get(each.outcome, each.outcome)
        table.append([mark, settings_text(each.settings), f"{each.iterations:,}", ", ".join(scores.values()), outcome])
    if any(at.reward_accuracy is not None for each in ranked for at in each.rounds):
        table[0][3] = "validation loss (accuracy) after each round"
    lines = grid_lines(table, len(table[0]))
    lines.append("Rounds are validated after their last step, on one fixed sample, so a run's own figures can differ.")
    if ranks_by_accuracy(candidates):
        lines.append("They are ranked by accuracy, since losses under different β or γ cannot be compared.")
    return [*curves, *[""] * bool(curves), *lines, ""]


def _standing(candidate: Candidate) -> tuple[bool, bool, int, float]:
    return candidate.outcome != "won", candidate.has_failed, -len(candidate.rounds), candidate.val_loss or 0
