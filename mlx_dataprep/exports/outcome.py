"""What an export found and wrote."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mlx_dataprep.checking.report import Report
from mlx_dataprep.checking.tally import Tally
from mlx_dataprep.exports.place import Destination
from mlx_dataprep.findings import Finding
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.records import Manifest

_LEFT_OUT = "The row is left out, and listed in the export's rejected.jsonl."


class ExportResult:
    """The result of an export. Nothing was written unless `ok`."""

    def __init__(self, place: Destination, max_findings: int, pipe_copies: Path) -> None:
        self.place, self._max_findings, self._pipe_copies = place, max_findings, pipe_copies
        self.notes: list[str] = []
        self.manifest: Manifest = {}
        self.restart(None)

    def restart(self, report: Report | None, policy: RulePolicy | None = None) -> None:
        """Forget any earlier attempt, and start from what a check found."""
        report = report or Report(True, [], {}, {})
        self.tally = Tally(policy or RulePolicy(), self._max_findings)
        self.tally.findings += report.findings
        self.tally.counts.update(report.counts)
        self.tally.errors.update(report.errors)
        self.dropped = Counter(report.dropped)
        self.rejected, self.rows, self.engine = report.changes.get("rejected", 0), report.rows_checked, report.engine

    @property
    def ok(self) -> bool:
        return not self.tally.errors

    @property
    def report(self) -> Report:
        findings = list(map(self._as_shown, self.tally.findings))
        return Report(self.ok, findings, dict(self.tally.counts), dict(self.tally.errors), rows_checked=self.rows)

    def _as_shown(self, finding: Finding) -> Finding:
        """Reword a hint about the frozen copy for an export, and name a pipe rather than its temporary copy."""
        file = finding.file and finding.file.removeprefix(f"{self._pipe_copies}/")
        return replace(finding, file=file, hint=_LEFT_OUT if finding.left_out else finding.hint)

    def to_json(self) -> dict[str, Any]:
        written = {name: self.manifest.get(name) for name in ("id", "format", "dtype", "splits")}
        return {
            "schema": 1,
            "ok": self.ok,
            "findings": list(map(asdict, self.report.findings)),
            "counts": dict(self.tally.counts),
            "dropped": dict(self.dropped),
            "notes": self.notes,
            "engine": self.engine,
            "export": {"path": str(self.place), **written} if self.ok else None,
        }


class ExportRefused(Exception):
    """Stops an export and discards its draft. The outcome's findings say why."""
