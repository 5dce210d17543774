"""Judges a run's memory against its budget, and finds settings that fit: for `--fit`, and for hints."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping

from mlx_dataprep.findings import Fault, size_text
from mlx_dataprep.preflight.layout import PAD_TO
from mlx_dataprep.preflight.plan import Plan
from mlx_dataprep.preflight.token_batches import MAX_SHAPES
from mlx_dataprep.preflight.trainer_settings import uses_epochs
from mlx_dataprep.preflight.workload import MAX_ITERS, Workload
from mlx_dataprep.settings.command_line import as_flags

TIGHT = 0.85  # of the budget, since the estimate is good to 15%
FAR_OVER = 1.5  # times the budget: no error of the estimate explains that
_FEWEST_LAYERS = 4
_SHORTEST = 128
_FEWEST_SHAPES = 4
_DEAR_TRACES = 2**31  # bytes. It is the same on every machine, so that a command always gets the same batches.
_DEAR_SHARE = 0.1  # of the budget, under --fit
_SIZES = ("grad_checkpoint", "batch_size", "batch_tokens", "max_shapes")
# Settings that count batches. They grow as batches shrink, so that they still cover as many rows.
_INTERVALS = ("steps_per_report", "steps_per_eval", "save_every", "val_batches", "test_batches")
_CHOSEN = (*_SIZES, "grad_accumulation_steps", "iters")
_ADVISED = (*_CHOSEN, "train_on", "chunked_recurrence", "loss", "fine_tune_type", "num_layers", "max_seq_length")
_SMALLER_MODEL = "Use a smaller or more tightly quantized model, or a Mac with more memory."


def affordable_shapes(work: Workload) -> int | None:
    """The run's --max-shapes: as given, or fewer than the default if that many would be dear to compile."""
    options = work.settings.options
    if options.max_shapes or not work.exact:
        return options.max_shapes
    room = min(_DEAR_TRACES, _DEAR_SHARE * work.budget.size) if options.fit and not _fits(work) else _DEAR_TRACES
    fewer, most = work, MAX_SHAPES
    while fewer.trace_bytes > room and most > _FEWEST_SHAPES:
        most //= 2
        fewer = work.changed(max_shapes=most)
    return most if fewer.trace_bytes < work.trace_bytes else None


