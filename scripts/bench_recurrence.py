"""Measures gated-delta layers in chunks against mlx-lm's token-by-token recurrence, and plans Qwen3.5-4B.

    python scripts/bench_recurrence.py
    python scripts/bench_recurrence.py --before PATH/TO/mlx-dataprep    an earlier release is the plain side
    python scripts/bench_recurrence.py --tokens 1000 2000 --skip-plain

Both sides are whole `train` commands on a tiny random Qwen3.5 and one row. Time is CPU time, which a busy machine
does not distort; on a GPU, read the wall time. The exit status is 1 if the chunks need over a quarter of the memory,
are slower or give another adapter, or if the 4B plan does not fit 16 GB at 2,048 tokens.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models import qwen3_5

from mlx_dataprep.training.tiny_model import CPU_SIZE, write_model

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from plans import QWEN35_4B

OURS = [sys.executable, "-m", "mlx_dataprep"]
STEPS = 4
TINY = {
    "model_type": "qwen3_5",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}


def write_qwen(folder, config, *, weights):
    """A model with one token for each byte."""
    write_model(folder, CPU_SIZE)
    (folder / "model.safetensors").unlink()
    (folder / "config.json").write_text(json.dumps(config))
    if weights:
        mx.random.seed(0)
        model = qwen3_5.Model(qwen3_5.ModelArgs.from_dict(config))
        mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))


def write_row(folder, tokens):
    text = "".join(np.random.default_rng(0).choice(list("abcdefgh "), tokens - 1))
    (folder / "train.jsonl").write_text(json.dumps({"text": text}) + "\n")


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(command, folder, *flags):
    """Returns the peak memory, the CPU time, the wall time of a step after the first, and the adapter."""
    arguments = "train train.jsonl --model tiny --train-on all --num-layers 4 --batch-size 1 --no-trial --overwrite"
    more = f"--iters {STEPS} --steps-per-report 1 --learning-rate 1e-2 --optimizer sgd"
    started = cpu_seconds()
    done = subprocess.run([*command, *arguments.split(), *more.split(), *flags], cwd=folder, capture_output=True)
    if done.returncode:
        sys.exit((done.stdout + done.stderr).decode())
    reports = map(json.loads, (folder / "adapters/metrics.jsonl").read_text().splitlines())
    speeds = [line["iterations_per_second"] for line in reports if "train_loss" in line]
    peak = json.loads((folder / "adapters/run.json").read_text())["peak_bytes"]
    adapter = {name: np.array(array) for name, array in mx.load(str(folder / "adapters/adapters.safetensors")).items()}
    learned = np.concatenate([adapter[name].ravel() for name in sorted(adapter) if name.endswith("lora_b")])
    return peak, cpu_seconds() - started, 1 / speeds[0], 1 / np.median(speeds[1:]), learned


def compare(folder, tokens, plain_side):
    sides = [*plain_side, ("chunks", OURS, [])]
    write_row(folder, 70)
    for _, command, flags in sides:  # MLX builds each kind of fused kernel once, and keeps it on disk
        train(command, folder, *flags)
    write_row(folder, tokens)
    results = {name: train(command, folder, *flags) for name, command, flags in sides}
    for name, (peak, cpu, first, later, _) in results.items():
        print(f"| {tokens:,} | {name} | {peak / 2**20:,.1f} | {cpu:.1f} | {first:.2f} | {later:.2f} |", flush=True)
    if not plain_side:
        return True
    plain, chunks = results.values()
    error = np.linalg.norm(chunks[-1] - plain[-1]) / np.linalg.norm(plain[-1])
    ratios = " | ".join(f"{theirs / ours:.1f}x" for theirs, ours in zip(plain[:-1], chunks[:-1], strict=True))
    print(f"| {tokens:,} | gain; the adapters differ by {error:.0e} | {ratios} |")
    return chunks[0] <= plain[0] / 4 and chunks[1] <= plain[1] and error < 1e-3


def plan_fits(folder, tokens, name, command, flags):
    write_row(folder, tokens)
    arguments = "check train.jsonl --model 4b --train-on all --batch-size 1 --iters 1 --grad-checkpoint --json"
    more = ["--machine", "m4-16gb", "--max-seq-length", str(tokens), *flags]
    report = json.loads(subprocess.run([*command, *arguments.split(), *more], cwd=folder, capture_output=True).stdout)
    plan = report["plan"]
    needed = plan["peak_bytes"] + plan.get("trace_bytes", 0)
    print(f"| {tokens:,} | {name} | {needed / 2**30:,.1f} | {needed / plan['budget_bytes']:.0%} |", flush=True)
    return not {"out-of-memory", "memory-tight"} & {finding["rule"] for finding in report["findings"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--before", help="the mlx-dataprep command of an earlier release")
    parser.add_argument("--tokens", type=int, nargs="+", default=[500])
    parser.add_argument("--skip-plain", action="store_true")
    args = parser.parse_args()
    plain = ("earlier release", [args.before], []) if args.before else ("plain", OURS, ["--no-chunked-recurrence"])
    plain_side = [] if args.skip_plain else [plain]
    print(f"{mx.default_device()}, {time.strftime('%Y-%m-%d')}\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_qwen(folder / "tiny", TINY, weights=True)
        write_qwen(folder / "4b", TINY | QWEN35_4B, weights=False)
        print(
            f"| Tokens | Way | Peak, MiB | CPU time of {STEPS} steps and start-up, s | First step, s | Later step, s |"
        )
        print("|--:|---|--:|--:|--:|--:|")
        held = [compare(folder, tokens, plain_side) for tokens in args.tokens]
        print("\n| Tokens | Qwen3.5-4B, planned | GiB | Of m4-16gb |\n|--:|---|--:|--:|")
        for side in plain_side:
            plan_fits(folder, 2048, *side)
        fits = [plan_fits(folder, tokens, "chunks", OURS, []) for tokens in (2048, 4096, 8192)]
    return int(not (all(held) and fits[0]))


if __name__ == "__main__":
    sys.exit(main())
