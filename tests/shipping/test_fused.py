"""`eval --fused` and `ship` judge a model's weights alike."""

import pytest
from adapters import build_adapter

from mlx_dataprep.commands.eval import evaluate
from mlx_dataprep.commands.ship import ship


def faults(adapter, fused):
    result = evaluate(adapter, fused=fused, samples=0)
    return result.fused_match, [text for text in result.failures if "fused" in text]


@pytest.mark.parametrize(
    ("base", "bits"),
    [
        ("original", 2),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("original", 4), ("original", 16), ("original", None), ("quantized", None), ("quantized", 16)]
        ),
    ],
)
def test_what_ship_passes_is_the_adapter_to_eval(request, base, bits):
    adapter = build_adapter("adapter", request.getfixturevalue(base))
    proof = ship(adapter, format="mlx", bits=bits).proof
    match, found = faults(adapter, "shipped")
    assert not found and not proof.mismatches
    assert (match.gap, match.allowed_gap) == pytest.approx((proof.agreement.gap, proof.allowed), abs=1e-4)


@pytest.mark.parametrize("bits", [4, *(pytest.param(bits, marks=pytest.mark.slow) for bits in (2, None))])
def test_another_adapters_export_is_not_this_adapter(original, adapter, bits):
    assert ship(adapter, format="mlx", bits=bits).ok
    _, found = faults(build_adapter("other", original, seed=2), "shipped")
    assert "is not this adapter" in found[0]
