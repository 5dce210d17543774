"""Rules about rows that do not belong in one split: those in another format, and copies."""

from collections.abc import Iterator

from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.records import PAIRED, SPLITS, Kind
from mlx_dataprep.rules.dataset import OTHER, Dataset, RowsFault, first_alike, grouped
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

_HELLO = chat("Hi", "Hello")


@rule(
    Reads.DATASET,
    Level.FATAL,
    harm="The trainer takes the format from the first row and raises on the others.",
    hint="Give every row one format, or use --drop mixed-formats.",
    example=[_HELLO, {"text": "Hello"}],
    before_split=True,
)
def mixed_formats(data: Dataset) -> Iterator[RowsFault]:
    """A row in another format than most of its split, or preference rows together with supervised ones."""
    kinds, comparable = data.column("kind"), data.comparable()
    for split, kind in data.kinds.items():
        among, name = comparable & (data.split_of == SPLITS.index(split)), split
        leading = data.kinds.get("train", kind)
        if kind != leading and (kind in PAIRED or leading in PAIRED):
            kind, name = leading, "train"
        for other in Kind:
            if other != kind and len(rows := (among & (kinds == other)).nonzero()[0]):
                fault = Fault("mixed-formats", f"A {other.label} row, but {name} is {kind.label} data.")
                if {other, kind} == {Kind.CHAT, Kind.COMPLETION}:
                    fault = fault.offering(Remedy.safe(type="auto"), hint="Add {}, which makes chats of both.")
                else:
                    fault = fault._replace(hint="Train on them in separate runs, or use --drop mixed-formats.")
                yield RowsFault(rows, fault)


@rule(
    Reads.DATASET,
    Level.ERROR,
    harm="It is trained, or scored, twice over.",
    hint="Keep the first of each with --drop duplicate, or keep all with --allow duplicate.",
    example=[_HELLO, _HELLO],
    before_split=True,
)
def duplicate(data: Dataset) -> Iterator[RowsFault]:
    """The same conversation and tools twice in a split. Key order and JSON spacing do not count.

    Rows that are equal only because their questions were cut get a warning, like the cut itself.
    """
    later, first = data.copies()
    if "split-leak" in data.settings.options.fix:  # copies of a training row then stay in a held-out split
        later, groups = grouped(later, first)
        first = first_alike(later, groups, data.split_of[later])
    within = (data.split_of[later] == data.split_of[first]) & (later != first)
    if data.repeats_intended:
        within &= data.split_of[later] > 0
    later, first = later[within], first[within]
    is_cut = data.differed_before_cut(later, first)
    yield RowsFault(later[~is_cut], Fault("duplicate", f"The same as {OTHER}."), first[~is_cut])
    message = f"The same as {OTHER}, but only because what told their questions apart is cut off."
    hint = "Cut elsewhere with --truncate, raise --max-seq-length, or use --drop prompt-cut."
    yield RowsFault(later[is_cut], Fault("duplicate", message, hint, soft=True), first[is_cut])
