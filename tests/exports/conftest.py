"""Runs the commands in this process, and reads their files with nothing from the product."""

import json
import struct
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from typer.testing import CliRunner

from mlx_dataprep.cli.app import build_app


@pytest.fixture
def run():
    """The result of a command that must end with `status`. A DataprepError is raised as it is."""

    def command(*arguments, status=0):
        result = CliRunner().invoke(build_app(arguments[0]), list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stdout

    return command


@pytest.fixture
def export(run):
    return lambda *arguments, status=0: json.loads(run("export", "--json", *arguments, status=status))


@pytest.fixture(scope="session")
def tokenizer(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


@pytest.fixture(scope="session")
def eos(tokenizer):
    return tokenizer.token_to_id("<|eos|>")


@pytest.fixture(scope="session")
def indexed():
    """A Megatron dataset as a list of documents, each a list of sequences."""

    def read(name):
        index, data = Path(f"{name}.idx").read_bytes(), Path(f"{name}.bin").read_bytes()
        magic, version, code, count, bounds = struct.unpack_from("<9sQBQQ", index)
        assert (magic, version) == (b"MMIDIDX\0\0", 1)
        numbers = struct.unpack(f"<{count}i{count}q{bounds}q", index[34:])
        lengths, starts, edges = numbers[:count], numbers[count : 2 * count], numbers[2 * count :]
        kind = {8: "H", 4: "i"}[code]
        sequences = [list(struct.unpack_from(f"<{n}{kind}", data, at)) for n, at in zip(lengths, starts, strict=True)]
        assert (edges[0], edges[-1], sum(lengths) * struct.calcsize(kind)) == (0, count, len(data))
        return [sequences[edges[n] : edges[n + 1]] for n in range(bounds - 1)]

    return read
