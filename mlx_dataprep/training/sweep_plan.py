"""Reads --sweep, and plans its candidates and the rounds of successive halving."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

from mlx_dataprep.errors import UsageError, did_you_mean
from mlx_dataprep.objectives.preferences import PREFERENCES
from mlx_dataprep.preflight.schedule import SCHEDULES, is_number
from mlx_dataprep.records import Json
from mlx_dataprep.settings.fields import Role, base_type, coerce
from mlx_dataprep.settings.merge import FIELDS, Settings, flag_name, names_with

_MAX_CANDIDATES = 64
# For LoRA with Adam. It starts at mlx-lm's default, and five candidates cost two whole runs.
_LADDER = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3)
_OTHER_NAMES = {"lr": "learning_rate", "scale": "lora_scale", "lora_rank": "rank"}
_SHAPE = ("rank", "lora_scale", "num_layers", "fine_tune_type")  # of the adapter
# The values that need the most memory, the heaviest first.
_HEAVIEST_FIRST = ("full", "dora", "lora", "adam", "adamw", "muon", "sgd", "adafactor", -1)


@dataclass(frozen=True)
class SweepPlan:
    candidates: list[Json]  # each one's settings
    rounds: list[tuple[int, int]]  # how many candidates train, and up to which iteration
    seconds: list[int] | None = None  # a low and a high guess

    @property
    def iterations(self) -> int:
        """Of all candidates together. A survivor continues where it stopped."""
        starts = [0, *(end for _, end in self.rounds)]
        return sum(count * (end - start) for (count, end), start in zip(self.rounds, starts, strict=False))


def swept_values(settings: Settings) -> dict[str, list[Any]]:
    """Each swept setting's values. Those of a learning rate that is named alone are chosen later."""
    swept: dict[str, list[Any]] = {}
    for entry in settings.options.sweep:
        typed, _, listed = entry.partition("=")
        name = typed.strip().lower().lstrip("-").replace("-", "_")
        name = _OTHER_NAMES.get(name, name)
        if name not in (known := names_with(Role.SWEEP)):
            close = "" if name in FIELDS else did_you_mean(name, known)
            raise UsageError(f"--sweep cannot vary {typed!r}.{close} It takes {', '.join(known)}.")
        # A recipe's list or null arrives as Python prints it.
        words = [word.strip("'\"") for word in listed.strip(" []").replace(",", " ").split() if word != "None"]
        if not words and name != "learning_rate":
            raise UsageError(f"--sweep {name} needs its values, separated by commas: --sweep {name}=A,B.")
        swept[name] = list(dict.fromkeys([*swept.get(name, ()), *(_value(name, word) for word in words)]))
    return swept


def _value(name: str, word: str) -> Any:
    kind = base_type(FIELDS[name])
    try:
        value = kind(word) if kind in (int, float) else word
    except ValueError:
        value = word  # `coerce` says what it must be
    try:
        return coerce(FIELDS[name], value)
    except ValueError as error:
        raise UsageError(f"--sweep {name}={word}: {flag_name(name)} {str(error).rstrip('.')}.") from None


def for_planning(settings: Settings) -> Settings:
    """The settings with which a sweep is checked and tried out: those that need the most memory, at the lowest rate."""
    values, swept = {}, swept_values(settings)
    if settings.trainer.resume_adapter_file and (fixed := next((name for name in swept if name in _SHAPE), None)):
        raise UsageError(f"--sweep cannot vary {fixed}: the adapter of --resume-adapter-file has its own. Remove one.")
    for name, listed in swept.items():
        heaviest = next((value for value in _HEAVIEST_FIRST if value in listed), None)
        if listed:
            values[name] = heaviest or (max(listed) if isinstance(listed[0], int) else min(listed))
    return with_candidate(settings, values)


def with_candidate(settings: Settings, values: Json) -> Settings:
    """Apply a candidate's values. Under a schedule, its learning rate scales the whole schedule."""
    rate, schedule = values.get("learning_rate"), settings.trainer.lr_schedule
    if rate is not None and schedule and (scaled := _scaled_schedule(schedule, rate)):
        values = values | {"lr_schedule": scaled}
    return settings.with_values(**values)


def _scaled_schedule(schedule: Json, rate: float) -> Json | None:
    """None for a faulty schedule, which the check reports."""
    arguments, start = schedule.get("arguments"), schedule.get("warmup_init", 0.0)
    if not (isinstance(arguments, list) and arguments and all(map(is_number, [*arguments, start])) and arguments[0]):
        return None
    names, _ = SCHEDULES.get(str(schedule.get("name")), ((), 0))
    factor, rest = rate / arguments[0], enumerate(arguments[1:], 1)
    scaled = [rate, *(value * factor if names[place : place + 1] == ("end",) else value for place, value in rest)]
    return schedule | {"arguments": scaled} | ({"warmup_init": start * factor} if start else {})


def plan_sweep(settings: Settings, objective: str) -> SweepPlan:
    """`settings` are those of `for_planning`, with the run's length and batches settled."""
    swept = swept_values(settings)
    _refuse_pointless(settings, swept, objective)
    values = [listed or _ladder(settings, objective) for listed in swept.values()]
    if (count := math.prod(map(len, values))) > _MAX_CANDIDATES:
        raise UsageError(f"--sweep has {count:,} combinations, and tries at most {_MAX_CANDIDATES}. List fewer values.")
    candidates = [dict(zip(swept, combination, strict=True)) for combination in product(*values)]
    return SweepPlan(candidates, plan_rounds(count, settings.trainer.iters, settings.trainer.grad_accumulation_steps))


def plan_rounds(candidates: int, iters: int, accumulation: int) -> list[tuple[int, int]]:
    """Each round keeps the better half, and trains twice as far. It ends with an update."""
    last = (candidates - 1).bit_length()
    ends = [max((iters >> (last - number)) // accumulation, 1) * accumulation for number in range(last)]
    return [(-(-candidates >> number), end) for number, end in enumerate([*ends, iters])]


def _ladder(settings: Settings, objective: str) -> list[float]:
    trainer = settings.trainer
    factor = 0.1 if trainer.fine_tune_type == "full" or objective in PREFERENCES else 1
    return [float(f"{rate * factor * (100 if trainer.optimizer == 'sgd' else 1):.1g}") for rate in _LADDER]


def _refuse_pointless(settings: Settings, swept: dict[str, list[Any]], objective: str) -> None:
    if settings.trainer.val_batches == 0:
        raise UsageError("--sweep needs a validation loss, and --val-batches is 0. Use --val-batches -1.")
    if settings.options.fit and "grad_accumulation_steps" in swept:
        raise UsageError("--fit and --sweep would both set --grad-accumulation-steps. Remove one of them.")
    is_full = swept.get("fine_tune_type", [settings.trainer.fine_tune_type]) == ["full"]
    unused = dict.fromkeys(("rank", "lora_scale") * is_full, "full tuning")
    if objective not in PREFERENCES:
        unused |= dict.fromkeys(("beta", "gamma"), "supervised tuning")
    elif not PREFERENCES[objective].gamma:
        unused["gamma"] = f"--objective {objective}"
    if name := next((name for name in swept if name in unused), None):
        raise UsageError(f"--sweep {name} would train the same run several times: {unused[name]} has none. Remove it.")
