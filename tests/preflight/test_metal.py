"""The plan for a Mac: its fused kernels, and that it is the same on whichever machine makes it."""

from dataclasses import asdict

import mlx.core as mx
import mlx.nn as nn
import pytest
from plans import DELTA, QWEN3_4B, config_only, run, verdicts

GIB = 2**30
WIDE_HEADS = {"hidden_size": 256, "head_dim": 64, "max_position_embeddings": 8192}


def mac_plan(config, length=4096, **flags):
    return run(config_only(**config), [length], machine="m4-16gb", batch_size=1, max_seq_length=8192, **flags).plan


@pytest.fixture
def become_a_mac(monkeypatch):
    """Makes Python code take a Mac's branches. A GPU-only kernel raises, as exporting it does there."""

    def become(working_set):
        device = [mx.gpu]

        def unexportable(*_, **__):
            raise ValueError("Unable to get state for primitive CrossEntropy")

        def attention(*arrays, real=mx.fast.scaled_dot_product_attention, **options):
            return unexportable() if device[0] == mx.gpu else real(*arrays, **options)

        monkeypatch.setattr("mlx_dataprep.preflight.machine.is_mac", lambda: True)
        monkeypatch.setattr(mx, "default_device", lambda: device[0])
        monkeypatch.setattr(mx, "set_default_device", lambda new: device.__setitem__(0, new))
        monkeypatch.setattr(mx.metal, "is_available", lambda: True)
        monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": working_set})
        monkeypatch.setattr(mx.fast, "cross_entropy", unexportable)
        monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", attention)

    return become


@pytest.mark.parametrize(
    ("config", "flags"),
    [(WIDE_HEADS, {}), ({}, {"train_on": "all", "loss": "lean"}), (DELTA, {"grad_checkpoint": True})],
)
def test_a_mac_makes_the_same_plan_as_any_other_machine(config, flags, become_a_mac):
    elsewhere = mac_plan(config, 200, **flags)
    become_a_mac(20 * GIB)
    with pytest.raises(ValueError, match="CrossEntropy"):
        nn.losses.cross_entropy(mx.zeros((1, 2)), mx.array([0]))
    assert elsewhere.peak_bytes
    assert asdict(mac_plan(config, 200, **flags)) == asdict(elsewhere)
    assert mx.default_device() == mx.gpu


def test_a_launch_on_a_mac_is_judged_by_that_mac(become_a_mac):
    flags = {"model": config_only(vocab_size=2**17), "train": [2048] * 4, "machine": "m1-1gb"}
    assert verdicts(run(launching=True, **flags)) == [("out-of-memory", False)]
    become_a_mac(20 * GIB)
    launch = run(launching=True, **flags)
    assert (launch.faults, launch.plan.budget_bytes) == ([], 20 * GIB)
    assert verdicts(run(**flags)) == [("out-of-memory", False)]
    assert run(launching=True, memory="30GiB", **flags).plan.budget_bytes == 30 * GIB


@pytest.mark.parametrize(
    ("config", "fused"),
    [
        ({}, True),
        ({"torch_dtype": "float32"}, True),
        ({"head_dim": 256}, True),
        ({"head_dim": 48}, False),
        ({"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8000}, True),
        ({"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512}, False),
        ({"model_type": "gemma2", "query_pre_attn_scalar": 64}, False),  # its soft cap needs the scores
        ({"model_type": "gpt_oss", "num_local_experts": 4, "sliding_window": 8000}, False),  # sinks
    ],
    ids=str,
)
def test_only_unfused_attention_grows_with_the_square_of_the_length(config, fused):
    plan = mac_plan(WIDE_HEADS | config)
    one_layers_scores = 4 * 4096**2 * 2
    assert (plan.breakdown["attention"] < 2 * one_layers_scores) == fused


def test_the_fused_loss_needs_only_the_logits_and_their_gradient():
    assert mac_plan({"vocab_size": 2**17}, 1024).breakdown["logits"] == 2 * 1024 * 2**17 * 2


@pytest.mark.parametrize(
    ("length", "flags", "gibibytes"), [(2048, {}, 9.6), (8192, {"grad_checkpoint": True}, 8.9)], ids=str
)
def test_a_4b_model_needs_what_a_replay_of_the_real_fused_graph_gives(length, flags, gibibytes):
    assert mac_plan(QWEN3_4B, length, num_layers=16, **flags).peak_bytes / GIB == pytest.approx(gibibytes, rel=0.05)


def test_gated_delta_layers_grow_with_the_square_of_the_length():
    short, long = (mac_plan(DELTA, length, num_layers=4) for length in (1024, 2048))
    assert 3 * short.peak_bytes < long.peak_bytes < 4 * short.peak_bytes
    assert long.seconds is None


def test_tracing_leaves_the_real_kernels_in_place():
    kernels = dict(vars(mx.fast)), nn.losses.cross_entropy, mx.gather_mm
    mac_plan(WIDE_HEADS, 64)
    assert (dict(vars(mx.fast)), nn.losses.cross_entropy, mx.gather_mm) == kernels
