"""Rules that compare rows with each other."""

import re
from collections.abc import Iterator

from mlx_dataprep.findings import Fault
from mlx_dataprep.records import PAIRED, SPLITS, Kind
from mlx_dataprep.rules.answers import visible_answer
from mlx_dataprep.rules.inputs import OTHER, Dataset, RowsFault
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

_REPEATED_SHARE, _LEAST_REPEATS, _LABEL_SHARE = 0.2, 5, 0.9
_LONG_ANSWER_BYTES, _SIGNATURE_BYTES = 40, 8
_CODE_OR_MARKUP = re.compile(r"^(?:```|</|return\b)|[{};]$|\w\(.*\)$")
_VERDICT = re.compile(r"[:：=]|\b(?:answer|label|class|category|sentiment|verdict)\b", re.I)
_HELLO = chat("Hi", "Hello")
_STORY = "The keeper climbed the tower every evening, lit the lamp, and wrote the weather in his book"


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
                hint = "Train on them in separate runs, or use --drop mixed-formats."
                if {other, kind} == {Kind.CHAT, Kind.COMPLETION}:
                    hint = "Add --type auto, which makes chats of both."
                yield RowsFault(
                    rows, Fault("mixed-formats", f"A {other.label} row, but {name} is {kind.label} data.", hint)
                )


@rule(
    Reads.DATASET,
    Level.ERROR,
    harm="It is trained, or scored, twice over.",
    hint="Keep the first of each with --drop duplicate, or keep all with --allow duplicate.",
    example=[_HELLO, _HELLO],
    before_split=True,
)
def duplicate(data: Dataset) -> Iterator[RowsFault]:
    """The same conversation and tools twice in a split. Key order and JSON spacing do not count."""
    later, first = data.copies()
    within = data.split_of[later] == data.split_of[first]
    if data.repeats_intended:
        within &= data.split_of[later] > 0
    yield RowsFault(later[within], Fault("duplicate", f"The same as {OTHER}."), first[within])


