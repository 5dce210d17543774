"""Checks the data again under other settings, for the suggestion that ends a failed check."""

import os
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mlx_dataprep.checking.check import Checked, run_check
from mlx_dataprep.checking.hash_index import Rows, distinct
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.judging.policy import RulePolicy, RuleSet
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.registry import Reads, rules
from mlx_dataprep.settings.dataset import parse_mapping
from mlx_dataprep.settings.merge import Settings

MOST_ROUNDS = 4
_SMALL_BYTES = 2**23


@dataclass(frozen=True)
class Recheck:
    """An open check under changed settings."""

    changes: dict[str, Any]  # the settings that differ from the user's
    resolved: ResolvedData
    checked: Checked

    @cached_property
    def live_faults(self) -> list[Fault]:
        """Each distinct fault that is not of rows which are left out."""
        checked, row_faults = self.checked, self.checked.table.row_faults
        staying = row_faults.entries["fault"][~checked.selection.rejected[row_faults.entries["row"]]]
        return [*checked.faults, *(row_faults.faults[number] for number in distinct(staying))]

    @property
    def errors(self) -> list[Fault]:
        return [fault for fault in self.live_faults if self.checked.policy.severity(fault) == "error"]

    @property
    def is_pipe(self) -> bool:
        """Whether a source can be read only once."""
        paths = [spec.path for spec in self.resolved.request.specs]
        return any(os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)) for path in paths)

    @property
    def is_small(self) -> bool:
        """Whether another whole check costs little."""
        return bool(self.checked.table["source_size"].sum() < _SMALL_BYTES)

    @property
    def kinds(self) -> set[Kind]:
        return set(self.checked.selection.kinds.values())

    def blocked(self, *names: str) -> Rows:
        """For each row, whether it stays and has an error. `names` limits that to some rules."""
        checked, wanted = self.checked, names or rules()
        with_error = checked.table.row_faults.rows_with(
            lambda fault: fault.rule in wanted and checked.policy.severity(fault) == "error", len(checked.table)
        )
        return with_error & ~checked.selection.rejected

    def losses(self) -> tuple[int, int, bool]:
        """How many rows cannot be read, how many have errors, and whether a whole file is refused."""
        is_refused = "foreign-container" in self.checked.report.errors
        return int((self.checked.table["keys"] == 0).sum()), int(self.blocked().sum()), is_refused

    def count(self, rule: str) -> int:
        """How many rows that stay have the rule's faults, and how many of its faults have no row."""
        checked = self.checked
        marked = checked.table.row_faults.rows_with(lambda fault: fault.rule == rule, len(checked.table))
        return int((marked & ~checked.selection.rejected).sum()) + sum(each.rule == rule for each in checked.faults)

    def weight(self, rule: str) -> tuple[int, int]:
        """Less is better: the rule's errors, and then all that it finds."""
        return self.checked.report.errors.get(rule, 0), self.count(rule)

    def changes_for(self, remedy: Remedy) -> dict[str, Any]:
        """The settings that the remedy would change, with their new values."""
        now = self.resolved.settings.value
        values = {
            name: tuple(dict.fromkeys([*now(name), *value])) if isinstance(value, tuple) else value
            for name, value in remedy.settings
        }
        return {name: value for name, value in values.items() if value != now(name)}


class Rechecker(ExitStack):
    """Runs trials, and closes them when its block ends."""

    def __init__(self, *, training: bool, launching: bool) -> None:
        super().__init__()
        self._training, self._launching = training, launching

    def run(self, now: Recheck, *, planning: bool = False, **changes: Any) -> Recheck:
        """Check the data with these changes on top of a trial's."""
        settings, request, inputs = now.resolved.settings, now.resolved.request, now.resolved.inputs
        settings = replace(
            settings.with_values(**changes), given=settings.given.union(changes), flags=settings.flags.union(changes)
        )
        leaves_out = RulePolicy.of(settings.options).may_leave_out
        if changes.keys() & {"type", "map"}:
            kind, mapping = changes.get("type"), parse_mapping(changes.get("map", ()))
            specs = [replace(spec, type=spec.type or kind, mapping=spec.mapping | mapping) for spec in request.specs]
            request, inputs = replace(request, specs=specs), None
        elif not now.is_pipe and _fixes_while_reading(settings) != _fixes_while_reading(now.resolved.settings):
            inputs = None
        elif leaves_out and not now.checked.policy.may_leave_out and now.is_small and not now.is_pipe:
            # Only a check that drops rows keeps them as they were before conversion, where they may hold a secret.
            inputs = None if any(spec.type for spec in request.specs) else inputs
        resolved = replace(now.resolved, settings=settings, request=request, inputs=inputs)
        checking = run_check(
            resolved,
            RuleSet.every(),
            training=self._training,
            launching=self._launching,
            planning=planning,
            after=now.checked,
        )
        own = self.enter_context(ExitStack())
        checked = own.enter_context(checking)
        trial = Recheck(now.changes | changes, replace(resolved, inputs=checked.table.inputs), checked)
        # Free a trial's row table once it is discarded, unless it opened the sources: later trials read its files.
        if inputs is not None:
            weakref.finalize(trial, own.close)
        return trial


def _fixes_while_reading(settings: Settings) -> list[str]:
    return [name for name in RulePolicy.of(settings.options).fix if rules()[name].reads is Reads.BYTES]
