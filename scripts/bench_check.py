"""Times `mlx-dataprep check` on a JSONL file of chats, against mlx-lm's own loop and the standard library.

    python scripts/bench_check.py DATA.jsonl --model MODEL [--model OTHER...] [--large]

Every figure is the wall time of a whole process. mlx-lm's loop runs once over every row, and its token counts and
offsets are compared with the check's.
"""

import argparse
import hashlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import psutil

COMMAND = [str(Path(sys.executable).with_name("mlx-dataprep"))]
MASKED = ["--mask-prompt", "--num-layers", "1"]


class Timing(NamedTuple):
    seconds: float
    peak: int  # resident bytes of all processes together, if they were watched


def timed(command: list[object], folder: Path, *, watch: bool = False) -> Timing:
    environment = os.environ | {"MLX_DATAPREP_CACHE": str(folder / "cache")}
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, cwd=folder, env=environment)
        while watch and process.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                family = parent, *parent.children(recursive=True)
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.1)
        # Status 1 is a finished check that found faults.
        if process.wait() not in (0, 1):
            log.seek(0)
            sys.exit(log.read().decode()[-2000:])
    return Timing(time.perf_counter() - start, peak)


def median(command: list[object], folder: Path, repeats: int, *, cold: bool) -> float:
    """A cold run has a new, empty cache, and fills it."""
    places = [Path(tempfile.mkdtemp(dir=folder)) if cold else folder for _ in range(repeats)]
    return statistics.median(timed(command, place).seconds for place in places)


def trainer_loop(data: str, model: str, out: str) -> None:
    from mlx_lm.tuner.datasets import ChatDataset
    from mlx_lm.utils import load_tokenizer

    dataset = ChatDataset([], load_tokenizer(model), mask_prompt=True)
    with open(data, encoding="utf-8") as rows, open(out, "w") as counts:
        for line in rows:
            ids, offset = dataset.process(json.loads(line))
            counts.write(f"{len(ids)} {offset}\n")


def standard_loop(data: str) -> None:
    def no_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(value := dict(pairs)) != len(pairs):
            raise ValueError("duplicate key")
        return value

    decoder, seen = json.JSONDecoder(object_pairs_hook=no_repeats), set()
    encoder = json.JSONEncoder(sort_keys=True, ensure_ascii=False, separators=(",", ":"))
    with open(data, encoding="utf-8") as rows:
        for line in rows:
            seen.add(hashlib.sha256(encoder.encode(decoder.decode(line)).encode()).digest())


def tenfold(data: Path, target: Path) -> Path:
    """Ten copies, with a number in each first message so that no row repeats."""
    with target.open("w", encoding="utf-8") as out:
        for copy in range(10):
            with data.open(encoding="utf-8") as rows:
                for row in map(json.loads, rows):
                    row["messages"][0]["content"] = f"{copy} {row['messages'][0]['content']}"
                    out.write(json.dumps(row, ensure_ascii=False) + "\n")
    return target


def show(measure: str, ours: str, against: str = "", result: str = "") -> None:
    print(f"| {measure} | {ours} | {against} | {result} |", flush=True)


def against_trainer(data: Path, model: str, folder: Path, repeats: int) -> None:
    check = [*COMMAND, "check", data, "--model", model, *MASKED]
    ours = median(check, folder, repeats, cold=True)
    theirs = timed([sys.executable, __file__, "--loop", data, model, folder / "counts"], folder).seconds
    timed([*check, "--rows", folder / "rows"], folder)
    with (folder / "rows").open() as rows, (folder / "counts").open() as counts:
        pairs = zip(map(json.loads, rows), counts, strict=True)
        same = [f"{row['tokens']} {row['offset']}\n" == line for row, line in pairs]
    result = f"{theirs / ours:.1f}x; {sum(same):,} of {len(same):,} rows equal"
    show(f"Cold check, {Path(model).name}", f"{ours:.1f} s", f"mlx-lm {theirs:.0f} s", result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", action="append", required=True, help="the first one is used for the later rows")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each check; the median is shown")
    parser.add_argument("--large", action="store_true", help="also check a file ten times the size")
    options = parser.parse_args()
    data, repeats = options.data.resolve(), options.repeats
    models = [str(Path(name).resolve()) if Path(name).exists() else name for name in options.model]
    print(f"{data.stat().st_size / 1e6:.0f} MB, {os.cpu_count()} cores, {platform.machine()}, {platform.system()}\n")
    show("Measure", "mlx-dataprep", "Against", "Result")
    show("---", "---", "---", "---")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for model in models:
            against_trainer(data, model, folder, repeats)
        ours = median([*COMMAND, "check", data], folder, repeats, cold=True)
        theirs = median([sys.executable, __file__, "--standard", data], folder, repeats, cold=True)
        show("Cold check, no model", f"{ours:.2f} s", f"standard library {theirs:.2f} s", f"{theirs / ours:.1f}x")

        flags = ["--model", models[0], *MASKED]
        train = [*COMMAND, "train", data, *flags, "--dry-run", "--overflow", "drop"]
        timed([*COMMAND, "check", data, *flags, "--overflow", "drop"], folder)
        with data.open("rb") as rows:
            (folder / "small.jsonl").write_bytes(b"".join(islice(rows, 100)))
        for measure, command in (
            ("Unchanged data checked again", [*COMMAND, "check", data, *flags]),
            ("`train --dry-run` after `check`, freezing included", train),
            ("`--help`", [*COMMAND, "--help"]),
            ("100 rows, no model", [*COMMAND, "check", "small.jsonl", "--no-cache"]),
        ):
            show(measure, f"{median(command, folder, repeats, cold=False):.2f} s")
        if options.large:
            paths = data, tenfold(data, folder / "large.jsonl")
            small, large = (
                timed([*COMMAND, "check", path, *flags, "--no-cache"], folder, watch=True) for path in paths
            )
            before = f"{small.seconds:.1f} s, {small.peak / 1e9:.2f} GB"
            ratio = f"{large.seconds / small.seconds:.1f}x the time"
            show("Ten times the data", f"{large.seconds:.1f} s, {large.peak / 1e9:.2f} GB", before, ratio)


if __name__ == "__main__":
    loops = {"--loop": trainer_loop, "--standard": standard_loop}
    if len(sys.argv) > 1 and sys.argv[1] in loops:
        loops[sys.argv[1]](*sys.argv[2:])
    else:
        main()
