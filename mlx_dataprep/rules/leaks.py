"""Rules about rows that stand in two splits."""

from collections.abc import Iterator

from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.records import SPLITS, Kind
from mlx_dataprep.rules.dataset import OTHER, Column, Dataset, RowsFault, grouped
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

_RESPLIT = Remedy.safe(resplit=True)
_TRAIN, _VALID, _TEST = range(len(SPLITS))
_HINT = "Use --fix {} to take the rows out of train, which leaves the held-out splits whole."


@rule(
    Reads.DATASET,
    Level.ERROR,
    harm="The validation loss measures memory, and picks an overfitted checkpoint.",
    hint=_HINT.format("split-leak") + " Where the splits are largely copies of each other, use --resplit.",
    example=[chat("Hi", "Hello"), chat("Hi", "Hello")],
    before_split=True,
    fix_leaves_out=True,
)
def split_leak(data: Dataset) -> Iterator[RowsFault]:
    """The same row in two splits."""
    yield from _leaks(data, Fault("split-leak", f"The same as {OTHER}, in another split."), *data.copies())


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The validation loss looks better than it is.",
    hint=_HINT.format("prompt-leak") + " Or split again with --resplit.",
    example=[chat("Hi", "Hello"), chat("Hi", "Good morning")],
    fix_leaves_out=True,
)
def prompt_leak(data: Dataset) -> Iterator[RowsFault]:
    """The same prompt in two splits, with different answers."""
    if (data.split_of != data.split_of[:1]).any():
        kinds, among = data.column("kind"), data.distinct()
        if "prompt-leak" in data.settings.options.fix:
            among |= data.comparable() & (data.split_of == _TRAIN)  # a duplicate that is allowed must go as well
        pairs = data.same_prompts(among & (kinds != Kind.TEXT) & (kinds != Kind.SEGMENTS))
        yield from _leaks(data, Fault("prompt-leak", f"The same prompt as {OTHER}, in another split."), *pairs)


def _leaks(data: Dataset, fault: Fault, later: Column, first: Column) -> Iterator[RowsFault]:
    """Report the later row of each pair across splits. Under the rule's fix, leave out the training rows instead."""
    across = data.split_of[later] != data.split_of[first]
    if not across.any():
        return
    rows, groups = grouped(later, first)
    splits = data.split_of[rows]
    in_valid, in_test = (_member_in(groups, rows, splits == split) for split in (_VALID, _TEST))
    held_out = in_valid + (in_valid < 0) * (in_test + 1)
    trained, shared = (splits == _TRAIN) & (held_out >= 0), (splits == _TEST) & (in_valid >= 0)
    if fault.rule in data.settings.options.fix:
        yield RowsFault(rows[trained], fault._replace(leaves_out=True), held_out[trained])
        hint = f"Neither is trained on, so both stay. To keep one, use --resplit, or --drop {fault.rule}."
        yield RowsFault(rows[shared], fault._replace(hint=hint, soft=True), in_valid[shared])
        return
    kept = data.split_of[data.comparable()]
    smaller = min((kept == _VALID).sum(), (kept == _TEST).sum())
    fix = Remedy.safe(fix=(fault.rule,))
    if 2 * trained.sum() > (kept == _TRAIN).sum() or 2 * shared.sum() > smaller:
        fault = fault.offering(_RESPLIT, hint="The splits largely overlap. Use {} to pool them and split again.")
    elif trained.any():
        fault = fault.offering(fix, hint=_HINT.format(fault.rule))
    else:
        hint = "Use --resplit to split again, or {} to keep valid and test whole, since neither is trained on."
        fault = fault.offering(fix, hint=hint)
    yield RowsFault(later[across], fault, first[across])


def _member_in(groups: Column, rows: Column, marked: Column) -> Column:
    """For each row, the first marked row of its group, or -1."""
    import numpy as np

    names, group_of = np.unique(groups, return_inverse=True)
    having, starts = np.unique(group_of[marked], return_index=True)
    members = np.full(len(names), -1)
    members[having] = rows[marked][starts]
    return members[group_of]
