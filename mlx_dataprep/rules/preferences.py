"""Rules about preference pairs."""

from collections.abc import Iterator
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.formats.native import prompt_length
from mlx_dataprep.records import PAIRED, REASONING_KEYS, Example, Kind, Message
from mlx_dataprep.rules.dataset import OTHER, Dataset, RowsFault, first_alike, grouped
from mlx_dataprep.rules.inputs import Row
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

_GAP_RATIO, _GAP_CHARACTERS = 4, 200


def _sides(example: Example) -> list[list[tuple[str, str, Any]]]:
    """The text, reasoning and calls of each message of the chosen and of the rejected answer."""

    def parts(message: Message) -> tuple[str, str, Any]:
        reasoning = next(filter(None, map(message.get, REASONING_KEYS)), "")
        return str(message.get("content") or "").strip(), reasoning.strip(), message.get("tool_calls")

    start = prompt_length(example)
    return [list(map(parts, messages[start:])) for messages in (example.messages, example.rejected or [])]


@rule(
    Reads.STRUCTURE,
    Level.ERROR,
    harm="It carries no signal.",
    hint="Leave it out with --drop identical-pair.",
    example={"prompt": "A fruit?", "chosen": "Plum.", "rejected": "Plum."},
)
def identical_pair(row: Row) -> Iterator[Fault]:
    """A preference pair whose two sides are the same."""
    if row.example.rejected:
        chosen, rejected = _sides(row.example)
        if chosen == rejected:
            yield Fault("identical-pair", "The chosen and the rejected answer are the same.")


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The two rows cancel each other, so the model learns nothing from either.",
    hint="Correct one, or leave both out with {}.",
    remedies=(Remedy.unsafe(drop=("opposite-preference",)),),
    example=[
        {"prompt": "A fruit?", "chosen": "Plum.", "rejected": "Slate."},
        {"prompt": "A fruit?", "chosen": "Slate.", "rejected": "Plum."},
    ],
)
def opposite_preference(data: Dataset) -> Iterator[RowsFault]:
    """Two pairs with one prompt and their sides swapped, or one answer that is labelled both good and bad."""
    import numpy as np

    kinds = data.column("kind")
    if not (among := data.comparable() & ((kinds == Kind.PREFERENCE) | (kinds == Kind.KTO))).any():
        return
    rows, prompts = grouped(*data.same_prompts(among))
    keys = np.fromiter(map(_preferred_and_other, data.examples(rows)), (np.int64, 2), len(rows))
    # Each row is looked up a second time with its sides swapped. The first match is a real row if there is one.
    positions = np.arange(2 * len(rows))
    first = first_alike(positions, np.tile(prompts, 2), *np.concatenate([keys, keys[:, ::-1]]).T)[len(rows) :]
    opposed = (first < len(rows)) & (keys[:, 0] != keys[:, 1])
    fault = Fault("opposite-preference", f"The same prompt and answers as {OTHER}, judged the other way.")
    yield RowsFault(rows[opposed], fault, rows[first[opposed]])


def _preferred_and_other(example: Example) -> tuple[int, int]:
    """Hashes of the better and the worse answer. A labelled answer is better or worse than no answer."""
    one, other = (xxh3_64_intdigest(msgspec.json.encode([example.tools, side])) >> 1 for side in _sides(example))
    return (other, one) if example.kind is Kind.KTO and not example.record["label"] else (one, other)


@rule(
    Reads.STRUCTURE,
    Level.WARNING,
    harm="The model can learn to prefer a length instead of a quality.",
    hint="Balance the sides, or use --drop length-gap.",
    example={"prompt": "A fruit?", "chosen": "Plum, " * 50, "rejected": "Slate."},
)
def length_gap(row: Row) -> Iterator[Fault]:
    """A preference pair in which one side is over four times as long as the other, and 200 characters longer."""
    if row.example.rejected:
        chosen, rejected = (sum(len(text + reasoning) for text, reasoning, _ in side) for side in _sides(row.example))
        shorter, longer = sorted((chosen, rejected))
        if shorter and longer > _GAP_RATIO * shorter and longer - shorter > _GAP_CHARACTERS:
            yield Fault("length-gap", f"The chosen answer has {chosen:,} characters, the rejected one {rejected:,}.")


@rule(
    Reads.STRUCTURE,
    Level.HARMLESS,
    harm="None for 'mlx-dataprep train'. A trainer that expects three texts misreads it.",
    hint="Leave it out with --drop multi-turn-pair, or remove --deny multi-turn-pair.",
    example={
        "prompt": chat("Hi", "Hello", "A fruit?")["messages"],
        "chosen": [{"role": "assistant", "content": "Plum."}],
        "rejected": [{"role": "assistant", "content": "Slate."}],
    },
    example_settings={"deny": ["multi-turn-pair"]},
)
def multi_turn_pair(row: Row) -> Iterator[Fault]:
    """A preference or KTO row whose parts are lists of messages. It runs only if --drop or --deny names it."""
    if row.example.kind in PAIRED and isinstance(row.example.record["prompt"], list):
        if sum(message["role"] != "system" for message in row.example.messages) > 2:
            yield Fault("multi-turn-pair", "The pair has several turns.")
        else:
            yield Fault("multi-turn-pair", "The pair is written as lists of messages.").offering(
                Remedy.safe(type="auto"),
                hint="Add {}, which writes a single turn as three texts, or use --drop multi-turn-pair.",
            )
