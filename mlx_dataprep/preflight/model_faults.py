"""Checks that mlx-lm can load the model, and that the settings and any adapter suit it."""

import glob
import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_dataprep.errors import closest, first_line, program
from mlx_dataprep.findings import Fault, Remedy, plural, quoted
from mlx_dataprep.model.files import WEIGHT_FILES, has_weights
from mlx_dataprep.preflight.adapter_files import ADAPTER, ADAPTER_CONFIG
from mlx_dataprep.preflight.memory import Blueprint, Tuning
from mlx_dataprep.preflight.trainer_settings import located
from mlx_dataprep.preflight.weights import damage, is_lfs_pointer, tensor_headers, weight_files
from mlx_dataprep.preflight.workload import Workload
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.version import installed


def model_faults(work: Workload, *, launching: bool) -> list[Fault]:
    settings, blueprint, tuning = work.settings, work.blueprint, work.tuning
    faults = located(settings, "model", _architecture_faults(work, launching))
    faults = faults or located(settings, "model", _weight_faults(work, launching))
    if blueprint.layers is None:
        return faults
    if tuning.kind:
        faults += located(settings, "num_layers", _layer_faults(settings, blueprint.layers))
        unmatched = located(settings, "lora_parameters", _key_faults(blueprint, tuning))
        faults += unmatched or located(settings, "fine_tune_type", _kind_faults(blueprint, tuning))
        faults += located(settings, "optimizer_config", _nan_faults(blueprint, tuning))
        faults += located(settings, "resume_adapter_file", _resume_faults(work))
    else:
        faults += located(settings, "adapter_path", _tested_adapter_faults(work))
    if settings.options.loss == "lean" and (reason := work.refusals.get("lean")):
        message = f"This model cannot take the lean loss: {reason}."
        fault = Fault("invalid-setting", message, file=settings.origin("loss"))
        faults.append(fault.offering(Remedy.safe(loss="full")))
    return faults


def _architecture_faults(work: Workload, launching: bool) -> Iterator[Fault]:
    config, name = work.estimator.files.config, work.estimator.files.id
    if work.estimator.needs_trust:
        hint = f"Read {quoted(config['model_file'])} in the model's folder, then add --trust-remote-code."
        yield Fault("invalid-setting", f"{name} can only be loaded by running its own code.", hint)
    elif problem := work.blueprint.unsupported:
        kind = quoted(config.get("model_type"))
        message = f"mlx-lm {installed('mlx-lm')} cannot load {name}, of type {kind}: {problem}."
        hint = "Install what it asks for, or" if "install" in problem.lower() else "Upgrade mlx-lm, or"
        yield Fault("invalid-setting", message, f"{hint} choose another model.", soft=not launching)
    elif launching and "model_type" not in config and "model_file" not in config:
        message = f"{name} has no config.json with a model_type, so it cannot be trained."
        yield Fault("invalid-setting", message, "Name a whole model, not only its tokenizer.")


def _weight_faults(work: Workload, launching: bool) -> Iterator[Fault]:
    """Check the weights that are on this machine. A run can be planned without any."""
    model = work.estimator.files
    local, files = model.revision is None, weight_files(model.folder)
    soft = not (local or launching)  # the Hub's cache on the training machine is another one
    again = (
        "Copy or download the model again." if local else f"Run: {program('hf')} download {model.id} --force-download"
    )
    # mlx-lm finds the weights with glob, and does not escape the folder's name.
    pattern = str(model.folder / WEIGHT_FILES[0])
    misread = set(glob.glob(pattern)) != set(glob.glob(f"{glob.escape(str(model.folder))}/{WEIGHT_FILES[0]}"))
    if misread or str(model.folder) not in glob.glob(str(model.folder)):
        message = f"mlx-lm reads the path {model.folder} as a pattern, so it would not load the weights that are there."
        hint = f"{'Move the model to' if local else 'Point HF_HOME at'} a path without [, * or ?."
        yield Fault("invalid-setting", message, hint, soft=soft or not (files or launching))
    elif any(map(is_lfs_pointer, files)):
        message = f"{model.id} has Git LFS pointers in place of its weights."
        yield Fault("invalid-setting", message, "Run git lfs pull in its folder.", soft=not launching)
    elif problems := [f"{path} {problem}." for path in files if (problem := damage(path))]:
        yield Fault("invalid-setting", problems[0], again, soft=soft)
    elif not has_weights(model.folder):
        if local and files:
            yield Fault("invalid-setting", f"{model.id} lacks some of the shards of its weights.", again)
    elif work.blueprint.layers is not None and (error := work.estimator.loading_error()):
        message = f"The weights of {model.id} do not match its config.json: {error}."
        yield Fault("invalid-setting", message, f"{again} If that does not help, upgrade mlx-lm.", soft=soft)


