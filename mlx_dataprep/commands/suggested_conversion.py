"""The suggestion's first step: the --type and --map that certainly read the faulty rows, if there are any."""

from contextlib import suppress

from mlx_dataprep.checking.conversion_advice import TRANSCRIPT, likely_conversion
from mlx_dataprep.commands.trials import MOST_ROUNDS, Recheck, Rechecker
from mlx_dataprep.errors import DataprepError
from mlx_dataprep.findings import Remedy
from mlx_dataprep.records import Kind
from mlx_dataprep.rules.registry import Reads, remedies_of, rules, safe_remedy

_PASTED_SHARE = 0.1  # on large data, the share of pasted lines that makes a trial of --type auto worth its time


class UsersChoice(Exception):
    """Only the user knows the way forward, so nothing is suggested. The hints name the candidates."""


def convert(now: Recheck, runner: Rechecker) -> Recheck:
    """The trial that reads most rows, of the types that the faulty ones look like. A pipe or a copy stays as it is."""
    if now.is_pipe or now.resolved.copy:
        return now
    settings = now.resolved.settings
    if settings.options.type == TRANSCRIPT and not settings.mix.get("datasets"):
        return _with_certain_mapping(now, runner)
    trials = [_with_named_type(now, runner)]
    curable = {fault.rule for fault in now.errors if (remedy := safe_remedy(fault)) and "type" in remedy.changes}
    curable |= now.checked.report.errors.keys() & {"foreign-container"}
    # A few lines of pasted JSON are not worth a long second check.
    is_worthwhile = now.is_small or now.blocked("invalid-json").mean() > _PASTED_SHARE
    is_wanted = curable - {"invalid-json"} or (curable and is_worthwhile)
    is_open = not settings.options.type and not all(spec.type for spec in now.resolved.request.specs)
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
    """Whether messages are joined, or ought to be, while a speaker, a column, an order or an id may be misread."""
    sources = [each.staged for each in now.checked.table.inputs if each.staged]
    is_transcript = any(source.type == TRANSCRIPT for source in sources)
    return any(source.is_in_doubt for source in sources) or any(
        (is_transcript and fault.rule == "unknown-role")
        or any(remedy.changes.get("type") == TRANSCRIPT for remedy in fault.remedies)
        for fault in now.live_faults
    )


def _with_named_type(now: Recheck, runner: Rechecker) -> Recheck | None:
    """Try a type that --type auto never chooses, such as transcript."""
    if any(spec.type or spec.mapping for spec in now.resolved.request.specs):
        return None
    # A long or repeated row is no reason to convert the data.
    about_form = [name for name, rule in rules().items() if rule.reads not in (Reads.LENGTH, Reads.DATASET)]
    if not (remedy := likely_conversion(now.checked.table, now.blocked(*about_form))):
        return None
    if not remedy.keeps_meaning:
        raise UsersChoice
    with suppress(DataprepError):
        return _with_certain_mapping(runner.run(now, **now.changes_for(remedy)), runner)
    return None


def _with_certain_mapping(trial: Recheck, runner: Rechecker) -> Recheck:
    """Add each --map that the join is sure of. It has seen every row, and so also a rare speaker or staff note."""
    for _ in range(MOST_ROUNDS):
        remedies = list(filter(None, map(safe_remedy, trial.live_faults)))
        if any(fault.rule == "role-order" for fault in trial.errors):
            remedies += [
                remedy for each in trial.checked.table.inputs if each.staged for remedy in each.staged.remedies
            ]
        pairs = tuple(pair for each in remedies if each.changes.keys() == {"map"} for pair in each.args[1::2])
        if not (changes := trial.changes_for(Remedy.safe(map=pairs))):
            break
        trial = runner.run(trial, **changes)
    if is_in_doubt(trial):
        raise UsersChoice
    return trial
