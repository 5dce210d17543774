"""The `ship` job: write an adapter in another runtime's format, and prove that the result is the same model."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mlx_dataprep.commands.check import AnyPath
from mlx_dataprep.commands.eval_inputs import OpenedRun, open_rows
from mlx_dataprep.errors import OutputError, UsageError, program
from mlx_dataprep.evaluation.held_out import HeldOut, frozen_split
from mlx_dataprep.evaluation.summary import SUMMARY, read_summary
from mlx_dataprep.frozen.manifest import is_sealed
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.preflight.adapter_files import ADAPTER
from mlx_dataprep.progress import Progress, ProgressCallback, reporting_to
from mlx_dataprep.records import SPLITS, FrozenCopy, Json
from mlx_dataprep.rules.row_settings import RowSettings
from mlx_dataprep.runs.saved_run import SavedRun
from mlx_dataprep.settings.merge import Settings, flag_name, load_settings
from mlx_dataprep.shipping.adapter import Adapter
from mlx_dataprep.shipping.card import Provenance
from mlx_dataprep.shipping.chat import ChatSetup, shared_system
from mlx_dataprep.shipping.checkpoint import Checkpoint
from mlx_dataprep.shipping.options import PROOF_ROWS, SETTINGS, FormatOptions
from mlx_dataprep.shipping.proof import Proof
from mlx_dataprep.shipping.readings import choose_rows
from mlx_dataprep.shipping.shipment import Shipment
from mlx_dataprep.shipping.shipper import ship_with
from mlx_dataprep.shipping.writer import Cargo, Writer
from mlx_dataprep.shipping.writers import writer_for
from mlx_dataprep.storage.atomic import contents
from mlx_dataprep.storage.hashing import file_sha256
from mlx_dataprep.storage.paths import output_path, real_path


def ship(
    adapter: AnyPath = "adapters",
    *,
    format: str,
    out: AnyPath = "shipped",
    base: AnyPath | None = None,
    bits: int | None = None,
    base_gguf: AnyPath | None = None,
    quantize: str | None = None,
    data: AnyPath | None = None,
    samples: int = PROOF_ROWS,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Shipment:
    """Write an adapter as "mlx", "peft", "hf" or "gguf", and compare the result with it on `samples` held-out rows.

    If they differ, the result's `failures` name the cause and `out` is not written. A DataprepError means that the
    adapter could not be converted.
    """
    options = FormatOptions(_text(base), bits, _text(base_gguf), quantize)
    given = load_settings(settings | {"data": _text(data)})
    return ship_run(os.fspath(adapter), format, Path(out), options, given, samples, reporting_to(progress))


def _text(path: AnyPath | None) -> str | None:
    return None if path is None else os.fspath(path)


def ship_run(
    adapter: str, format: str, out: Path, options: FormatOptions, given: Settings, samples: int, progress: Progress
) -> Shipment:
    if samples < 1:
        raise UsageError("--samples must be 1 or more.")
    if others := sorted(given.flags - {"data", *SETTINGS}):
        raise UsageError(f"ship takes no {others[0]!r}: it ships the adapter as it was trained. Remove that argument.")
    kind, out = writer_for(format), output_path(out)
    notes = list(_unused_options(kind, options))
    _refuse_occupied(out)
    opened, trust = OpenedRun.of(adapter, given, progress), given.trainer.trust_remote_code
    run, copy, model, settings = opened.run, opened.copy, opened.model, opened.run.row_settings(given)
    notes += opened.notes
    if given.options.chat_template and (copy or not run.stored.get("chat_template")):
        raise UsageError("The template that was trained is the one to ship. Remove --chat-template.")
    trained, provenance = Checkpoint(model, trust), _provenance(run, copy, model)
    progress.start("Loading the adapter")
    tuned = Adapter.open(run.folder.path, trained)
    engine = ReferenceEngine(model, trust, settings.options.template_arguments)

    with _open_rows(run, given, copy, model, progress, notes) as held_out:
        system = settings.options.system or _shared_system(copy, held_out.settings)
        chat = ChatSetup.of(engine, system, is_chat=bool(next(held_out.examples()).messages))
        rows = choose_rows(held_out, chat, samples)
        has_tools = any(row.tools for row in rows)
        cargo = Cargo(tuned, trained, chat, _name_of(out), held_out.settings.limit, has_tools, run.is_supervised)
    writer = kind(cargo, options, progress)
    try:
        shipment = ship_with(writer, rows, provenance, out)
    finally:
        progress.finish()
    if not shipment.ok:
        return replace(shipment, notes=notes)
    notes += [*writer.notes, *_chat_notes(chat)]
    return _with_verdict(replace(shipment, notes=notes), run, provenance.evaluation)


def _unused_options(kind: type[Writer], options: FormatOptions) -> Iterator[str]:
    for name, value in asdict(options).items():
        if value is None or name in kind.takes:
            continue
        if name != "base":
            own = " and ".join(map(flag_name, kind.takes))
            raise UsageError(f"--format {kind.name} takes {own}, but not {flag_name(name)}. Remove it.")
        yield f"--format {kind.name} does not need the original model, so --base was not read."


def _refuse_occupied(out: Path) -> None:
    if contents(out):
        raise OutputError(f"{out} is not empty. Choose another --out, or remove it.")
    if is_sealed(parent := real_path(out).parent):
        raise OutputError(f"{out} would change {parent}, which has a manifest. Choose another --out.")


@contextmanager
def _open_rows(
    run: SavedRun, given: Settings, copy: FrozenCopy | None, model: ModelFiles, progress: Progress, notes: list[str]
) -> Iterator[HeldOut]:
    """Unlike an evaluation, a comparison of two models can do with rows that were trained on."""
    is_other = given.trainer.data and copy and real_path(given.trainer.data) != real_path(copy.path)
    if copy and not is_other and _rows_of(copy).keys() == {"train"}:
        notes.append("The run has no held-out rows, so the proof used training rows.")
        yield frozen_split(copy, "train", RowSettings.of(run.row_settings(given), model.config))
    else:
        with open_rows(run, given, copy, model, progress, notes) as (held_out, _):
            yield held_out


def _shared_system(copy: FrozenCopy | None, settings: RowSettings) -> str | None:
    if copy and "train" in _rows_of(copy):
        return shared_system(frozen_split(copy, "train", settings).examples())
    return None


def _rows_of(copy: FrozenCopy) -> dict[str, int]:
    """For each split that has any."""
    files = copy.manifest["files"]
    counts = {split: files[name].get("rows") for split in SPLITS if (name := f"{split}.jsonl") in files}
    return {split: count for split, count in counts.items() if count}


def _chat_notes(chat: ChatSetup) -> Iterator[str]:
    if chat.system and chat.templates:
        yield "The template now holds the run's system prompt, for chats that bring none. Whoever gets it can read it."
    if chat.engine.template_arguments and chat.templates:
        yield f"The template now sets {', '.join(chat.engine.template_arguments)} as the run did."


def _name_of(out: Path) -> str:
    """A name that the Hub and Ollama both accept."""
    return "-".join(re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", real_path(out).name.lower()[:80])) or "model"


def _provenance(run: SavedRun, copy: FrozenCopy | None, model: ModelFiles) -> Provenance:
    return Provenance(
        trained_on={"id": model.id, "revision": model.revision},
        adapter_sha256=file_sha256(run.folder.path / ADAPTER),
        frozen_id=run.record.frozen_id if run.record else None,
        rows=_rows_of(copy) if copy else {},
        settings=run.stored,
        evaluation=read_summary(run.folder.path),
        saved_iteration=run.record.saved_iteration if run.record else None,
    )


def _with_verdict(shipment: Shipment, run: SavedRun, evaluation: Json | None) -> Shipment:
    """Add what is known of the adapter's worth. One that did harm, or may have, is not offered for upload."""
    evaluate = [[program("mlx-dataprep"), "eval", shipment.adapter_path]]
    if evaluation is None:
        note = "The proof shows that this is the adapter. 'mlx-dataprep eval' shows whether the adapter is good."
        signs = list(_bad_signs(shipment.proof, run))
        return replace(
            shipment,
            warnings=[*shipment.warnings, *signs],
            notes=[*shipment.notes, note],
            next_commands=evaluate if signs else shipment.next_commands,
        )
    if (verdict := evaluation["verdict"]) == "better" and evaluation["answers"]:
        return shipment
    found = "judged only its loss, and no answer" if verdict == "better" else f"had the verdict {verdict!r}"
    warnings = [*shipment.warnings, f"The adapter's last evaluation {found}. The model card says so."]
    if verdict in ("better", "not-proven"):
        return replace(shipment, warnings=warnings)
    return replace(shipment, warnings=warnings, next_commands=evaluate)


def _bad_signs(proof: Proof, run: SavedRun) -> Iterator[str]:
    """What speaks against an adapter that has no evaluation."""
    if (run.folder.path / SUMMARY).exists() and not read_summary(run.folder.path):  # an eval may have just ended
        yield "The adapter has changed since its last evaluation, so the model card has none."
    if run.is_supervised and proof.agreement and not proof.agreement.gain:
        yield "On the proof's rows, the adapter's loss is no lower than the base model's."
    if proof.stopping and proof.stopping.answers and not proof.stopping.adapter:
        yield "The adapter stops at the end of none of the proof's answers, so the shipped model may run on."
