"""Findings on the start that rows share. `checking/start_advice` finds them."""

from mlx_dataprep.findings import Remedy
from mlx_dataprep.rules.registry import Level, Reads, declare

declare(
    "few-updates",
    Reads.SETTINGS,
    Level.WARNING,
    finds="Token batches that hold so many rows behind one shared start that a pass makes under 20 updates.",
    harm="The run ends before the model has learned much.",
    hint="Lower --batch-tokens.",
)
declare(
    "varying-start",
    Reads.SETTINGS,
    Level.HARMLESS,
    finds="A few tokens that vary, such as a date or a name, ahead of a long text that the rows have in common.",
    harm="That text is computed for every row, where once for each batch would do.",
    hint="Move what varies to the end of the system prompt, here and where the model is served.",
)
declare(
    "scattered-starts",
    Reads.SETTINGS,
    Level.HARMLESS,
    finds="Rows that start alike, in batches that cannot make the most of it.",
    harm="Their start is computed more often than it needs to be.",
    hint="Use {}.",
    remedies=(Remedy.safe(order="prefix"),),
)
