"""Applies the rules about the whole set, and decides which rows stay, in which split, how often and in what order."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mlx_dataprep.checking.demands import Demands
from mlx_dataprep.checking.hash_index import Rows, distinct
from mlx_dataprep.checking.labels import find_labels
from mlx_dataprep.checking.parsed_row import Flag
from mlx_dataprep.checking.partition import DEFAULT_SIZE, hold_out
from mlx_dataprep.checking.row_keys import row_keys
from mlx_dataprep.checking.row_sizes import start_families
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.checking.sampling import sampled, weighted
from mlx_dataprep.checking.source_rows import SECRET, find_rejected_secrets, find_shadowed_secrets
from mlx_dataprep.checking.workers import Pool
from mlx_dataprep.findings import Fault
from mlx_dataprep.formats.native import to_example
from mlx_dataprep.judging.parsing import as_invalid_record
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.judging.redaction import text_redactor
from mlx_dataprep.model.engine import TokenizerInfo
from mlx_dataprep.preflight.batches import arrange
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import PAIRED, SPLITS, Example, Kind
from mlx_dataprep.rules.dataset import OTHER, Labels, SplitSummary
from mlx_dataprep.rules.registry import Reads, rules
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.rules.splits import unsuited_settings
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.options import Options

_ABOUT_COPIES = ("duplicate", "split-leak")


@dataclass
class Selection:
    splits: dict[str, Rows]  # each split's rows, in the frozen copy's order
    rejected: Rows  # for each row of the table, whether it is left out for a fault
    split_of: Rows  # for each row of the table, an index into SPLITS
    kinds: dict[str, Kind]
    rows: int  # how many were judged
    repeats: int = 0  # the lines that weights add
    faults: list[Fault] = field(default_factory=list)
    labels: Labels | None = None
    unsampled: int = 0  # the training rows that --max-rows passes over

    @cached_property
    def written(self) -> Rows:
        """For each row of the table, whether it is in a split."""
        marked = np.zeros(len(self.rejected), bool)
        for rows in self.splits.values():
            marked[rows] = True
        return marked


@dataclass
class Selector:
    """Makes the `Selection`. It is also the `Dataset` that the rules read."""

    table: RowTable
    settings: Settings
    row_settings: RowSettings
    policy: RulePolicy
    tokenizer: TokenizerInfo | None
    progress: Progress
    demands: Demands
    pool: Pool
    training: bool = False
    repeats_intended: bool = False
    was_truncated: bool = False  # the data is a frozen copy with truncated rows

    def __post_init__(self) -> None:
        into = np.array([SPLITS.index(each.spec.into) for each in self.table.inputs], np.uint8)
        self.split_of = into[self.table["input"]]
        self._is_row = self.table["flags"] & Flag.BLANK == 0
        self._is_pooled = np.zeros(len(self.table), bool)  # a copy that --resplit has left out
        self.rows = int(self._is_row.sum())
        self._copies: tuple[Rows, Rows] | None = None
        self._rules = [
            rule
            for rule in rules().values()
            if rule.reads is Reads.DATASET and rule.name not in self.row_settings.skipped
        ]

    def select(self, *, reads_rejected: bool = True) -> Selection:
        """Without `reads_rejected`, the rows that are left out are not searched for secrets."""
        table, options, faults = self.table, self.settings.options, []
        if "invalid-record" in self.policy.drop:
            table.row_faults.rewrite(as_invalid_record)
        finds_secrets = SECRET not in self.row_settings.skipped
        if finds_secrets:
            find_shadowed_secrets(table)
        self._block_unreadable()
        present = {each.spec.into for each in table.inputs}
        if options.resplit:
            options, present = self._pool(present), {"train"}
        self.kinds = self._commonest_formats()
        self._judge_rows(before_split=True)
        strata = self._strata() if options.stratify else None
        if options.valid_size or options.test_size or options.splits_from:
            faults = hold_out(table, self.split_of, self._kept(), options, present, self.row_settings.features, strata)
        self._judge_rows(before_split=False)
        kept, named = self._kept(), present | {SPLITS[index] for index in distinct(self.split_of)}
        splits = {name: np.flatnonzero(kept & (self.split_of == n)) for n, name in enumerate(SPLITS) if name in named}
        kinds = {name: self.kinds.get(name) or self.kinds.get("train", Kind.UNREADABLE) for name in splits}
        selection = Selection(splits, self._is_row & ~kept, self.split_of, kinds, int(self._is_row.sum()))
        selection.faults, selection.labels = faults, self.labels
        if finds_secrets and reads_rejected and SECRET not in self.policy.fix:
            find_rejected_secrets(table, selection.rejected)
        if "train" in splits:
            rows = weighted(table, splits["train"], options.data_seed)
            if options.max_rows:
                selection.unsampled = max(len(rows) - options.max_rows, 0)
                rows = sampled(table, rows, options.max_rows, options.data_seed, strata)
            selection.repeats = len(rows) - len(distinct(rows)) if rows is not splits["train"] else 0
            splits["train"] = self._in_order(rows, kinds["train"])
        self._selection = selection
        return selection

    def split_faults(self, planned: Settings) -> Iterator[Fault]:
        """After `select`, apply the rules about whole splits, under the settings that the plan chose."""
        self.settings = planned
        if not self.table.inputs:
            return
        for rule in self._rules:
            if rule.check and not rule.rows:
                yield from rule.check(self)
        if "invalid-setting" not in self.row_settings.skipped:
            yield from unsuited_settings(self)

    def _judge_rows(self, *, before_split: bool) -> None:
        for rule in self._rules:
            if rule.check and rule.rows and rule.before_split == before_split:
                for found in list(rule.check(self)):
                    self.table.row_faults.add(*found)
                    # A row that has left is no longer the first of its copies.
                    is_first = found.fault.leaves_out or rule.name not in _ABOUT_COPIES
                    if before_split and is_first and self.policy.leaves_out(found.fault):
                        self._copies = None

    def _in_order(self, rows: Rows, kind: Kind) -> Rows:
        table, trainer, options = self.table, self.settings.trainer, self.settings.options
        # Under an exact mask, a row's number of keys does not decide its batch.
        lengths, keys = table["tokens"][rows], table["keys"][rows] * (not options.train_on)
        # Without a model, bytes are the best guess at length.
        lengths = lengths if lengths.any() else table["size"][rows]
        families = None
        if options.order == "prefix":
            families = start_families(table, rows, trainer.max_seq_length)
            keys = keys * (kind not in PAIRED)
        return rows[arrange(lengths, keys, options.order, trainer.batch_size, options.data_seed, families)]

    def _pool(self, present: set[str]) -> Options:
        """Put all rows in train, without the copies that other splits had. Returns the options to split them by."""
        later, first = self.table.index.repeats(("high", "low"), self.comparable())
        across = self.split_of[later] != self.split_of[first]
        fault = Fault("split-leak", f"The same as {OTHER}, which --resplit keeps.", leaves_out=True)
        self.table.row_faults.add(later[across], fault, first[across])
        self._is_pooled[later[across]] = True
        self.rows -= int(across.sum())
        self.split_of[:] = 0
        options = self.settings.options
        wanted = present - {"train"} or ({"valid"} if not options.test_size else set())
        unset = [name for split in wanted if getattr(options, name := f"{split}_size") is None]
        return replace(options, **dict.fromkeys(unset, DEFAULT_SIZE))  # type: ignore[arg-type]

    def _strata(self) -> Rows | None:
        """For each row, its label's number from 1, or 0. None if the rows have no labels."""
        if self.kinds.get("train") is Kind.KTO:
            return self.table["is_bad"].astype(int) + 1
        return self.labels.label_of + 1 if self.labels else None

    def _kept(self) -> Rows:
        dropped = self.table.row_faults.rows_with(self.policy.leaves_out, len(self.table))
        return self._is_row & ~dropped

    def _block_unreadable(self) -> None:
        """No --allow lets a row through that was too broken to be rendered."""
        row_faults = self.table.row_faults
        blocked = row_faults.rows_with(lambda fault: self.policy.severity(fault) == "error", len(self.table))
        rows = np.flatnonzero(self._kept() & ~self.comparable() & ~blocked)
        row_faults.add(rows, Fault("invalid-record", "The row's other fault leaves it unreadable to the trainer."))

    def _commonest_formats(self) -> dict[str, Kind]:
        """Each split's commonest format; of two equally common, the earlier."""
        comparable, kinds = self.comparable(), {}
        for number, name in enumerate(SPLITS):
            if len(own := self.table["kind"][comparable & (self.split_of == number)]):
                kinds[name] = Kind(own[np.argmax(np.bincount(own)[own])])
        return kinds

    # The methods of `rules.dataset.Dataset`.

    @cached_property
    def labels(self) -> Labels | None:
        return find_labels(self, text_redactor(dict.fromkeys([SECRET, *self.policy.fix])) or str)

    def column(self, name: str) -> Rows:
        return self.table[name]

    def comparable(self) -> Rows:
        return self._kept() & (self.table["keys"] > 0)

    def left_out(self) -> Rows:
        return self._is_row & ~self._kept() & ~self._is_pooled

    def distinct(self) -> Rows:
        marked = self.comparable()
        marked[self.copies()[0]] = False
        return marked

    def copies(self) -> tuple[Rows, Rows]:
        self._copies = self._copies or self.table.index.repeats(("high", "low"), self.comparable())
        return self._copies

    def differed_before_cut(self, rows: Rows, others: Rows) -> Rows:
        is_cut = self.table.row_faults.rows_with(lambda fault: fault.rule == "prompt-cut", len(self.table))
        marked = is_cut[rows] | is_cut[others]
        sources = np.zeros((2, marked.sum()), np.uint64)
        for keys, own in zip(sources, (rows[marked], others[marked]), strict=True):
            for position, line in self.table.lines(own, source=True):
                keys[position] = row_keys(line, self.row_settings.features).turns
        marked[marked] = sources[0] != sources[1]
        # A copy passed its check, so rows that are equal as it has them were let through for this reason.
        is_as_frozen = (self.table["flags"][rows] | self.table["flags"][others]) & Flag.REWRITTEN == 0
        return marked | (is_as_frozen & self.was_truncated)

    def same_prompts(self, among: Rows) -> tuple[Rows, Rows]:
        return self.table.index.repeats(("prompt",), among)

    def examples(self, rows: Rows) -> Iterator[Example]:
        for position, line in self.table.lines(rows):
            yield to_example(json.loads(line), Kind(self.table["kind"][rows[position]]), self.row_settings.features)

    def similar(self, rows: Rows, threshold: float) -> list[tuple[int, int, float]]:
        from mlx_dataprep.checking.near_duplicates import find_near_duplicates

        return find_near_duplicates(self.examples(rows), threshold, self.progress)

    def unfit_answers(self, rows: Rows) -> dict[str, Rows]:
        return self.demands.unfit_answers(self.table, rows, self.examples)

    def excluded(self, rows: Rows) -> dict[str, Rows]:
        return self.demands.excluded(self.table, rows, self.row_settings.features, self.pool)

    def place(self, row: int) -> tuple[str, int]:
        return self.table.place(row)

    def splits(self) -> dict[str, SplitSummary]:
        selection, found = self._selection, {}
        for name, rows in selection.splits.items():
            files = [file for each in self.table.inputs if each.spec.into == name for file in each.names]
            files = [] if self.settings.options.resplit else files
            rejected = int((selection.rejected & (self.split_of == SPLITS.index(name))).sum())
            file = files[0] if len(files) == 1 else None
            found[name] = SplitSummary(file, rows, rejected, selection.kinds[name], name != "train" and not files)
        return found
