"""The suggestion's first step: the --type and --map that certainly read the faulty rows, if there are any."""

from contextlib import suppress
from typing import Any

from mlx_dataprep.checking.conversion_advice import TRANSCRIPT, likely_conversion
from mlx_dataprep.commands.trials import MOST_ROUNDS, Recheck, Rechecker
from mlx_dataprep.errors import DataprepError
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.registry import Reads, remedies_of, rules, safe_remedy
from mlx_dataprep.settings.dataset import parse_mapping
from mlx_dataprep.settings.fields import coerce
from mlx_dataprep.settings.merge import OPTION_FIELDS

_PASTED_SHARE = 0.1  # on large data, the share of pasted lines that makes a trial of --type auto worth its time
# With one of these, a converted row may not be what its source meant.
_DOUBTS = ("unknown-role", "unused-field", "rounded-id")


class UsersChoice(Exception):
    """Only the user knows the way forward, so nothing is suggested. The hints name the candidates."""


def convert(now: Recheck, runner: Rechecker) -> Recheck:
    """The trial that reads most rows, of the types that the faulty ones look like. A pipe or a copy stays as it is."""
    if now.is_pipe or now.resolved.copy:
        return now
    trials = [_with_named_type(now, runner)]
    curable = {fault.rule for fault in now.errors if (remedy := safe_remedy(fault)) and "type" in remedy.changes}
    curable |= now.checked.report.errors.keys() & {"foreign-container"}
    # A few lines of pasted JSON are not worth a long second check.
    is_worthwhile = now.is_small or now.blocked("invalid-json").mean() > _PASTED_SHARE
    is_wanted = curable - {"invalid-json"} or (curable and is_worthwhile)
    is_open = not now.resolved.settings.options.type and not all(spec.type for spec in now.resolved.request.specs)
    if is_wanted and is_open and (trials[0] is None or any(trials[0].losses())):
        with suppress(DataprepError):
            trials.append(runner.run(now, type="auto"))
    # Read as chats, rows that are labelled as bad answers would pass, and be learned.
    has_labels = any(each.changes.get("type") == "kto" for fault in now.errors for each in remedies_of(fault))
    safe = [each for each in trials if each and (not has_labels or each.kinds == {Kind.KTO})]
    best = min([now, *safe], key=Recheck.losses)
    if best is not now and (is_in_doubt(best) or any(fault.rule == "unused-field" for fault in best.live_faults)):
        raise UsersChoice
    return best


def is_in_doubt(now: Recheck) -> bool:
    """Whether a transcript has a speaker, a column or an id that may be misread."""
    is_transcript = any(each.staged and each.staged.type == TRANSCRIPT for each in now.checked.table.inputs)
    return is_transcript and any(fault.rule in _DOUBTS for fault in now.live_faults)


def _with_named_type(now: Recheck, runner: Rechecker) -> Recheck | None:
    """Try a type that --type auto never chooses, such as transcript."""
    trial, settings = now, now.resolved.settings
    is_transcript = settings.options.type == TRANSCRIPT and not settings.mix.get("datasets")
    if not is_transcript and any(spec.type or spec.mapping for spec in now.resolved.request.specs):
        return None
    # A long or repeated row is no reason to convert the data.
    about_form = [name for name, rule in rules().items() if rule.reads not in (Reads.LENGTH, Reads.DATASET)]
    # The sample may lack a rare speaker, whose conversations are then the next sample.
    with suppress(DataprepError):
        for _ in range(MOST_ROUNDS):
            options = trial.resolved.settings.options
            rows = trial.blocked("unknown-role") if options.type else trial.blocked(*about_form)
            found = likely_conversion(trial.checked.table, rows, parse_mapping(options.map))
            if found and not getattr(found, "safe", True):
                raise UsersChoice
            if not found or (options.type and (found.type != TRANSCRIPT or not found.map)):
                break
            changes: dict[str, Any] = {} if options.type else {"type": found.type}
            if found.map:
                changes["map"] = coerce(OPTION_FIELDS["map"], [*options.map, *found.map])
            trial = runner.run(trial, **changes)
    if is_in_doubt(trial) and "unknown-role" in trial.checked.report.errors:
        raise UsersChoice
    return None if trial is now else trial
