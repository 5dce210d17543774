"""Runs a sweep by successive halving.

Each candidate is an ordinary run in a folder of its own, which pauses at the end of a round and is resumed if it
survives. So the winner is the adapter that a direct run with its settings gives. The sweep's record holds every round's
result, and a resumed sweep goes through the rounds again, skipping those.
"""

import json
import math
from contextlib import suppress
from dataclasses import replace

import msgspec

from mlx_dataprep.errors import SourceError, UsageError
from mlx_dataprep.preflight.adapter_files import ADAPTER_CONFIG
from mlx_dataprep.progress import SILENT
from mlx_dataprep.records import Json
from mlx_dataprep.runs.folder import losses, now
from mlx_dataprep.runs.record import RECORD, Candidate, Record, Round
from mlx_dataprep.runs.status import iterations_done
from mlx_dataprep.storage.atomic import atomic_file, remove
from mlx_dataprep.trainer.job import TrainerReport
from mlx_dataprep.training.launch import Launch, recorded_settings
from mlx_dataprep.training.resume import resume_point, resumed, rewind
from mlx_dataprep.training.supervisor import Ended, Listener, claimed, recording, supervise, with_reference
from mlx_dataprep.training.sweep_plan import plan_rounds, with_candidate

_CURVE_POINTS = 60
_SCALE_THE_LOSS = {"beta", "gamma"}


def settings_text(values: Json) -> str:
    return " ".join(
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in values.items()
    )


def ranks_by_accuracy(candidates: list[Candidate]) -> bool:
    """Losses under different β or γ cannot be compared."""
    return bool(_SCALE_THE_LOSS & candidates[0].settings.keys())


def contenders(candidates: list[Candidate], rounds: list[tuple[int, int]]) -> list[Candidate]:
    """Those that are still in the first round that is not over, or after the last round the winner."""
    by_accuracy, entrants = ranks_by_accuracy(candidates), candidates
    for index, keep in enumerate([*(count for count, _ in rounds[1:]), 1]):
        if any(len(each.rounds) <= index and not each.has_failed for each in entrants):
            break
        scored = [(each.rounds[index], each) for each in entrants if len(each.rounds) > index]
        scored.sort(key=lambda pair: (-(pair[0].reward_accuracy or 0) * by_accuracy, pair[0].val_loss))
        entrants = [each for _, each in scored][:keep]
        if all(each.has_failed for each in entrants):  # they all failed later, so the next best take their place
            entrants = [each for _, each in scored if not each.has_failed][:keep]
    return [each for each in entrants if not each.has_failed]


def run_sweep(run: Launch, listener: Listener) -> Ended:
    """The caller holds `locked_folder`."""
    if run.record.winner:  # it was killed while the winner's files were moved
        return _promote(run, claimed(run.record))
    with recording(run) as record:
        stopped = _halve(replace(run, job=with_reference(run), record=record), listener)
        if stopped:
            record.outcome, record.message = stopped.report.outcome, stopped.report.message
    return stopped._replace(record=record) if stopped else _promote(run, record)


def _halve(run: Launch, listener: Listener) -> Ended | None:
    """Train one candidate at a time until one has won. Return what stopped the sweep, if anything did."""
    candidates, trainer = run.record.sweep or [], run.job.trainer
    rounds = plan_rounds(len(candidates), trainer.iters, trainer.grad_accumulation_steps)
    while remaining := contenders(candidates, rounds):
        for each in candidates:
            if not each.has_failed:
                each.outcome = "running" if each in remaining else "beaten"
        candidate = min(remaining, key=lambda each: len(each.rounds))
        if (passed := len(candidate.rounds)) == len(rounds):
            candidate.outcome = "won"
            return None
        run.folder.update(run.record)
        number, end = candidates.index(candidate) + 1, rounds[passed][1]
        if candidate.stopped_early or (passed and candidate.rounds[-1].iteration == end):
            candidate.rounds.append(candidate.rounds[-1])
            continue
        name = settings_text(candidate.settings)
        listener.progress.note(f"Sweep, round {passed + 1} of {len(rounds)}: {name} trains to iteration {end:,}.")
        own = _candidate_run(run, number, end)
        ended = supervise(own, listener)
        if not _take_result(candidate, own, ended):
            return ended
        if ended.interrupt:  # it came just as the round ended
            return ended._replace(report=TrainerReport("interrupted", "Stopped by a signal."))
        if candidate.has_failed:
            listener.progress.note(f"{name} is out. {ended.report.message}")
    run.folder.delete_candidates()
    if any(each.outcome == "out-of-memory" for each in candidates):
        return Ended(run.record, TrainerReport("failed", "No candidate is left. Add --fit, or sweep lighter values."))
    return Ended(run.record, TrainerReport("non-finite", "Every candidate reached NaN. Sweep lower learning rates."))