@rule(
    Reads.DATASET,
    Level.ERROR,
    harm="The validation loss measures memory, and picks an overfitted checkpoint.",
    hint="Use --drop split-leak to take it out of the later split.",
    example=[_HELLO, _HELLO],
    before_split=True,
)
def split_leak(data: Dataset) -> Iterator[RowsFault]:
    """The same row in two splits."""
    later, first = data.copies()
    across = data.split_of[later] != data.split_of[first]
    yield RowsFault(later[across], Fault("split-leak", f"The same as {OTHER}, in another split."), first[across])


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The validation loss looks better than it is.",
    hint="Use --drop prompt-leak, or split again with the split command.",
    example=[_HELLO, chat("Hi", "Good morning")],
)
def prompt_leak(data: Dataset) -> Iterator[RowsFault]:
    """The same prompt in two splits, with different answers."""
    if (data.split_of != data.split_of[:1]).any():
        kinds = data.column("kind")
        later, first = data.same_prompts(data.distinct() & (kinds != Kind.TEXT) & (kinds != Kind.SEGMENTS))
        across = data.split_of[later] != data.split_of[first]
        fault = Fault("prompt-leak", f"The same prompt as {OTHER}, in another split.")
        yield RowsFault(later[across], fault, first[across])


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="They overweight one example, or leak it into validation.",
    hint="Keep the first of each with --drop near-duplicate.",
    example=[chat("A story?", f"{_STORY}."), chat("A story!", f"{_STORY}!")],
    example_settings={"near_duplicates": 0.8},
)
def near_duplicate(data: Dataset) -> Iterator[RowsFault]:
    """Rows at least as similar as --near-duplicates says, within or across splits."""
    if not (threshold := data.settings.options.near_duplicates):
        return
    rows = data.distinct().nonzero()[0]
    for later, earlier, similarity in data.similar(rows, threshold):
        pair = rows[[later, earlier]]
        # The rows that --turns each or --overflow split make of one line are meant to overlap.
        if data.place(pair[0]) != data.place(pair[1]):
            apart = ", in another split" if data.split_of[pair[0]] != data.split_of[pair[1]] else ""
            yield RowsFault(pair[:1], Fault("near-duplicate", f"{similarity:.0%} like {OTHER}{apart}."), pair[1:])


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="If the answers contradict each other, the model learns to guess. Several good wordings do no harm.",
    hint="Ignore this for paraphrases. Otherwise correct one, or keep the first with --drop conflicting-answers.",
    example=[chat("Are you open on Sunday?", "Yes."), chat("Are you open on Sunday?", "No.")],
)
def conflicting_answers(data: Dataset) -> Iterator[RowsFault]:
    """One prompt, with the same tools, that has different answers in a split. Reasoning is not compared."""
    import numpy as np

    answers, among = data.column("answer_key"), data.distinct() & (data.column("answer_key") > 0)
    later, first = data.same_prompts(among)
    leaders = np.unique(first, return_counts=True)[0]
    rows, prompts = np.concatenate([leaders, later]), np.concatenate([leaders, first])
    keys = np.stack([prompts, data.split_of[rows], data.column("tools_key")[rows]])
    # A group's first row is its earliest, since `leaders` and `later` are each in order.
    _, starts, group_of = np.unique(keys, axis=1, return_index=True, return_inverse=True)
    earliest = rows[starts[group_of.reshape(-1)]]
    differs = answers[rows] != answers[earliest]
    fault = Fault("conflicting-answers", f"The same prompt as {OTHER}, with another answer.")
    yield RowsFault(rows[differs], fault, earliest[differs])


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The model learns to write it whatever the question.",
    hint="Cut boilerplate with --remove REGEX, or leave the rows out with --drop repeated-text.",
    example=[chat(f"Is order {n} on its way?", f"Order {n} is.\n\nKind regards, the Lamp Shop") for n in range(8)],
)
def repeated_text(data: Dataset) -> Iterator[RowsFault]:
    """One long answer, or one closing line such as a signature, in a fifth of the rows or more. Labels do not count."""
    import numpy as np

    left = data.distinct() & (data.column("answer_key") > 0)
    total = int(left.sum())
    for column, what in (("answer_key", "The same long answer is in"), ("closing_key", "The same line ends")):
        keys = data.column(column)
        values, counts = np.unique(keys[left & (keys > 0)], return_counts=True)
        common = counts[counts >= max(total / 100, 2)]
        # A classifier's few answers make up nearly all rows between them.
        are_few = len(common) > 1 and common.sum() >= _LABEL_SHARE * total
        for key in values[counts >= max(total * _REPEATED_SHARE, _LEAST_REPEATS)]:
            rows = (left & (keys == key)).nonzero()[0]
            (example,) = data.examples(rows[:1])
            answer = visible_answer(example.messages[-1].get("content") or "")
            if _is_boilerplate(answer, are_few) if column == "answer_key" else _is_signature(answer, are_few):
                left[rows] = False
                yield RowsFault(rows, Fault("repeated-text", f"{what} {len(rows):,} of {total:,} rows."))


def _is_boilerplate(answer: str, are_few: bool) -> bool:
    return not are_few and len(answer.encode()) >= _LONG_ANSWER_BYTES and not answer.startswith(("{", "["))


def _is_signature(answer: str, are_few: bool) -> bool:
    """Whether an answer's last line is prose, and not the end of code, markup or a verdict such as "Answer: B"."""
    line = answer.rpartition("\n")[2].strip()
    letters = len("".join(filter(str.isalpha, line)).encode())
    if "\n" not in answer or letters < _SIGNATURE_BYTES or _CODE_OR_MARKUP.search(line):
        return False
    return not (are_few and (_VERDICT.search(line) or (line.isascii() and " " not in line)))
