import pytest

from mlx_dataprep.preflight.machine import stated_budget
from mlx_dataprep.settings.options import Options


@pytest.mark.parametrize(
    ("given", "gibibytes"),
    [
        ({"machine": "m4-16gb"}, 10.67),
        ({"machine": "M4-Pro-24GB"}, 16),
        ({"machine": "64gb"}, 48),
        ({"machine": "m4-16gb", "memory": "12GiB"}, 12),
    ],
)
def test_a_stated_budget(given, gibibytes):
    assert stated_budget(Options(**given)).size / 2**30 == pytest.approx(gibibytes, abs=0.01)