def _layer_faults(settings: Settings, layers: int) -> Iterator[Fault]:
    wanted = settings.trainer.num_layers
    if wanted > layers:
        default = "" if "num_layers" in settings.given else " by default"
        message = f"num_layers is {wanted:,}{default}, but the model has {plural(layers, 'layer')}."
        yield Fault("invalid-setting", message).offering(Remedy.safe(num_layers=layers), hint="Use {}, or -1 for all.")


def _key_faults(blueprint: Blueprint, tuning: Tuning) -> Iterator[Fault]:
    if tuning.kind == "full" or not blueprint.modules:
        return
    *layers, whole = blueprint.modules
    tuned = {name for layer in layers[-max(tuning.num_layers, 0) :] for name in layer}
    anywhere = {name for layer in layers for name in layer}
    for key in dict.fromkeys(tuning.lora.get("keys") or ()):
        if key in tuned or key in whole:
            continue
        ending = sorted(name for name in tuned if name.endswith(f".{key}"))
        right = " and ".join(ending) or closest(key, [*tuned, *whole])
        if key in anywhere:
            hint = "Only layers below the tuned ones have it. Raise --num-layers, or remove the key."
        else:
            hint = f"Did you mean {right}? " * bool(right) + f"The layers have {', '.join(sorted(tuned)[:16])}."
        yield Fault("lora-key-unmatched", f"The LoRA key {quoted(key, 80)} matches no module that can be tuned.", hint)


def _kind_faults(blueprint: Blueprint, tuning: Tuning) -> Iterator[Fault]:
    if blueprint.refusal:
        other = "a model that is not quantized" if tuning.kind == "full" else "other modules in lora_parameters.keys"
        hint = "Choose another model." if tuning.kind == "lora" else f"Use --fine-tune-type lora, or {other}."
        yield Fault("invalid-setting", f"This model cannot take {tuning.kind} tuning: {blueprint.refusal}.", hint)


def _nan_faults(blueprint: Blueprint, tuning: Tuning) -> Iterator[Fault]:
    if dtype := blueprint.nan_update:
        name, which = tuning.optimizer, "these" if tuning.optimizer_config else "its default"
        message = f"With {which} settings, {name}'s first updates make {dtype} weights NaN."
        hint = f"Remove optimizer_config.{name}'s values to use the defaults. An eps must be above 0, such as 1e-8."
        if dtype == "float16":
            message += " Its eps and the squared gradients round to 0 in that type."
            hint = f"Use --fine-tune-type lora, or convert the model with {program('mlx_lm.convert')} --dtype bfloat16."
        yield Fault("invalid-setting", message, hint)


