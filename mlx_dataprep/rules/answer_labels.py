"""Decides whether answers are labels. `check` and `eval` share this one notion."""

import re
from collections import Counter
from collections.abc import Mapping

from mlx_dataprep.rules.answers import visible_answer

MOST_LABELS = 1000
_LONGEST, _MOST_WORDS = 80, 8
_LABEL_SHARE, _REPEATED_SHARE = 0.95, 0.8
_FEW_LABELS, _MOST_GRADES = 20, 11
_MOST_TYPOS, _TYPO_RATIO = 3, 10
_LONG_WORD = re.compile(r"[a-z]{5,}")
_NUMBER = re.compile(r"[-+$€£]?[\d.,]+%?")
_POINT_ZERO = re.compile(r"^(-?\d+)\.0$")
_WRAPPING = re.compile(r"""^["'`*“‘]+|["'`*”’.!。]+$""")
_SEPARATOR = re.compile(r"(?<=[^\W\d])[\s_-]+(?=[^\W\d])")


def label_of(answer: str) -> str:
    """An answer as labels are compared: without its reasoning, case and outer space."""
    return visible_answer(answer).casefold()


def label_stem(answer: str) -> str:
    """What the variants of a label share, such as `Late_fee` and `late fee.`, or `1` and `1.0`."""
    label = _POINT_ZERO.sub(r"\1", label_of(answer))
    return _SEPARATOR.sub(" ", _WRAPPING.sub("", label)) or label


def typos(counts: Mapping[str, int]) -> dict[str, str]:
    """The rare stems that are one slip of a key away from a common one, each with that one."""

    def shortened(stem: str) -> set[str]:
        # A digit or a lone letter tells labels apart, as in `tier 2` and `plan b`.
        letters = (at for word in _LONG_WORD.finditer(stem) for at in range(*word.span()))
        return {stem, *(stem[:at] + stem[at + 1 :] for at in letters)}

    commonest = {
        form: stem for stem in sorted(counts, key=lambda each: (counts[each], each)) for form in shortened(stem)
    }
    found = {}
    for stem in (stem for stem, count in counts.items() if count <= _MOST_TYPOS):
        meant = max((commonest[form] for form in shortened(stem)), key=lambda each: (counts[each], each))
        if counts[meant] >= _TYPO_RATIO * counts[stem]:
            found[stem] = meant
    return found


def could_be_label(answer: str) -> bool:
    """Whether an answer is one short line that is not JSON."""
    label = label_of(answer)
    is_short = 0 < len(label) <= _LONGEST and len(label.split()) <= _MOST_WORDS
    return is_short and "\n" not in label and not label.startswith(("{", "["))


def are_labels(answers: Mapping[str, int], *, expected: bool = False) -> bool:
    """Whether these answers, with the number of rows for each, are a few short ones that recur.

    Numbers are labels only on a scale such as 0 to 10. `expected` means that the user has asked for something that
    needs labels, so that two rows for each are evidence enough.
    """
    counts: Counter[str] = Counter()
    for answer, count in answers.items():
        if could_be_label(answer):
            counts[label_stem(answer)] += count
    rows = sum(counts.values())
    if not 2 <= len(counts) <= MOST_LABELS or rows < _LABEL_SHARE * sum(answers.values()):
        return False
    if expected:
        return rows >= 2 * len(counts)
    if len(counts) > _MOST_GRADES and 2 * sum(bool(_NUMBER.fullmatch(label)) for label in counts) > len(counts):
        return False
    repeated = sum(count for count in counts.values() if count > 1)
    return repeated >= _REPEATED_SHARE * rows and rows >= (3 if len(counts) <= _FEW_LABELS else 5) * len(counts)
