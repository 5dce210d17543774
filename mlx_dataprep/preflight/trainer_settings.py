"""Checks the settings that need neither the model nor the data. Nothing heavy is imported here."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlx_dataprep.errors import UsageError, closest
from mlx_dataprep.findings import Fault, Remedy, plural, quoted
from mlx_dataprep.preflight.machine import stated_budget
from mlx_dataprep.preflight.optimizer import optimizer_faults
from mlx_dataprep.preflight.schedule import is_number, rate_faults, schedule_faults
from mlx_dataprep.settings.hosts import host_faults, ranks
from mlx_dataprep.settings.merge import Settings, flag_name

REPORTERS = ("wandb", "swanlab")
_MANY_EPOCHS = 10.5
_LORA_DEFAULTS = {"rank": 8, "scale": 20.0, "dropout": 0.0}
# What to write for the settings of PEFT's LoraConfig, and of the trainers that are built on it.
_PEFT_NAMES = {
    name: hint
    for names, hint in {
        "r lora_r lora_rank": "Use rank.",
        "lora_dropout": "Use dropout.",
        "num_layers lora_layers": "Use num_layers, at the top level.",
        "layers_to_transform layers_pattern": "Use num_layers, at the top level. It counts from the last layer.",
        "use_dora": "Use fine_tune_type: dora, at the top level.",
        "use_rslora": "Remove it, and set scale to alpha / sqrt(rank).",
        "exclude_modules": "Use keys, and list the modules to tune.",
        "modules_to_save": "mlx-lm saves no whole module beside LoRA. To tune one with LoRA, list it under keys.",
        "base_model_name_or_path": "Use model, at the top level.",
        "bias task_type peft_type inference_mode init_lora_weights fan_in_fan_out rank_pattern alpha_pattern": (
            "Remove it. It is PEFT's, and mlx-lm has no such setting."
        ),
    }.items()
    for name in names.split()
}


def setting_faults(settings: Settings, *, paired: bool = False) -> list[Fault]:
    """Check the settings alone. Under --epochs, `preflight` checks the run's length instead.

    `paired` rows have an exact mask without --train-on.
    """
    faults = [*located(settings, "batch_size", _rank_faults(settings)), *_budget_faults(settings)]
    faults += [*host_faults(settings), *_exact_mask_faults(settings, paired)]
    if settings.trainer.trains:
        for name, check in (
            ("lora_parameters", lora_faults),
            ("optimizer_config", optimizer_faults),
            ("lr_schedule", schedule_faults),
            ("report_to", _reporter_faults),
            ("resume_adapter_file", _resume_faults),
            ("epochs", _two_lengths),
        ):
            faults += located(settings, name, check(settings))
        faults += _misleading_values(settings)
        if not uses_epochs(settings):
            faults += length_faults(settings, settings.trainer.iters)
    return faults


def located(settings: Settings, name: str, faults: Iterator[Fault]) -> list[Fault]:
    """Point the faults at the recipe, if that is where the setting `name` came from."""
    return [fault.at(fault.file or settings.origin(name)) for fault in faults]


def uses_epochs(settings: Settings) -> bool:
    """Whether --epochs sets the run's length, rather than --iters. A flag wins over the recipe."""
    return settings.options.epochs is not None and ("epochs" in settings.flags or "iters" not in settings.flags)


def reporters(settings: Settings) -> list[str]:
    return [name.strip().lower() for name in (settings.trainer.report_to or "").split(",") if name.strip()]


def length_faults(settings: Settings, iters: int) -> list[Fault]:
    """Check accumulation and the learning rate against a run of `iters` batches."""
    accumulation = settings.trainer.grad_accumulation_steps
    if iters < accumulation:
        message = f"The run ends after {plural(iters, 'iteration')}, but the first update needs {accumulation:,}."
        hint = "Nothing would be learned. Train for longer, or lower --grad-accumulation-steps."
        return [Fault("invalid-setting", message, hint, file=settings.origin("grad_accumulation_steps"))]
    return located(
        settings, "lr_schedule" if settings.trainer.lr_schedule else "learning_rate", rate_faults(settings, iters)
    )


