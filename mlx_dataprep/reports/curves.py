"""Draws losses as text."""

from collections.abc import Mapping, Sequence

_WIDTH, _HEIGHT = 60, 10


def curves_text(title: str, series: Mapping[str, Sequence[tuple[int, float]]]) -> list[str]:
    """Draw each series with its mark, later ones on top. Points in one column are averaged; one makes no curve."""
    iterations = [iteration for points in series.values() for iteration, _ in points]
    if len(set(iterations)) < 2:
        return []
    first, last = min(iterations), max(iterations)
    cells: dict[tuple[str, int], list[float]] = {}
    for mark, points in series.items():
        for iteration, loss in points:
            cells.setdefault((mark, round((iteration - first) / (last - first) * (_WIDTH - 1))), []).append(loss)
    means = {cell: sum(values) / len(values) for cell, values in cells.items()}
    low, high = min(means.values()), max(means.values())
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]
    for (mark, column), loss in means.items():
        grid[round((high - loss) / (high - low or 1) * (_HEIGHT - 1))][column] = mark
    labels = [f"{high:.4g}", *[""] * (_HEIGHT - 2), f"{low:.4g}"]
    return [
        title,
        *(f"{label:>9} |{''.join(row)}".rstrip() for label, row in zip(labels, grid, strict=True)),
        f"{'':>9} +{'-' * _WIDTH}",
        f"{'':>11}{first:<{_WIDTH // 2},}{f'iteration {last:,}':>{_WIDTH // 2}}",
    ]
