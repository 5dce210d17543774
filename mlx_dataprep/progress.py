"""Progress reports from code that may not print."""

from collections.abc import Callable
from dataclasses import dataclass, replace


class Progress:
    """Silent. The command line passes a subclass that writes to stderr."""

    prints = False  # whether other libraries may draw their own progress on stderr

    def start(self, label: str, total: int | None = None) -> None:
        """Begin a step of `total` bytes, or of unknown size. This ends the step before it."""

    def count(self, label: str, total: int, unit: str = "row") -> None:
        """Begin a step of `total` rows or other units, which `advance` then counts."""

    def advance(self, amount: int) -> None:
        """Count more bytes or units of the current step as done."""

    def finish(self) -> None:
        """End the current step."""

    def note(self, message: str) -> None:
        """Tell the user something that is not a result."""


SILENT = Progress()


@dataclass(frozen=True)
class ProgressEvent:
    """What a library call passes to its `progress` callback: how far a step is, and perhaps a note for the user."""

    step: str = ""
    done: int = 0
    total: int | None = None
    unit: str = "byte"
    note: str | None = None


ProgressCallback = Callable[[ProgressEvent], object]


class _CallingBack(Progress):
    def __init__(self, callback: ProgressCallback) -> None:
        self._callback, self._now = callback, ProgressEvent()

    def _report(self, event: ProgressEvent) -> None:
        self._now = event
        self._callback(event)

    def start(self, label: str, total: int | None = None) -> None:
        self._report(ProgressEvent(label, 0, total))

    def count(self, label: str, total: int, unit: str = "row") -> None:
        self._report(ProgressEvent(label, 0, total, unit))

    def advance(self, amount: int) -> None:
        self._report(replace(self._now, done=self._now.done + amount))

    def note(self, message: str) -> None:
        self._callback(replace(self._now, note=message))


def reporting_to(callback: ProgressCallback | None) -> Progress:
    """The `Progress` for a library call's `progress` argument."""
    return _CallingBack(callback) if callback else SILENT
