"""The `split` job: write a plain folder of splits, with a manifest that records how they were chosen."""

from pathlib import Path

from mlx_dataprep.checking.check import run_check
from mlx_dataprep.checking.inputs import Request, ResolvedData
from mlx_dataprep.checking.partition import DEFAULT_SIZE
from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.check import resolve_splits_from
from mlx_dataprep.frozen.manifest import seal
from mlx_dataprep.frozen.split_files import write_splits
from mlx_dataprep.frozen.writer import describe_policies, describe_sources
from mlx_dataprep.judging.policy import RuleSet
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.rules.registry import rules
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.mix import flag_spec
from mlx_dataprep.sources.files import split_of
from mlx_dataprep.storage.atomic import atomic_folder, refuse_inputs

_POLICIES = ("split", "splits_from", "stratify", "max_rows")


def split_sources(paths: list[str], out: Path, settings: Settings, progress: Progress = SILENT) -> Report:
    """Split the rows into `out`, if the report is ok. Every readable row is kept: validating them is `check`'s job."""
    settings = resolve_splits_from(settings, progress, {})
    options = settings.options
    if options.valid_size is None and options.test_size is None and not options.splits_from:
        settings = settings.with_values(valid_size=DEFAULT_SIZE)
    rule_set = RuleSet.about_data().with_warnings_for(
        *(name for name, rule in rules().items() if rule.rows and not rule.fatal)
    )
    request = Request([flag_spec(path, "train", options) for path in paths])
    with run_check(ResolvedData(settings, request, None, progress), rule_set) as checked:
        report = checked.report
        if len({split_of(Path(name).name) for name in checked.table.files} - {None}) > 1:
            report.notes.append("The files of different splits are pooled. To keep one as it is, leave it out.")
        if report.ok:
            refuse_inputs(out, checked.table.files)
            with atomic_folder(out) as draft:
                body = {"files": write_splits(checked, draft, progress), "sources": describe_sources(checked)}
                policies = {key: value for key, value in describe_policies(settings).items() if key in _POLICIES}
                seal(draft, "split", body | {"policies": policies, "dropped": report.dropped})
    if "foreign-format" in report.errors and not options.type:
        return split_sources(paths, out, settings.with_values(type="auto"), progress)
    return report
