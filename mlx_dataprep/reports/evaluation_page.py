"""An evaluation as one HTML page: the intervals, the confusion matrix, the loss curves, and the answers."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mlx_dataprep.evaluation.results import Evaluation
from mlx_dataprep.evaluation.statistics import Interval
from mlx_dataprep.findings import place
from mlx_dataprep.records import Message
from mlx_dataprep.reports import evaluation_parts as parts
from mlx_dataprep.reports.page import render
from mlx_dataprep.storage.atomic import atomic_file

_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 545, 24, 180  # the plot's edges in a 560 by 215 picture
_MOST_POINTS = 400
_MOST_LABELS, _MOST_SAMPLES = 80, 100  # beyond these, a page is too long to read


class Chart(NamedTuple):
    """The loss curve in the picture's coordinates."""

    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    saved_at: float | None


class IntervalBar(NamedTuple):
    """One model's estimate on a scale, with each place as a percentage of the scale's width."""

    label: str
    text: str
    value: float
    low: float
    high: float


class IntervalPlot(NamedTuple):
    title: str
    bars: list[IntervalBar]
    mark: tuple[float, str] | None  # the place and the name of a value to beat


def evaluation_page(result: Evaluation) -> str:
    shown = {
        "plots": list(_plots(result)),
        "chart": _chart(result),
        "samples": parts.worst_first(result)[:_MOST_SAMPLES],
    }
    helpers = {"parts": parts, "place": place, "text_of": _text_of, "most_labels": _MOST_LABELS}
    return render("evaluation_page.html", result=result, **shown, **helpers)


def write_page(result: Evaluation, path: Path) -> None:
    text = evaluation_page(result)
    with atomic_file(path) as draft:
        draft.write_text(text, "utf-8")


def _plots(result: Evaluation) -> Iterator[IntervalPlot]:
    runs = {each.adapter_path: each for each in result.candidates} or {"adapter": result}
    gains = {name: Interval(each.gain.value, each.gain.low, each.gain.high) for name, each in runs.items()}
    yield _plot("Fall in loss", gains, (0, "no gain"), 0)
    if name := parts.main_metric(result):
        models = {model: each.metrics.get(name, Interval()) for model, each in result.scores.items()}
        if result.candidates:
            models = {"base": models["base"]} | {
                path: each.adapter.metrics.get(name, Interval()) for path, each in runs.items()
            }
        baseline = next(
            ((share, parts.BASELINES[rule].lower()) for rule, share in reversed(result.baselines.items())), None
        )
        yield _plot(name, models, baseline, 1)


def _plot(title: str, estimates: dict[str, Interval], mark: tuple[float, str] | None, end: float) -> IntervalPlot:
    """The scale covers 0, `end` and every interval."""
    known = {name: each for name, each in estimates.items() if each.value is not None}
    edges = [0, end, *(edge or 0 for each in known.values() for edge in (each.low, each.high))]

    def at(value: float | None) -> float:
        return round(100 * ((value or 0) - min(edges)) / (max(edges) - min(edges) or 1), 1)

    bars = [
        IntervalBar(name, parts.estimate_text(each), at(each.value), at(each.low), at(each.high))
        for name, each in known.items()
    ]
    return IntervalPlot(title, bars, mark and (at(mark[0]), mark[1]))


def _chart(result: Evaluation) -> Chart | None:
    points = [point for curve in result.curves.values() for point in curve]
    if not points:
        return None
    last = max(1, result.saved_iteration or 0, *(iteration for iteration, _ in points))
    highest = max(1e-6, *(loss for _, loss in points))
    x_step, y_step = max(round(_round_step(last)), 1), _round_step(highest)
    y_steps = math.ceil(highest / y_step)

    def x(iteration: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * iteration / last, 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * loss / (y_steps * y_step), 1)

    return Chart(
        {name: [(x(at), y(loss)) for at, loss in _thinned(curve)] for name, curve in result.curves.items() if curve},
        [(x(at), f"{at:,}") for at in range(0, last + 1, x_step)],
        [(y(number * y_step), f"{number * y_step:g}") for number in range(y_steps + 1)],
        x(result.saved_iteration) if result.saved_iteration else None,
    )


def _round_step(extent: float) -> float:
    """A step of 1, 2 or 5 times a power of ten that gives at most five intervals."""
    power = 10.0 ** math.floor(math.log10(extent / 5))
    return next(factor * power for factor in (1, 2, 5, 10) if extent / (factor * power) <= 5)


def _thinned(curve: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Average neighbouring points of a long curve."""
    size = math.ceil(len(curve) / _MOST_POINTS)
    groups = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(group[-1][0], sum(loss for _, loss in group) / len(group)) for group in groups]


def _text_of(message: Message) -> str:
    pieces = filter(None, (message.get("content"), message.get("tool_calls")))
    return "\n".join(part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in pieces)
