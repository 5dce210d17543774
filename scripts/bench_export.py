"""Times `export` against the batched encoding of `tokenizers` on the same text, and measures its memory.

    python scripts/bench_export.py ROWS.jsonl --model MODEL

ROWS holds text or chat rows. They are repeated, each copy numbered, until there is enough text.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from mlx_dataprep.model.files import resolve_model
from mlx_dataprep.model.reference import load_tokenizer


def write_text(source: Path, target: Path, size: int) -> None:
    with target.open("w", encoding="utf-8") as stream:
        for copy in itertools.count():
            with source.open(encoding="utf-8") as lines:
                for row in map(json.loads, lines):
                    text = f"{copy} " + (row.get("text") or "\n".join(turn["content"] for turn in row["messages"]))
                    stream.write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
                    size -= len(text.encode())
                    if size <= 0:
                        return


def run_export(data: Path, model: str, out: Path) -> tuple[float, int, str]:
    """The whole command's seconds, the peak of its processes' resident memory together, and the engine."""
    command = [sys.executable, "-m", "mlx_dataprep", "export", str(data), "--format", "bin", "--json"]
    environment = os.environ | {"MLX_DATAPREP_CACHE": str(out.parent / "cache")}
    with tempfile.TemporaryFile() as output:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([*command, "--model", model, "--out", str(out)], stdout=output, env=environment)
        while process.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
                process.wait(0.1)
        seconds = time.perf_counter() - start
        output.seek(0)
        return seconds, peak, json.load(output)["engine"]


def run_tokenizers(data: Path, model: str, out: Path) -> float:
    """The seconds inside encode_batch alone. Its ids must be the export's."""
    tokenizer = load_tokenizer(resolve_model(model), False)
    exported = np.memmap(out / "train.bin", json.loads((out / "manifest.json").read_text())["dtype"], "r")
    bounds = itertools.pairwise(np.fromfile(out / "train.bounds", "<i8").tolist())
    seconds = 0.0
    with data.open(encoding="utf-8") as lines:
        while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 4096)]:
            start = time.perf_counter()
            encodings = tokenizer.backend_tokenizer.encode_batch(texts)
            seconds += time.perf_counter() - start
            for encoding, (first, end) in zip(encodings, bounds, strict=False):
                if exported[first:end].tolist() not in (encoding.ids, [*encoding.ids, tokenizer.eos_token_id]):
                    sys.exit(f"The export's ids differ from those of tokenizers, from token {first:,}.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--no-baseline", action="store_true", help="Skip tokenizers, as for a large size.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "text.jsonl")
        write_text(arguments.rows, data, arguments.megabytes * 10**6)
        runs = {name: run_export(data, arguments.model, Path(scratch, name)) for name in ("first", "second")}
        baseline = None if arguments.no_baseline else run_tokenizers(data, arguments.model, Path(scratch, "first"))
    if baseline:
        print(f"tokenizers.encode_batch: {baseline:.1f} s, and the same ids")
    for name, (seconds, peak, engine) in runs.items():
        ratio = f", {baseline / seconds:.1f} times as fast" if baseline else ""
        print(f"export, {name} run, on {engine}: {seconds:.1f} s, {peak / 10**6:,.0f} MB{ratio}")


if __name__ == "__main__":
    main()
