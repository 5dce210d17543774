"""The command that follows a check or a freeze that passed."""

from collections.abc import Sequence
from itertools import pairwise

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.report import Report
from mlx_dataprep.records import FrozenCopy, Json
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


def after_freeze(copy: FrozenCopy, settings: Settings, changes: Json | None = None) -> list[str]:
    """`train` on the copy, with the recipe, and with the flags that the copy has not taken in."""
    done = {*names_with(Role.READING | Role.ROWS | Role.SELECTION), "data", "out", "exclude", "answer_schema"}
    # --deny near-duplicate is refused without its threshold, and the copy has passed what was denied.
    done |= {"deny"} if "near_duplicates" in settings.flags else set()
    flags = as_flags({name: settings.value(name) for name in sorted(settings.flags - done)} | (changes or {}))
    recipe = ["-c", settings.recipe] if settings.recipe else []
    return ["mlx-dataprep", "train", str(copy.path), *recipe, *flags, *([] if settings.trainer.model else _MODEL)]


def changes_for_pairs(checked: Checked, settings: Settings) -> tuple[Json, list[str]]:
    """Settings for one epoch that these rows and this model can do, and notes on them.

    Preference data may be for another trainer, so its check passes even if our run could not start.
    """
    trainer, options, changes, notes = settings.trainer, settings.options, {}, []
    smallest = min(len(rows) for name, rows in checked.selection.splits.items() if name != "test" or trainer.test)
    if not options.batch_tokens and smallest < trainer.batch_size:
        changes["batch_size"] = smallest
        notes.append(f"The batch size is lowered to {smallest}, the size of the smallest split.")
    layers = checked.model.config.get("num_hidden_layers") if checked.model else None
    if "num_layers" not in settings.given and isinstance(layers, int) and layers < trainer.num_layers:
        changes["num_layers"] = layers
    if settings.given.isdisjoint(("iters", "epochs")):
        changes["epochs"] = 1
    if not checked.model:
        notes.append("Replace MODEL with your model, or freeze with --model to check the rows' lengths too.")
    return changes, notes
