"""Writes `--rows` and `--report`."""

import json
from pathlib import Path

import numpy as np

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.source_rows import SECRET
from mlx_dataprep.errors import UsageError
from mlx_dataprep.judging.redaction import line_redactor
from mlx_dataprep.records import SPLITS
from mlx_dataprep.reports import outline
from mlx_dataprep.storage.atomic import atomic_file

_PAGES, _MARKDOWN = (".html", ".htm"), (".md", ".markdown")
_EXCERPT_CHARACTERS = 600


def refuse_unknown_format(path: Path) -> None:
    if path.suffix.lower() not in (*_PAGES, *_MARKDOWN):
        raise UsageError(f"--report writes Markdown or HTML. Name a file that ends in .md or .html, not {path}.")


def write_rows(checked: Checked, path: Path) -> None:
    table, selection = checked.table, checked.selection
    names = list(map(json.dumps, table.files))
    # A split and a line name a row, unless a split has several files.
    is_mix = len(names) > len({each.spec.into for each in table.inputs})
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8") as stream:
        for part in table.parts:
            rows = part.first + np.flatnonzero(table["tokens"][part.first : part.first + part.count])
            columns = [selection.split_of, *(table[name] for name in ("line", "tokens", "offset", "file"))]
            for split, line, tokens, offset, file in zip(*(column[rows].tolist() for column in columns), strict=True):
                source = f', "file": {names[file]}' if is_mix else ""
                stream.write(
                    f'{{"split": "{SPLITS[split]}", "line": {line}, "tokens": {tokens}, "offset": {offset}{source}}}\n'
                )


def write_report(checked: Checked, path: Path, with_excerpts: bool) -> None:
    from mlx_dataprep.reports.markdown import markdown
    from mlx_dataprep.reports.page import page

    render = page if path.suffix.lower() in _PAGES else markdown
    text = render(checked.report, _excerpts(checked) if with_excerpts else {})
    with atomic_file(path) as draft:
        draft.write_text(text, "utf-8")


def _excerpts(checked: Checked) -> outline.Excerpts:
    table = checked.table
    wanted = {(each.file, each.line) for group in outline.groups(checked.report) for each in group.listed}
    candidates = np.flatnonzero(np.isin(table["line"], [line for _, line in wanted if line]))
    rows = np.array([row for row in candidates.tolist() if table.place(row) in wanted], np.int64)
    # Reports are passed around, so an excerpt never shows a secret.
    redact = line_redactor(dict.fromkeys([SECRET, *checked.policy.fix])) or bytes
    return {table.place(rows[position]): _excerpt(redact(line)) for position, line in table.lines(rows, source=True)}


def _excerpt(line: bytes) -> str:
    try:
        text = "\n".join(f"{turn['role']}: {turn['content']}" for turn in json.loads(line)["messages"])
    except (ValueError, LookupError, TypeError, RecursionError):
        text = line.decode(errors="replace")
    half = _EXCERPT_CHARACTERS // 2
    return text if len(text) <= _EXCERPT_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
