"""The memory budget of a run: from --memory or --machine, or as this machine reports it."""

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

_CHIP = r"(?P<chip>m\d{1,2})(?:[- ]?(?P<tier>pro|max|ultra))?"
_MACHINE = re.compile(rf"(?:{_CHIP}[- ])?(?P<gib>[1-9]\d{{0,3}}) ?gi?b")
# The share of a Mac's memory that Metal recommends on macOS 26, from each size in GiB upward.
_WORKING_SET_SHARES = {1: 2 / 3, 16: 0.74, 32: 0.78, 64: 0.81, 128: 0.84}


class Budget(NamedTuple):
    size: int
    source: str
    metal: bool
    stated: bool = False
    chip: str | None = None  # such as m4 or m3-max


class Device(NamedTuple):
    name: str
    memory: int
    working_set: int | None  # what Metal recommends as the most to use; None without Metal


def stated_budget(options: Options) -> Budget | None:
    """The budget of --memory or --machine. A ValueError holds the setting's name, what is wrong, and a hint."""
    budget = None
    if options.machine is not None:
        name = options.machine.strip().lower()
        if not (match := _MACHINE.fullmatch(name)):
            hint = "Name a chip and its memory, such as m4-16gb or m3-max-64gb."
            raise ValueError("machine", f"{quoted(options.machine)} is no Mac.", hint)
        gib = int(match["gib"])
        size = int(gib * 2**30 * max(share for start, share in _WORKING_SET_SHARES.items() if start <= gib))
        budget = Budget(size, f"Metal's share of {name}", metal=True, stated=True, chip=_chip(name))
    if options.memory is not None:
        size = 0
        with suppress(ValueError, OverflowError):
            size = parse_size(options.memory)
        if size < 2**10:
            raise ValueError("memory", f"{quoted(options.memory)} is no memory size.", "Give a unit, as in 10GiB.")
        budget = Budget(
            size, "--memory", metal=budget is not None or is_mac(), stated=True, chip=budget.chip if budget else None
        )
    return budget


def _chip(name: str) -> str | None:
    """The chip in a name such as m3-max-64gb or Apple M3 Max, as m3-max."""
    match = re.search(rf"\b{_CHIP}", name.lower())
    return "-".join(filter(None, match.group("chip", "tier"))) if match else None


def find_budget(options: Options, cache: Cache, *, launching: bool = False) -> Budget:
    """--memory wins, then --machine, then this machine. But a run that starts on a Mac is judged by that Mac."""
    stated = None
    with suppress(ValueError):  # `setting_faults` reports it
        stated = stated_budget(options)
    if stated and (options.memory is not None or not launching):
        return stated
    if is_mac():
        key = ("device", sysctl("hw.memsize", "kern.osversion", "iogpu.wired_limit_mb"))
        device = cache.fetch(key, Device, this_device)
        if device.working_set:
            return Budget(device.working_set, "Metal's share of this Mac", metal=True, chip=_chip(device.name))
    return stated or Budget(_total_memory(), "this machine's memory", metal=False)


def is_mac() -> bool:
    return sys.platform == "darwin"


def this_device() -> Device:
    import mlx.core as mx

    info = mx.device_info()
    working_set = info.get("max_recommended_working_set_size") if mx.metal.is_available() else None
    return Device(str(info.get("device_name", "unknown")), _total_memory(), working_set)


def _total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def sysctl(*names: str) -> str:
    """Read macOS kernel settings. Those that this system lacks are left out."""
    try:
        return subprocess.run(["/usr/sbin/sysctl", "-n", *names], capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
