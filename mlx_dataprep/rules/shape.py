"""Faults in a row's shape. `judging.parsing` finds those that keep it from being read."""

from collections.abc import Iterator

from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.formats import unused
from mlx_dataprep.formats.detect import conversion, looks_like
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, chat, declare, rule

_SPEAKER_KEYS = {"role", "author", "speaker", "sender", "from"}

declare(
    "invalid-record",
    Reads.STRUCTURE,
    Level.FATAL,
    finds="A row that is in none of mlx-lm's formats, or has a field of the wrong type.",
    harm="The trainer raises when it reaches the row, or prints Python's form of the value into the prompt.",
    hint=(
        'Write {"messages": [{"role": ..., "content": ...}]}, convert with --type and --map, or use --drop '
        "invalid-record."
    ),
    example={"messages": "Hello"},
)
declare(
    "foreign-format",
    Reads.STRUCTURE,
    Level.FATAL,
    finds="A row in another trainer's format, such as Alpaca or ShareGPT.",
    harm="mlx-lm cannot read it.",
    hint="Add {} to convert it.",
    remedies=(Remedy.safe(type="auto"),),
    example={"instruction": "Say hello.", "output": "Hello."},
)


@rule(
    Reads.STRUCTURE,
    Level.WARNING,
    harm="The model is asked for answers that its prompt cannot explain, or never sees what it was meant to learn.",
    hint="Read it with --map FIELD=COLUMN, or say that it is not needed with --map FIELD=",
    example=chat("Two and two?", "Four.") | {"reasoning": "Add them."},
)
def unused_field(row: Row) -> Iterator[Fault]:
    """A column that plainly holds content and is not read: a label, reasoning, context, tools or a rejected answer."""
    record, kind = row.example.record, row.example.kind
    # A help desk's export passes for text rows if its messages are under `text`.
    if (
        kind is Kind.TEXT
        and not _SPEAKER_KEYS.isdisjoint(map(str.lower, record))
        and looks_like(record) == "transcript"
    ):
        fault = Fault(unused.UNUSED_FIELD, "The row has a speaker and a conversation's id, which are not read.")
        yield fault.offering(conversion("transcript", [record]), hint="If each row is one message, add {}.")
        return
    yield from unused_columns(row).values()


def unused_columns(row: Row) -> dict[str, Fault]:
    record, kind = row.example.record, row.example.kind
    read = (*row.settings.features.keys_of(kind), row.settings.group_by)
    return {
        column: fault
        for column, value in record.items()
        if column not in read and unused.holds_content(column, value, kind, [record.get(key) for key in read if key])
        if (fault := unused.unused_field(column, kind, record, {}))
    }
