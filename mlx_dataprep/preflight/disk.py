"""Checks the adapter's folder, and that each disk has room for what the run will write."""

import os
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from mlx_dataprep.findings import Fault, Remedy, size_text
from mlx_dataprep.model.files import ModelFiles, has_weights
from mlx_dataprep.preflight.adapter_files import ADAPTER, ADAPTER_CONFIG, checkpoints, has_adapter
from mlx_dataprep.preflight.weights import weight_files
from mlx_dataprep.preflight.workload import Workload
from mlx_dataprep.settings.merge import Settings


def adapter_faults(settings: Settings, *, launching: bool) -> Iterator[Fault]:
    trainer, options = settings.trainer, settings.options
    folder = Path(trainer.adapter_path)
    if not trainer.trains:
        if trainer.adapter_path and not all(os.path.isfile(folder / name) for name in (ADAPTER, ADAPTER_CONFIG)):
            hint = (
                "Add --train to train one first, name one with --adapter-path, "
                "or pass --adapter-path '' to test the base model."
            )
            yield Fault("invalid-setting", f"There is no adapter to test in {folder}.", hint, soft=not launching)
        return
    place = nearest_existing(folder)
    if not (place.is_dir() and os.access(place, os.W_OK | os.X_OK)):
        message = f"The adapter cannot be saved in {folder}: {place} is no folder that you can write to."
        yield Fault("invalid-setting", message, "Choose another --adapter-path.", soft=not launching)
    elif not (options.resume or options.overwrite or trainer.resume_adapter_file) and has_adapter(folder):
        message = f"{folder} already holds an adapter, which training would overwrite."
        names = (f"{trainer.adapter_path.rstrip('/')}-{number}" for number in count(2))
        elsewhere = Remedy.safe(adapter_path=next(name for name in names if not os.path.lexists(name)))
        hint = "Use {}, continue with --resume, or replace it with --overwrite."
        yield Fault("adapter-exists", message, soft=not launching).offering(elsewhere, hint=hint)


def disk_faults(work: Workload, *, frozen_bytes: int, launching: bool) -> Iterator[Fault]:
    trainer, options, model = work.settings.trainer, work.settings.options, work.estimator.files
    adapter, adapter_bytes = Path(trainer.adapter_path), work.blueprint.trainable_bytes
    done = max(checkpoints(adapter), default=0) if options.resume else 0
    copies = max(trainer.iters - done, 0) // trainer.save_every + 1 + bool(options.keep_best or options.early_stop)
    copies *= 2 if options.sweep else 1  # its candidates together take up to two runs
    gradients = work.ranks * adapter_bytes if trainer.grad_accumulation_steps > 1 else 0
    # The old state is kept until the new one is whole. A resumed run has the old one on disk already.
    state_bytes = (1 if done else 2) * (work.blueprint.optimizer_bytes + gradients) if trainer.trains else 0
    needs = (
        (model.folder, _download_bytes(model), "the weights", "point HF_HOME at another disk"),
        (Path(options.out or "frozen"), frozen_bytes, "the frozen copy", "move --out"),
        (adapter, copies * adapter_bytes, f"the adapter and its checkpoints ({copies:,} files)", "raise --save-every"),
        (adapter, state_bytes, "the optimizer's state", "move --adapter-path"),
    )
    disks: dict[int, list[tuple[Path, int, str, str]]] = {}
    for path, size, what, remedy in needs:
        if size:
            place = nearest_existing(path)
            disks.setdefault(place.stat().st_dev, []).append((place, size, what, remedy))
    for shared in disks.values():
        places, sizes, whats, remedies = zip(*shared, strict=True)
        if sum(sizes) > (free := shutil.disk_usage(places[0]).free):
            parts = ", ".join(f"{size_text(size)} for {what}" for size, what in zip(sizes, whats, strict=True))
            message = f"The disk of {places[0]} has {size_text(free)} free, and the run needs {parts}."
            hint = f"Free {size_text(sum(sizes) - free)}, or {', or '.join(remedies)}."
            yield Fault("disk-space", message, hint, soft=not launching)


def _download_bytes(model: ModelFiles) -> int:
    if not model.weight_bytes or has_weights(model.folder):
        return 0
    return max(model.weight_bytes - sum(path.stat().st_size for path in weight_files(model.folder)), 0)


def nearest_existing(path: Path) -> Path:
    """The path itself, or its closest parent that exists."""
    path = path.absolute()
    return next(place for place in (path, *path.parents) if os.path.exists(place))
