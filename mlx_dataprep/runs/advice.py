"""Reads a run's curves, and says what to try next."""

import math
from itertools import pairwise
from statistics import fmean

from mlx_dataprep.records import Json
from mlx_dataprep.runs.folder import losses
from mlx_dataprep.runs.record import Record

Curve = list[tuple[int, float]]

_FEWEST_POINTS = 4
_FAST = 0.1  # the last stretch's fall, as a share of the loss or of the whole run's fall
_SLIGHT = 0.02  # a change of less than this share of the loss is never worth advice
_LEARNED = 0.05  # a loss that has nothing left to fall
_EARLY = 0.6  # of the run
_RISE, _LONE_RISE = 0.05, 0.15  # above the lowest validation loss, for several validations and for one
_LESS_LIKELY = 0.25  # nats for each token of the chosen answers


def advice(record: Record, metrics: list[Json]) -> dict[str, str]:
    """Each problem that the run shows, by name, with a sentence on what to try."""
    trained, validated = losses(metrics, "train_loss"), losses(metrics, "val_loss")
    found = {"chosen-less-likely": _chosen_less_likely(record, metrics)}
    if record.outcome == "finished":
        found |= {"overfitted": _overfitted(record, trained, validated), "sweep-edge": _won_at_the_edge(record)}
        if not (found["overfitted"] or record.stopped_early):
            found["still-falling"] = _still_falling(record, trained, validated)
    return {name: text for name, text in found.items() if text}


def _still_falling(record: Record, trained: Curve, validated: Curve) -> str | None:
    if len(validated) > 1 and validated[-1][1] > min(loss for _, loss in validated[:-1]):
        return None
    name, curve = ("Validation", validated) if len(validated) >= _FEWEST_POINTS else ("Training", trained)
    if len(curve) < _FEWEST_POINTS:
        return None
    values, quarter = [loss for _, loss in curve], max(len(curve) // 4, 1)
    before, after = fmean(values[-2 * quarter : -quarter]), fmean(values[-quarter:])
    fall = before - after
    # Losses on different batches are noisy. Second differences keep that noise, and lose the trend.
    bends = [second - first for first, second in pairwise(b - a for a, b in pairwise(values[len(values) // 3 :]))]
    same_rows = curve is validated and (record.keep_best or record.trainer.val_batches < 0)
    noise = 0 if same_rows else math.sqrt(fmean(bend**2 for bend in bends) / 6 * 2 / quarter)
    if after < _LEARNED or fall < max(_SLIGHT * before, 2.5 * noise, _FAST * min(before, values[0] - after)):
        return None
    epochs, iters = record.options.epochs, (record.fit.given if record.fit else {}).get("iters", record.trainer.iters)
    longer = f"--resume --epochs {2 * epochs:g}" if epochs else f"--resume --iters {2 * iters}"
    longer += " and a longer lr_schedule" * bool(record.trainer.lr_schedule)
    faster = "" if record.sweep else ", or find a faster rate with --sweep learning_rate"
    return f"{name} loss was still falling fast, from {before:.3g} to {after:.3g}. Train on with {longer}{faster}."


def _overfitted(record: Record, trained: Curve, validated: Curve) -> str | None:
    if not (trained and validated):
        return None
    iteration, lowest = min(validated, key=lambda point: point[1])
    later = [loss for at, loss in validated if at > iteration]
    if not (later and 0 < iteration <= _EARLY * record.trainer.iters):
        return None
    rise = _RISE if len(later) > 1 else _LONE_RISE
    then = [loss for at, loss in trained if at <= iteration + 1][-3:] or [trained[0][1]]
    if min(later[-2:]) < lowest * (1 + rise / 2) or later[-1] < lowest * (1 + rise) or trained[-1][1] >= fmean(then):
        return None
    keep = "" if record.keep_best else "--early-stop 3, which keeps the best weights, "
    return (
        f"The run overfitted early: validation loss rose from {lowest:.3g} after iteration {iteration:,} to "
        f"{later[-1]:.3g}, while training loss fell. Try {keep}a lower --learning-rate or --rank, or more rows."
    )


def _won_at_the_edge(record: Record) -> str | None:
    rates = sorted({each.settings.get("learning_rate", 0) for each in record.sweep or ()})
    if len(rates) < 3 or not record.winner or (best := record.winner.settings["learning_rate"]) in rates[1:-1]:
        return None
    end, factor = ("lowest", 0.3) if best == rates[0] else ("highest", 3)
    further = ",".join(f"{best * factor**power:.2g}" for power in range(3))
    return f"The {end} rate won, so a better one may lie beyond it. Try --sweep learning_rate={further}."


def _chosen_less_likely(record: Record, metrics: list[Json]) -> str | None:
    """A preference loss also falls when both answers become less likely, and the model then writes neither."""
    kept = record.best.iteration if record.keep_best and record.best else math.inf
    lines = [line for line in metrics if line["iteration"] <= kept]
    prefix = "val_" if len(losses(lines, "val_chosen_log_prob")) > 1 else ""
    values, rewards = (
        [value for _, value in losses(lines, prefix + name)] for name in ("chosen_log_prob", "chosen_reward")
    )
    if len(values) < 2:
        return None
    span = 1 if prefix else max(len(values) // 4, 1)
    before, after = fmean(values[:span]), fmean(values[-span:])
    # Training reports are of different rows, and so are noisier. A reward is negative only for a real fall, if there is
    # a reference; without one it is always negative.
    if before - after < _LESS_LIKELY * (1 if prefix else 2) or fmean(rewards[-span:]) >= 0:
        return None
    return (
        f"The chosen answers became much less likely: their log-probability for each token fell from {before:.2f} to "
        f"{after:.2f}. The model may write neither answer. Lower --learning-rate"
        + ("." if record.objective == "orpo" else ", raise --beta, or first train on them with --objective sft.")
    )
