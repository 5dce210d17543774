"""Fine-tune with mlx_lm.lora: check the data, train, evaluate, and ship.

`__all__` is the whole public interface. Every module below this one may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mlx_dataprep.version import __version__

if TYPE_CHECKING:
    from mlx_dataprep.checking.report import Report
    from mlx_dataprep.commands.check import check
    from mlx_dataprep.commands.eval import evaluate
    from mlx_dataprep.commands.freeze import FreezeResult, freeze
    from mlx_dataprep.commands.ship import ship
    from mlx_dataprep.commands.train import train
    from mlx_dataprep.commands.train_result import TrainResult
    from mlx_dataprep.commands.verify import verify
    from mlx_dataprep.errors import DataprepError
    from mlx_dataprep.evaluation.results import Evaluation
    from mlx_dataprep.findings import Finding
    from mlx_dataprep.frozen.verify import Verification
    from mlx_dataprep.progress import ProgressEvent
    from mlx_dataprep.records import FrozenCopy
    from mlx_dataprep.shipping.shipment import Shipment

__all__ = [
    "DataprepError",
    "Evaluation",
    "Finding",
    "FreezeResult",
    "FrozenCopy",
    "ProgressEvent",
    "Report",
    "Shipment",
    "TrainResult",
    "Verification",
    "__version__",
    "check",
    "evaluate",
    "freeze",
    "ship",
    "train",
    "verify",
]

_HOMES = {
    "DataprepError": "errors",
    "Evaluation": "evaluation.results",
    "Finding": "findings",
    "FrozenCopy": "records",
    "FreezeResult": "commands.freeze",
    "ProgressEvent": "progress",
    "Report": "checking.report",
    "Shipment": "shipping.shipment",
    "TrainResult": "commands.train_result",
    "Verification": "frozen.verify",
    "evaluate": "commands.eval",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, since every worker and every `--help` passes through this module."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, f'commands.{name}')}"), name)
