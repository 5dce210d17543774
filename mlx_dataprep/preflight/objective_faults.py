"""Checks that the objective suits the data, and that its own settings have an effect."""

from collections.abc import Iterator

from mlx_dataprep.errors import UsageError
from mlx_dataprep.findings import Fault, Remedy
from mlx_dataprep.objectives.objective import Objective, choose_objective
from mlx_dataprep.records import Kind
from mlx_dataprep.settings.merge import Settings, flag_name


def unsuited_objective(settings: Settings, kind: Kind) -> Fault | None:
    """The fault of an --objective that cannot train on rows of this kind."""
    try:
        choose_objective(settings.options, kind)
    except UsageError as error:
        default = choose_objective(settings.with_values(objective=None).options, kind).name
        # Whether the objective or the data is the wrong one is for the user to say.
        remedy = Remedy.unsafe(objective="sft" if default == "stock" else default)
        message = f"--objective {settings.options.objective} does not suit the data."
        return Fault("invalid-setting", message, str(error), file=settings.origin("objective"), remedies=(remedy,))
    return None


def objective_faults(settings: Settings, objective: Objective) -> Iterator[Fault]:
    options = settings.options
    for name, applies, owner in (
        ("beta", objective.is_preference, "the preference objectives"),
        ("gamma", objective.name == "simpo", "--objective simpo"),
    ):
        if settings.value(name) is not None and not applies:
            message = f"{flag_name(name)} does nothing in this run, since it belongs to {owner}."
            yield Fault("ignored-setting", message, "Remove it.", file=settings.origin(name))
    if (
        objective.is_labelled
        and settings.trainer.trains
        and settings.trainer.batch_size == 1
        and not options.batch_tokens
    ):
        message = "KTO measures rewards against a mean over the batch, which is mere noise in a batch of one row."
        fault = Fault("invalid-setting", message, soft=True, file=settings.origin("batch_size"))
        yield fault.offering(Remedy.safe(batch_size=2), hint="Use {}, or more if it fits.")
