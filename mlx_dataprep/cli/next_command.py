"""The command that follows a check or a freeze that passed."""

from collections.abc import Sequence
from itertools import pairwise

from mlx_dataprep.checking.report import Report
from mlx_dataprep.reports.text import shell_line

_OUTPUT_FLAGS, _OUTPUT_SWITCHES = ("--rows", "--report"), ("--excerpts",)


def next_command(report: Report, words: Sequence[str]) -> str:
    """The same arguments for `train`, or for a check with a model if there was none. `words` follow the program."""
    if not report.ok or not words or words[0] not in ("check", "freeze"):
        return ""
    end = words.index("--") if "--" in words else len(words)
    flags = [
        word
        for before, word in pairwise(words[:end])
        if before not in _OUTPUT_FLAGS and word.partition("=")[0] not in (*_OUTPUT_FLAGS, *_OUTPUT_SWITCHES)
        if report.model or "--out" not in (before, word.partition("=")[0])  # a copy for a model is another copy
    ]
    verb, more = ("train", []) if report.model else ("check", ["--model", "MODEL"])
    return f"Next:\n  {shell_line(['mlx-dataprep', verb, *flags, *more, *words[end:]])}"
