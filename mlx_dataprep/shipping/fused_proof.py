"""Puts the weights of a model that is already fused through the proof of `ship --format mlx`."""

from typing import Any

import mlx.core as mx

from mlx_dataprep.evaluation.fused import WeightsMatch, another_model
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.progress import Progress
from mlx_dataprep.runs.saved_run import SavedRun
from mlx_dataprep.shipping.chat import ChatSetup
from mlx_dataprep.shipping.checkpoint import Checkpoint, dtype_name
from mlx_dataprep.shipping.proof import Expected, Precision, prove_weights
from mlx_dataprep.shipping.readback import read_model
from mlx_dataprep.shipping.readings import ProofRow


def match_fused(
    fused: Checkpoint, base: Checkpoint, run: SavedRun, chat: ChatSetup, rows: list[ProofRow], progress: Progress
) -> WeightsMatch:
    own, trained = fused.weights(), base.weights()
    if {name: each.shape for name, each in own.items()} != {name: each.shape for name, each in trained.items()}:
        raise another_model(fused.files, base.files, "list of tensors")
    adapter = run.folder.path
    stored = mx.load(str(adapter / ADAPTER))
    tuned = own.keys() & {name if name in own else f"{name.rpartition('.')[0]}.weight" for name in stored}
    coarsest = min((own[name] for name in sorted(tuned or own)), key=lambda weight: weight.bits)
    is_quantized = coarsest.quantization is not None
    label = f"{coarsest.bits} bits" if is_quantized else dtype_name(coarsest.dtype)

    expected = Expected(
        rows,
        chat,
        read_model(base.load, rows, "the base model", progress),
        read_model(lambda: base.load(adapter), rows, "the adapter", progress),
        base.is_quantized,
        run.is_supervised,
    )
    if not expected.adapter.is_finite:  # the adapter's own verdict says so
        return WeightsMatch()
    # Storing only the tuned weights more finely leaves the base model as it is.
    is_rounded = any(
        weight.storage != trained[name].storage and not (name in tuned and weight.bits > trained[name].bits)
        for name, weight in own.items()
    )
    control = (
        read_model(lambda: _stored_as(base, fused), rows, f"the base model at {label}", progress)
        if is_rounded
        else None
    )
    reading = read_model(fused.load, rows, "the fused model", progress)
    proof = prove_weights(expected, reading, "mlx-lm", control, Precision(label, coarsest.bits, is_quantized))
    fault = proof.mismatches[0].message if proof.mismatches else None
    return WeightsMatch(proof.agreement.gap if proof.agreement else None, proof.allowed, fault, proof.warnings)


def _stored_as(base: Checkpoint, fused: Checkpoint) -> Any:
    """The lazy base model, with each weight rounded as `fused` stores it."""
    model, trained = fused.load(), base.weights()
    for name, weight in fused.weights().items():
        model.load_weights(list(trained[name].stored_as(name, *weight.storage).items()), strict=False)
    return model
