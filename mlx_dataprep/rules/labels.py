"""Rules for a set whose answers are labels, and for the labels of KTO rows."""

import re
from collections import Counter
from collections.abc import Iterator

from mlx_dataprep.findings import Fault, Remedy, plural, quoted
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.dataset import OTHER, Column, Dataset, Labels, RowsFault, SplitSummary, training_sample
from mlx_dataprep.rules.registry import Level, Reads, chat, rule

# How many times as often as the rarest label the commonest must occur. KTO weighs both of its labels alike.
_LOPSIDED, _LOPSIDED_KTO = 9, 3
_GIVEN_AWAY_SHARE = 0.95
_LEAST_ROWS, _NAMED = 20, 5


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The model learns two spellings of one label, and a program that compares text takes one of them as wrong.",
    hint="Spell it one way, or use --drop label-variant.",
    example=[chat(f"Ticket {n}?", label) for n, label in enumerate(["billing", "bug"] * 4 + ["Billing"])],
    before_split=True,
)
def label_variant(data: Dataset) -> Iterator[RowsFault]:
    """A label with a typo, or another case, spacing or punctuation than usual, such as Billing beside billing."""
    if not (labels := data.labels):
        return
    for number in range(labels.count, len(labels.spellings)):
        rows = (labels.spelling_of == number).nonzero()[0]
        usual = labels.label_of[rows[0]]
        message = f"The label is {quoted(labels.spellings[number])} here, and {quoted(labels.spellings[usual])} in"
        yield RowsFault(
            rows, Fault("label-variant", f"{message} {OTHER}."), int((labels.spelling_of == usual).argmax())
        )


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="A label that train lacks is never learned, and one that valid or test lacks is never tested.",
    hint="Use --stratify when splitting, or add rows with the label.",
    rows=False,
)
def missing_label(data: Dataset) -> Iterator[Fault]:
    """A label that one split has and another lacks."""
    if not (labels := data.labels):
        return
    splits = {name: split for name, split in data.splits().items() if split.rows}
    counts = {name: _counts(labels, split.members) for name, split in splits.items()}
    everywhere = _counts(labels, data.comparable().nonzero()[0])
    for name, split in splits.items():
        if len(missing := ((counts[name] == 0) & (everywhere > 0)).nonzero()[0]):
            names = [quoted(labels.spellings[label]) for label in missing[:_NAMED]]
            more = f" and {len(missing) - _NAMED:,} more" * (len(missing) > _NAMED)
            fault = Fault("missing-label", f"No row of {name} has {', '.join(names)}{more}.", file=split.file)
            if everywhere[missing].max() < len(splits):
                yield fault._replace(hint="Add rows with the label: there are fewer than splits.")
            else:
                yield _with_remedy(fault, data, name, splits, labels.count)


def _with_remedy(fault: Fault, data: Dataset, name: str, splits: dict[str, SplitSummary], count: int) -> Fault:
    options, split = data.settings.options, splits[name]
    if split.rows < count:
        flag = "--max-rows" if name == "train" and options.max_rows else f"--{name}-size" * split.held_out
        way = f"Raise {flag}, with --stratify." if flag else "Add rows to it."
        return fault._replace(hint=f"It has {plural(split.rows, 'row')} for {count:,} labels. {way}")
    is_chosen = split.held_out or (name == "train" and (options.max_rows or any(s.held_out for s in splits.values())))
    if not is_chosen:
        return fault.offering(Remedy.unsafe(resplit=True, stratify=True), hint="Add such rows, or split again with {}.")
    if options.stratify:
        return fault._replace(hint="Add rows with the label and other prompts: related rows stay in one split.")
    return fault.offering(Remedy.safe(stratify=True), hint="Use {} to keep each label's share in every split.")


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The model can lower its loss by favouring the common label, and may never give the rare one.",
    hint="Add rows with the rare labels, or give them a source of their own with a weight. Judge by eval's macro_f1.",
    example=[chat(f"Ticket {n}?", "billing" if n > 1 else "bug") for n in range(40)],
    rows=False,
)
def label_imbalance(data: Dataset) -> Iterator[Fault]:
    """A label that train has 9 times as often as another; for the good and bad rows of KTO, over 3 times."""
    if not (train := data.splits().get("train")) or not train.rows:
        return
    if train.kind is Kind.KTO:
        bad = int(data.column("is_bad")[train.members].sum())
        few, many = sorted((bad, train.rows - bad))
        if many > _LOPSIDED_KTO * few and data.settings.options.objective != "sft":
            rare = "bad" if bad == few else "good"
            message = f"{few:,} of {plural(train.rows, 'training row')} are labelled as {rare} answers."
            hint = f"Add {rare} answers, or give them a source of their own with a weight."
            yield Fault("label-imbalance", message, hint, file=train.file)
    elif (labels := data.labels) and train.rows >= _LEAST_ROWS:
        counts = _counts(labels, train.members)
        common, rare = counts.argmax(), (counts + (counts == 0) * train.rows).argmin()
        if counts[common] >= _LOPSIDED * counts[rare] > 0:
            message = (
                f"{quoted(labels.spellings[common])} is the label of {counts[common]:,} of {train.rows:,} training"
                f" rows, and {quoted(labels.spellings[rare])} of {counts[rare]:,}."
            )
            yield Fault("label-imbalance", message, file=train.file).at(*data.place(_first(labels, train, rare)))


@rule(
    Reads.DATASET,
    Level.WARNING,
    harm="The model learns to copy the label. It scores well in eval, and fails on real prompts, which lack it.",
    hint="Take it out of the prompts, as with --remove REGEX. Ignore this if real prompts name their label too.",
    example=[chat(f"[{label}] Ticket {n}?", label) for n, label in enumerate(["billing", "bug"] * 12)],
    rows=False,
)
def label_in_prompt(data: Dataset) -> Iterator[Fault]:
    """Nearly every prompt names its own label, and more often than it names any other."""
    if not (labels := data.labels):
        return
    sample = training_sample(data)
    sample = sample[labels.label_of[sample] >= 0]
    own = labels.label_of[sample].tolist()
    if len(sample) < _LEAST_ROWS or len(set(own)) < 2:
        return
    numbers = {_words(text): number for number, text in enumerate(labels.spellings[: labels.count])}
    # The longest first, so that `not spam` does not count as `spam`.
    names = re.compile("|".join(f"(?<= ){re.escape(each)}(?= )" for each in sorted(numbers, key=len, reverse=True)))
    given_away = []
    for row, label, example in zip(sample.tolist(), own, data.examples(sample), strict=True):
        prompt = " ".join(str(message.get("content")) for message in example.messages[:-1])
        counts = Counter(numbers[name] for name in names.findall(f" {_words(prompt)} "))
        if counts.pop(label, 0) > max(counts.values(), default=0):
            given_away.append(row)
    if len(given_away) >= _GIVEN_AWAY_SHARE * len(sample):
        message = f"{len(given_away)} of {len(sample)} sampled prompts, such as this one, name their own label."
        yield Fault("label-in-prompt", message).at(*data.place(given_away[0]))


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def _first(labels: Labels, split: SplitSummary, label: int) -> int:
    return int(split.members[labels.label_of[split.members] == label].min())


def _counts(labels: Labels, rows: Column) -> Column:
    import numpy as np

    return np.bincount(labels.label_of[rows] + 1, minlength=labels.count + 1)[1:]
