"""The model card. It may be published, so it quotes no row and no system prompt, and names no local path."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from mlx_dataprep.records import Json
from mlx_dataprep.settings.fields import Role
from mlx_dataprep.settings.merge import names_with
from mlx_dataprep.shipping.shipment import Shipment
from mlx_dataprep.version import __version__

CARD = "README.md"
# These are shown, and any other setting of the training that is a number. Other text may be the user's own.
_SHOWN = (
    *("objective", "fine_tune_type", "rank", "scale", "dropout", "iters", "batch_size", "optimizer"),
    *("train_on", "mask_prompt", "keep_best", "seed"),
)
_TRAINING = Role.TOKENS | Role.LOOP | Role.RESUME | Role.SWEEP


@dataclass(frozen=True)
class Provenance:
    """Where an adapter came from."""

    trained_on: Json  # the model's id and revision
    adapter_sha256: str
    frozen_id: str | None
    rows: dict[str, int]  # by split
    settings: Json
    evaluation: Json | None  # the summary that `eval` stored
    saved_iteration: int | None  # fewer than `iters` if the run was stopped, or kept its best weights


def public(model: Json) -> Json:
    """A model's id and revision, with a local folder named by its last part alone."""
    return model if model["revision"] else {"id": Path(model["id"]).expanduser().resolve().name, "revision": None}


def model_card(shipment: Shipment, provenance: Provenance, library: str, name: str, usage: tuple[str, str]) -> str:
    header: Json = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["mlx-dataprep"]}
    if shipment.model["revision"]:  # the Hub refuses a base_model that is none of its own
        header["base_model"] = shipment.model["id"]
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {name}",
        f"A fine-tune of {_model_text(shipment.model)}, in the `{shipment.format}` format at {shipment.precision}. "
        f"Written by mlx-dataprep {__version__}. The base model's licence applies.",
        f"```{usage[0]}\n{usage[1]}\n```",
        "## Training",
        _table(("Setting", "Value"), _training(provenance)),
        "## Evaluation",
        *_evaluation(provenance.evaluation, provenance.frozen_id),
        "## Proof",
        _proof(shipment),
    ]
    return "\n\n".join(sections) + "\n"


def _model_text(model: Json) -> str:
    return f"`{public(model)['id']}`" + (f" at commit `{model['revision']}`" if model["revision"] else "")


def _training(provenance: Provenance) -> Iterator[tuple[str, ...]]:
    yield "Trained on", _model_text(provenance.trained_on)
    if provenance.frozen_id:
        yield "Data id", f"`{provenance.frozen_id}`"
    if provenance.rows:
        yield "Rows", ", ".join(f"{count:,} {split}" for split, count in provenance.rows.items())
    settings = provenance.settings
    if settings.get("fine_tune_type") != "full":
        settings = settings | settings.get("lora_parameters", {})
    numbers = [name for name in names_with(_TRAINING) if type(settings.get(name)) in (int, float)]
    if schedule := settings.get("lr_schedule"):  # it takes the place of the rate
        settings = settings | {"learning_rate": f"`{json.dumps(schedule)}`"}
    for name in dict.fromkeys([*_SHOWN, *numbers]):
        if settings.get(name) is not None and settings[name] is not False:
            yield f"`{name}`", str(settings[name])
    if provenance.saved_iteration not in (None, settings.get("iters")):
        yield "Weights", f"Those after iteration {provenance.saved_iteration:,}"
    yield "Adapter's SHA-256", f"`{provenance.adapter_sha256}`"


def _evaluation(summary: Json | None, frozen_id: str | None) -> Iterator[str]:
    if summary is None:
        yield "The adapter has not been evaluated."
        return
    basis = f"on {summary['data']['rows']:,} held-out rows"
    basis += " of other data" if summary["data"].get("frozen_id") != frozen_id else ""
    basis += "" if summary["answers"] else ", by its loss alone"
    yield f"The verdict on the adapter, in MLX, {basis}: **{summary['verdict']}**."
    figures = [{"loss": {"value": summary[model]["loss"]}} | summary[model]["metrics"] for model in ("base", "adapter")]
    rows = ((f"`{name}`", *(_figure(each.get(name)) for each in figures)) for name in figures[1])
    yield _table(("Measure", "Base model", "Adapter"), rows)


def _figure(figure: Json | None) -> str:
    if not figure or figure.get("value") is None:
        return ""
    has_interval = figure.get("low") is not None and figure.get("high") is not None
    return f"{figure['value']:.3f}" + (f" ({figure['low']:.3f} to {figure['high']:.3f})" if has_interval else "")


def _proof(shipment: Shipment) -> str:
    proof = shipment.proof
    assert proof.agreement
    return (
        f"Compared with the adapter in MLX on {proof.rows:,} rows, and judged by {proof.runtime}. "
        f"The log-probabilities differ by {proof.agreement.gap:.3f} (root mean square), where the adapter moves "
        f"them by {proof.agreement.effect:.3f}. `mlx-dataprep verify` or `shasum -c SHA256SUMS` checks the files."
    )


def _table(head: tuple[str, ...], rows: Iterator[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ("---",) * len(head), *rows))