def epoch_faults(settings: Settings, epochs: float) -> Iterator[Fault]:
    """Warn of a run of many passes, unless early stopping will end it in time."""
    if epochs > _MANY_EPOCHS and not settings.options.early_stop:
        name = "epochs" if uses_epochs(settings) else "iters"
        message, hint = f"The run makes {epochs:,.0f} passes over the training rows", "Use {}"
        if name == "iters":
            default = "" if "iters" in settings.given else "the default of "
            message += f", with {default}{settings.trainer.iters:,} iterations"
            hint += " in place of --iters" * ("iters" in settings.flags)
        hint += ", or add --early-stop 3, which needs a valid split."
        yield Fault("many-epochs", f"{message}.", file=settings.origin(name)).offering(Remedy.safe(epochs=3), hint=hint)


def validation_faults(settings: Settings, has_valid: bool, *, length_known: bool = False) -> list[Fault]:
    """Check that --keep-best and --early-stop get validations to choose from."""
    trainer, patience = settings.trainer, settings.options.early_stop
    if not (patience or settings.options.keep_best):
        return []
    name = "early_stop" if patience else "keep_best"
    flag = flag_name(name)

    def fault(rule: str, message: str, hint: str, *remedies: Remedy) -> list[Fault]:
        return [Fault(rule, f"{flag} {message}.", file=settings.origin(name)).offering(*remedies, hint=hint)]

    if not trainer.trains:
        return fault("ignored-setting", "does nothing when the run only tests", "Add --train, or remove it.")
    if not has_valid:
        return fault("invalid-setting", "needs a valid split", "Add {}, or a valid.jsonl.", Remedy.safe(valid_size=0.1))
    if trainer.val_batches == 0:
        message = "needs a validation loss, and val_batches is 0"
        return fault("invalid-setting", message, "Use {}.", Remedy.safe(val_batches=-1))
    if uses_epochs(settings) and not length_known:
        return []
    # The validation before the first step is only the baseline. The last one comes too late to stop anything.
    validations = -(-trainer.iters // trainer.steps_per_eval) - (trainer.steps_per_eval == 1)
    needed = patience + 1 if patience else 2
    if validations >= needed:
        return []
    effect = f"{patience} can never stop the run" if patience else "has nothing to choose from"
    message = f"{effect}, with {plural(validations, 'validation')} after the baseline"
    if trainer.iters <= needed:
        return fault("ignored-setting", message, "Train for longer.")
    interval = max(trainer.iters // max(2 * needed, 10), 1)
    return fault("ignored-setting", message, "Use {}.", Remedy.safe(steps_per_eval=interval))


def lora_faults(settings: Settings) -> Iterator[Fault]:
    given = settings.trainer.lora_parameters
    if settings.trainer.fine_tune_type == "full":
        if "lora_parameters" in settings.given:
            yield Fault("ignored-setting", "Full tuning ignores lora_parameters.", "Remove them, or tune with lora.")
        return
    for name in given:
        if name not in (*_LORA_DEFAULTS, "keys"):
            message = f"{quoted(name)} is no setting under lora_parameters, and the trainer would ignore it."
            yield Fault("unknown-setting", message, _lora_hint(str(name), given))
    if missing := [name for name in _LORA_DEFAULTS if name not in given]:
        message = f"lora_parameters has no {' and no '.join(missing)}. It replaces the defaults whole."
        added = ", ".join(f"{name}: {_LORA_DEFAULTS[name]}" for name in missing)
        yield Fault("invalid-setting", message, f"Add {added} to keep the default.")
    keys = given.get("keys")
    rank, scale, dropout = (given.get(name, default) for name, default in _LORA_DEFAULTS.items())
    for name, sound, wanted, example in (
        ("rank", type(rank) is int and 0 < rank < 2**20, "a whole number from 1 to a million", "8"),
        ("scale", is_number(scale) and scale != 0, "a number other than 0", "20.0"),
        ("dropout", is_number(dropout) and 0 <= dropout < 1, "at least 0 and below 1", "0.05"),
        ("keys", keys is None or _is_names(keys), "a list of module names", "[self_attn.q_proj, self_attn.v_proj]"),
    ):
        if not sound:
            yield Fault("invalid-setting", f"lora_parameters.{name} must be {wanted}.", f"Write {name}: {example}.")


def _is_names(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(name, str) for name in value)


def _lora_hint(name: str, given: dict[str, Any]) -> str:
    if name in ("alpha", "lora_alpha"):
        alpha, rank = (
            given[name],
            next((given[key] for key in ("rank", "r", "lora_r", "lora_rank") if key in given), None),
        )
        known = is_number(alpha) and is_number(rank) and rank
        return f"Use scale, which is alpha / rank{f': scale: {alpha / rank:g}' if known else ''}."
    if name in ("target_modules", "lora_target_modules", "lora_target"):
        if given[name] in ("all-linear", "all"):
            return "Remove it. Without keys, mlx-lm tunes all the linear modules of a layer."
        return "Use keys, with each module's path within a layer, such as self_attn.q_proj for q_proj."
    if name in _PEFT_NAMES:
        return _PEFT_NAMES[name]
    right = closest(name, [*_LORA_DEFAULTS, "keys"])
    return f"Use {right}." if right else "Remove it. The settings there are rank, scale, dropout and keys."


def _rank_faults(settings: Settings) -> Iterator[Fault]:
    size, count = settings.trainer.batch_size, ranks(settings.options)
    if size % count and not settings.options.batch_tokens:
        message = f"A batch of {plural(size, 'row')} cannot be shared evenly among {count} hosts."
        yield Fault("invalid-setting", message).offering(Remedy.safe(batch_size=size + -size % count))


def _exact_mask_faults(settings: Settings, paired: bool) -> Iterator[Fault]:
    """Check the settings that work only with an exact mask."""
    options = settings.options
    if not (options.train_on or paired):
        for name, is_set in (
            ("loss", options.loss == "lean"),
            ("batch_tokens", options.batch_tokens),
            ("max_shapes", options.max_shapes),
        ):
            if is_set:
                message = f"{flag_name(name)} {settings.value(name)} needs an exact mask."
                fault = Fault("invalid-setting", message, file=settings.origin(name))
                hint = "Add {}, or --train-on all to train the prompts too."
                yield fault.offering(Remedy.safe(train_on="assistant"), hint=hint)
    elif options.batch_tokens and "batch_size" in settings.given and settings.trainer.batch_size > 1:
        message = "batch_size is ignored, since --batch-tokens decides how many rows a batch has."
        yield Fault("ignored-setting", message, "Remove one of them.", file=settings.origin("batch_size"))


def _budget_faults(settings: Settings) -> Iterator[Fault]:
    try:
        stated_budget(settings.options)
    except ValueError as error:
        name, problem, hint = error.args
        if name in settings.flags:
            raise UsageError(f"--{name} {problem} {hint}") from None
        yield Fault("invalid-setting", f"{name} {problem}", hint, file=settings.recipe)


def _reporter_faults(settings: Settings) -> Iterator[Fault]:
    for name in reporters(settings):
        if name not in REPORTERS:
            hint = f"Use {closest(name, REPORTERS) or ' or '.join(REPORTERS)}, or remove report_to."
            yield Fault("invalid-setting", f"mlx-lm cannot report to {quoted(name)}.", hint)


def _resume_faults(settings: Settings) -> Iterator[Fault]:
    name = settings.trainer.resume_adapter_file
    if name is None:
        return
    if not Path(name).is_file():
        hint = "Name a weights file, such as adapters/adapters.safetensors, or use --resume."
        yield Fault("invalid-setting", f"resume_adapter_file names {quoted(name, 200)}, which is no file.", hint)
    elif not name.endswith((".safetensors", ".npz")):
        message = f"resume_adapter_file names {quoted(name, 200)}, which MLX cannot load."
        yield Fault("invalid-setting", message, "Name a .safetensors file.")


def _two_lengths(settings: Settings) -> Iterator[Fault]:
    both = {"epochs", "iters"}
    if both <= settings.flags or both <= settings.given - settings.flags:
        yield Fault("invalid-setting", "epochs and iters both set the length of the run.", "Remove one of them.")


def _misleading_values(settings: Settings) -> Iterator[Fault]:
    """Values that the trainer accepts, and that do not do what they seem to say."""
    trainer = settings.trainer
    if trainer.num_layers == 0:
        fault = Fault("ignored-setting", "num_layers 0 tunes every layer.", file=settings.origin("num_layers"))
        yield fault.offering(Remedy.safe(num_layers=-1), hint="Use {} to tune them all, or a number above 0.")
    if trainer.project_name and not reporters(settings):
        message, hint = "project_name does nothing without report_to.", "Add --report-to wandb, or remove it."
        yield Fault("ignored-setting", message, hint, file=settings.origin("project_name"))
