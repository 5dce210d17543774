"""Applies the rules about the whole set, and decides which rows stay, in which split, how often and in what order."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mlx_dataprep.checking.hash_index import Rows, distinct
from mlx_dataprep.checking.parsed_row import Flag
from mlx_dataprep.checking.partition import hold_out, weighted
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.checking.source_rows import SECRET, find_rejected_secrets, find_shadowed_secrets
from mlx_dataprep.findings import Fault
from mlx_dataprep.formats.native import to_example
from mlx_dataprep.judging.parsing import as_invalid_record
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.model.engine import TokenizerInfo
from mlx_dataprep.preflight.batches import SplitShape, arrange
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import SPLITS, Example, Kind
from mlx_dataprep.rules.inputs import SplitSummary
from mlx_dataprep.rules.registry import Reads, rules
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.rules.splits import unsuited_settings
from mlx_dataprep.settings.merge import Settings


@dataclass
class Selection:
    splits: dict[str, Rows]  # each split's rows, in the frozen copy's order
    rejected: Rows  # for each row of the table, whether it is left out for a fault
    split_of: Rows  # for each row of the table, an index into SPLITS
    kinds: dict[str, Kind]
    rows: int  # how many were judged
    repeats: int = 0  # the lines that weights add
    faults: list[Fault] = field(default_factory=list)


def shape_of(table: RowTable, rows: Rows, exact: bool) -> SplitShape:
    """What decides the rows' batches. Under an exact mask, their number of keys does not."""
    return SplitShape(table["tokens"][rows], np.zeros(len(rows), np.uint8) if exact else table["keys"][rows])


@dataclass
class Selector:
    """Makes the `Selection`. It is also the `Dataset` that the rules read."""

    table: RowTable
    settings: Settings
    row_settings: RowSettings
    policy: RulePolicy
    tokenizer: TokenizerInfo | None
    progress: Progress
    training: bool = False
    repeats_intended: bool = False

    def __post_init__(self) -> None:
        into = np.array([SPLITS.index(each.spec.into) for each in self.table.inputs], np.uint8)
        self.split_of = into[self.table["input"]]
        self._is_row = self.table["flags"] & Flag.BLANK == 0
        self.rows = int(self._is_row.sum())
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
        self.kinds = self._commonest_formats()
        self._judge_rows(before_split=True)
        present = {each.spec.into for each in table.inputs}
        if options.valid_size or options.test_size or options.splits_from:
            faults = hold_out(table, self.split_of, self._kept(), options, present, self.row_settings.features)
        self._judge_rows(before_split=False)
        kept, named = self._kept(), present | {SPLITS[index] for index in distinct(self.split_of)}
        splits = {name: np.flatnonzero(kept & (self.split_of == n)) for n, name in enumerate(SPLITS) if name in named}
        kinds = {name: self.kinds.get(name) or self.kinds.get("train", Kind.UNREADABLE) for name in splits}
        selection = Selection(splits, self._is_row & ~kept, self.split_of, kinds, self.rows, faults=faults)
        if finds_secrets and reads_rejected and SECRET not in self.policy.fix:
            find_rejected_secrets(table, selection.rejected)
        if "train" in splits:
            rows = weighted(table, splits["train"], options.data_seed)
            selection.repeats = len(rows) - len(distinct(rows)) if rows is not splits["train"] else 0
            lengths, keys = shape_of(table, rows, bool(options.train_on))
            # Without a model, bytes are the best guess at length.
            lengths = lengths if lengths.any() else table["size"][rows]
            splits["train"] = rows[
                arrange(lengths, keys, options.order, self.settings.trainer.batch_size, options.data_seed)
            ]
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

    def _kept(self) -> Rows:
        dropped = self.table.row_faults.rows_with(lambda fault: fault.rule in self.policy.drop, len(self.table))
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

    # The methods of `rules.inputs.Dataset`.

    def column(self, name: str) -> Rows:
        return self.table[name]

    def comparable(self) -> Rows:
        return self._kept() & (self.table["keys"] > 0)

    def left_out(self) -> Rows:
        return self._is_row & ~self._kept()

    def distinct(self) -> Rows:
        marked = self.comparable()
        marked[self.copies()[0]] = False
        return marked

    def copies(self) -> tuple[Rows, Rows]:
        return self._copies

    @cached_property
    def _copies(self) -> tuple[Rows, Rows]:
        return self.table.index.repeats(("high", "low"), self.comparable())

    def same_prompts(self, among: Rows) -> tuple[Rows, Rows]:
        return self.table.index.repeats(("prompt",), among)

    def examples(self, rows: Rows) -> Iterator[Example]:
        for position, line in self.table.lines(rows):
            yield to_example(json.loads(line), Kind(self.table["kind"][rows[position]]), self.row_settings.features)

    def similar(self, rows: Rows, threshold: float) -> list[tuple[int, int, float]]:
        from mlx_dataprep.checking.near_duplicates import find_near_duplicates

        return find_near_duplicates(self.examples(rows), threshold, self.progress)

    def place(self, row: int) -> tuple[str, int]:
        return self.table.place(row)

    def splits(self) -> dict[str, SplitSummary]:
        selection, found = self._selection, {}
        for name, rows in selection.splits.items():
            files = [file for each in self.table.inputs if each.spec.into == name for file in each.names]
            rejected = int((selection.rejected & (self.split_of == SPLITS.index(name))).sum())
            file = files[0] if len(files) == 1 else None
            found[name] = SplitSummary(file, len(rows), rejected, selection.kinds[name], held_out=not files)
        return found
