"""An evaluation as terminal text, with what failed first."""

import os
from collections.abc import Iterator
from itertools import count

from mlx_dataprep.evaluation.results import Evaluation, Sample
from mlx_dataprep.findings import place
from mlx_dataprep.reports import evaluation_parts as parts
from mlx_dataprep.reports.terminal import grid_lines
from mlx_dataprep.reports.text import one_line, paint, paragraphs, shell_line

_SHOWN_ROWS, _SHOWN_SAMPLES, _SHOWN_MISTAKES, _SHOWN_CHARACTERS = 5, 3, 8, 100
_WIDEST_MATRIX = 110


def evaluation_text(result: Evaluation, colour: bool) -> str:
    others = [
        f"{each.adapter_path}: {each.failures[0]}"
        for each in result.candidates
        if each.failures and each.best != result.best
    ]
    sections = [
        [*grid_lines(parts.candidate_grid(result), 2), parts.lead_sentence(result), *others]
        if result.candidates
        else [],
        _labelled(parts.context(result)),
        grid_lines(parts.score_grid(result), 1),
        _labelled(parts.side_lines(result)),
        _confusion_lines(result),
        *(list(_sample_lines(result, sample)) for sample in parts.worst_first(result)[:_SHOWN_SAMPLES]),
        [parts.worst_title(result), *grid_lines(parts.worst_grid(result)[: _SHOWN_ROWS + 1], 1)],
        result.notes,
    ]
    blocks = [f"{paint('error', 'red', colour)} {one_line(text)}" for text in result.failures]
    blocks += [f"{paint('warning', 'yellow', colour)} {one_line(text)}" for text in result.warnings]
    blocks += paragraphs(sections)
    verdict = paint(one_line(parts.verdict_line(result)), "green" if result.ok else "red", colour)
    return "\n\n".join([*blocks, f"{verdict}\n{_last_line(result)}"])


def _last_line(result: Evaluation) -> str:
    if not result.ok:
        return one_line(result.failures[0])
    names = (f"shipped-{number}" if number > 1 else "shipped" for number in count(1))
    out = next(name for name in names if not os.path.lexists(name))
    return f"Next: {shell_line(['mlx-dataprep', 'ship', result.adapter_path, '--format', 'mlx', '--out', out])}"


def _labelled(lines: list[tuple[str, str]]) -> list[str]:
    return [f"{label:<9}{text}" for label, text in lines]


def _confusion_lines(result: Evaluation) -> list[str]:
    name, scores = parts.confusion_of(result) or ("", None)
    if not scores or not scores.confusion:
        return []
    columns, counts = parts.confusion_counts(scores.confusion)
    grid = [[label, *(f"{n:,}" if n else "." for n in line)] for label, line in zip(columns, counts, strict=False)]
    lines = grid_lines([[f"reference \\ {name}", *columns], *grid], 1)
    if len(lines[0]) <= _WIDEST_MATRIX:
        return lines
    mistakes = parts.mistake_grid(scores.confusion, _SHOWN_MISTAKES)
    return ["The commonest mistakes; --report has the whole matrix:", *grid_lines(mistakes, 2)] if mistakes[1:] else []


def _sample_lines(result: Evaluation, sample: Sample) -> Iterator[str]:
    last = sample.messages[-1].get("content") if sample.messages else None
    asked = " ".join((last if isinstance(last, str) else sample.prompt).split())
    yield place(sample.file, sample.line)
    yield f"  {'prompt':<11}{asked if len(asked) <= _SHOWN_CHARACTERS else '...' + asked[3 - _SHOWN_CHARACTERS :]}"
    yield f"  {'reference':<11}{_start(sample.reference)}"
    for name, answer in sample.answers.items():
        labels = ", ".join(label for label, _ in parts.remarks(result, sample, name))
        yield f"  {name:<11}{_start(answer.text)}" + (f"  [{labels}]" if labels else "")


def _start(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
