"""Measures the peak memory and CPU time of `ship`, proof included, as a model grows, beside `mlx_lm.fuse`.

    python scripts/bench_ship.py [--layers 2 16]

The models are random Llamas of width 1,024 in bfloat16, and at 4 bits, in shards of 128 MiB.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

SHARD_BYTES = 2**27
SHIP = [sys.executable, "-m", "mlx_dataprep", "ship", "--out", "out", "--samples", "1"]
FUSE = [sys.executable, "-m", "mlx_lm", "fuse", "--save-path", "out"]
COMMANDS = {
    "ship --format hf": [*SHIP, "adapter", "--format", "hf"],
    "ship --format peft": [*SHIP, "adapter", "--format", "peft"],
    "ship --format mlx": [*SHIP, "adapter", "--format", "mlx"],
    "mlx_lm.fuse": [*FUSE, "--model", "model", "--adapter-path", "adapter"],
    "4 bits: ship --format mlx --bits 16": [*SHIP, "adapter4", "--format", "mlx", "--bits", "16"],
    "4 bits: mlx_lm.fuse --dequantize": [*FUSE, "--model", "model4", "--adapter-path", "adapter4", "--dequantize"],
}


def build(folder: Path, layers: int) -> int:
    """Write the models and their adapters, and return the size of the 16-bit weights."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
    import mlx.core as mx
    from adapters import build_adapter, converted
    from support import build_model, chat

    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_key_value_heads": 8}
    model = build_model(folder / "model", num_hidden_layers=layers, **sizes)
    tensors = {name: array.astype(mx.bfloat16) for name, array in mx.load(str(model / "model.safetensors")).items()}
    for number, shard in enumerate(split(tensors), 1):
        mx.save_safetensors(str(model / f"model-{number:05d}.safetensors"), shard, {"format": "pt"})
    (model / "model.safetensors").unlink()
    rows = [chat("amber?", "birch.")]
    build_adapter(folder / "adapter", model, rows=rows, num_layers=4)
    build_adapter(folder / "adapter4", converted(model, folder / "model4", bits=4), rows=rows, num_layers=4)
    return sum(array.nbytes for array in tensors.values())


def split(tensors: dict) -> list[dict]:
    shards: list[dict] = [{}]
    for name, array in tensors.items():
        if sum(each.nbytes for each in shards[-1].values()) + array.nbytes > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = array
    return shards


def measure(command: list[str], folder: Path) -> tuple[int, float]:
    """The command's peak resident bytes, and its CPU seconds."""
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    shutil.rmtree(folder / "out")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 16])
    for layers in parser.parse_args().layers:
        with tempfile.TemporaryDirectory() as scratch:
            # In a process of its own, since a child's peak counts that of its parent.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                size = pool.submit(build, Path(scratch), layers).result()
            print(f"{layers} layers, {size / 2**20:,.0f} MiB of weights")
            for name, command in COMMANDS.items():
                peak, seconds = measure(command, Path(scratch))
                print(f"  {name:<38}{peak / 2**20:>7,.0f} MiB{seconds:>7.1f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
