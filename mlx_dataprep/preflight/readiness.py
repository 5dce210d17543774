"""Checks whether this machine is ready to train. Nothing here uses the network."""

import os
import platform
import shutil
from pathlib import Path
from typing import Literal, NamedTuple

from mlx_dataprep.errors import first_line, program
from mlx_dataprep.findings import size_text
from mlx_dataprep.preflight.disk import nearest_existing
from mlx_dataprep.preflight.machine import is_mac, sysctl, this_device
from mlx_dataprep.preflight.run import version_fault
from mlx_dataprep.version import versions

_LOW_DISK = 10 * 2**30  # a 4-bit 8B model, with room for data and checkpoints


class Check(NamedTuple):
    name: str
    status: Literal["ok", "warning", "error"]
    detail: str
    hint: str = ""
    value: int | float | str | bool | None = None


def machine_checks() -> list[Check]:
    return [*_system(), *_device(), *_disks(), *_software(), _login()]


def _system() -> list[Check]:
    mac = is_mac()
    name = f"macOS {platform.mac_ver()[0]}" if mac else platform.system()
    system = Check("system", "ok", f"{name} on {platform.machine()}", value=platform.machine())
    if mac and sysctl("sysctl.proc_translated") == "1":
        hint = "MLX needs a native Python. Install an arm64 one, and make a new environment with it."
        return [system, Check("rosetta", "error", "this Python runs under Rosetta", hint, True)]
    return [system, Check("rosetta", "ok", "not in use", value=False)]


def _device() -> list[Check]:
    try:
        device = this_device()
    except (ImportError, OSError, RuntimeError) as error:
        hint = "Reinstall mlx. On a Mac it needs Apple silicon, macOS 14 or later and an arm64 Python."
        return [Check("metal", "error", f"MLX does not start: {first_line(error)}", hint, False)]
    checks = [
        Check("chip", "ok", device.name, value=device.name),
        Check("memory", "ok", size_text(device.memory), value=device.memory),
    ]
    if device.working_set is None:
        hint = "Training would run slowly on the CPU. You can check data here, and plan with --machine m4-16gb."
        if is_mac():
            hint = "Training would run slowly on the CPU. A virtual machine or a sandbox may hide the GPU."
        return [*checks, Check("metal", "warning", "not available", hint, False)]
    usable = Check("working-set", "ok", f"{size_text(device.working_set)} for a run", value=device.working_set)
    return [*checks, usable, Check("metal", "ok", "available", value=True)]


def _disks() -> list[Check]:
    from huggingface_hub import constants

    checks = []
    for name, path, remedy in (
        ("disk", Path.cwd(), "work on another disk"),
        ("model-disk", Path(constants.HF_HUB_CACHE), "point HF_HOME at another disk"),
    ):
        place = nearest_existing(path)
        free = shutil.disk_usage(place).free
        check = Check(name, "ok", f"{size_text(free)} free in {path}", value=free)
        if not os.access(place, os.W_OK):
            check = check._replace(status="warning", hint=f"You cannot write there; {remedy}.")
        elif free < _LOW_DISK:
            check = check._replace(status="warning", hint=f"Free some space, or {remedy}.")
        checks.append(check)
    return checks


def _software() -> list[Check]:
    checks = []
    for name, version in ({"python": platform.python_version()} | versions()).items():
        if version is None:
            checks.append(Check(name, "error", "not installed", "Install mlx-dataprep again, with its dependencies."))
        elif name == "mlx-lm" and (fault := version_fault(version)):
            checks.append(Check(name, "warning", version, f"{fault.message} {fault.hint}", version))
        else:
            checks.append(Check(name, "ok", version, value=version))
    return checks


def _login() -> Check:
    from huggingface_hub import get_token

    hint = f"Gated and private models need '{program('hf')} auth login'."
    try:
        found = bool(get_token())
    except (OSError, ValueError):
        return Check("hub-login", "warning", "the token's file cannot be read", hint, False)
    if found:
        return Check("hub-login", "ok", "a token is set; the Hub was not asked whether it is valid", value=True)
    return Check("hub-login", "ok", "no token; public models need none", hint, False)
