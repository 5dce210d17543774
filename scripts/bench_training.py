"""Measures the lean loss and --batch-tokens beside plain `mlx_lm.lora`, on this machine.

    python scripts/bench_training.py                       a small body, 49,152 tokens of vocabulary, rows of 2,048
    python scripts/bench_training.py --data CHATS.jsonl    also padding and steps for its first 10,000 rows
    python scripts/bench_training.py --model HuggingFaceTB/SmolLM2-135M-Instruct --width 256 --iters 3

Every row is exactly as long as --max-seq-length and ends with its stop token, so both trainers learn the same tokens.
With the built-in model, the exit status is 1 if a target is missed. The tokenizer is downloaded.
"""

import argparse
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_dataprep.model.files import fetch_weights, resolve_model
from mlx_dataprep.model.reference import load_tokenizer
from mlx_dataprep.version import versions

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "mlx_dataprep"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMALL_BODY = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192,
    "torch_dtype": "float32",
}
# mlx_lm.lora's own entry point. It prints no peak memory, so a callback writes its reports down.
PLAIN = """
import json, sys
from mlx_lm import lora
class Reports:
    def on_train_loss_report(self, values):
        with open("plain/metrics.jsonl", "a") as stream:
            print(json.dumps(values), file=stream)
lora.get_reporting_callbacks = lambda *_, **__: Reports()
lora.main()
"""


class Run(NamedTuple):
    peak: float  # MiB
    step: float  # the median in seconds, without the first step, which compiles
    steps: float  # seconds of all steps
    cpu: float  # seconds of the whole command
    weights: dict


def execute(command: list[object], folder: Path) -> str:
    """Run a command. Without a GPU its timers count CPU time, which other work on the machine does not change."""
    if not mx.metal.is_available():
        (folder / "sitecustomize.py").write_text("import time\ntime.perf_counter = time.process_time\n")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"MLX_DATAPREP_CACHE": str(folder / "cache"), "PYTHONPATH": path}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit((done.stdout + done.stderr)[-3000:])
    return done.stdout


def build_model(folder: Path, name: str | None) -> Path:
    """Make a model folder with the benchmark's template: random weights, or links to those of `name`."""
    files = resolve_model(name or TOKENIZER)
    tokenizer = load_tokenizer(files, trust_remote_code=False)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    if name:
        for path in (files.folder / "config.json", *fetch_weights(files).glob("model*.safetensors")):
            (folder / path.name).symlink_to(path)
    else:
        write_weights(folder, SMALL_BODY)
    return folder


def write_weights(folder: Path, config: dict) -> None:
    from mlx_lm.models import llama

    (folder / "config.json").write_text(json.dumps(config))
    mx.random.seed(0)
    weights = tree_flatten(llama.Model(llama.ModelArgs.from_dict(config)).parameters())
    mx.save_safetensors(str(folder / "model.safetensors"), dict(weights))


def write_rows(path: Path, model: Path, rows: int, width: int, share: float) -> None:
    """Write chats of exactly `width` tokens, of which the answer is `share`."""
    tokenizer = load_tokenizer(resolve_model(str(model)), trust_remote_code=False)
    pieces = (tokenizer.decode([id]) for id in range(300, 5000))
    words = [each for each in pieces if each[0] == " " and each[1:].isalpha() and each.isascii()]
    choose = random.Random(0).choices

    def chat(asked: int, answered: int) -> list[dict[str, str]]:
        texts = ("A" + "".join(choose(words, k=count)) for count in (asked, answered))
        return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=True)]

    free = width - len(tokenizer.apply_chat_template(chat(0, 0)))
    answered = min(round(width * share), free)
    chats = [chat(free - answered, answered) for _ in range(rows)]
    if any(len(tokenizer.apply_chat_template(each)) != width for each in chats):
        sys.exit("This tokenizer does not give rows of an exact length. Use a model with ChatML tokens.")
    path.parent.mkdir()
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))


def train(name: str, command: list[object], folder: Path) -> Run:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    execute([*command, "--adapter-path", name], folder)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    reports = [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]
    seconds = [1 / report["iterations_per_second"] for report in reports]
    return Run(
        max(report["peak_memory"] for report in reports) * 1e9 / 2**20,
        statistics.median(seconds[1:]),
        sum(seconds),
        after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        mx.load(str(folder / name / "adapters.safetensors")),
    )


