"""Counts the ranks that `mlx.launch` would start."""

import json
from pathlib import Path

from mlx_dataprep.errors import UsageError, first_line
from mlx_dataprep.settings.options import Options

_EXAMPLE = '[{"ssh": "mac1", "ips": ["192.168.0.1"]}, ...]'


def ranks(options: Options) -> int:
    if options.hosts is not None and options.hostfile is not None:
        raise UsageError("--hosts and --hostfile both name the hosts. Remove one.")
    if options.hostfile is not None:
        return len(_listed_hosts(Path(options.hostfile)))
    if options.hosts is None:
        return 1
    names = options.hosts.split(",")
    if not all(name.strip() for name in names):
        raise UsageError("--hosts has an empty name. Separate the hosts with single commas.")
    return len(names)


def _listed_hosts(path: Path) -> list[object]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the hostfile {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid JSON: {first_line(error)}. A hostfile is {_EXAMPLE}.") from None
    hosts = content.get("hosts") if isinstance(content, dict) else content
    if not isinstance(hosts, list) or not hosts:
        raise UsageError(f"{path} lists no hosts. A hostfile is {_EXAMPLE}.")
    for number, host in enumerate(hosts, 1):
        if not (isinstance(host, dict) and isinstance(host.get("ssh"), str) and host["ssh"]):
            raise UsageError(f'{path}: host {number} has no "ssh" name. A hostfile is {_EXAMPLE}.')
    return hosts
