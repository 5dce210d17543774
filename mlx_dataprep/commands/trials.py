"""Checks the data again under other settings, for the suggestion that ends a failed check."""

import os
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from mlx_dataprep.checking.check import Checked, run_check
from mlx_dataprep.checking.hash_index import Rows, distinct
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.findings import Finding
from mlx_dataprep.judging.policy import RuleSet
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.registry import rules
from mlx_dataprep.settings.dataset import parse_mapping

_SMALL_BYTES = 2**23


@dataclass(frozen=True)
class Recheck:
    """An open check under changed settings."""

    changes: dict[str, Any]  # the settings that differ from the user's
    resolved: ResolvedData
    checked: Checked

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.checked.report.findings if finding.severity == "error"]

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

    def lines_kept(self) -> int:
        table = self.checked.table
        return len(distinct(table.source_keys((~self.checked.selection.rejected & ~self.blocked()).nonzero()[0])))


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
        if changes.keys() & {"type", "map"}:
            kind, mapping = changes.get("type"), parse_mapping(changes.get("map", ()))
            specs = [replace(spec, type=spec.type or kind, mapping=spec.mapping | mapping) for spec in request.specs]
            request, inputs = replace(request, specs=specs), None
        elif settings.options.drop and not now.checked.policy.drop and now.is_small and not now.is_pipe:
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