def distance(one: dict, other: dict) -> float:
    """The relative distance between the two adapters' `lora_b`, which starts at zero and so holds what was learned."""
    a, b = (mx.concatenate([each[name].flatten() for name in one if name.endswith("lora_b")]) for each in (one, other))
    return (mx.linalg.norm(a - b) / mx.linalg.norm(a)).item()


def compare_losses(arguments: argparse.Namespace, model: Path, folder: Path) -> list[str]:
    """Train with each loss, print a row for each, and return the targets that were missed."""
    print(f"{'trained':<9}{'trainer':<24}{'peak MiB':>9}{'step s':>9}{'CPU s':>8}  distance from mlx_lm.lora")
    missed = []
    for share in arguments.shares:
        here = folder / f"share-{share}"
        here.mkdir()
        write_rows(here / "data" / "train.jsonl", model, arguments.iters, arguments.width, share)
        flags = ["--model", model, "--data", "data", "--train", "--iters", arguments.iters, "--batch-size", 1]
        flags += ["--num-layers", 2, "--max-seq-length", arguments.width, "--steps-per-report", 1]
        ours = [*COMMAND, "train", *flags, "--train-on", "last", "--no-trial", "--loss"]
        runs = {}
        for name, label, command in (
            ("plain", "mlx_lm.lora", [sys.executable, "-c", PLAIN, *flags, "--mask-prompt"]),
            ("lean", "train --loss lean", [*ours, "lean"]),
        ):
            runs[name] = run = train(name, command, here)
            apart = distance(runs["plain"].weights, run.weights)
            print(f"{share:<9.0%}{label:<24}{run.peak:>9,.0f}{run.step:>9.2f}{run.cpu:>8.0f}  {apart:.1e}", flush=True)
        plain, lean = runs.values()
        targets = {
            "at most half the peak": lean.peak <= plain.peak / 2,
            "the same adapter": apart < 1e-3,
            "a faster step": share > 0.25 or lean.step < plain.step,
        }
        missed += [f"{target} with {share:.0%} trained" for target, met in targets.items() if not met]
    return missed


def compare_batches(data: Path, model: Path, folder: Path) -> list[str]:
    """Print the steps and padding of one pass. The plan's counts are exact, so nothing is trained."""
    with data.open("rb") as stream:
        (folder / "rows.jsonl").write_bytes(b"".join(islice(stream, 10_000)))
    common = [*COMMAND, "check", "rows.jsonl", "--model", model, "--num-layers", 2, "--json", "--overflow", "drop"]
    print(f"\n{'batches':<42}{'steps':>7}{'padding':>9}{'shapes':>8}")
    found = []
    for flags in (
        "--mask-prompt --batch-size 4",
        "--mask-prompt --batch-size 1",
        "--train-on assistant --batch-tokens 2048",
    ):
        plan = json.loads(execute([*common, *flags.split()], folder))["plan"]
        found.append((plan["batches"], 1 - plan["real_tokens"] / plan["padded_tokens"]))
        print(f"{flags:<42}{plan['batches']:>7,}{found[-1][1]:>9.1%}{plan['distinct_shapes']:>8}")
    (single, _), (steps, padding) = found[1:]
    print(f"{single / steps:.1f} times fewer steps than batch size 1")
    return ["at most 8% padding"] * (padding > 0.08) + ["8 times fewer steps"] * (single < 8 * steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="real weights in place of the small body")
    parser.add_argument("--data", type=Path, help="a JSONL file of chats")
    parser.add_argument("--width", type=int, default=2048, help="tokens in a row")
    parser.add_argument("--iters", type=int, default=4, choices=range(2, 1001), metavar="N")
    parser.add_argument("--shares", type=float, nargs="*", default=[0.25, 1], help="the parts of a row to train")
    arguments = parser.parse_args()
    print(mx.default_device(), ", ".join(f"{name} {version}" for name, version in versions().items()), "\n")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = build_model(folder / "model", arguments.model)
        missed = compare_losses(arguments, model, folder)
        if arguments.data:
            missed += compare_batches(arguments.data, model, folder)
    if missed and not arguments.model:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
