"""The `compare` job: check one dataset against several models."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlx_dataprep.checking.inputs import open_inputs
from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.check import check_data, resolve_for_models
from mlx_dataprep.commands.outputs import refuse_overwrite
from mlx_dataprep.errors import UsageError
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.storage.scratch import scratch_folder


@dataclass(frozen=True)
class Comparison:
    names: list[str]  # the models as the user gave them
    reports: list[Report]

    def to_json(self) -> dict[str, Any]:
        return {"schema": 1, "models": [report.to_json() for report in self.reports]}


def compare_models(
    paths: Sequence[str],
    models: Sequence[str],
    settings: Settings,
    progress: Progress = SILENT,
    *,
    report_file: Path | None = None,
) -> Comparison:
    """Check the data for each model. It is fetched and converted once. `report_file` is only checked to be safe."""
    if not models:
        raise UsageError("Name the models to compare: --model A --model B, or B@REVISION.")
    candidates = resolve_for_models(paths, [_for_model(settings, name) for name in models], progress)
    first = candidates[0]
    with scratch_folder() as scratch:
        may_drop = bool(RulePolicy.of(first.settings.options).drop)
        inputs = open_inputs(first.request.specs, RowSettings.of(first.settings), scratch, progress, may_drop=may_drop)
        if report_file:
            names = [name for each in inputs for name in each.names]
            for candidate in candidates:
                refuse_overwrite(report_file, names, candidate.settings, candidate.model)
        reports = []
        for candidate in candidates:
            with check_data(replace(candidate, inputs=inputs)) as checked:
                reports.append(checked.report)
    return Comparison(list(models), reports)


def _for_model(settings: Settings, text: str) -> Settings:
    """The settings for one MODEL or MODEL@REVISION. A recipe's revision holds only for the recipe's own model."""
    name, at, revision = (text, "", "") if os.path.isdir(os.path.expanduser(text)) else text.partition("@")
    if not name or (at and not revision):
        raise UsageError(f"--model takes MODEL or MODEL@REVISION, not {text!r}.")
    if at and os.path.isdir(os.path.expanduser(name)):
        raise UsageError(f"{name} is a local folder, which has no revisions. Remove @{revision}.")
    pinned = revision or (settings.options.revision if name == settings.trainer.model else None)
    named = {"model", "revision"} if pinned else {"model"}
    given = settings.given - {"revision"} | named
    return replace(settings.with_values(model=name, revision=pinned), given=given, flags=settings.flags | named)
