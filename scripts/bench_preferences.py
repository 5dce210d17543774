"""Measures two passes of DPO beside mlx-lm-lora, on this machine.

    python scripts/bench_preferences.py PAIRS.json OTHER_PYTHON

PAIRS.json is anything that `convert` reads, and OTHER_PYTHON an interpreter that has mlx-lm-lora. Both trainers get the
same single-turn pairs of up to 1,024 tokens, and a small random body with 49,152 tokens of vocabulary. Times are those
of the whole command, so ours holds the check and the reference's pass. The exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from bench_training import COMMAND, build_model, execute, train

from mlx_dataprep.model.files import resolve_model
from mlx_dataprep.model.reference import load_tokenizer

LONGEST = 1024
# Its own entry point, with its reports written down. It asks for Metal's working set, which a CPU does not have.
OTHER = """
import json, mlx.core as mx
from mlx_lm_lora import train
if not mx.metal.is_available():
    mx.device_info, mx.set_wired_limit = lambda: {"max_recommended_working_set_size": 0}, lambda _: 0
class Reports:
    def on_train_loss_report(self, values):
        with open("other/metrics.jsonl", "a") as stream:
            print(json.dumps(values, default=float), file=stream)
run = train.run
def without_fusing(args, **_):
    args.fuse = False
    run(args, Reports())
train.run = without_fusing
train.main()
"""


def write_pairs(source: Path, model: Path, count: int, folder: Path) -> None:
    """Write the first pairs that both trainers can read, as three strings each."""
    execute([*COMMAND, "convert", source.resolve(), "--out", "converted.jsonl"], folder)
    tokenizer, pairs, lengths = load_tokenizer(resolve_model(str(model)), trust_remote_code=False), [], []
    for row in map(json.loads, (folder / "converted.jsonl").read_bytes().splitlines()):
        if not isinstance(row["prompt"], str) or len(pairs) == count:
            continue
        pair = {name: row[name].strip() for name in ("prompt", "chosen", "rejected")}
        asked, answers = {"role": "user", "content": pair["prompt"]}, (pair["chosen"], pair["rejected"])
        chats = ([asked, {"role": "assistant", "content": answer}] for answer in answers)
        if (length := max(len(tokenizer.apply_chat_template(chat)) for chat in chats)) <= LONGEST:
            pairs.append(pair)
            lengths.append(length)
    (folder / "data").mkdir()
    (folder / "data" / "train.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    print(f"{len(pairs)} pairs of {min(lengths):,} to {max(lengths):,} tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("other_python")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = build_model(folder / "model", None)
        write_pairs(arguments.pairs, model, arguments.rows, folder)
        flags = ["--model", model, "--data", "data", "--train", "--num-layers", 2, "--max-seq-length", LONGEST]
        flags += ["--batch-size", arguments.batch_size, "--iters", 2 * (arguments.rows // arguments.batch_size)]
        flags += ["--steps-per-report", 1]
        ours = train("ours", [*COMMAND, "train", *flags, "--no-trial"], folder)
        other = train("other", [arguments.other_python, "-c", OTHER, *flags, "--train-mode", "dpo"], folder)
    print(f"{'':<14}{'peak MiB':>9}{'all steps s':>13}{'command s':>11}")
    for label, run in (("mlx-lm-lora", other), ("mlx-dataprep", ours)):
        print(f"{label:<14}{run.peak:>9,.0f}{run.steps:>13.1f}{run.cpu:>11.0f}")
    print(f"{'ratio':<14}{other.peak / ours.peak:>9.1f}{other.steps / ours.steps:>13.1f}{other.cpu / ours.cpu:>11.1f}")
    targets = {"half the memory": 2 * ours.peak <= other.peak, "1.5 times the speed": 1.5 * ours.cpu <= other.cpu}
    if missed := [target for target, met in targets.items() if not met]:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
