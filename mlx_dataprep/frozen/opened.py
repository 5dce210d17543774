"""Opens whatever the user named as the data, a frozen copy included, and takes it through check and freeze."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlx_dataprep.errors import DataprepError, UsageError
from mlx_dataprep.findings import Finding
from mlx_dataprep.frozen.manifest import is_sealed
from mlx_dataprep.frozen.reuse import inherit, model_notes, remember_local, serves_as_it_is
from mlx_dataprep.frozen.verify import Verification, verify
from mlx_dataprep.frozen.writer import FrozenCopy, write_copy
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.pipeline.check import Checked, Purpose, find_model, run_check
from mlx_dataprep.pipeline.inputs import Request, find_sources, named_data
from mlx_dataprep.pipeline.report import Report
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.records import Json
from mlx_dataprep.rules.catalog import Waivers
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.sources.blocks import changed


class Tampered(DataprepError):
    """A frozen copy fails verification. To `check`, `freeze` and `train` that is a failed check."""

    def __init__(self, problems: list[Finding]) -> None:
        super().__init__(problems)
        self.problems = problems

    def __str__(self) -> str:
        return f"{self.problems[0].file}: {self.problems[0].message} {self.problems[0].hint}"

    @property
    def report(self) -> Report:
        counts = dict(Counter(problem.rule for problem in self.problems))
        return Report(False, self.problems, counts, counts)


@dataclass(frozen=True)
class Opened:
    settings: Settings
    request: Request
    model: ModelFiles | None
    progress: Progress = SILENT
    copy: Verification | None = None  # the frozen copy that is the data
    earlier: Json = field(default_factory=dict)  # its manifest, or that of a folder made by `split`

    @classmethod
    def open(
        cls, paths: Sequence[str], settings: Settings, progress: Progress = SILENT, *, needs_model: str | None = None
    ) -> "Opened":
        """`needs_model` names the command, if it cannot do without one."""
        Waivers.of(settings.options)
        named = named_data(paths, settings)
        copy, earlier = None, {}
        notes: list[str] = []
        if len(named) == 1 and is_sealed(folder := Path(named[0])):
            progress.start(f"Verifying {folder}")
            found = verify(folder)
            # A split is an ordinary folder, free to be edited. An export is no data to check.
            if found.manifest.get("kind") == "split":
                earlier = found.manifest if found.ok else {}
            elif not found.ok:
                raise Tampered(found.problems)
            elif found.manifest["kind"] == "frozen":
                copy, earlier = found, found.manifest
                settings, notes = inherit(settings, earlier, folder)
        request = find_sources(named, settings, progress)
        if needs_model and settings.trainer.model is None:
            raise UsageError(" ".join([f"{needs_model} needs a model.", *(notes[-1:] or ["Add --model."])]))
        model = find_model(settings, progress)
        request.notes[:0] = notes + (model_notes(earlier, model, copy.path) if copy else [])
        return cls(settings, request, model, progress, copy, earlier)

    @contextmanager
    def check(self, purpose: Purpose = Purpose()) -> Iterator[Checked]:  # noqa: B008
        purpose = replace(
            purpose,
            is_frozen=self.copy is not None,
            repeats_intended=bool((self.earlier.get("changes") or {}).get("repeated")),
            turns_expanded=(self.earlier.get("policies") or {}).get("turns") == "each",
        )
        with run_check(self.request, self.settings, self.model, purpose, self.progress) as checked:
            # The check read the files on its own, so it must have seen what was verified.
            if self.copy:
                hashes = {entry["sha256"] for entry in self.earlier["files"].values()}
                if any(file.sha256 not in hashes for each in checked.table.inputs for file in each.files):
                    raise changed(self.copy.path)
            yield checked

    def freeze(self, checked: Checked) -> FrozenCopy:
        """The verified copy of a check that passed: the data itself, if that is one and serves."""
        out = self.settings.options.out
        remember_local(self.model)
        if (
            self.copy
            and (not out or Path(out).resolve() == self.copy.path.resolve())
            and serves_as_it_is(checked, self.earlier)
        ):
            return FrozenCopy.of(self.copy)
        found = write_copy(checked, self.earlier, self.progress)
        if not found.ok:
            raise Tampered(found.problems)
        return FrozenCopy.of(found)
