"""Finds flags that make a failed check pass, and that keep what every row means.

Only what is declared safe is tried: a `Remedy.safe`, a fix with `fix_is_safe`, splitting long rows, and dropping.
The steps go from keeping rows to losing them. Each is tried on the data, and the whole result is checked before it is
shown. Where a choice is the user's, or most rows, a whole label or every tool call would go, there is no
suggestion.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.hash_index import Rows
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.checking.report import Suggestion
from mlx_dataprep.checking.source_rows import SECRET, rows_with_secrets
from mlx_dataprep.commands.suggested_conversion import UsersChoice, convert, is_in_doubt
from mlx_dataprep.commands.suggested_effects import described, loses_a_kind, loses_most_rows
from mlx_dataprep.commands.trials import MOST_ROUNDS, Recheck, Rechecker
from mlx_dataprep.errors import DataprepError
from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.judging.policy import ALWAYS_LEFT_OUT
from mlx_dataprep.records import PAIRED
from mlx_dataprep.rules.registry import Reads, edits_in, remedies_of, rules, safe_remedy


def suggest(resolved: ResolvedData, failed: Checked, *, training: bool, launching: bool) -> Suggestion | None:
    """The flags to add to the command that failed, or None if no safe flags make it pass."""
    # The check's own result stands, whatever keeps a trial from running.
    with Rechecker(training=training, launching=launching) as runner, suppress(DataprepError, UsersChoice):
        search = _Search(resolved, failed, runner)
        found = search.run()
        if found.checked.report.ok and not is_in_doubt(found) and not loses_most_rows(found.checked, failed):
            return described(found, resolved.settings, search.longest)
    return None


class _Search:
    def __init__(self, resolved: ResolvedData, failed: Checked, runner: Rechecker) -> None:
        self._own, self._failed, self._runner, self._try = resolved.settings.options, failed, runner, runner.run
        self._now = Recheck({}, replace(resolved, inputs=failed.table.inputs), failed)
        self.longest = 0  # the tokens of the longest row, if any are split or dropped for their length

    def run(self) -> Recheck:
        if any(map(_needs_the_user, self._now.errors)):
            raise UsersChoice
        self._now = convert(self._now, self._runner)
        self._read_as_asked()
        self._fix()
        if "mixed-formats" in self._now.checked.report.errors.keys() - self._failed.report.errors.keys():
            self._now = convert(self._now, self._runner)  # a fix has made chats of some prompt and completion rows
        self._apply_remedies()
        whole = self._now.checked
        if "too-long" in self._now.checked.report.errors and self._own.overflow == "error":
            self._fit_long_rows()
            self._apply_remedies()
        self._drop()
        if loses_a_kind(self._now.checked, whole):
            raise UsersChoice
        self._settle_the_run()
        return self._now

    def _read_as_asked(self) -> None:
        """Rows can be sound as they are read, while a setting needs another reading, as --stratify needs labels."""
        now = self._now
        remedies = (safe_remedy(fault) for fault in now.errors if fault.rule == "invalid-setting")
        if (remedy := next((each for each in remedies if each and "type" in each.changes), None)) and not now.is_pipe:
            self._now = self._try(now, **now.changes_for(remedy))
            if self._now.count("unused-field"):
                raise UsersChoice

    def _fix(self) -> None:
        """Turn on every safe fix that the user left open, since one fix can uncover the need for another."""
        policy, report = self._now.checked.policy, self._now.checked.report
        settled = {*policy.fix, *policy.allow, *policy.drop}
        names = [
            name
            for name, rule in rules().items()
            if rule.fix and rule.fix_is_safe and not rule.fix_only_if_named and name not in settled
            if rule.reads is not Reads.BYTES or name in report.counts  # such a fix means reading the sources again
        ]
        if "role-order" in report.counts and is_in_doubt(self._now):
            raise UsersChoice  # joining the turns, or dropping them, would hide a staff note or a merged ticket
        # On large data, a warning other than a secret is not worth a trial of its own.
        found = report.counts if self._now.is_small else {*report.errors, *report.counts.keys() & {SECRET}}
        if any(name in found for name in names):
            self._now = self._try(self._now, fix=(*self._own.fix, *names))

    def _apply_remedies(self) -> None:
        """Try the safe remedies of the faults in the rows, such as an exact mask."""
        for name, rule in rules().items():
            if rule.reads is Reads.SETTINGS or not self._wants_cured(name):
                continue
            now = self._now
            offered = (safe_remedy(fault) for fault in now.live_faults if fault.rule == name)
            for remedy in dict.fromkeys(filter(None, offered)):
                # A conversion has been tried already, and a split's size is settled last.
                if remedy.changes.keys() & {"type", "map", "batch_size"} or not (changes := now.changes_for(remedy)):
                    continue
                if name not in now.checked.report.errors and "resplit" in changes:
                    continue
                trial = self._try(now, **changes)
                if trial.weight(name) < now.weight(name) and trial.blocked().sum() <= now.blocked().sum():
                    self._now = trial
                    break

    def _wants_cured(self, rule: str) -> bool:
        """Whether it is an error, or a warning that would make the pass worthless."""
        now = self._now
        if rule in now.checked.report.errors:
            return True
        if rule in now.checked.policy.allow or rule not in now.checked.report.counts:
            return False
        if rule == "prompt-leak":
            return "split-leak" in now.changes.get("fix", ())
        return rule == "untrained-calls" and now.is_small

    def _fit_long_rows(self) -> None:
        """Splitting loses no text. A row that it cannot fit is left out, since what to cut is the user's choice."""
        self.longest = int(self._now.checked.table["tokens"].max())
        before = self._now
        trial = self._try(before, overflow="split")
        self._now = trial if "split" in trial.checked.report.changes else self._try(before, overflow="drop")
        if before.kinds.intersection(PAIRED):
            # A pair cannot be split. Like a later part of a split chat, it can lose old turns and keep its question.
            drop = tuple(dict.fromkeys([*before.resolved.settings.options.drop, "prompt-cut"]))
            trial = self._try(before, overflow="truncate", drop=drop)
            if trial.checked.selection.rejected.sum() < self._now.checked.selection.rejected.sum():
                self._now = trial

    def _drop(self) -> None:
        """Drop as few rules as cover the rows that still have errors. A drop can uncover more, such as a duplicate."""
        for _ in range(MOST_ROUNDS):
            now = self._now
            errors = now.checked.report.errors
            kept = {fault.rule for fault in now.errors if not _may_be_dropped(fault)}
            if any(fault.rule == "unused-field" for fault in now.live_faults):
                kept.add("duplicate")  # the rows may differ in what is not read
            names = [name for name in errors if name in ALWAYS_LEFT_OUT]
            # Of two rules that cover the same rows, the one that reads them first names the cause.
            causes = sorted(errors, key=lambda name: list(Reads).index(rules()[name].reads))
            rows = {name: now.blocked(name) for name in causes if rules()[name].rows and name not in kept}
            while rows and (worst := max(rows, key=lambda name: rows[name].sum())) and rows[worst].any():
                names.append(worst)
                covered = rows.pop(worst)
                rows = {name: own & ~covered for name, own in rows.items()}
            if not names:
                return
            self._now = self._try(now, drop=(*now.resolved.settings.options.drop, *names))

    def _settle_the_run(self) -> None:
        """Remove the fixes that changed nothing, check the whole result with its plan, and cure what that finds."""
        changes: dict[str, Any] = {"fix": self._needed_fixes()} if "fix" in self._now.changes else {}
        for _ in range(MOST_ROUNDS):
            if changes or self._now.checked is not self._failed:
                self._now = self._try(self._now, planning=True, **changes)
            now = self._now
            faults = [fault for fault in now.checked.faults if now.checked.policy.severity(fault) == "error"]
            remedies: list[Remedy] = list(filter(None, map(safe_remedy, faults)))
            wanted = [item for remedy in remedies for item in now.changes_for(remedy).items()]
            # Of two sizes, such as the batch sizes that two small splits ask for, the smaller serves both.
            changes = dict(sorted(wanted, key=lambda item: -item[1] if type(item[1]) is int else 0))
            changes.pop("type", None)
            if self._rejects_a_secret():
                changes["fix"] = (*now.resolved.settings.options.fix, SECRET)
            if not changes:
                return

    def _needed_fixes(self) -> tuple[str, ...]:
        """Those that change a row that stays, and the others only if a rule needs them to find a row that it drops."""
        now, rejected = self._now, self._now.checked.selection.rejected

        def used_by(edits: Rows) -> tuple[str, ...]:
            used = (*self._own.fix, *edits_in(int(np.bitwise_or.reduce(edits))))
            whole_file = (Reads.BYTES, Reads.DATASET)
            return tuple(name for name in now.changes["fix"] if name in used or rules()[name].reads in whole_file)

        every, fewer = used_by(now.checked.table["fixes"]), used_by(now.checked.table["fixes"][~rejected])
        if fewer != every and now.is_small:
            trial = self._try(now, fix=fewer)
            if not trial.blocked().any() and np.array_equal(trial.checked.selection.rejected, rejected):
                return fewer
        return every

    def _rejects_a_secret(self) -> bool:
        """Whether rejected.jsonl would get a secret, and the user has not said what to do with those."""
        checked = self._now.checked
        is_open = SECRET not in (*checked.policy.fix, *checked.policy.allow, *self._own.drop)
        return is_open and bool((rows_with_secrets(checked.table) & checked.selection.rejected).any())


def _needs_the_user(fault: Fault) -> bool:
    """Whether it is a fault in the settings that no safe remedy, and no change to the rows, can cure."""
    is_about_settings = rules()[fault.rule].reads is Reads.SETTINGS and fault.rule != "invalid-setting"
    return is_about_settings and not safe_remedy(fault)


def _may_be_dropped(fault: Fault) -> bool:
    """Not if its remedies are the user's to choose from. Dropping a leak would shrink the held-out split."""
    return not rules()[fault.rule].fix_leaves_out and (not remedies_of(fault) or bool(safe_remedy(fault)))
