"""Times `mlx-dataprep check`, beside mlx-lm's own loop, and prints the table of docs/reference/performance.md.

    python scripts/bench_check.py --plain CHATS.jsonl MODEL --agent AGENT.jsonl MODEL [--only PART...]

The parts:
  plain   a cold check of plain chats, for each --plain
  agent   a cold check of rows with tool calls and reasoning, under each mask, for each --agent
  long    one row with ten times the messages or calls, on the first --agent model (or else the first --plain)
  short   a check without a model, a repeated check, and the commands that must start quickly
  large   ten times the first --plain data, with the memory of all processes

`long` gives the least CPU time spent on the row. Every other figure is the wall time of a whole process.
mlx-lm's loop runs once over every row, and its token counts and offsets are compared with the check's.
"""

import argparse
import gc
import hashlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import psutil

COMMAND = [str(Path(sys.executable).with_name("mlx-dataprep"))]
PARTS = ("plain", "agent", "long", "short", "large")
MASKS = {"stock": ["--mask-prompt"], "exact": ["--train-on", "assistant"]}
ENGINES = ("fastokens", "reference")
SMALL_RUN = ["--num-layers", "1"]
# Rows over the limit fail a check, which then also looks for the flags that make it pass.
OUTCOMES = {"": ["--overflow", "drop"], ", failing on its long rows": []}


class Timing(NamedTuple):
    seconds: float
    peak: int  # resident bytes of all processes together, if they were watched
    cpu: float  # seconds, of all processes together


def timed(command: list[object], folder: Path, *, watch: bool = False) -> Timing:
    environment = os.environ | {"MLX_DATAPREP_CACHE": str(folder / "cache")}
    start, peak, cpu = time.perf_counter(), 0, sum(os.times()[2:4])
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
    return Timing(time.perf_counter() - start, peak, sum(os.times()[2:4]) - cpu)


def median(command: list[object], folder: Path, repeats: int, *, cold: bool) -> Timing:
    """The run with the median time. A cold run has a new, empty cache, and fills it."""
    places = [Path(tempfile.mkdtemp(dir=folder)) if cold else folder for _ in range(repeats)]
    return statistics.median_low(timed(command, place) for place in places)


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


def against_trainer(name: str, data: Path, model: str, masks: list[str], folder: Path, repeats: int) -> None:
    theirs = timed([sys.executable, __file__, "--loop", data, model, folder / "counts"], folder)
    for mask in masks:
        check = [*COMMAND, "check", data, "--model", model, *SMALL_RUN, *MASKS[mask]]
        timed([*check, "--rows", folder / "rows"], folder)
        with (folder / "rows").open() as rows, (folder / "counts").open() as counts:
            # An exact mask has no offset to compare.
            pairs = zip(map(json.loads, rows), (list(map(int, line.split())) for line in counts), strict=True)
            same = [row["tokens"] == tokens and (mask == "exact" or row["offset"] == at) for row, (tokens, at) in pairs]
        for outcome, flags in OUTCOMES.items():
            ours = median([*check, *flags], folder, repeats, cold=True)
            measure = f"{data.stat().st_size / 1e6:.0f} MB of {name}, {Path(model).name}, {mask} mask{outcome}"
            result = f"{theirs.seconds / ours.seconds:.1f}x; {sum(same):,} of {len(same):,} rows equal"
            times = [f"{each.seconds:.1f} s ({each.cpu:.1f} s of CPU)" for each in (ours, theirs)]
            show(measure, times[0], f"mlx-lm {times[1]}", result)


def many_messages(count: int) -> dict[str, Any]:
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": f"This is message number {n}."} for n in range(count)]}


