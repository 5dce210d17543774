"""The `freeze` job: check, then write the read-only copy."""

from dataclasses import dataclass
from typing import Any

from mlx_dataprep.checking.check import Checked
from mlx_dataprep.checking.inputs import ResolvedData
from mlx_dataprep.checking.report import Report
from mlx_dataprep.commands.check import AnyPath, DamagedCopy, DataArgument, check_data, resolve_arguments
from mlx_dataprep.display import Displayed
from mlx_dataprep.frozen.manifest import REJECTED
from mlx_dataprep.frozen.reuse import is_frozen_for, remember_local
from mlx_dataprep.frozen.sequences import has_sequences
from mlx_dataprep.frozen.split_files import untouched_input
from mlx_dataprep.frozen.writer import token_settings, write_copy
from mlx_dataprep.judging.redaction import line_redactor
from mlx_dataprep.model.chat_template import stored_template
from mlx_dataprep.progress import ProgressCallback
from mlx_dataprep.records import PAIRED, FrozenCopy
from mlx_dataprep.storage.paths import expand_home, real_path


@dataclass(frozen=True)
class FreezeResult(Displayed):
    """`copy` is None, and nothing was written, unless the check passed."""

    report: Report
    copy: FrozenCopy | None

    @property
    def ok(self) -> bool:
        return self.copy is not None

    def to_json(self) -> dict[str, Any]:
        """The report, and the copy as `frozen`."""
        copy = self.copy
        frozen = copy and {"path": str(copy.path), "id": copy.id, "manifest_sha256": copy.manifest_sha256}
        return self.report.to_json() | ({"frozen": frozen} if frozen else {})


def freeze_checked(resolved: ResolvedData, checked: Checked, *, training: bool = False) -> FrozenCopy:
    """Write and verify the copy of a check that passed. Data that already is that copy is returned as it is.

    With `training`, a copy of preference data is sure to have its token arrays.
    """
    out, copy = resolved.settings.options.out, resolved.copy
    paired = [name for name, kind in checked.selection.kinds.items() if kind in PAIRED]
    if copy and training and not all(has_sequences(copy.path, name) for name in paired):
        out, copy = None if out and real_path(expand_home(out)) == real_path(copy.path) else out, None
    if not copy or (out and real_path(expand_home(out)) != real_path(copy.path)) or not _is_unchanged(checked, copy):
        found = write_copy(checked, resolved.earlier, resolved.progress, out=out, training=training)
        if not found.ok:
            raise DamagedCopy(found.problems)
        copy = found.copy
    remember_local(resolved.model, copy.manifest.get("model"))
    return copy


def _is_unchanged(checked: Checked, copy: FrozenCopy) -> bool:
    """Whether freezing the copy again would give the same rows, model and token settings."""
    table, splits = checked.table, checked.selection.splits
    return (
        is_frozen_for(copy.manifest, checked.model)
        and copy.manifest.get("settings") == token_settings(checked.settings)
        and copy.manifest.get("demands", {}) == checked.demands.record
        and stored_template(copy.path) == (checked.model and checked.model.chat_template)
        and not _rejected_needs_redacting(checked, copy)
        and all((source := untouched_input(table, rows)) and source.spec.into == name for name, rows in splits.items())
    )


def _rejected_needs_redacting(checked: Checked, copy: FrozenCopy) -> bool:
    """Whether the copy's rejected.jsonl holds a value that --fix removes. A new copy would not have it."""
    if not (redact := line_redactor(checked.policy.fix)) or REJECTED not in copy.manifest["files"]:
        return False
    with (copy.path / REJECTED).open("rb") as stream:
        return any(redact(line) != line for line in stream)


def freeze(
    data: DataArgument = None,
    out: AnyPath | None = None,
    *,
    config: AnyPath | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> FreezeResult:
    """Check, and if that passes write the read-only copy to `out`, by default frozen/<id>."""
    try:
        resolved = resolve_arguments(data, config, settings | {"out": out}, progress)
        with check_data(resolved) as checked:
            return FreezeResult(checked.report, freeze_checked(resolved, checked) if checked.report.ok else None)
    except DamagedCopy as error:
        return FreezeResult(error.report, None)
