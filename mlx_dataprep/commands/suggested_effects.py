"""What a suggested command does to the rows, in counts."""

from typing import Any

import numpy as np

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.report import Suggestion
from mlx_dataprep.checking.summary import dominance_notes
from mlx_dataprep.commands.trials import Recheck
from mlx_dataprep.findings import Remedy, plural
from mlx_dataprep.records import SPLITS, Kind
from mlx_dataprep.rules.registry import rules
from mlx_dataprep.settings.merge import Settings

_COPIES = ("duplicate", "split-leak")
_ROWS_OF_A_KIND = 5  # fewer may be a typo or a stray cell
_OF_THE_TEMPLATE = ("template-error", "content-dropped")
_FILES_NAMED = 3


def loses_most_rows(passed: Checked, failed: Checked) -> bool:
    """Whether the suggestion would pass by leaving out most of the data. Copies are no loss.

    For length it may leave out up to two thirds, since a note then names the limit that keeps them.
    """
    table, rejected = passed.table, passed.selection.rejected
    asked = {*_COPIES, *failed.policy.drop}
    is_no_loss = table.row_faults.rows_with(
        lambda fault: fault.rule in asked and passed.policy.leaves_out(fault), len(table)
    )
    is_long = table.row_faults.rows_with(lambda fault: fault.rule in ("too-long", "prompt-cut"), len(table))
    lost, kept = rejected & ~is_no_loss, passed.selection.rows - rejected.sum()
    return bool((lost & ~is_long).sum() > kept or lost.sum() > 2 * kept)


def loses_a_kind(after: Checked, before: Checked) -> bool:
    """Whether every row of a label, or every tool call, is left out, so that the model could never give it."""
    if len(after.table) != len(before.table):
        return False
    table, labels = before.table, before.selection.labels
    kinds = [table["calls"] > 0]
    if Kind.KTO in before.selection.kinds.values():
        kinds.append(np.where(table["kind"] == Kind.KTO, table["is_bad"] + 1, 0))
    if labels and "placeholder-text" not in after.report.dropped:  # `nan` is no label
        kinds.append(labels.label_of + 1)
    return any(len(_emptied(kind, after.selection.rejected)) for kind in kinds)


def _emptied(kind_of: Rows, lost: Rows) -> Rows:
    """The kinds, numbered from 1, that have several rows and lose them all. A row of no kind has 0."""
    had = np.bincount(kind_of, minlength=1)
    is_emptied = (had >= _ROWS_OF_A_KIND) & (had == np.bincount(kind_of[lost], minlength=len(had)))
    return np.flatnonzero(is_emptied[1:]) + 1


def described(found: Recheck, given: Settings, longest: int) -> Suggestion:
    """`longest` is the longest row's tokens, where the suggestion splits or drops long rows, and otherwise 0."""
    checked, report = found.checked, found.checked.report
    live = {fault.rule for fault in found.live_faults}
    return Suggestion(
        _as_flags(found.changes, given),
        rows_kept=sum(split.rows for split in report.splits.values()),
        rows_fixed=report.changes.get("fixed", 0),
        rows_dropped=report.changes.get("rejected", 0),
        rows_split=report.changes.get("split", 0),
        rows_truncated=report.changes.get("truncated", 0),
        rows_moved=_moved(checked) if found.changes.keys() & {"resplit", "valid_size", "test_size"} else 0,
        fixed=report.fixed,
        dropped=report.dropped,
        warnings={name: found.count(name) for name, rule in rules().items() if name in live and rule.may_harm},
        notes=[
            *_reading_notes(found),
            *_held_out_notes(checked),
            *_lost_file_notes(checked),
            *_template_notes(checked),
            *_leak_notes(found),
            *_length_notes(found, longest),
            *dominance_notes(checked.table, checked.selection),
        ],
        rows_checked=report.rows_checked,
    )


def _reading_notes(found: Recheck) -> list[str]:
    """What a suggested join skips or leaves out, such as private messages."""
    sources = [each.staged for each in found.checked.table.inputs if each.staged and each.staged.is_joined]
    notes = [found.checked.policy.redact(note) for source in sources for note in source.notes]
    return notes if found.changes.keys() & {"type", "map"} else []


def _leak_notes(found: Recheck) -> list[str]:
    files = [each.spec.path for each in found.checked.table.inputs if each.spec.into != "train"]
    if not files or "split-leak" not in found.changes.get("fix", ()) or found.resolved.settings.options.exclude:
        return []
    flags = Remedy.unsafe(exclude=tuple(files))
    return [f"Leaks are exact matches. To find held-out prompts in another case or context too, add {flags}."]


def _length_notes(found: Recheck, longest: int) -> list[str]:
    loses_turns = "split" in found.checked.report.changes and Kind.CHAT in found.kinds
    loss = "An answer in a later part of a split conversation is trained without the turns before that part. "
    if "truncated" in found.checked.report.changes:
        loses_turns, loss = True, "A truncated row keeps its last question, and is trained without the oldest turns. "
    return [f"{loss * loses_turns}--max-seq-length {longest} would keep every row whole."] if longest else []


def _source_splits(checked: Checked) -> Any:
    return np.array([SPLITS.index(each.spec.into) for each in checked.table.inputs])[checked.table["input"]]


def _moved(checked: Checked) -> int:
    selection = checked.selection
    return int(((_source_splits(checked) != selection.split_of) & ~selection.rejected).sum())


def _held_out_notes(checked: Checked) -> list[str]:
    table, selection = checked.table, checked.selection
    is_lost = selection.rejected & ~table.row_faults.rows_with(lambda fault: fault.rule == "duplicate", len(table))
    counts = np.bincount(selection.split_of[is_lost], minlength=len(SPLITS)).tolist()
    lost = [f"{plural(count, 'row')} of {name}" for name, count in zip(SPLITS[1:], counts[1:], strict=True) if count]
    return [f"The dropped rows include {' and '.join(lost)}."] if lost else []


def _lost_file_notes(checked: Checked) -> list[str]:
    table = checked.table
    names = [table.files[number - 1] for number in _emptied(table["file"] + 1, checked.selection.rejected)]
    more = f", and of {plural(len(names) - _FILES_NAMED, 'other file')}" * (len(names) > _FILES_NAMED)
    return [f"Every row of {', '.join(names[:_FILES_NAMED])}{more} is dropped."] if names else []


def _template_notes(checked: Checked) -> list[str]:
    """Sound rows that a template cannot print have something in common, such as reasoning or parallel calls."""
    policy, faults, size = checked.policy, checked.table.row_faults, len(checked.table)
    unprintable = faults.rows_with(lambda fault: fault.rule in _OF_THE_TEMPLATE and policy.leaves_out(fault), size)
    unsound = faults.rows_with(
        lambda fault: (
            fault.rule not in _OF_THE_TEMPLATE and (policy.leaves_out(fault) or policy.severity(fault) == "error")
        ),
        size,
    )
    if (count := int((unprintable & ~unsound).sum())) < _ROWS_OF_A_KIND:
        return []
    return [
        f"{count:,} rows are dropped only because this model's template cannot print them, so what they alone show "
        "is never learned. Another model may keep them."
    ]


def _as_flags(changes: dict[str, Any], settings: Settings) -> list[str]:
    """A flag adds to the same flag, but replaces a recipe's list."""
    added = {}
    for name, value in changes.items():
        own = settings.value(name)
        is_adding = isinstance(value, tuple) and (name in settings.flags or value == own)
        added[name] = tuple(each for each in value if each not in own) if is_adding else value
    return Remedy.safe(**added).args
