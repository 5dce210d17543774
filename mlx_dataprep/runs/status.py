"""How far a run has come, going by its record and its metrics."""

import msgspec

from mlx_dataprep.records import Json
from mlx_dataprep.runs.advice import advice
from mlx_dataprep.runs.folder import RunFolder, losses
from mlx_dataprep.runs.record import Record, as_json

_LATEST_SPEEDS = 10


class RunStatus(msgspec.Struct):
    """In an unfinished sweep, the counts are those of all candidates together."""

    folder: RunFolder
    record: Record
    metrics: list[Json]
    done: int
    planned: int
    seconds_left: float | None  # without validation

    @property
    def is_sweeping(self) -> bool:
        return bool(self.record.sweep) and not (self.record.winner and self.record.last_iteration)

    def latest(self, name: str) -> float | None:
        return next((value for _, value in reversed(losses(self.metrics, name))), None)

    def to_json(self) -> Json:
        """What `status --json` prints."""
        figures = {name: self.latest(name) for name in ("train_loss", "val_loss")}
        progress = {"iteration": self.done, "seconds_left": self.seconds_left}
        return as_json(self.record) | progress | figures | {"advice": advice(self.record, self.metrics)}


def run_status(folder: RunFolder, record: Record) -> RunStatus:
    metrics = timed = folder.metrics()
    status = RunStatus(folder, record, metrics, iterations_done(record, metrics), record.settings["iters"], None)
    if status.is_sweeping:
        status.record = record = msgspec.convert(msgspec.to_builtins(record), Record)
        for number, candidate in enumerate(record.sweep or (), 1):
            own = folder.candidate(number).metrics()  # the record is written only between a candidate's rounds
            candidate.iterations = max([candidate.iterations, *(line["iteration"] for line in own)])
            timed = [*timed, *own]
        status.done = sum(each.iterations for each in record.sweep or ())
        status.planned = max(record.sweep_iterations or 0, status.done)
    speeds = [speed for _, speed in losses(timed, "iterations_per_second") if speed][-_LATEST_SPEEDS:]
    if record.outcome == "running" and speeds:
        status.seconds_left = (status.planned - status.done) * sum(1 / speed for speed in speeds) / len(speeds)
    return status


def iterations_done(record: Record, metrics: list[Json]) -> int:
    return max([record.last_iteration or record.saved_iteration or 0, *(line["iteration"] for line in metrics)])


def duration_text(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{max(round(seconds), 1)} s"
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"
