from functools import cache

import pytest
from support import build_model


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test works in its own folder, with its own cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLX_DATAPREP_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny model with a sound template. It has two layers, so pass --num-layers 2."""
    return build_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def model_with(tmp_path_factory):
    """Builds, once, a tiny model around a template of tests/templates."""

    @cache
    def build(template, **options):
        stops = ("<|user|>",) if template == "no-stop" else ("<|close|>",)
        return build_model(tmp_path_factory.mktemp("model"), template, stops=stops, **options)

    return build
