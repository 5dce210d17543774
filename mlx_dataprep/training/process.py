"""Runs a command so that nothing it starts can outlive this process."""

import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

Echo = Callable[[bytes], None]
GRACE_SECONDS = 5
_TICK_SECONDS = 0.5
_TAIL_BYTES = 2**14
_ESCAPE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
_UNFINISHED_ESCAPE = re.compile(rb"\x1b(\[[0-?]{0,40})?\Z")
# This shell leads the command's process group, and kills the group when its input closes. The system closes it even if
# we are killed. A thread in the trainer could not do this: it cannot run while MLX holds the interpreter.
_WATCHDOG = ["/bin/sh", "-c", "trap '' HUP INT TERM TSTP; echo; read line; kill -s KILL 0"]


@dataclass
class Exit:
    status: int = 0  # negative for a signal
    tail: str = ""  # the end of what it wrote to the pipe
    interrupt: int | None = None  # the signal that we received and passed on


def without_colour(echo: Echo) -> Echo:
    """Wrap `echo` to remove terminal escape codes, which mlx-lm and mlx.launch print even into a file."""
    held = b""

    def plain(chunk: bytes) -> None:
        nonlocal held
        text = _ESCAPE.sub(b"", held + chunk)
        cut = unfinished.start() if (unfinished := _UNFINISHED_ESCAPE.search(text)) else len(text)
        held = text[cut:]
        echo(text[:cut])

    return plain


@contextmanager
def process_group() -> Iterator[int]:
    """A group for `Popen(process_group=...)`. Its processes are killed when the block ends, or when this one dies."""
    with subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as watchdog:
        assert watchdog.stdout
        watchdog.stdout.readline()  # its traps are set
        yield watchdog.pid


def watch(
    command: list[str],
    echo: Echo,
    *,
    direct: bool,
    env: dict[str, str] | None = None,
    tick: Callable[[], None] = lambda: None,
) -> Exit:
    """Run the command, pass its output to `echo`, and call `tick` while waiting.

    With `direct` its stdout is our stderr, a terminal.
    """
    result = Exit()
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as output, ExitStack() as afterwards:
        reader = threading.Thread(target=_drain, args=(output, echo, result), daemon=True)
        # The handlers come first: a script's `&` has us ignore SIGINT, and the command would inherit that.
        with process_group() as group, _forwarding(group, result):
            with open(writing, "wb") as sink:
                # Its input stays open and silent: mlx.launch spins on a closed one.
                child = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=2 if direct else sink,
                    stderr=sink,
                    process_group=group,
                    env=os.environ | (env or {}),
                )
            reader.start()
            afterwards.callback(reader.join, GRACE_SECONDS)
            afterwards.callback(child.communicate)
            while child.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_TICK_SECONDS)
                tick()
            result.status = child.returncode
    return result


def _drain(output: IO[bytes], echo: Echo, result: Exit) -> None:
    tail = b""
    with suppress(ValueError):  # closed on us, because a process that left the group still holds the other end
        while chunk := output.read(_TAIL_BYTES):
            tail = (tail + chunk)[-_TAIL_BYTES:]
            result.tail = tail.decode(errors="replace")
            if result.interrupt is None:
                with suppress(OSError, ValueError):  # our own output is closed
                    echo(chunk)


@contextmanager
def _forwarding(group: int, result: Exit) -> Iterator[None]:
    """Forward signals to the group. A second interrupt, or the end of the grace period, kills it."""

    def send(number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)

    def interrupt(number: int, _: object) -> None:
        again, result.interrupt = result.interrupt, result.interrupt or number
        send(signal.SIGKILL if again else number)
        if not again:
            deadline.start()

    def suspend(number: int, _: object) -> None:
        send(number)
        os.kill(os.getpid(), signal.SIGSTOP)
        send(signal.SIGCONT)

    deadline = threading.Timer(GRACE_SECONDS, send, [signal.SIGKILL])
    handlers = {signal.SIGINT: interrupt, signal.SIGTERM: interrupt, signal.SIGTSTP: suspend}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        handlers[signal.SIGHUP] = interrupt
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        handlers = {}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        deadline.cancel()
        for number, previous in before.items():
            signal.signal(number, previous)
