"""How much memory a run may use: as stated, or as this machine reports."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from mlx_dataprep.findings import quoted
from mlx_dataprep.settings.fields import parse_size
from mlx_dataprep.settings.options import Options
from mlx_dataprep.storage.cache import Cache

_MACHINE = re.compile(r"(?:m\d{1,2}(?:[- ]?(?:pro|max|ultra))?[- ])?([1-9]\d{0,3}) ?gi?b")
_SMALL_MAC_GIB = 32


class Budget(NamedTuple):
    size: int
    source: str
    metal: bool
    stated: bool = False


class Device(NamedTuple):
    name: str
    memory: int
    working_set: int | None  # what Metal recommends as the most to use; None without Metal


def stated_budget(options: Options) -> Budget | None:
    """A ValueError holds the setting's name, the rest of a sentence about it, and a hint."""
    budget = None
    if options.machine is not None:
        name = options.machine.strip().lower()
        if not (match := _MACHINE.fullmatch(name)):
            hint = "Name a chip and its memory, such as m4-16gb or m3-max-64gb."
            raise ValueError("machine", f"{quoted(options.machine)} is no Mac.", hint)
        memory = int(match[1]) * 2**30
        size = memory * 2 // 3 if memory <= _SMALL_MAC_GIB * 2**30 else memory * 3 // 4
        budget = Budget(size, f"Metal's share of {name}", metal=True, stated=True)
    if options.memory is not None:
        size = 0
        with suppress(ValueError, OverflowError):
            size = parse_size(options.memory)
        if size < 2**10:
            raise ValueError("memory", f"{quoted(options.memory)} is no memory size.", "Give a unit, as in 10GiB.")
        budget = Budget(size, "--memory", metal=budget is not None or sys.platform == "darwin", stated=True)
    return budget


def find_budget(options: Options, cache: Cache) -> Budget:
    with suppress(ValueError):  # `setting_faults` reports it
        if budget := stated_budget(options):
            return budget
    if sys.platform == "darwin":
        key = ("device", sysctl("hw.memsize", "kern.osversion", "iogpu.wired_limit_mb"))
        if working_set := cache.fetch(key, Device, this_device).working_set:
            return Budget(working_set, "Metal's share of this Mac", metal=True)
    return Budget(_total_memory(), "this machine's memory", metal=False)


def this_device() -> Device:
    import mlx.core as mx

    info = mx.device_info()
    working_set = info.get("max_recommended_working_set_size") if mx.metal.is_available() else None
    return Device(str(info.get("device_name", "unknown")), _total_memory(), working_set)


def _total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def sysctl(*names: str) -> str:
    """The values of macOS kernel settings; nothing for those that this system lacks."""
    try:
        return subprocess.run(["/usr/sbin/sysctl", "-n", *names], capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
