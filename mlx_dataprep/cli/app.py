"""The entry point: runs the command, and turns every foreseeable failure into a message and an exit status.

Everything but the standard library is imported inside `main`, so that Ctrl-C during the imports ends quietly too.
"""

import atexit
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, NoReturn

from mlx_dataprep.version import __version__

if TYPE_CHECKING:
    import typer

# Command `name` is the function `name` of the module `cli.name`. Those modules import heavy things only when they run.
COMMANDS = {
    "The four steps": ("check", "train", "eval", "ship"),
    "Set up": ("init", "doctor"),
    "Look closer": ("status", "show", "explain", "compare", "diff", "verify"),
    "Get data into shape": ("convert", "split", "freeze", "export"),
}
_INTERRUPTED = 128 + signal.SIGINT


def build_app(only: str | None = None) -> "typer.Typer":
    """Build the Typer app. A known command is built alone, since building all flags costs more than a small check."""
    import typer

    from mlx_dataprep.cli import console
    from mlx_dataprep.cli.help import Command, Overview

    app = typer.Typer(
        cls=Overview,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def print_version(wanted: bool) -> None:
        if wanted:
            console.say(f"mlx-dataprep {__version__}")
            raise typer.Exit

    @app.callback()
    def root(
        version: Annotated[
            bool, typer.Option("--version", callback=print_version, is_eager=True, help="Show the version.")
        ] = False,
    ) -> None:
        """Fine-tune with mlx_lm.lora: check the data, train, evaluate, and ship."""

    panels = {name: panel for panel, names in COMMANDS.items() for name in names}
    for name in [only] if only in panels else panels:
        module = importlib.import_module(f"mlx_dataprep.cli.{name}")
        command = getattr(module, name)
        if only in ("--help", "-h"):
            command = _without_flags(command)
        app.command(name, cls=getattr(module, "Parser", Command), rich_help_panel=panels[name])(command)
    return app


def _without_flags(command: object) -> Callable[[], None]:
    def listed() -> None: ...

    listed.__doc__ = command.__doc__
    return listed


class _Interrupt:
    """Handles Ctrl-C, and remembers it: an interrupted import often raises some other error in its place."""

    happened = False

    def __call__(self, *_: object) -> NoReturn:
        self.happened = True
        raise KeyboardInterrupt


def main() -> None:
    interrupt = _Interrupt()
    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)
        _prepare_process()
        build_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="mlx-dataprep")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception as error:
        if interrupt.happened:
            sys.exit(_INTERRUPTED)
        if (message := _describe(error)) is None:
            raise
        from mlx_dataprep.cli import console

        console.progress.note(f"error: {message}")
        sys.exit(console.COULD_NOT_RUN)


def _prepare_process() -> None:
    # In the C locale, Python may take file names for ASCII, and could then neither print nor store the others.
    if sys.getfilesystemencoding() == "ascii":
        os.execve(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    _reopen_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    gc.set_threshold(200_000)  # rows and imports make many objects and few cycles
    atexit.register(gc.freeze)  # skips the collection at exit
    # Unwind as on Ctrl-C, so that drafts and workers are cleared.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def _reopen_closed_streams() -> None:
    """Point a closed standard stream at /dev/null. Otherwise the next file to be opened would get its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", closefd=False))


def _describe(error: Exception) -> str | None:
    """The message for a failure that a user can cause. None for a bug, which keeps its traceback."""
    from mlx_dataprep.errors import DataprepError

    if isinstance(error, MemoryError):
        return "Out of memory. Lower --workers or --max-line-bytes."
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."
    return str(error) if isinstance(error, DataprepError) else None
