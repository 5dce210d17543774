"""The environment variables that Metal needs for some models, and after some failures."""

import os
from pathlib import Path

from mlx_dataprep.preflight.weights import tensor_headers, weight_files

RELAX_WATCHDOG, UNFUSED_ATTENTION = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "MLX_SDPA_VJP_FALLBACK"


def model_environment(folder: Path) -> dict[str, str]:
    """What training this model needs, unless the user has set it.

    Metal's fused attention has no backward pass for attention sinks, and MLX does not fall back by itself.
    """
    names = (name for path in weight_files(folder) for name in tensor_headers(path) or ())
    has_sinks = any("sink" in name.rpartition(".")[2] for name in names)
    return {UNFUSED_ATTENTION: "1"} if has_sinks and UNFUSED_ATTENTION not in os.environ else {}
