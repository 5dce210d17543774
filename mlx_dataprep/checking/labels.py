"""Finds the labels of a set from its answers' hashes, reading one row for each distinct answer."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.records import Example
from mlx_dataprep.rules.answer_labels import MOST_LABELS, are_labels, could_be_label, label_stem, typos
from mlx_dataprep.rules.answers import visible_answer
from mlx_dataprep.rules.dataset import Dataset, Labels

_MOST_ANSWERS = 5 * MOST_LABELS


def find_labels(data: Dataset, redact: Callable[[str], str]) -> Labels | None:
    """Labels are numbered in alphabetical order, so that nothing depends on the order of the rows."""
    answers = data.column("answer_key")
    rows = np.flatnonzero(data.comparable() & (answers > 0))
    keys = answers[rows].astype(np.uint64) << np.uint64(32) | data.column("closing_key")[rows]
    if len(np.unique(keys, return_counts=True)[0]) > min(_MOST_ANSWERS, 0.75 * len(rows)):
        return None
    _, starts, answer_of, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    order = np.argsort(starts)
    texts = [""] * len(starts)
    for number, example in zip(order.tolist(), data.examples(rows[starts[order]]), strict=True):
        texts[number] = redact(_label_in(example))
    counts: Counter[str] = Counter()
    for text, size in zip(texts, sizes.tolist(), strict=True):
        counts[text] += size
    if not are_labels(counts, expected=data.settings.options.stratify):
        return None
    ranked = sorted(filter(None, counts), key=lambda text: (counts[text], text.strip() == text, text), reverse=True)
    totals: Counter[str] = Counter()
    for text in ranked:
        totals[label_stem(text)] += counts[text]
    meant = typos(totals)
    usual = {stem: text for text in reversed(ranked) if (stem := label_stem(text)) not in meant}
    stems = {stem: number for number, stem in enumerate(sorted(usual))}
    numbers = stems | {typo: stems[stem] for typo, stem in meant.items()}
    spellings = {text: number for number, text in enumerate(dict.fromkeys([*map(usual.__getitem__, stems), *ranked]))}

    def column(values: list[int]) -> Rows:
        found = np.full(len(answers), -1, np.int16)
        found[rows] = np.array(values)[answer_of]
        return found

    spelling_of = column([spellings.get(text, -1) for text in texts])
    return Labels(list(spellings), len(stems), spelling_of, column([numbers.get(label_stem(t), -1) for t in texts]))


def _label_in(example: Example) -> str:
    """The last answer as it is written, or nothing unless all the row's answers could be labels."""
    answers = [message for message in example.messages if message["role"] == "assistant"]
    if answers[-1].get("tool_calls") or not all(
        could_be_label(each.get("content") or "") for each in answers if not each.get("tool_calls")
    ):
        return ""
    content = answers[-1]["content"]
    return visible_answer(content) if "<" in content else content


def label_counts(labels: Labels | None, rows: Rows) -> dict[str, int] | None:
    """How many of `rows` have each label as it is spelled, the commonest first."""
    if labels is None:
        return None
    counts: Counter[str] = Counter()
    for text, count in zip(labels.spellings, np.bincount(labels.spelling_of[rows] + 1)[1:].tolist(), strict=False):
        counts[text.strip()] += count
    return dict((+counts).most_common())
