"""The files that mlx-lm writes into an adapter's folder."""

import os
import re
from pathlib import Path

ADAPTER = "adapters.safetensors"
ADAPTER_CONFIG = "adapter_config.json"


def checkpoints(folder: Path) -> dict[int, Path]:
    """An adapter folder's numbered weights, by iteration."""
    matches = [re.fullmatch(rf"([0-9]{{7,}})_{re.escape(ADAPTER)}", path.name) for path in folder.glob(f"*_{ADAPTER}")]
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def has_adapter(folder: Path) -> bool:
    return os.path.exists(folder / ADAPTER) or bool(checkpoints(folder))
