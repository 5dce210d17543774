"""Finds the flags that make a failed check pass.

The steps go from keeping rows to losing them: convert, fix, change the mask, cut long rows, and only then drop. Each is
tried on the data, and the whole result is checked before it is shown. A fix or a drop checks only the rows that it
can change again. A new type or mask changes every row, so it costs a whole check, which is then cached.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.conversion_advice import TRANSCRIPT, likely_conversion
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.checking.report import Suggestion
from mlx_dataprep.checking.source_rows import SECRET, rows_with_secrets
from mlx_dataprep.commands.trials import Recheck, Rechecker
from mlx_dataprep.errors import DataprepError
from mlx_dataprep.findings import Finding
from mlx_dataprep.judging.policy import ALWAYS_LEFT_OUT, LEFT_OUT
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.registry import Level, Reads, edits_in, rules
from mlx_dataprep.settings.dataset import parse_mapping
from mlx_dataprep.settings.fields import coerce
from mlx_dataprep.settings.merge import OPTION_FIELDS, TRAINER_FIELDS, Settings, flag_name

_MOST_ROUNDS = 4
# On large data, the shares of rows that make a trial of --type auto, and of --overflow truncate, worth its time.
_PASTED_SHARE, _LOST_SHARE = 0.1, 0.01
_SWITCH_IN_HINT = re.compile(r"\bUse --no-([a-z-]+)")
_FLAG_IN_HINT = re.compile(r"\b(?:[Uu]se|[Aa]dd|with) --([a-z-]+) (-?\d+|assistant)\b(?![.,]\d)")


def suggest(resolved: ResolvedData, failed: Checked, *, training: bool, launching: bool) -> Suggestion | None:
    """The flags to add to the command that failed, or None if no flags short of --allow make it pass."""
    with Rechecker(training=training, launching=launching) as runner:
        try:
            found = _Search(resolved, failed, runner).run()
        except DataprepError:
            return None  # the check's own result stands, whatever kept a trial from running
        if not found.checked.report.ok:
            return None
        kept = sum(split.rows for split in found.checked.report.splits.values())
        return Suggestion(_as_flags(found.changes, resolved.settings), kept)


class _Search:
    def __init__(self, resolved: ResolvedData, failed: Checked, runner: Rechecker) -> None:
        self._own, self._failed, self._try = resolved.settings.options, failed, runner.run
        self._now = Recheck({}, replace(resolved, inputs=failed.table.inputs), failed)

    def run(self) -> Recheck:
        if any(self._needs_the_user(finding) for finding in self._now.errors):
            return self._now
        self._convert()
        self._fix()
        if "mixed-formats" in self._now.checked.report.errors.keys() - self._failed.report.errors.keys():
            self._convert()  # a fix has made chats of some prompt and completion rows
        self._apply_remedies()
        self._fit_long_rows()
        self._drop()
        self._settle_the_run()
        return self._now

    def _needs_the_user(self, finding: Finding) -> bool:
        """Whether it is a fault in the settings that no flag of ours, and no change to the rows, can cure."""
        is_about_settings = rules()[finding.rule].reads is Reads.SETTINGS and finding.rule != "invalid-setting"
        return is_about_settings and not self._remedy(finding)

    def _convert(self) -> None:
        """Try the types that the faulty rows look like, unless the data is a pipe or a frozen copy."""
        now = self._now
        if now.is_pipe or now.resolved.copy:
            return
        trials = [self._with_named_type()]
        hinted = {each.rule for each in now.errors if "--type" in each.hint or each.rule == "foreign-container"}
        # A few lines of pasted JSON are not worth a long second check.
        is_worthwhile = now.is_small or now.blocked("invalid-json").mean() > _PASTED_SHARE
        is_hinted = hinted - {"invalid-json"} or (hinted and is_worthwhile)
        is_open = not now.resolved.settings.options.type and not all(spec.type for spec in now.resolved.request.specs)
        if is_hinted and is_open and (trials[0] is None or any(trials[0].losses())):
            with suppress(DataprepError):
                trials.append(self._try(now, type="auto"))
        # Read as chats, rows that are labelled as bad answers would pass, and be learned.
        has_labels = any("--type kto" in fault.hint for fault in now.checked.table.row_faults.faults)
        safe = [each for each in trials if each and (not has_labels or each.kinds == {Kind.KTO})]
        self._now = min([now, *safe], key=Recheck.losses)

    def _with_named_type(self) -> Recheck | None:
        """Try a type that --type auto never chooses, such as transcript, if it gives every speaker a role."""
        trial = now = self._now
        settings = now.resolved.settings
        is_transcript = settings.options.type == TRANSCRIPT and not settings.mix.get("datasets")
        if not is_transcript and any(spec.type or spec.mapping for spec in now.resolved.request.specs):
            return None
        # A long or repeated row is no reason to convert the data.
        about_form = [name for name, rule in rules().items() if rule.reads not in (Reads.LENGTH, Reads.DATASET)]
        # The sample may lack a rare speaker, whose conversations are then the next sample.
        with suppress(DataprepError):
            for _ in range(_MOST_ROUNDS):
                options = trial.resolved.settings.options
                rows = trial.blocked("unknown-role") if options.type else trial.blocked(*about_form)
                found = likely_conversion(trial.checked.table, rows, parse_mapping(options.map))
                if not found or (options.type and (found.type != TRANSCRIPT or not found.map)):
                    break
                changes: dict[str, Any] = {} if options.type else {"type": found.type}
                if found.map:
                    changes["map"] = coerce(OPTION_FIELDS["map"], [*options.map, *found.map])
                trial = self._try(trial, **changes)
        return None if trial is now or "unknown-role" in trial.checked.report.errors else trial

    def _fix(self) -> None:
        """Turn on every fix that the user left open, since one fix can uncover the need for another."""
        policy, report = self._now.checked.policy, self._now.checked.report
        settled = {*policy.fix, *policy.allow, *policy.drop}
        names = [
            name for name, rule in rules().items() if rule.fix and not rule.fix_only_if_named and name not in settled
        ]
        # On large data, a warning other than a secret is not worth a trial of its own.
        found = report.counts if self._now.is_small else {*report.errors, *report.counts.keys() & {SECRET}}
        if any(name in found for name in names):
            self._now = self._try(self._now, fix=(*self._own.fix, *names))

    def _apply_remedies(self) -> None:
        """Try the settings that rules name as their remedy, such as an exact mask."""
        for name, rule in rules().items():
            now = self._now
            # A set whose calls are not trained passes, and is useless. But a warning is not worth a long second check.
            is_wanted = name in now.checked.report.errors or (
                name == "untrained-calls" and now.is_small and self._is_live(name)
            )
            if not (is_wanted and rule.remedy and rule.reads is not Reads.SETTINGS):
                continue
            changes = {key: value for key, value in rule.remedy.items() if now.resolved.settings.value(key) != value}
            if changes:
                trial = self._try(self._now, **changes)
                if (
                    trial.checked.report.counts.get(name, 0) < now.checked.report.counts[name]
                    and trial.blocked().sum() <= now.blocked().sum()
                ):
                    self._now = trial

    def _is_live(self, rule: str) -> bool:
        checked = self._now.checked
        is_open = rule not in checked.policy.allow and rules()[rule].level > Level.HARMLESS
        return is_open and any(each.rule == rule and each.hint != LEFT_OUT for each in checked.report.findings)

    def _fit_long_rows(self) -> None:
        """Splitting loses no text, so truncating is chosen only where it keeps more rows."""
        if "too-long" not in self._now.checked.report.errors or self._own.overflow != "error":
            return
        best = self._try(self._now, overflow="split")
        tolerated = 0 if best.is_small else _LOST_SHARE * best.checked.report.rows_checked
        if best.checked.report.dropped.get("too-long", 0) > tolerated and Kind.TEXT not in best.kinds:
            best = max(best, self._try(self._now, overflow="truncate"), key=Recheck.lines_kept)
        self._now = best

    def _drop(self) -> None:
        """Drop as few rules as cover the rows that still have errors. A drop can uncover more, such as a duplicate."""
        for _ in range(_MOST_ROUNDS):
            now = self._now
            names = [name for name in now.checked.report.errors if name in ALWAYS_LEFT_OUT]
            rows = {name: now.blocked(name) for name in now.checked.report.errors if rules()[name].rows}
            while rows and (worst := max(rows, key=lambda name: rows[name].sum())) and rows[worst].any():
                names.append(worst)
                covered = rows.pop(worst)
                rows = {name: own & ~covered for name, own in rows.items()}
            if not names:
                return
            self._now = self._try(self._now, drop=(*now.resolved.settings.options.drop, *names))

    def _settle_the_run(self) -> None:
        """Remove the fixes that changed nothing, check the whole result with its plan, and cure what that finds."""
        changes: dict[str, Any] = {}
        if "fix" in self._now.changes:
            # A dropped row counts too: without its fix, the rule that drops it might not find it.
            bits = int(np.bitwise_or.reduce(self._now.checked.table["fixes"]))
            used = [name for name in edits_in(bits) if name in self._now.changes["fix"]]
            changes["fix"] = tuple(dict.fromkeys([*self._own.fix, *used]))
        for _ in range(_MOST_ROUNDS):
            if changes or self._now.checked is not self._failed:
                self._now = self._try(self._now, planning=True, **changes)
            settings = self._now.resolved.settings
            wanted = [
                item
                for finding in self._now.errors
                if not (finding.line and rules()[finding.rule].rows)
                for item in self._remedy(finding).items()
            ]
            # Of two sizes, such as the batch sizes that two small splits ask for, the smaller serves both.
            wanted.sort(key=lambda item: -item[1] if type(item[1]) is int else 0)
            changes = {name: value for name, value in dict(wanted).items() if settings.value(name) != value}
            if self._rejects_a_secret():
                changes["fix"] = (*settings.options.fix, SECRET)
            if not changes:
                return

    def _rejects_a_secret(self) -> bool:
        """Whether rejected.jsonl would get a secret, and the user has not said what to do with those."""
        checked = self._now.checked
        is_open = SECRET not in (*checked.policy.fix, *checked.policy.allow, *self._own.drop)
        return is_open and bool((rows_with_secrets(checked.table) & checked.selection.rejected).any())

    def _remedy(self, finding: Finding) -> dict[str, Any]:
        """The settings that cure a finding that no drop can: its rule's remedy, or the last that its hint names."""
        trainer = self._now.resolved.settings.trainer
        if finding.rule == "adapter-exists":
            names = (f"{trainer.adapter_path.rstrip('/')}-{number}" for number in count(2))
            return {"adapter_path": next(name for name in names if not os.path.lexists(name))}
        if remedy := rules()[finding.rule].remedy:
            return dict(remedy)
        if switch := _SWITCH_IN_HINT.search(finding.hint):
            return {switch[1].replace("-", "_"): False}
        named = [
            (flag.replace("-", "_"), value if value.isalpha() else int(value))
            for flag, value in _FLAG_IN_HINT.findall(finding.hint)
        ]
        return dict([pair for pair in named if pair[0] in TRAINER_FIELDS | OPTION_FIELDS][-1:])


def _as_flags(changes: dict[str, Any], settings: Settings) -> list[str]:
    words = []
    for name, value in changes.items():
        if isinstance(value, tuple):
            # A flag adds to the same flag, but replaces a recipe's list.
            own = settings.value(name)
            items = (
                value if name not in settings.flags and value != own else [each for each in value if each not in own]
            )
            words += [word for item in items for word in (flag_name(name), item)]
        elif isinstance(value, bool):
            words.append(flag_name(name if value else f"no_{name}"))
        else:
            words += [flag_name(name), str(value)]
    return words
