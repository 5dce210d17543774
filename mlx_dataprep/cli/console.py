"""Prints results to stdout, and progress and notes to stderr."""

import errno
import json
import os
import sys
import time
from typing import TextIO

from mlx_dataprep.errors import OutputError
from mlx_dataprep.findings import plural, size_text
from mlx_dataprep.progress import Progress
from mlx_dataprep.reports.text import printable

PASSED, FAILED, COULD_NOT_RUN, TRAINER_FAILED = range(4)
_NO_READER = (errno.EPIPE, errno.EBADF, errno.EIO, errno.ECONNRESET)


def use_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def say(text: str = "") -> None:
    """Print a result, with control characters escaped."""
    show(printable(text))


def show(text: str) -> None:
    """Print a result that is escaped already, and may be coloured."""
    _write(sys.stdout, text + "\n")


def say_json(value: object) -> None:
    show(json.dumps(value, indent=2, allow_nan=False))


def note(text: str) -> None:
    _write(sys.stderr, printable(text) + "\n")


def _write(stream: TextIO, text: str) -> None:
    """Write at once. If the reader is gone, as after `head`, the work goes on and the exit status is unchanged."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and error.errno not in _NO_READER:
            raise OutputError(f"Cannot write the output: {error.strerror}. Redirect it elsewhere.") from None


class StderrProgress(Progress):
    """One line redrawn on a terminal, a line every few seconds in a log, and nothing for quick work."""

    prints = True

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._label, self._total, self._done = "", 0, 0
        self._unit: str | None = None  # None for bytes
        self._due = 0.0
        self._drawn = False

    def start(self, label: str, total: int | None = None) -> None:
        self.finish()
        self._label, self._total, self._done = label, total or 0, 0
        self._unit = None
        self._due = time.monotonic() + (0.3 if self._live else 2)
        if self._live and total is None:
            self._draw(f"{label}...")

    def count(self, label: str, total: int, unit: str = "row") -> None:
        self.start(label, total)
        self._unit = unit

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + (0.1 if self._live else 5)
            done = f"{self._done:,}" if self._unit else size_text(self._done)
            total = plural(self._total, self._unit) if self._unit else size_text(self._total)
            share = f" of {total} ({min(self._done / self._total, 1):.0%})" if self._total else ""
            self._draw(f"{self._label}: {done}{share}")

    def finish(self) -> None:
        if self._drawn:
            self._draw("")
            self._drawn = False

    def note(self, message: str) -> None:
        self.finish()
        note(message)

    def _draw(self, text: str) -> None:
        _write(sys.stderr, f"\r\x1b[K{printable(text)}" if self._live else printable(text) + "\n")
        self._drawn = self._live


progress = StderrProgress()
