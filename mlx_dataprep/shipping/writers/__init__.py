"""The shipping formats. Each module here is one, under its own name, and calls its writer `WRITER`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from mlx_dataprep.errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from mlx_dataprep.shipping.writer import Writer

FORMATS = tuple(module.name for module in pkgutil.iter_modules(__path__))


def writer_for(name: str) -> "type[Writer]":
    if (known := name.lower()) not in FORMATS:
        raise UsageError(f"--format takes {', '.join(FORMATS)}, not {name!r}.{did_you_mean(name, FORMATS)}")
    return importlib.import_module(f"{__name__}.{known}").WRITER
