"""Runs a format's writer in a draft folder, and publishes the folder only if its proof passes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mlx_dataprep.errors import ModelError, SourceError
from mlx_dataprep.frozen.manifest import describe, seal
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.records import Json
from mlx_dataprep.shipping.card import CARD, Provenance, model_card, public
from mlx_dataprep.shipping.disk import require_room
from mlx_dataprep.shipping.proof import Expected, Mismatch, Precision, Proof, prove
from mlx_dataprep.shipping.readback import read_model
from mlx_dataprep.shipping.readings import ProofRow
from mlx_dataprep.shipping.shipment import Shipment, proof_json
from mlx_dataprep.shipping.writer import Writer
from mlx_dataprep.storage.atomic import draft_folder, publish, remove
from mlx_dataprep.storage.hashing import file_sha256

KIND = "shipped"
_OTHER_FILES_BYTES = 2**26  # the tokenizer, mostly


def ship_with(writer: Writer, rows: list[ProofRow], provenance: Provenance, out: Path) -> Shipment:
    cargo, progress, precisions = writer.cargo, writer.progress, writer.precisions()
    model = {"id": writer.base.files.id, "revision": writer.base.files.revision}

    def result(precision: Precision, proof: Proof, rejected: dict[str, Proof]) -> Shipment:
        warnings = [*writer.warnings, *proof.warnings]
        return Shipment(
            writer.name, str(cargo.adapter.folder), model, precision.name, proof, rejected, warnings=warnings
        )

    if mismatch := writer.base_mismatch():
        return result(precisions[0], Proof("a comparison of the weights", mismatches=[mismatch]), {})
    _require_room(writer, precisions[0], out)
    with draft_folder(out) as draft:
        adapter = read_model(lambda: cargo.trained.load(cargo.adapter.folder), rows, "the adapter", progress)
        if not adapter.is_finite:
            raise ModelError(
                "The adapter's log-probabilities are not numbers. Train again with a lower --learning-rate."
            )
        base = read_model(cargo.trained.load, rows, "the base model", progress)
        if np.array_equal(base.logprobs, adapter.logprobs):
            raise ModelError(
                "The adapter changes nothing: its log-probabilities are exactly the base model's. "
                "Name a trained adapter, or train again with a higher --learning-rate."
            )
        expected = Expected(rows, cargo.chat, base, adapter, cargo.trained.is_quantized, cargo.is_supervised)
        rejected: dict[str, Proof] = {}
        for precision in precisions:
            _empty(draft)
            _require_room(writer, precision, out)
            proof = _attempt(writer, precision, expected, draft)
            if proof.keeps_gain or not proof.may_be_rounding or precision == precisions[-1]:
                break
            rejected[precision.name] = proof
        if file_sha256(cargo.adapter.folder / ADAPTER) != provenance.adapter_sha256:
            raise SourceError(
                f"{cargo.adapter.folder} got new weights while it was being shipped. "
                "Wait for the run to end, or ship a copy of the folder."
            )
        shipment = result(precision, proof, rejected)
        if not shipment.ok:
            return shipment
        card = model_card(shipment, provenance, writer.library, cargo.name, writer.usage(out.name, precision))
        (draft / CARD).write_bytes(card.encode())
        manifest = seal(draft, KIND, _manifest(shipment, provenance, draft, writer))
        publish(draft, out)
    sizes = {name: entry["bytes"] for name, entry in manifest["files"].items()}
    commands = writer.next_commands(out, precision)
    return replace(shipment, path=out, id=manifest["id"], files=sizes, next_commands=commands)


def _require_room(writer: Writer, precision: Precision, out: Path) -> None:
    size = writer.bytes_needed(precision) + _OTHER_FILES_BYTES
    require_room(out, size, f"--format {writer.name} at {precision.name}", "choose an --out on another disk")


def _attempt(writer: Writer, precision: Precision, expected: Expected, draft: Path) -> Proof:
    # The control comes first, so that the disk never holds both.
    control = writer.control(draft, precision, expected.rows)
    _empty(draft)
    writer.write(draft, precision)
    try:
        with writer.open(draft, precision, expected.rows) as runtime:
            proof = prove(expected, runtime, writer.judge, control, precision)
    except ModelError as error:
        proof = Proof(writer.judge, mismatches=[Mismatch("unreadable", str(error))])
    hinted = [each._replace(hint=writer.hint(each.cause, precision)) for each in proof.mismatches]
    return replace(proof, mismatches=hinted)


def _empty(folder: Path) -> None:
    for path in list(folder.iterdir()):
        remove(path)


def _manifest(shipment: Shipment, provenance: Provenance, folder: Path, writer: Writer) -> Json:
    """It is published with the model, so it names no local path and no row."""
    paths = sorted(folder.iterdir())
    writer.progress.start("Hashing the files", sum(path.stat().st_size for path in paths))
    files = {}
    for path in paths:
        files[path.name] = describe(path)
        writer.progress.advance(files[path.name]["bytes"])
    shipped = {
        "adapter_sha256": provenance.adapter_sha256,
        "frozen_id": provenance.frozen_id,
        "precision": shipment.precision,
        "proof": proof_json(shipment.proof),
    }
    return {"format": shipment.format, "files": files, "model": public(shipment.model), "shipped": shipped}
