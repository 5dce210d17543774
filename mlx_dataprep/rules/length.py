"""Rules about a row's length in tokens."""

from collections.abc import Iterator

from mlx_dataprep.findings import Fault
from mlx_dataprep.rules.inputs import Size
from mlx_dataprep.rules.registry import Level, Reads, chat, declare, rule

declare(
    "prompt-cut",
    Reads.LENGTH,
    Level.WARNING,
    finds="A row whose last question loses text under --overflow truncate.",
    harm="The cut may take the instruction or the facts, and the model then learns to answer without them.",
    hint="Choose where with --truncate start, middle or end, raise --max-seq-length, or use --drop prompt-cut.",
    example=chat("Name the note. " + "la " * 200, "La."),
    example_settings={"max_seq_length": 128, "overflow": "truncate"},
)


@rule(
    Reads.LENGTH,
    Level.ERROR,
    harm="The trainer cuts off its end, which is the answer and the stop token.",
    hint="Raise --max-seq-length, or choose --overflow drop, truncate or split.",
    example=chat("Sing.", "la " * 200),
    example_settings={"max_seq_length": 128},
)
def too_long(size: Size) -> Iterator[Fault]:
    """A row with more tokens than --max-seq-length."""
    if size.tokens > size.settings.limit:
        yield Fault("too-long", f"{size.tokens:,} tokens; the limit is {size.settings.limit:,}.")


@rule(
    Reads.LENGTH,
    Level.WARNING,
    harm="The model was not built for those positions.",
    hint="Lower --max-seq-length to the context length and choose an --overflow policy.",
    example=chat("Sing.", "la " * 5000),
    example_settings={"max_seq_length": 32768},
)
def exceeds_context(size: Size) -> Iterator[Fault]:
    """A row that is trained beyond the model's context length."""
    context = size.settings.context
    if context and min(size.tokens, size.settings.limit) > context:
        yield Fault("exceeds-context", f"{size.tokens:,} tokens; the model's context is {context:,}.")


@rule(
    Reads.LENGTH,
    Level.ERROR,
    harm="It teaches nothing, and a batch of such rows makes the loss NaN.",
    hint="Raise --max-seq-length, or choose --overflow truncate or drop.",
    example=chat("la " * 200, "Nice."),
    example_settings={"max_seq_length": 128, "mask_prompt": True},
)
def no_trained_tokens(size: Size) -> Iterator[Fault]:
    """A row in which no token is trained, usually because the prompt alone fills --max-seq-length."""
    settings = size.settings
    if size.trained:
        return
    if size.tokens > settings.limit:
        yield Fault("no-trained-tokens", f"The limit of {settings.limit:,} tokens cuts the row before its answer.")
    elif settings.train_on or size.is_paired:
        hint = "Give an answer weight 1, check that the template prints it, or use --drop no-trained-tokens."
        yield Fault("no-trained-tokens", "No part of the row is marked for training.", hint)
    else:
        hint = "Use --train-on last for an exact mask, or --drop no-trained-tokens."
        yield Fault("no-trained-tokens", "The mask covers the whole row.", hint)
