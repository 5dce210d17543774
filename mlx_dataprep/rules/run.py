"""Faults in the settings, the plan and the machine. `settings` and `preflight` find them."""

from mlx_dataprep.findings import Remedy
from mlx_dataprep.rules.registry import Level, Reads, declare

declare(
    "unknown-setting",
    Reads.SETTINGS,
    Level.ERROR,
    finds="A key in the recipe that nothing reads.",
    harm="The trainer ignores it and uses a default.",
    hint="Correct or remove the key.",
)
declare(
    "invalid-setting",
    Reads.SETTINGS,
    Level.FATAL,
    finds="A value, a model or an adapter that the trainer cannot use with this data.",
    harm="The trainer raises or learns NaN, often after the weights have downloaded.",
    hint="Correct the value.",
)
declare(
    "ignored-setting",
    Reads.SETTINGS,
    Level.WARNING,
    finds="A setting that has no effect together with the others.",
    harm="The run is not the one that was meant.",
    hint="Remove it, or add the setting that it needs.",
)
declare(
    "lora-key-unmatched",
    Reads.SETTINGS,
    Level.ERROR,
    finds="A LoRA key that names no module of the model.",
    harm="That part is silently left untuned.",
    hint="Use one of the model's module names.",
)
declare(
    "adapter-exists",
    Reads.SETTINGS,
    Level.ERROR,
    spoils_model=False,
    finds="An adapter folder that already holds weights.",
    harm="The trainer writes over them.",
    hint="Choose another --adapter-path, or add --resume or --overwrite.",
)
declare(
    "disk-space",
    Reads.SETTINGS,
    Level.ERROR,
    spoils_model=False,
    finds="Too little free disk for the weights, the frozen copy, all checkpoints and the optimizer's state.",
    harm="The run dies while saving.",
    hint="Free some space, or raise --save-every.",
)
declare(
    "out-of-memory",
    Reads.SETTINGS,
    Level.ERROR,
    spoils_model=False,
    finds="A run that needs more than the memory budget: by its lower bound, by 1.5 times, or even with --fit.",
    harm="It dies when the widest batch arrives.",
    hint="Add {}, or lower --max-seq-length.",
    remedies=(Remedy.safe(fit=True),),
)
declare(
    "memory-tight",
    Reads.SETTINGS,
    Level.WARNING,
    spoils_model=False,
    finds="An estimated peak near or over the memory budget.",
    harm="The run may die when the widest batch arrives.",
    hint="Add --fit, or measure it with train --trial.",
)
declare(
    "schedule",
    Reads.SETTINGS,
    Level.WARNING,
    finds="A learning rate of 0 or of 1 and more, or a schedule that does not fit the number of updates.",
    harm="Part of the run learns nothing, or the rate never reaches its target.",
    hint="Count the schedule in updates: iters divided by grad_accumulation_steps.",
)
declare(
    "many-epochs",
    Reads.SETTINGS,
    Level.WARNING,
    finds="A run of more than about ten passes over the training rows.",
    harm="The model memorises the rows and gets worse at everything else.",
    hint="Set the length with {}, or add --early-stop 3.",
    remedies=(Remedy.safe(epochs=3),),
)
declare(
    "rows-never-trained",
    Reads.SETTINGS,
    Level.HARMLESS,
    finds="Rows that no batch of the run contains.",
    harm="They are never learned.",
    hint="Choose a batch size that divides the rows, or train for a whole epoch.",
)
declare(
    "padding",
    Reads.SETTINGS,
    Level.HARMLESS,
    finds="Batches that are largely padding.",
    harm="Padding costs as much time as text.",
    hint="Use {}.",
    remedies=(Remedy.safe(order="length"),),
)
declare(
    "untested-version",
    Reads.SETTINGS,
    Level.HARMLESS,
    finds="An mlx-lm newer than any that this release was tested with.",
    harm="Its masks or batches may differ from what was checked.",
    hint="Upgrade mlx-dataprep, or install the mlx-lm that the message names.",
)
