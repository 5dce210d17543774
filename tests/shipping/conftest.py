import gc

import pytest
from adapters import build_adapter, converted
from support import build_model


@pytest.fixture(autouse=True)
def _quick_collections():
    """Garbage is collected after each model's run, and going through all imported modules would take most of a test."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("shipping")


@pytest.fixture(scope="session")
def original(home):
    return build_model(home / "original", hidden_size=64, intermediate_size=128)


@pytest.fixture(scope="session")
def adapter(home, original):
    return build_adapter(home / "adapter", original)


@pytest.fixture(scope="session")
def quantized(home, original):
    return converted(original, home / "quantized", bits=4)


@pytest.fixture(scope="session")
def gentle(home, quantized):
    """An adapter whose changes are smaller than a step of its 4-bit base."""
    return build_adapter(home / "gentle", quantized, strength=3e-4)