def _candidate_run(run: Launch, number: int, end: int) -> Launch:
    """A candidate's run up to iteration `end`, from its newest sound weights if it has any."""
    folder, values = run.folder.candidate(number), (run.record.sweep or [])[number - 1].settings
    settings = with_candidate(run.settings, values)
    job = replace(
        run.job,
        trainer=replace(settings.trainer, adapter_path=str(folder.path.absolute())),
        options=settings.options,
        pause_at=end,
    )
    record = msgspec.structs.replace(run.record, settings=recorded_settings(settings), sweep=None)
    own = Launch(job, record, str(folder.path))
    try:
        point = resume_point(folder, record, job, SILENT)
    except (UsageError, SourceError):  # it has nothing to resume from
        remove(folder.path)
        return own
    rewind(folder, point)
    return resumed(own, point)


def _take_result(candidate: Candidate, run: Launch, ended: Ended) -> bool:
    """Enter how a candidate's round ended. Return False for an ending that is not the candidate's own doing."""
    record, report, metrics = ended.record, ended.report, run.folder.metrics()
    trained = losses(metrics, "train_loss")
    candidate.curve = trained[:: -max(math.ceil(len(trained) / _CURVE_POINTS), 1)][::-1]
    candidate.iterations = iterations_done(record, metrics)
    if report.outcome == "non-finite" or report.cause == "memory":
        candidate.outcome, candidate.val_loss = "out-of-memory" if report.cause else "non-finite", None
    elif report.outcome == "finished" and (values := report.last_validation):
        loss, accuracy = values["loss"], values.get("reward_accuracy")
        is_over = record.stopped_early or run.job.end == run.job.trainer.iters
        if record.keep_best and (best := record.best) and (is_over or best.val_loss < loss):
            loss, accuracy = best.val_loss, dict(losses(metrics, "val_reward_accuracy")).get(best.iteration)
        candidate.val_loss, candidate.stopped_early = loss, record.stopped_early
        candidate.rounds.append(Round(candidate.iterations, loss, accuracy))
    else:
        return False
    return True


def _promote(run: Launch, record: Record) -> Ended:
    """Move the winner's files into the adapter's folder. If this is cut short, it can be done again."""
    assert record.sweep and record.winner
    folder, source = run.folder, run.folder.candidate(record.sweep.index(record.winner) + 1)
    won = source.current_record()
    folder.take_over(delete=run.job.overwrite)
    with suppress(FileNotFoundError):
        config = json.loads((source.path / ADAPTER_CONFIG).read_bytes()) | {
            "adapter_path": run.job.trainer.adapter_path
        }
        with atomic_file(source.path / ADAPTER_CONFIG) as draft:
            draft.write_text(json.dumps(config, indent=4))
    for path in source.path.iterdir():
        if path.name != RECORD:
            path.replace(folder.path / path.name)
    whole = {name: getattr(record, name) for name in ("started", "sweep", "pid", "pid_started")}
    final = msgspec.structs.replace(won, ended=now(), resumed_from=None, **whole)
    folder.end(final)
    folder.delete_candidates()
    return Ended(final, TrainerReport("finished"))
