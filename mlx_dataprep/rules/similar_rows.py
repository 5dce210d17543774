"""Rules about rows that are alike in part: in most of their text, in their prompt or in their answer."""

import re
from collections.abc import Iterator

from mlx_dataprep.findings import Fault, Remedy, plural
from mlx_dataprep.rules.answers import visible_answer
from mlx_dataprep.rules.dataset import OTHER, Dataset, RowsFault, first_alike, grouped
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

# Several answers to a prompt are a set's design from this many further answers, and this share of its rows.
_DESIGN_ROWS, _DESIGN_SHARE = 10, 0.25
_REPEATED_SHARE, _LEAST_REPEATS, _LABEL_SHARE = 0.2, 5, 0.9
_LONG_ANSWER_BYTES, _SIGNATURE_BYTES = 40, 8
_CODE_OR_MARKUP = re.compile(r"^(?:```|</|return\b)|[{};]$|\w\(.*\)$")
_VERDICT = re.compile(r"[:：=]|\b(?:answer|label|class|category|sentiment|verdict)\b", re.I)
_STORY = "The keeper climbed the tower every evening, lit the lamp, and wrote the weather in his book"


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
    hint="Ignore this for paraphrases. Otherwise correct one, or keep the first with {}.",
    remedies=(Remedy.unsafe(drop=("conflicting-answers",)),),
    example=[chat("Are you open on Sunday?", "Yes."), chat("Are you open on Sunday?", "No.")],
)
def conflicting_answers(data: Dataset) -> Iterator[RowsFault]:
    """One prompt, with the same tools, that has different answers in a split. Reasoning is not compared.

    Where that is plainly the set's design, it is one finding.
    """
    answers, among = data.column("answer_key"), data.distinct() & (data.column("answer_key") > 0)
    rows, prompts = grouped(*data.same_prompts(among))
    earliest = first_alike(rows, prompts, data.split_of[rows], data.column("tools_key")[rows])
    differs = answers[rows] != answers[earliest]
    rows, earliest = rows[differs], earliest[differs]
    message, count = f"The same prompt as {OTHER}, with another answer.", len(set(earliest.tolist()))
    is_common = len(rows) >= _DESIGN_ROWS and len(rows) + count >= _DESIGN_SHARE * among.sum()
    # Two labels for one prompt contradict each other, however often it happens.
    if is_common and not data.labels and "conflicting-answers" not in data.settings.options.drop:
        message += f" It looks intended: {plural(count, 'prompt')} with {len(rows) + count:,} answers between them."
        rows, earliest = rows[:1], earliest[:1]
    yield RowsFault(rows, Fault("conflicting-answers", message), earliest)


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The model learns to write it whatever the question.",
    hint="Cut boilerplate with --remove REGEX, or leave the rows out with {}.",
    remedies=(Remedy.unsafe(drop=("repeated-text",)),),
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
