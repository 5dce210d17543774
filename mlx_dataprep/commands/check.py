"""The `check` job: find the data and the model, then apply every rule."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_dataprep.checking.check import Checked, find_model, run_check
from mlx_dataprep.checking.inputs import Data, ResolvedData, data_of, find_sources, named_data
from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.templates import with_chat_template
from mlx_dataprep.errors import DataprepError, UsageError
from mlx_dataprep.findings import Finding
from mlx_dataprep.frozen.inherit import inherit, keep_recorded_mask, recorded_policies
from mlx_dataprep.frozen.manifest import ROW_FOLDERS, is_sealed
from mlx_dataprep.frozen.reuse import model_notes
from mlx_dataprep.frozen.verify import Verification, verify
from mlx_dataprep.judging.policy import RulePolicy, RuleSet
from mlx_dataprep.progress import SILENT, Progress, ProgressCallback, reporting_to
from mlx_dataprep.records import FrozenCopy, Manifest
from mlx_dataprep.settings.merge import Settings, load_settings
from mlx_dataprep.storage.paths import beside_recipe

AnyPath = str | os.PathLike[str]
DataArgument = AnyPath | Iterable[Any] | Mapping[str, Any] | None


class DamagedCopy(DataprepError):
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


def resolve_data(
    paths: Data, settings: Settings, progress: Progress = SILENT, *, needs_model: str | None = None
) -> ResolvedData:
    """Find the sources and the model. `needs_model` names the command or flag that cannot work without one."""
    return resolve_for_models(paths, [settings], progress, needs_model=needs_model)[0]


def resolve_for_models(
    paths: Data, variants: Sequence[Settings], progress: Progress, *, needs_model: str | None = None
) -> list[ResolvedData]:
    """`resolve_data` for several settings that differ only in their model. The sources are found once."""
    RulePolicy.of(variants[0].options)
    named = named_data(paths, variants[0])
    copy, earlier = _open_stored(Path(named[0]), progress) if len(named) == 1 else (None, {})
    request, results = None, []
    for given in variants:
        given = _with_redacted_system(given)
        settings, notes = inherit(given, earlier, copy.path) if copy else keep_recorded_mask(given)
        settings = resolve_splits_from(settings, progress, earlier if copy else {})
        request = request or find_sources(named or paths, settings, progress)
        if needs_model and settings.trainer.model is None:
            is_local = bool(copy and earlier.get("model"))
            raise UsageError(f"{needs_model} needs a model. {notes[-1] if is_local else 'Add --model.'}")
        settings, model, more = with_chat_template(settings, find_model(settings, progress), copy, progress)
        notes += more
        if copy:
            notes += model_notes(earlier, model, copy.path)
        own = replace(request, notes=[*notes, *request.notes])
        results.append(ResolvedData(settings, own, model, progress, copy, earlier))
    return results


def _with_redacted_system(settings: Settings) -> Settings:
    """The manifest records the text of --system, so it must not hold what the fixes remove from the rows."""
    system = settings.options.system
    return settings.with_values(system=RulePolicy.of(settings.options).redact(system)) if system else settings


def verify_stored(folder: Path, progress: Progress) -> Verification:
    """Verify a folder that this tool wrote, and raise DamagedCopy if it has changed.

    The folder that `split` writes may be edited, so a changed hash is no error there.
    """
    progress.start(f"Verifying {folder}")
    found = verify(folder)
    if not found.ok and found.manifest.get("kind") != "split":
        raise DamagedCopy(found.problems)
    return found


def _open_stored(folder: Path, progress: Progress) -> tuple[FrozenCopy | None, Manifest]:
    """The frozen copy in `folder`, if it is one, and the manifest whose record carries over to a new copy."""
    if is_sealed(folder):
        found = verify_stored(folder, progress)
        if found.ok and found.manifest["kind"] in ROW_FOLDERS:
            return found.copy if found.manifest["kind"] == "frozen" else None, found.manifest
    return None, {}


def resolve_splits_from(settings: Settings, progress: Progress, data_manifest: Manifest) -> Settings:
    """Find and verify the copy that --splits-from names. Its --group-by becomes the default.

    `data_manifest` is that of the data, where the data is itself a frozen copy, and otherwise empty.
    """
    if not (name := settings.options.splits_from):
        return settings
    recipe = settings.origin("splits_from")
    folder = Path(os.path.expanduser(beside_recipe(name, recipe)))
    applied = (data_manifest.get("policies") or {}).get("splits_from")
    if applied and recipe and not folder.exists():
        return settings.with_values(splits_from=None)  # the new copy was moved to another machine without the old one
    manifest = verify_stored(folder, progress).manifest if is_sealed(folder) else {}
    if manifest.get("kind") not in ROW_FOLDERS:
        problem = "is neither" if folder.exists() else "does not exist"
        raise UsageError(f"--splits-from takes a folder made by freeze or split, and {name} {problem}.")
    if manifest["id"] in (applied, data_manifest.get("id")):
        return settings.with_values(splits_from=None)
    if "group_by" not in settings.given:
        settings = settings.with_values(group_by=recorded_policies(manifest).get("group_by"))
    return settings.with_values(splits_from=str(folder))


def resolve_arguments(
    data: DataArgument, config: AnyPath | None, settings: dict[str, Any], progress: ProgressCallback | None = None
) -> ResolvedData:
    """`resolve_data` for the arguments of a library call."""
    return resolve_data(data_of(data), load_settings(settings, config), reporting_to(progress))


@contextmanager
def check_data(
    resolved: ResolvedData, *, training: bool = False, launching: bool = False, suggesting: bool = True
) -> Iterator[Checked]:
    """Apply every rule, as `check`, `freeze` and `train` do. The rows can be read until the block ends.

    With `suggesting`, the report of a failed check has flags that make it pass, if there are any.
    """
    with run_check(resolved, RuleSet.every(), training=training, launching=launching) as checked:
        if suggesting and not checked.report.ok:
            from mlx_dataprep.commands.suggestion import suggest

            suggestion = suggest(resolved, checked, training=training, launching=launching)
            checked = replace(checked, report=replace(checked.report, suggestion=suggestion))
        yield checked


def check(
    data: DataArgument = None,
    *,
    config: AnyPath | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Report:
    """Check a dataset. Faults are findings in the report; a DataprepError means that the check could not run."""
    try:
        with check_data(resolve_arguments(data, config, settings, progress)) as checked:
            return checked.report
    except DamagedCopy as error:
        return error.report
