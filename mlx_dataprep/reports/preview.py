"""A rendered row for `show`."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from mlx_dataprep.commands.show import Preview
from mlx_dataprep.findings import plural
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.reports.text import paint, printable

_STYLES = {"masked": "dim", "trained": "green", "cut": "cut"}
_NAMES = {"masked": "masked", "trained": "trained", "cut": "cut off"}


def preview_lines(preview: Preview, policy: RulePolicy, *, colour: bool, list_tokens: bool) -> Iterator[str]:
    counts = Counter(token.fate for token in preview.tokens)
    legend = ", ".join(paint(f"{count:,} {_NAMES[fate]}", _STYLES[fate], colour) for fate, count in counts.items())
    size = f": {plural(len(preview.tokens), 'token')}: {legend}" if counts else ": cannot be rendered"
    yield paint(preview.title, "bold", colour) + size
    if counts:
        yield ""
        yield "".join(_runs(preview, colour))
    if list_tokens:
        yield ""
        for index, token in enumerate(preview.tokens):
            fate = paint(f"{token.fate:<8}", _STYLES[token.fate], colour)
            yield f"{index:>6} {token.id:>7}  {fate}{token.text!r}"
    if preview.faults:
        yield ""
    for finding in map(policy.finding, preview.faults):
        label = paint(f"{finding.severity} {finding.rule}", "red" if finding.severity == "error" else "yellow", colour)
        yield f"{label}: {printable(finding.message)}"


def _runs(preview: Preview, colour: bool) -> Iterator[str]:
    for fate, tokens in groupby(preview.tokens, lambda token: token.fate):
        text = "".join(token.text for token in tokens)
        yield paint(text, _STYLES[fate], True) if colour else f"[{fate}]{printable(text)}[/{fate}]"