def ladder(work: Workload, max_shapes: int | None = None) -> list[Workload]:
    """The run itself, then ever lighter ones with the same rows per update and the same passes over the data."""
    trainer, always = work.settings.trainer, {"max_shapes": max_shapes} if max_shapes else {}
    steps = [resized(work, always) if always else work]
    checkpoint = always | ({"grad_checkpoint": True} if trainer.trains else {})
    if trainer.trains and not trainer.grad_checkpoint:
        steps.append(resized(work, checkpoint))
    if tokens := work.batch_tokens:
        sides = work.objective.sides
        least = max(sides * work.longest, 2)
        tokens = min(tokens, max(sides * shape.rows * shape.width for shape in work.batches(work.main).shapes))
        while tokens > least:
            tokens = max(tokens // 2, least)
            steps.append(resized(work, checkpoint | {"batch_tokens": tokens}))
    else:
        rows = trainer.batch_size // work.ranks
        sizes = [trainer.batch_size // factor for factor in range(2, rows + 1) if rows % factor == 0]
        steps += [resized(work, checkpoint | {"batch_size": size}) for size in sizes]
    return steps


def resized(work: Workload, values: Mapping[str, int]) -> Workload:
    """Apply the checkpointing and batch size in `values`, and scale every setting that counts batches to match."""
    sized = work.changed(**{name: values[name] for name in _SIZES if name in values})
    old, new = work.settings.trainer, sized.settings.trainer
    if sized.main not in sized.used:
        return work
    if work.batch_tokens:
        before, after = work.batches(work.main).batches, sized.batches(work.main).batches
    else:
        before, after = new.batch_size, old.batch_size

    def scaled(count: int) -> int:
        return min(max((2 * count * after + before) // (2 * before), 1), MAX_ITERS) if count > 0 else count

    names = ["grad_accumulation_steps", "iters", *_INTERVALS] if old.trains else ["test_batches"]
    if old.trains and not old.test:
        names.remove("test_batches")
    return sized.changed(**{name: scaled(work.settings.value(name)) for name in names})


def first_that_fits(steps: list[Workload]) -> Workload:
    """The first of ever lighter runs that leaves a margin in the budget, or else the lightest."""
    if _fits(steps[0]):
        return steps[0]
    return steps[bisect_left(steps, True, min(1, len(steps) - 1), len(steps) - 1, key=_fits)]


def _fits(work: Workload) -> bool:
    return (work.needed or work.least_bytes) <= TIGHT * work.budget.size


def changes(given: Workload, fitted: Workload) -> dict[str, int]:
    """The settings that --fit changed, with their new values."""
    values = {name: fitted.settings.value(name) for name in (*_CHOSEN, *_INTERVALS)}
    return {name: value for name, value in values.items() if value != given.settings.value(name)}


def fitted_text(fitted: Mapping[str, object]) -> str:
    """The main choices of --fit, as flags."""
    return " ".join(as_flags({name: fitted[name] for name in _CHOSEN if name in fitted}))


def memory_faults(work: Workload, plan: Plan, *, launching: bool) -> Iterator[Fault]:
    peak, least, hint, budget = plan.needed_bytes, plan.least_bytes, plan.advice, work.budget
    limit = f"{size_text(budget.size)} ({budget.source})"
    fitting = work.settings.options.fit
    soft = not (launching or budget.stated or fitting)
    if fitting and max(peak or 0, least) > budget.size:
        need = f"about {size_text(peak)}" if peak else f"at least {size_text(least)}"
        message = f"Even the smallest batches that --fit can choose need {need}, and the run has {limit}."
        yield Fault("out-of-memory", message, hint)
    elif least > budget.size:
        likely = f", probably {size_text(peak)}" if peak and size_text(peak) != size_text(least) else ""
        message = f"The run needs at least {size_text(least)}{likely}, and has {limit}."
        yield Fault("out-of-memory", message, hint, soft=soft)
    elif peak and peak > FAR_OVER * budget.size:
        message = f"The estimated peak of {size_text(peak)} is {peak / budget.size:.1f} times the budget of {limit}."
        yield Fault("out-of-memory", message, hint, soft=soft)
    elif peak and peak > TIGHT * budget.size:
        verdict = "will probably not fit in" if peak > budget.size else "leaves little of"
        yield Fault("memory-tight", f"The estimated peak of {size_text(peak)} {verdict} {limit}.", hint)
    elif peak is None and budget.stated:
        message = f"The run may not fit in {limit}. Its memory is not modelled: {plan.not_modelled}."
        yield Fault("memory-tight", message, f"On the Mac, train --trial measures it. {hint}")


def advice(work: Workload) -> str:
    """Flags whose estimate fits, if this run's does not. Otherwise the next flags to try, should it fail after all."""
    room, weights = TIGHT * work.budget.size, work.blueprint.weight_bytes
    if weights > room:
        return f"The weights alone take {size_text(weights)}. {_SMALLER_MODEL}"
    same_learning = ladder(work)[1:]
    lightest = same_learning[-1] if same_learning else work
    fewer_layers = list(_fewer_layers(lightest))
    if work.needed is None or work.needed <= room:
        chosen = same_learning[-1:] if work.least_bytes > room else same_learning[:2][-1:]
        lighter = chosen or fewer_layers[:1] or list(_shorter_rows(work))[:1]
        return f"To need less memory, try {_flags(work, lighter[0])}." if lighter else _SMALLER_MODEL
    exact = list(_with_cheaper_steps(lightest))
    ladders = [same_learning, exact, fewer_layers, list(_shorter_rows(lightest))]
    if exact and work.blueprint.gated_delta:  # nothing else helps much while these layers go token by token
        ladders[2:] = [list(_fewer_layers(exact[0])), list(_shorter_rows(exact[0]))]
        fewer_layers = ladders[2]
    if fewer_layers:
        ladders.append(list(_shorter_rows(fewer_layers[-1])))
    for steps in ladders:
        if steps and _fits(steps[-1]) and (peak := (found := first_that_fits(steps)).needed):
            automatic = " --fit makes that choice for you." * (steps is same_learning)
            return f"With {_flags(work, found)} the estimate is {size_text(peak)}.{automatic}"
    return f"No flags bring the estimate under {size_text(room)}. {_SMALLER_MODEL}"


def _with_cheaper_steps(work: Workload) -> Iterator[Workload]:
    """The run with the lean loss and recurrence in chunks, under the exact mask that trains the same tokens."""
    options = work.settings.options
    changes: dict[str, object] = {"loss": "auto"} if options.loss == "full" else {}
    if work.blueprint.gated_delta and not options.chunked_recurrence:
        changes["chunked_recurrence"] = True
    if not work.exact:
        changes |= {"train_on": "last" if work.settings.trainer.mask_prompt else "all", "batch_tokens": None}
    if changes and not options.stock:
        yield work.changed(**changes)


def _fewer_layers(work: Workload) -> Iterator[Workload]:
    trainer = work.settings.trainer
    if not trainer.trains:
        return
    layers = trainer.num_layers if trainer.num_layers > 0 else work.blueprint.layers or 0
    if trainer.fine_tune_type != "lora":
        work = work.changed(fine_tune_type="lora")
        yield work
    while layers > _FEWEST_LAYERS:
        layers = max(layers // 2, _FEWEST_LAYERS)
        yield work.changed(num_layers=layers)


def _shorter_rows(work: Workload) -> Iterator[Workload]:
    widest = max(work.batches(name).widest[1] for name in work.used)
    limits = {base << shift for base in (_SHORTEST, _SHORTEST * 3 // 2) for shift in range(widest.bit_length())}
    for limit in sorted((limit for limit in limits if limit < widest - PAD_TO), reverse=True):
        shorter = work.changed(max_seq_length=limit)
        yield resized(shorter, {"batch_tokens": limit * work.objective.sides}) if work.batch_tokens else shorter


def _flags(work: Workload, lighter: Workload) -> str:
    """The flags that turn `work` into `lighter`."""
    words = []
    for name in _ADVISED:
        value = lighter.settings.value(name)
        if value not in (work.settings.value(name), None) and not (name == "iters" and uses_epochs(work.settings)):
            words += as_flags({name: value})
            if name == "max_seq_length" and work.settings.options.overflow == "error":
                words.append("--overflow drop")
    return " ".join(words)
