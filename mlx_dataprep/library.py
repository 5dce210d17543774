"""The three functions of the library. Keyword arguments are the flags' names, with underscores."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_dataprep.exports.reading import verify_any
from mlx_dataprep.frozen.opened import Opened, Tampered
from mlx_dataprep.frozen.verify import Verification
from mlx_dataprep.frozen.writer import FrozenCopy
from mlx_dataprep.pipeline.report import Report
from mlx_dataprep.settings.merge import load_settings

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class FreezeResult:
    """`copy` is None, and nothing was written, unless the check passed."""

    report: Report
    copy: FrozenCopy | None

    @property
    def ok(self) -> bool:
        return self.copy is not None


def _open(data: AnyPath | Sequence[AnyPath] | None, config: AnyPath | None, settings: dict[str, Any]) -> Opened:
    paths = [data] if isinstance(data, str | os.PathLike) else data or []
    return Opened.open([os.fspath(path) for path in paths], load_settings(settings, config))


def check(data: AnyPath | Sequence[AnyPath] | None = None, *, config: AnyPath | None = None, **settings: Any) -> Report:
    """Faults are findings in the report. A DataprepError means that the check could not run."""
    try:
        with _open(data, config, settings).check() as checked:
            return checked.report
    except Tampered as error:
        return error.report


def freeze(
    data: AnyPath | Sequence[AnyPath] | None = None,
    out: AnyPath | None = None,
    *,
    config: AnyPath | None = None,
    **settings: Any,
) -> FreezeResult:
    """Check, and if that passes write the read-only copy to `out`, by default frozen/<id>."""
    try:
        opened = _open(data, config, settings | {"out": out})
        with opened.check() as checked:
            return FreezeResult(checked.report, opened.freeze(checked) if checked.report.ok else None)
    except Tampered as error:
        return FreezeResult(error.report, None)


def verify(path: AnyPath) -> Verification:
    """Hash a frozen copy, a split or an export again. A Megatron dataset is named by its prefix or its folder."""
    return verify_any(Path(path))