def many_calls(count: int, together: bool) -> dict[str, Any]:
    """One question, the calls in one message or each in its own, and one answer."""
    numbers, messages = range(count), many_messages(2)["messages"]
    for group in [numbers] if together else [[n] for n in numbers]:
        calls = [
            {"id": f"{n:09}", "type": "function", "function": {"name": "look", "arguments": {"n": n}}} for n in group
        ]
        results = [{"role": "tool", "tool_call_id": f"{n:09}", "content": f"Result number {n}."} for n in group]
        messages[-1:-1] = [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    tool = {"type": "function", "function": {"name": "look", "description": "Looks it up.", "parameters": schema}}
    return {"messages": messages, "tools": [tool]}


def long_rows(model: str, folder: Path, repeats: int) -> None:
    """Time one row inside this process, with the engine loaded, so that start-up plays no part."""
    from mlx_dataprep.checking.block_checker import BlockChecker
    from mlx_dataprep.checking.engines import Tokenizers
    from mlx_dataprep.checking.parsed_row import parse_row
    from mlx_dataprep.checking.workers import Pool
    from mlx_dataprep.model.files import resolve_model
    from mlx_dataprep.progress import SILENT
    from mlx_dataprep.rules.row_settings import RowSettings
    from mlx_dataprep.settings.merge import load_settings
    from mlx_dataprep.storage.cache import Cache

    def cpu_seconds(engine: Any, job: tuple[dict[str, Any], dict[str, Any]]) -> tuple[float, list[Any]]:
        checker = BlockChecker(RowSettings.of(load_settings(job[1]), {}, False), engine)
        line, start = json.dumps(job[0]).encode(), time.process_time()
        checker.judge([parse_row(line, checker.rules)])
        return time.process_time() - start, []

    gc.set_threshold(200_000)  # as the command does
    tokenizers = Tokenizers(resolve_model(model), False, Cache(), folder, SILENT)
    rows: list[tuple[str, int, Callable[[int], dict[str, Any]]]] = [
        ("messages", 2000, many_messages),
        ("calls in turn", 500, lambda count: many_calls(count, together=False)),
        ("parallel calls", 500, lambda count: many_calls(count, together=True)),
    ]
    masks: dict[str, dict[str, Any]] = {"stock": {"mask_prompt": True}, "exact": {"train_on": "assistant"}}
    for (name, count, build), engine, mask, overflow in product(rows, ENGINES, masks, ("error", "split")):
        jobs = [(build(size), masks[mask] | {"overflow": overflow}) for size in (count, 10 * count)]
        times = list(tokenizers.map(engine, Pool(0), cpu_seconds, [jobs[0], *jobs * repeats]))[1:]
        short, long = min(times[::2]), min(times[1::2])
        measure = f"{10 * count:,} {name}, {engine}, {mask} mask{', --overflow split' * (overflow == 'split')}"
        show(measure, f"{long:.2f} s", f"{count:,}: {short:.3f} s", f"{long / short:.1f}x the time")


def short_commands(data: Path, model: str, folder: Path, repeats: int) -> None:
    ours = median([*COMMAND, "check", data], folder, repeats, cold=True).seconds
    theirs = median([sys.executable, __file__, "--standard", data], folder, repeats, cold=True).seconds
    show("Cold check, no model", f"{ours:.2f} s", f"standard library {theirs:.2f} s", f"{theirs / ours:.1f}x")
    flags = [data, "--model", model, *SMALL_RUN, *MASKS["stock"], "--overflow", "drop"]
    timed([*COMMAND, "check", *flags], folder)
    with data.open("rb") as rows:
        (folder / "small.jsonl").write_bytes(b"".join(islice(rows, 100)))
    for measure, command in (
        ("Unchanged data checked again", ["check", *flags]),
        ("`train --dry-run` after `check`, freezing included", ["train", *flags, "--dry-run"]),
        ("`--help`", ["--help"]),
        ("100 rows, no model", ["check", "small.jsonl", "--no-cache"]),
    ):
        show(measure, f"{median([*COMMAND, *command], folder, repeats, cold=False).seconds:.2f} s")


def large_file(data: Path, model: str, folder: Path) -> None:
    flags = ["--model", model, *SMALL_RUN, *MASKS["stock"], "--no-cache"]
    paths = data, tenfold(data, folder / "large.jsonl")
    for outcome, more in OUTCOMES.items():
        small, large = (timed([*COMMAND, "check", path, *flags, *more], folder, watch=True) for path in paths)
        ours, before = (f"{each.seconds:.1f} s, {each.peak / 1e9:.2f} GB" for each in (large, small))
        show(f"Ten times the data{outcome}", ours, before, f"{large.seconds / small.seconds:.1f}x the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("--plain", "--agent"):
        parser.add_argument(name, nargs=2, action="append", default=[], metavar=("DATA", "MODEL"), help="repeats")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help="default: all")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each check; the median is shown")
    options = parser.parse_args()
    plain, agent = (
        [(Path(data).resolve(), str(Path(model).resolve()) if Path(model).exists() else model) for data, model in pairs]
        for pairs in (options.plain, options.agent)
    )
    if not plain and not agent:
        parser.error("give --plain, --agent or both")
    print(f"{os.cpu_count()} cores, {platform.machine()}, {platform.system()}\n")
    show("Measure", "mlx-dataprep", "Against", "Result")
    show("---", "---", "---", "---")
    with tempfile.TemporaryDirectory() as name:
        folder, repeats = Path(name), options.repeats
        for data, model in plain * ("plain" in options.only):
            against_trainer("plain chats", data, model, ["stock"], folder, repeats)
        for data, model in agent * ("agent" in options.only):
            against_trainer("agent rows", data, model, list(MASKS), folder, repeats)
        if "short" in options.only and plain:
            short_commands(*plain[0], folder, repeats)
        if "large" in options.only and plain:
            large_file(*plain[0], folder)
        if "long" in options.only:
            long_rows((agent or plain)[0][1], folder, repeats)


if __name__ == "__main__":
    loops: dict[str, Callable[..., None]] = {"--loop": trainer_loop, "--standard": standard_loop}
    if len(sys.argv) > 1 and sys.argv[1] in loops:
        loops[sys.argv[1]](*sys.argv[2:])
    else:
        main()
