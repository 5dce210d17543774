"""Runs llama.cpp's programs. None of them outlives this process."""

import http.client
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from mlx_dataprep.errors import ModelError, UsageError, first_line
from mlx_dataprep.model.engine import RenderError
from mlx_dataprep.progress import Progress
from mlx_dataprep.records import Json, Message
from mlx_dataprep.shipping.readings import LISTED, AnswerToken, LogProbs, ProofRow
from mlx_dataprep.training.process import process_group

_LOOPBACK = "127.0.0.1"
_PATIENCE_SECONDS = 900  # for loading a model, or for one answer
# llama.cpp takes flags from the environment too. Only those that choose the hardware may reach the proof.
_HARDWARE = ("LLAMA_ARG_THREADS", "LLAMA_ARG_N_GPU_LAYERS", "LLAMA_ARG_DEVICE")
_FORCING_BIAS = 1e4


class ServerRefusal(ModelError):
    """llama-server answered a request with an error."""


def find_program(name: str) -> str:
    if found := shutil.which(name):
        return os.path.abspath(found)
    raise UsageError(f"--format gguf needs llama.cpp's {name} on the PATH. Install it with: brew install llama.cpp")


def quantization_types() -> list[str]:
    """The types that the installed llama-quantize takes."""
    with _started(["llama-quantize", "--help"]) as (process, log):
        process.wait()
        return re.findall(r"^ *\d+ +or +(\w+) *:", _text_of(log), re.MULTILINE)


def run_program(*command: str | Path, cwd: Path) -> None:
    with _started(command, cwd) as (process, log):
        if process.wait():
            raise ModelError(
                f"{command[0]} failed: {_complaint(log)}. If the model is newer than it, run: brew upgrade llama.cpp"
            )


@contextmanager
def _started(command: Any, cwd: Path | None = None, **variables: str) -> Iterator[tuple[Any, IO[bytes]]]:
    kept = {name: value for name, value in os.environ.items() if name in _HARDWARE or not name.startswith("LLAMA_")}
    with tempfile.TemporaryFile("a+b") as log, process_group() as group:
        process = subprocess.Popen(
            [find_program(command[0]), *command[1:]],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=cwd,
            env=kept | variables,
            process_group=group,
        )
        try:
            yield process, log
        finally:
            process.kill()
            process.wait()


def _text_of(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace")


def _complaint(log: IO[bytes]) -> str:
    """The line of a log that best says what went wrong."""
    lines = [line.strip() for line in _text_of(log).splitlines() if line.strip()] or ["it gave no reason"]
    errors = (line for line in lines if re.search(r"error|failed|assert", line, re.IGNORECASE))
    return next(errors, lines[-1])[:200].rstrip(".")


@contextmanager
def serving(model: Path, rows: list[ProofRow], label: str, progress: Progress, *flags: str) -> Iterator["LlamaServer"]:
    """Run llama-server on loopback for the length of the block."""
    progress.start(f"Starting llama-server with {label}")
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port = probe.getsockname()[1]
    key = secrets.token_hex(16)  # keeps web pages and other users from the model
    context = max(len(row.ids) for row in rows) + 256
    command = ["llama-server", "--model", model, "--host", _LOOPBACK, "--port", str(port), *flags]
    command += ["--ctx-size", str(context), "--parallel", "1"]
    # Set by variable, since an older server would refuse the flag.
    with _started(command, LLAMA_API_KEY=key, LLAMA_ARG_CACHE_RAM="0") as (process, log):
        server, deadline = LlamaServer(port, key, label, progress), time.monotonic() + _PATIENCE_SECONDS
        while not server.is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise ModelError(
                    f"llama-server cannot load {label}: {_complaint(log)}. "
                    "If the model is newer than it, run: brew upgrade llama.cpp"
                )
            time.sleep(0.05)
        yield server


@dataclass(frozen=True)
class LlamaServer:
    """The `Runtime` of a GGUF file."""

    port: int
    key: str
    label: str
    progress: Progress
    respells_tools = True

    def is_ready(self) -> bool:
        with suppress(ModelError):
            return bool(self._ask("/health"))
        return False

    def prompt(self, messages: list[Message], tools: list[Json] | None) -> tuple[str, list[int]]:
        try:
            text = self._ask("/apply-template", messages=messages, **({"tools": tools} if tools else {}))["prompt"]
        except ServerRefusal as error:
            raise RenderError(str(error)) from None
        return text, self._ask("/tokenize", content=text, add_special=True)["tokens"]

    def encode(self, text: str) -> list[int]:
        return self._ask("/tokenize", content=text)["tokens"]

    def stops_at(self, token: int) -> bool:
        return self._force(self.encode("a"), token, n_predict=2)["stop_type"] == "eos"

    def read(self, rows: list[ProofRow]) -> LogProbs:
        self.progress.count(f"Running {self.label} in llama-server", len(rows))
        positions, letter = [], self.encode("a")[-1]
        for row in rows:
            positions += [self._read(row, position, letter) for position in row.positions]
            self.progress.advance(1)
        return LogProbs.of(positions)

    def _read(self, row: ProofRow, position: AnswerToken, letter: int) -> tuple[list[int], list[float], float]:
        """The server reports the probabilities before sampling, and that of the token which it was made to choose."""
        token = row.ids[position.at] if position.is_whole else letter
        match self._force(row.ids[: position.at], token, n_predict=1, n_probs=LISTED):
            case {"completion_probabilities": [{"top_logprobs": listed, "logprob": answer}]}:
                return [each["id"] for each in listed], [each["logprob"] for each in listed], answer
        raise ModelError("This llama-server reports no log-probabilities. Run: brew upgrade llama.cpp")

    def _force(self, prompt: list[int], token: int, **options: int) -> Json:
        bias = [[token, _FORCING_BIAS]]
        return self._ask("/completion", prompt=prompt, logit_bias=bias, temperature=0, cache_prompt=True, **options)

    def _ask(self, path: str, **body: Any) -> Json:
        # http.client takes no proxy from the environment, so the rows stay on this machine.
        connection = http.client.HTTPConnection(_LOOPBACK, self.port, timeout=_PATIENCE_SECONDS)
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        try:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
            answer = json.loads(connection.getresponse().read())
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ModelError(
                f"llama-server stopped answering ({first_line(error)}). If memory ran out, choose a smaller --quantize."
            ) from None
        finally:
            connection.close()
        if "error" in answer:
            raise ServerRefusal(f"llama-server says: {' '.join(answer['error']['message'].split())[:200]}")
        return answer
