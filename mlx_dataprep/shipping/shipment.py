"""The result of shipping an adapter, and its JSON."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from mlx_dataprep.display import Displayed
from mlx_dataprep.records import Json
from mlx_dataprep.shipping.proof import Mismatch, Proof


@dataclass(frozen=True)
class Shipment(Displayed):
    """What `ship` did. If the proof failed, `failures` says why, and nothing was written."""

    format: str
    adapter_path: str
    model: Json  # the id and revision of the model that the result builds on
    precision: str  # of the tuned weights
    proof: Proof
    rejected: dict[str, Proof] = field(default_factory=dict)  # the smaller precisions that were tried first
    path: Path | None = None
    id: str | None = None
    files: dict[str, int] = field(default_factory=dict)  # their sizes in bytes
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    next_commands: list[list[str]] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[Mismatch]:
        return self.proof.mismatches

    def to_json(self) -> Json:
        return {
            "schema": 1,
            "ok": self.ok,
            "path": self.path and str(self.path),
            **{name: getattr(self, name) for name in ("id", "format", "adapter_path", "model", "precision", "files")},
            "proof": proof_json(self.proof),
            "rejected": {name: proof_json(proof) for name, proof in self.rejected.items()},
            "failures": [each._asdict() for each in self.failures],
            **{name: getattr(self, name) for name in ("warnings", "notes", "next_commands")},
        }


def proof_json(proof: Proof) -> Json:
    """A proof's figures. They say nothing of any row's text."""
    return {
        "runtime": proof.runtime,
        "rows": proof.rows,
        "equal_prompts": proof.prompts,
        "logprobs": proof.agreement and asdict(proof.agreement) | {"allowed_gap": proof.allowed},
        "stopping": proof.stopping and proof.stopping._asdict(),
    }
