"""`mlx-dataprep doctor`."""

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson


def doctor(as_json: AsJson = False) -> None:
    """Say whether this machine is ready: chip, memory, disk, versions and Hub login."""
    from mlx_dataprep.preflight.readiness import machine_checks

    checks = machine_checks()
    ready = all(check.status != "error" for check in checks)
    if as_json:
        console.say_json({"schema": 1, "ok": ready, "checks": [check._asdict() for check in checks]})
    else:
        for check in checks:
            console.say(f"{check.status:<9}{check.name:<14}{check.detail}")
            if check.hint:
                console.say(f"{'':<23}{check.hint}")
    raise typer.Exit(console.PASSED if ready else console.FAILED)
