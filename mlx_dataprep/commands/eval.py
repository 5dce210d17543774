"""The `eval` job: compare an adapter, and a model fused from it, with the base model on held-out rows."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_dataprep.commands.check import AnyPath
from mlx_dataprep.commands.eval_inputs import AdapterRun, find_base_model, find_copy, open_rows, open_run
from mlx_dataprep.errors import ModelError, SourceError, UsageError
from mlx_dataprep.evaluation import verdict
from mlx_dataprep.evaluation.held_out import HeldOut
from mlx_dataprep.evaluation.results import Evaluation, Measured, Sample, Scores, worst_rows
from mlx_dataprep.evaluation.samples import Prompt, choose_prompts
from mlx_dataprep.findings import plural
from mlx_dataprep.model.files import ModelFiles, fetch_weights, resolve_model
from mlx_dataprep.model.reference import ReferenceEngine
from mlx_dataprep.progress import SILENT, Progress
from mlx_dataprep.runs.folder import losses
from mlx_dataprep.settings.merge import Settings, load_settings
from mlx_dataprep.training.commands import program

_ARCHITECTURE = ("model_type", "hidden_size", "num_hidden_layers")


def evaluate(
    adapter: AnyPath,
    data: AnyPath | None = None,
    *,
    fused: AnyPath | None = None,
    samples: int = 20,
    max_tokens: int = 256,
    **settings: Any,
) -> Evaluation:
    """Compare an adapter with its base model. A DataprepError means that the comparison could not be made."""
    given = load_settings(settings | {"data": data and os.fspath(data)})
    return evaluate_run(os.fspath(adapter), given, (fused and os.fspath(fused)) or None, samples, max_tokens)


def evaluate_run(
    adapter: str, given: Settings, fused_path: str | None, samples: int, max_tokens: int, progress: Progress = SILENT
) -> Evaluation:
    if samples < 0 or max_tokens < 1:
        raise UsageError("--samples must be 0 or more, and --max-tokens 1 or more.")
    run = open_run(Path(os.path.expanduser(adapter)), given)
    notes, warnings = list(_run_notes(run)), []
    copy = find_copy(run, progress)
    model = find_base_model(run, copy, progress, notes)
    fused = _find_fused(fused_path, model, progress) if fused_path is not None else None

    with open_rows(run, copy, model, progress, notes) as (held_out, data):
        seen = held_out.count_also_in(copy.path / "train.jsonl") if copy and "train" in copy.manifest["splits"] else 0
        if seen:
            warnings.append(
                f"The run trained on {seen:,} of these {plural(held_out.rows, 'row')}, which flatters the adapter. "
                "Name rows that it has not seen with --data."
            )
        engine, prompts, measured = _measure(run, model, fused, held_out, samples, max_tokens, progress, warnings)
        base, tuned = measured["base"], measured["adapter"]
        scores = {name: Scores.of(each) for name, each in measured.items()}
        failures = list(verdict.adapter_failures(scores["base"], scores["adapter"]))
        warnings += verdict.generation_warnings("The adapter", prompts, tuned.generations, max_tokens)
        if fused:
            hint = verdict.fuse_hint(program("mlx_lm.fuse"), model, adapter, fused)
            fused_failures, fused_warnings = verdict.fused_findings(scores, hint)
            failures += fused_failures
            warnings += fused_warnings
            warnings += verdict.generation_warnings(
                "The fused model", prompts, measured["fused"].generations, max_tokens
            )
        mask = held_out.settings.train_on or ("stock" if held_out.settings.mask_prompt else "none")
        metrics = run.folder.metrics() if run.record and not run.folder.replacing else []
        return Evaluation(
            adapter_path=adapter,
            model={"id": model.id, "revision": model.revision},
            data=data | {"mask": mask, "rows": held_out.rows, "trained_tokens": int(base.counts.sum())},
            base=scores["base"],
            adapter=scores["adapter"],
            fused=scores.get("fused"),
            fused_path=fused_path,
            rows_improved=int((tuned.sums < base.sums).sum()),
            worst_rows=worst_rows(held_out, base, tuned),
            max_tokens=max_tokens,
            samples=list(_samples(held_out, engine, prompts, measured)),
            failures=failures,
            warnings=warnings,
            notes=[*notes, *verdict.prompt_notes(prompts, max_tokens)],
            curves={name: losses(metrics, name) for name in ("train_loss", "val_loss")},
            saved_iteration=run.record.saved_iteration if run.record else None,
        )


def _measure(
    run: AdapterRun,
    model: ModelFiles,
    fused: ModelFiles | None,
    held_out: HeldOut,
    samples: int,
    max_tokens: int,
    progress: Progress,
    warnings: list[str],
) -> tuple[ReferenceEngine, list[Prompt], dict[str, Measured]]:
    """Load the tokenizers, then measure one model after another."""
    trust, arguments = run.given.trainer.trust_remote_code, run.settings.options.template_arguments
    progress.start("Loading the tokenizer")
    engine = ReferenceEngine(model, trust, arguments)
    if not any(row.trained[1:].any() for row in held_out.token_rows(engine)):
        raise SourceError("No held-out row has a trained token. Raise --max-seq-length, or name other --data.")
    prompts = choose_prompts(held_out, engine, samples)

    from mlx_dataprep.evaluation.scoring import Candidate, Scorer

    # The adapter goes first, so that a damaged one fails before the long work.
    candidates = {
        "adapter": Candidate("the adapter", model.folder, engine, prompts, run.folder.path),
        "base": Candidate("the base model", model.folder, engine, prompts),
    }
    if fused:
        own = ReferenceEngine(fused, trust, arguments)
        if own.tokenizer.get_vocab() != engine.tokenizer.get_vocab():
            raise _another_model(fused, model, "vocabulary")
        if own.info.template_sha256 != engine.info.template_sha256:
            warnings.append(
                f"{fused.id} has another chat template than the run's, so it will be served prompts that it was not "
                f"trained on. Copy the tokenizer's files from {model.folder}."
            )
        candidates["fused"] = Candidate("the fused model", fused.folder, own, prompts)
    scorer = Scorer(held_out, engine, max_tokens, trust, progress)
    measured = {name: scorer.measure(candidate) for name, candidate in candidates.items()}
    return engine, prompts, {name: measured[name] for name in ("base", "adapter", "fused") if name in measured}


def _find_fused(path: str, model: ModelFiles, progress: Progress) -> ModelFiles:
    if not os.path.isdir(os.path.expanduser(path)):
        raise ModelError(f"There is no folder {path}. Give --fused the --save-path of mlx_lm.fuse.")
    fused = resolve_model(path, None, progress)
    if not any(fused.folder.glob("model*.safetensors")):
        raise ModelError(f"{path} holds no model. Give --fused the --save-path of mlx_lm.fuse.")
    fetch_weights(fused)
    for key in _ARCHITECTURE:
        if fused.config.get(key) != model.config.get(key):
            raise _another_model(fused, model, key)
    return fused


def _another_model(fused: ModelFiles, model: ModelFiles, what: str) -> ModelError:
    return ModelError(f"{fused.id} was not fused from {model.id}: its {what} differs. Fuse again with that --model.")


def _run_notes(run: AdapterRun) -> Iterator[str]:
    if run.record and run.record.outcome != "finished":
        yield "The run has not finished, so these are its last saved weights. See 'mlx-dataprep status'."


def _samples(
    held_out: HeldOut, engine: ReferenceEngine, prompts: list[Prompt], measured: dict[str, Measured]
) -> Iterator[Sample]:
    for number, prompt in enumerate(prompts):
        generations = {name: each.generations[number] for name, each in measured.items()}
        text = engine.decode(prompt.ids)
        yield Sample(*held_out.place(prompt.row), prompt.messages, text, prompt.reference, generations)
