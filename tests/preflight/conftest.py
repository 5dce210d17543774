import pytest


@pytest.fixture(autouse=True)
def _not_a_mac(monkeypatch):
    """Plans are for the CPU on every machine, unless a test names a Mac."""
    monkeypatch.setattr("mlx_dataprep.preflight.machine.is_mac", lambda: False)