def _tested_adapter_faults(work: Workload) -> Iterator[Fault]:
    """Check the adapter that --test loads. mlx-lm builds its layers from the adapter's own config."""
    folder = Path(work.settings.trainer.adapter_path)
    if not (work.settings.trainer.adapter_path and all((folder / n).is_file() for n in (ADAPTER, ADAPTER_CONFIG))):
        return
    hint = "Name the --model that the adapter was trained on, or another --adapter-path."
    if problem := damage(folder / ADAPTER):
        yield Fault("invalid-setting", f"{folder / ADAPTER} {problem}.", "Copy the adapter again.")
        return
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        kind = str(config.get("fine_tune_type", "lora"))
        tuning = Tuning(kind, -1, {})
        if kind != "full":
            tuning = Tuning(kind, int(config["num_layers"]), dict(config["lora_parameters"]))
            if missing := [name for name in ("rank", "scale", "dropout") if name not in tuning.lora]:
                raise KeyError(missing[0])
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error, 80)
        yield Fault("invalid-setting", f"mlx-lm cannot use {folder / ADAPTER_CONFIG}: {problem}.", "Copy it again.")
        return
    if shapes := work.estimator.blueprint(tuning).trainable:
        for key, tensor in (tensor_headers(folder / ADAPTER) or {}).items():
            expected = shapes.get(key)
            if expected != tensor.shape and (expected or kind != "full"):
                needed = f"the model needs {expected}" if expected else "the model has no such tensor"
                message = f"{quoted(key, 100)} has shape {tensor.shape} in {folder / ADAPTER}, but {needed}."
                yield Fault("invalid-setting", message, hint)
                return


def _resume_faults(work: Workload) -> Iterator[Fault]:
    """Check resume_adapter_file. mlx-lm loads whatever matches by name, of any shape, and ignores the rest."""
    name, blueprint = work.settings.trainer.resume_adapter_file, work.blueprint
    if not (name and name.endswith(".safetensors") and Path(name).is_file() and blueprint.trainable):
        return
    if problem := damage(Path(name)):
        yield Fault("invalid-setting", f"{name} {problem}.", "Resume from another checkpoint.")
        return
    tensors = tensor_headers(Path(name)) or {}
    shared = [key for key in tensors if key in blueprint.trainable]
    trained_with = _other_tuning(Path(name).with_name(ADAPTER_CONFIG), work)
    if odd := next((key for key in shared if tensors[key].shape != blueprint.trainable[key]), None):
        message = f"{odd} has shape {tensors[odd].shape} in {name}, but {blueprint.trainable[odd]} in this run."
        fault = Fault("invalid-setting", message)
    elif len(shared) < len(tensors):
        adapters = any(key.endswith(".lora_a") for key in tensors)
        message = f"This run does not tune {len(tensors) - len(shared):,} of the {len(tensors):,} tensors in {name}."
        fault = Fault("invalid-setting", message, soft=bool(shared) or not adapters)
    elif scale := trained_with.get("lora_scale"):
        trained_with = {"lora_scale": scale}
        message = f"{name} was trained with a LoRA scale of {scale:g}, so this run would start from another model."
        fault = Fault("invalid-setting", message, soft=True)
    else:
        return
    if work.objective.needs_reference:  # its reference would be a model that nobody trained
        fault = fault._replace(soft=False)
    if trained_with:
        yield fault.offering(Remedy.safe(**trained_with), hint="Use {} and the model that it was trained on.")
    else:
        hint = f"Use the model, fine_tune_type, num_layers and lora_parameters of the {ADAPTER_CONFIG} beside it."
        yield fault._replace(hint=hint)


def _other_tuning(path: Path, work: Workload) -> dict[str, Any]:
    """The settings in an adapter's config that differ from this run's. Empty if it cannot be read."""
    tuning = work.tuning
    found: list[tuple[str, object, object]] = []
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        config = json.loads(path.read_bytes())
        found.append(("num_layers", int(config["num_layers"]), tuning.num_layers))
        if (kind := config.get("fine_tune_type", "lora")) in ("lora", "dora", "full"):
            found.append(("fine_tune_type", kind, tuning.kind))
        if kind != "full":
            found.append(("rank", int(config["lora_parameters"]["rank"]), tuning.lora["rank"]))
            found.append(("lora_scale", float(config["lora_parameters"]["scale"]), tuning.lora["scale"]))
    return {name: theirs for name, theirs, ours in found if theirs != ours}
