import json

import pytest
from mlx._distributed_utils.common import Hostfile

from mlx_dataprep.errors import UsageError
from mlx_dataprep.settings.hosts import ranks
from mlx_dataprep.settings.options import Options

HOSTS = [{"ssh": "127.0.0.1", "ips": ["127.0.0.1"]}] * 3


def test_hosts_are_counted_with_their_repeats():
    assert ranks(Options()) == 1
    assert ranks(Options(hosts="127.0.0.1,127.0.0.1")) == 2


@pytest.mark.parametrize("content", [HOSTS, {"backend": "ring", "hosts": HOSTS}])
def test_a_hostfile_is_counted_as_mlx_counts_it(tmp_path, content):
    (tmp_path / "hosts.json").write_text(json.dumps(content))
    assert ranks(Options(hostfile="hosts.json")) == len(Hostfile.from_file("hosts.json").hosts) == 3


@pytest.mark.parametrize("content", [b"", b"\xff", b"[]", b"{}", b'["a"]', b'[{"ips": []}]', b"3"])
def test_a_bad_hostfile_is_named(tmp_path, content):
    (tmp_path / "hosts.json").write_bytes(content)
    with pytest.raises(UsageError, match=r"hosts\.json"):
        ranks(Options(hostfile="hosts.json"))


@pytest.mark.parametrize("given", [{"hosts": "a,,b"}, {"hostfile": "absent"}, {"hosts": "a", "hostfile": "b"}])
def test_unusable_options_are_refused(given):
    with pytest.raises(UsageError):
        ranks(Options(**given))
