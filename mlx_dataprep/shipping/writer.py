"""What a shipping format has to provide."""

import shlex
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from mlx_dataprep.errors import UsageError, program
from mlx_dataprep.progress import Progress
from mlx_dataprep.shipping.adapter import Adapter
from mlx_dataprep.shipping.chat import ChatSetup
from mlx_dataprep.shipping.checkpoint import Checkpoint
from mlx_dataprep.shipping.options import FormatOptions
from mlx_dataprep.shipping.original import find_original, first_difference
from mlx_dataprep.shipping.proof import Mismatch, MismatchCause, Precision
from mlx_dataprep.shipping.readback import read_model
from mlx_dataprep.shipping.readings import LogProbs, ProofRow, Runtime


@dataclass(frozen=True)
class Cargo:
    """What there is to ship."""

    adapter: Adapter
    trained: Checkpoint  # the model that the adapter was trained on
    chat: ChatSetup
    name: str  # for files and for other programs' lists of models
    context: int  # the run's longest sequence
    has_tools: bool
    is_supervised: bool


@dataclass
class Writer(ABC):
    """One format. Making a writer refuses, before any long work, what the format cannot hold."""

    cargo: Cargo
    options: FormatOptions
    progress: Progress
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    name: ClassVar[str]
    takes: ClassVar[tuple[str, ...]]  # of the FormatOptions
    library: ClassVar[str]  # as the Hub calls it
    judge: ClassVar[str] = "MLX, reading the written files back"

    @property
    def base(self) -> Checkpoint:
        """The model that the card names."""
        return self.cargo.trained

    @abstractmethod
    def precisions(self) -> list[Precision]:
        """Those to try, smallest first."""

    @abstractmethod
    def bytes_needed(self, precision: Precision) -> int:
        """The most disk space that `write` takes at any time."""

    def base_mismatch(self) -> Mismatch | None:
        """Check any other copy of the base model that the format builds on."""
        return None

    def control(self, scratch: Path, precision: Precision, rows: list[ProofRow]) -> LogProbs | None:
        """Read the same export without the adapter. None if that is the trained model itself."""
        return None

    @abstractmethod
    def write(self, folder: Path, precision: Precision) -> None: ...

    @abstractmethod
    def open(self, folder: Path, precision: Precision, rows: list[ProofRow]) -> AbstractContextManager[Runtime]:
        """Load what was written, from the files alone. Raises `ModelError` if its runtime could not."""

    @abstractmethod
    def usage(self, folder: str, precision: Precision) -> tuple[str, str]:
        """How to use the result, for its card: a language, and code in it."""

    def next_commands(self, folder: Path, precision: Precision) -> list[list[str]]:
        return [[program("hf"), "upload", self.cargo.name, str(folder), ".", "--private"]]

    def hint(self, cause: MismatchCause, precision: Precision) -> str:
        """The way forward from a failed proof."""
        serve = [program("mlx_lm.server"), "--model", str(self.cargo.trained.files.folder)]
        serve += ["--adapter-path", str(self.cargo.adapter.folder)]
        return f"Try another --format, or serve the adapter as it is: {shlex.join(serve)}"

    def refuse(self, what: str, instead: str) -> UsageError:
        return UsageError(f"--format {self.name} cannot hold {what}. Use {instead}.")

    def require_jinja(self) -> None:
        if self.cargo.chat.is_chat and not self.cargo.chat.templates:
            raise self.refuse("this model's chat template, which is Python code in mlx-lm", "--format mlx")


class OriginalWriter(Writer):
    """A format that builds on the checkpoint as its maker published it, which may not be the one that was trained."""

    takes = ("base",)

    @cached_property
    def base(self) -> Checkpoint:
        return find_original(self.cargo.trained, self.options.base, self.progress)

    @property
    def _is_trained(self) -> bool:
        return self.base.files.folder == self.cargo.trained.files.folder

    def base_mismatch(self) -> Mismatch | None:
        if self._is_trained or not (difference := first_difference(self.cargo.trained, self.base, self.progress)):
            return None
        message = f"{self.cargo.trained.files.id} was not made from {self.base.files.id}: {difference}."
        return Mismatch("another-base", message, "Name its original with --base, or use --format mlx.")

    def control(self, scratch: Path, precision: Precision, rows: list[ProofRow]) -> LogProbs | None:
        return None if self._is_trained else read_model(self.base.load, rows, "the original model", self.progress)

    def hint(self, cause: MismatchCause, precision: Precision) -> str:
        if self._is_trained or cause not in ("another-base", "wrong-weights", "lost-adapter"):
            return super().hint(cause, precision)
        return f"The adapter does not carry over to {self.base.files.id}. Check --base, or use --format mlx."
