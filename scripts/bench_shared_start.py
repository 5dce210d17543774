"""Measures a shared start beside a release that lacks it, on this machine, and compares their adapters.

    python scripts/bench_shared_start.py OLD_PYTHON                 8 rows of 450 shared and 60 own tokens
    python scripts/bench_shared_start.py OLD_PYTHON --data CHATS.jsonl --template FILE.jinja      a pass at batch size 8

OLD_PYTHON is the interpreter of an environment with that release. The model is random, and its vocabulary is made from
the rows, so that its head is a small part of it, as in a real one. The exit status is 1 if a target is missed.
"""

import argparse
import json
import random
import string
import sys
import tempfile
from pathlib import Path

from bench_training import COMMAND, SMALL_BODY, TEMPLATE, Run, distance, execute, train, write_weights
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.utils.chat_template_utils import render_jinja_template

ROWS, SHARED, OWN, ANSWER = 8, 450, 60, 20
FRAME = 4  # the tokens that the template puts around a message


def made_up_rows(count: int) -> list[dict]:
    """Chats in which every word is one token."""
    choose = random.Random(0).choices
    words = sorted({" " + "".join(choose(string.ascii_lowercase, k=5)) for _ in range(300)})

    def message(role: str, tokens: int, first: str = "A") -> dict[str, str]:
        return {"role": role, "content": first + "".join(choose(words, k=tokens - FRAME - 1))}

    # The user's turn opens with three shared tokens.
    system = message("system", SHARED - 3)
    users = (message("user", OWN - ANSWER + 3, string.ascii_uppercase[row % ROWS]) for row in range(count))
    return [{"messages": [system, user, message("assistant", ANSWER)]} for user in users]


def build_model(folder: Path, rows: list[dict], template: str, layers: int, size: int) -> Path:
    texts = [render_jinja_template([row["messages"]], row.get("tools"), chat_template=template)[0][0] for row in rows]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    controls, alphabet = ["<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=2048, special_tokens=controls, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    body = {"num_hidden_layers": layers, "hidden_size": size, "intermediate_size": 3 * size}
    write_weights(folder, SMALL_BODY | body | {"vocab_size": 2048})
    return folder


def compare(old_python: str, flags: list[object], folder: Path) -> tuple[Run, Run]:
    plan = json.loads(execute([*COMMAND, "check", *flags, "--json"], folder))["plan"]
    rows, width = plan["widest_batch"]
    print(f"{plan['batches']} batches of up to {rows} x {width:,} tokens, of which {plan['shared_start']:,} are shared")
    print(f"{'':<10}{'peak MiB':>9}{'step s':>9}{'all steps s':>13}{'command s':>11}")
    runs = []
    for name, command in (("release", [old_python, "-P", "-m", "mlx_dataprep"]), ("this", COMMAND)):
        run = train(name, [*command, "train", *flags, "--no-trial"], folder)
        print(f"{name:<10}{run.peak:>9,.0f}{run.step:>9.2f}{run.steps:>13.1f}{run.cpu:>11.0f}", flush=True)
        runs.append(run)
    old, new = runs
    print(f"{'ratio':<10}{old.peak / new.peak:>9.1f}{old.step / new.step:>9.1f}{old.steps / new.steps:>13.1f}", end="")
    print(f"{old.cpu / new.cpu:>11.1f}\ndistance between the adapters: {distance(old.weights, new.weights):.1e}")
    return old, new


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old_python")
    parser.add_argument("--data", type=Path, help="a JSONL file of chats")
    parser.add_argument("--template", type=Path, help="a chat template with ChatML's tokens")
    arguments, extra = parser.parse_known_args()
    template = arguments.template.read_text("utf-8") if arguments.template else TEMPLATE
    rows = list(map(json.loads, arguments.data.read_bytes().splitlines())) if arguments.data else made_up_rows(3 * ROWS)
    layers, size = (2, 64) if arguments.data else (4, 128)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags = ["rows.jsonl", "--model", build_model(folder / "model", rows, template, layers, size), *extra]
        flags += ["--train-on", "assistant", "--batch-size", ROWS, "--epochs", 1, "--num-layers", layers]
        flags += ["--steps-per-report", 1, *["--grad-checkpoint"] * (not arguments.data)]
        old, new = compare(arguments.old_python, flags, folder)
    targets = {"the same adapter": distance(old.weights, new.weights) < 1e-3}
    if arguments.data:
        targets["a pass 4 times as fast"] = 4 * new.steps <= old.steps
    else:
        targets |= {"a step 3 times as fast": 3 * new.step <= old.step, "half the memory": 2 * new.peak <= old.peak}
    if missed := [target for target, met in targets.items() if not met]:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
