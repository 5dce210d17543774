"""Reads JSON whose shape no one promises. A value of another type counts as absent."""

from typing import Any

from mlx_dataprep.records import Json


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text_at(value: Any, *keys: str) -> str:
    """The text under these keys. A number counts, since ids and times come both ways."""
    found = dig(value, *keys)
    return str(found) if isinstance(found, str | int | float) and not isinstance(found, bool) else ""


def list_at(value: Any, *keys: str) -> list[Any]:
    return found if isinstance(found := dig(value, *keys), list) else []


def objects_at(value: Any, *keys: str) -> list[Json]:
    return [item for item in list_at(value, *keys) if isinstance(item, dict)]


def branch(parents: dict[str, str], leaf: str) -> list[str]:
    """The ids from a tree's root down to a leaf. A loop among the parents ends the walk."""
    path: dict[str, None] = {}
    while leaf in parents and leaf not in path:
        path[leaf], leaf = None, parents[leaf]
    return list(reversed(path))
