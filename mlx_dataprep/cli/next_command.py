"""The command that follows a check or a freeze that passed."""

from collections.abc import Sequence
from itertools import pairwise

from mlx_dataprep.checking.report import Report
from mlx_dataprep.records import FrozenCopy
from mlx_dataprep.settings.command_line import as_flags
from mlx_dataprep.settings.fields import Role
from mlx_dataprep.settings.merge import Settings, names_with

_OUTPUT_FLAGS, _OUTPUT_SWITCHES = ("--rows", "--report"), ("--excerpts",)
_MODEL = ["--model", "MODEL"]


def after_check(report: Report, words: Sequence[str]) -> list[str]:
    """The same arguments for `train`, or for a check with a model if there was none. `words` start with the verb."""
    end = words.index("--") if "--" in words else len(words)
    flags = [
        word
        for before, word in pairwise(words[:end])
        if before not in _OUTPUT_FLAGS and word.partition("=")[0] not in (*_OUTPUT_FLAGS, *_OUTPUT_SWITCHES)
    ]
    verb, more = ("train", []) if report.model else ("check", _MODEL)
    return ["mlx-dataprep", verb, *flags, *more, *words[end:]]


def after_freeze(copy: FrozenCopy, settings: Settings) -> list[str]:
    """`train` on the copy, with the recipe, and with the flags that the copy has not taken in."""
    done = {*names_with(Role.READING | Role.ROWS | Role.SELECTION), "data", "out", "exclude", "answer_schema"}
    # --deny near-duplicate is refused without its threshold, and the copy has passed what was denied.
    done |= {"deny"} if "near_duplicates" in settings.flags else set()
    flags = as_flags({name: settings.value(name) for name in sorted(settings.flags - done)})
    recipe = ["-c", settings.recipe] if settings.recipe else []
    return ["mlx-dataprep", "train", str(copy.path), *recipe, *flags, *([] if settings.trainer.model else _MODEL)]
