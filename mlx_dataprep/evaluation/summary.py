"""The last evaluation's figures, kept beside the adapter for its model card. They quote no row."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_dataprep.errors import OutputError
from mlx_dataprep.preflight.adapter_files import ADAPTER, ADAPTER_CONFIG
from mlx_dataprep.records import Json
from mlx_dataprep.runs.folder import now
from mlx_dataprep.storage.atomic import atomic_file
from mlx_dataprep.storage.hashing import file_sha256

if TYPE_CHECKING:
    from mlx_dataprep.evaluation.results import Evaluation

SUMMARY = "last-eval.json"


def adapter_hashes(folder: Path) -> dict[str, str]:
    """The configuration counts too, since it holds LoRA's scale."""
    return {name: file_sha256(folder / name) for name in (ADAPTER, ADAPTER_CONFIG)}


def fuller_summary(folder: Path, result: "Evaluation") -> Json | None:
    """The stored summary, if `result` must not replace it.

    Judging no answers replaces nothing, and a pass on fewer answers replaces no failure. A pass on other rows than the
    run's own settles only what those left open.
    """
    stored, judged = read_summary(folder), result.adapter.answers - result.adapter.cut_off
    if not stored or not isinstance(stored.get("answers"), int):
        return None
    is_settled = stored["answers"] and stored["data"]["frozen_id"] and stored["verdict"] != "not-proven"
    if is_settled and result.ok and not result.data["frozen_id"]:
        return stored
    if stored["answers"] <= judged:
        return None
    return stored if not judged or (result.ok and stored.get("verdict") != "better") else None


def write_summary(folder: Path, result: "Evaluation", hashes: dict[str, str]) -> None:
    """`hashes` were taken before the weights were loaded. A folder that cannot be written is left as it is."""
    whole = result.to_json()
    summary = {
        **{name: whole[name] for name in ("schema", "verdict", "task", "objective", "gain", "baselines")},
        **{name: {"loss": whole[name]["loss"], "metrics": whole[name]["metrics"]} for name in ("base", "adapter")},
        "data": {name: whole["data"][name] for name in ("split", "frozen_id", "rows")}
        | {"file": Path(result.data["path"]).name},
        "answers": result.adapter.answers - result.adapter.cut_off,
        "time": now(),
        "sha256": hashes,
    }
    with suppress(OSError, OutputError), atomic_file(folder / SUMMARY) as draft:
        draft.write_text(json.dumps(summary, indent=2) + "\n")


def read_summary(folder: Path) -> Json | None:
    """None if there is none, or if the adapter has changed since."""
    with suppress(OSError, ValueError, RecursionError):
        summary = json.loads((folder / SUMMARY).read_bytes())
        if isinstance(summary, dict) and summary.get("schema") == 1 and summary.get("sha256") == adapter_hashes(folder):
            return summary
    return None
