"""This package's version, and those of the packages that decide what a token is."""

from functools import cache

__version__ = "0.2.0"

# The parity tests have passed on every mlx-lm release from the floor in pyproject.toml up to this one.
NEWEST_TESTED_MLX_LM = "0.32.2"


@cache
def installed(package: str) -> str | None:
    """A package's version, without importing the package."""
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def versions() -> dict[str, str | None]:
    return {"mlx-dataprep": __version__} | {
        name: installed(name) for name in ("mlx", "mlx-lm", "transformers", "tokenizers")
    }
