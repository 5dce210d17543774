"""Formats the plan of a run as lines of text."""

from mlx_dataprep.findings import plural, size_text
from mlx_dataprep.preflight.plan import Plan


def plan_lines(plan: Plan) -> list[str]:
    rows, width = plan.widest_batch
    padding = 1 - plan.real_tokens / plan.padded_tokens
    lines = [
        (
            "Batches",
            f"{plan.batches:,} in a pass, of {plural(plan.distinct_shapes, 'shape')}; "
            f"the widest is {plural(rows, 'row')} of {width:,} tokens",
        ),
        ("Tokens", f"{plan.real_tokens:,} real, {plan.padded_tokens:,} with padding ({padding:.0%} is padding)"),
    ]
    if plan.iters:
        epochs = f"{plan.epochs:,.2f}".rstrip("0").rstrip(".") if plan.epochs >= 0.01 else "under 0.01"
        spare = f"; {plural(plan.rows_never_trained, 'row')} never trained" if plan.rows_never_trained else ""
        if plan.iters < plan.batches:
            spare += f"; {plan.batches - plan.iters:,} of the batches not reached"
        lines.append(("Length", f"{plural(plan.iters, 'iteration')}, {epochs} epoch{'s' * (epochs != '1')}{spare}"))
    lines += _sharing(plan)
    if plan.objective != "sft":
        lines.append(("Method", plan.objective))
    if plan.recurrence == "chunks":
        lines.append(("Layers", "gated-delta layers run in chunks"))
    elif plan.recurrence:
        lines.append(("Layers", "gated-delta layers run token by token, not in chunks (the default under --train-on)"))
    if plan.loss == "lean":
        lines.append(("Loss", "lean: logits only for the trained tokens"))
    elif plan.loss_reason:
        lines.append(("Loss", f"full, not lean: {plan.loss_reason}"))
    lines += _memory(plan)
    if plan.seconds:
        lines.append(("Time", f"{time_range(*plan.seconds)} ({plan.seconds_source})"))
    return [f"{label:<9}{text}" for label, text in lines]


def _sharing(plan: Plan) -> list[tuple[str, str]]:
    shared = [f"a start of up to {plan.shared_start:,} tokens"] * bool(plan.shared_start) + [
        "each row's prompt"
    ] * plan.shared_prompt
    lines = []
    if shared:
        saving = (
            f"{plan.computed_tokens:,} tokens are computed, {plan.padded_tokens / plan.computed_tokens:.1f} times fewer"
        )
        lines.append(("Shared", f"{' and '.join(shared)} run{'s' * (len(shared) == 1)} once, so {saving}"))
    if plan.sharing_reason:
        lines.append(("Shared", f"some shared tokens are computed again: {plan.sharing_reason}"))
    return lines


def time_range(low: int, high: int) -> str:
    """Both ends in the unit that suits the high one, to about two digits."""
    unit, size = next(pair for pair in (("hours", 3600), ("minutes", 60), ("seconds", 1)) if high > 2 * pair[1] - 2)
    first, last = (f"{n / size:,.0f}" if n >= 10 * size else f"{n / size:.2g}" for n in (low, high))
    if first == last:
        return f"about {last} {unit.removesuffix('s') if last == '1' else unit}"
    return f"{first} to {last} {unit}"


def _memory(plan: Plan) -> list[tuple[str, str]]:
    budget = f"{size_text(plan.budget_bytes)} ({plan.budget_source})"
    if plan.needed_bytes is None:
        lines = [("Memory", f"not modelled: {plan.not_modelled}")]
        if plan.least_bytes:
            lines.append(("", f"at least {size_text(plan.least_bytes)} of {budget}; train --trial measures it"))
        return lines
    sizes = plan.breakdown | {"compiled steps": plan.trace_bytes}
    parts = (f"{name.replace('_', ' ')} {size_text(size)}" for name, size in sizes.items() if size)
    return [("Memory", f"about {size_text(plan.needed_bytes)} at the peak, of {budget}"), ("", ", ".join(parts))]
