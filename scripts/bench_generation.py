"""Times `eval`'s batched generation against one answer at a time, on the same prompts in one process.

    python scripts/bench_generation.py --model MODEL [--prompts 64] [--max-tokens 16]

No answer stops early, so both sides write the same number of tokens. On a GPU read the wall time, and on a busy CPU
the CPU time.
"""

import argparse
import time

import mlx.core as mx

from mlx_dataprep.evaluation.generation import batch_size, generate
from mlx_dataprep.evaluation.models import load
from mlx_dataprep.evaluation.side_effects import built_in_rows
from mlx_dataprep.model.files import fetch_weights, resolve_model
from mlx_dataprep.model.reference import ReferenceEngine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=16)
    arguments = parser.parse_args()

    files = resolve_model(arguments.model)
    engine, model = ReferenceEngine(files, False), load(fetch_weights(files), None, False)
    questions = [row.messages[0]["content"] for row in built_in_rows(has_template=True)]
    texts = [f"{number}. {questions[number % len(questions)]}" for number in range(arguments.prompts)]
    prompts = [engine.tokenize([{"role": "user", "content": text}], None, prompt=True) for text in texts]
    for room in (0, None):  # MLX builds its kernels on first use
        generate(model, (), prompts[:2], 2, room)

    size, answers = batch_size(model, prompts, arguments.max_tokens, None), []
    print(f"{len(prompts)} prompts of {sum(map(len, prompts)) / len(prompts):.0f} tokens on {mx.default_device()}")
    for label, room in (("one at a time", 0), (f"batches of {size}", None)):
        mx.reset_peak_memory()
        wall, cpu = time.perf_counter(), time.process_time()
        answers.append(generate(model, (), prompts, arguments.max_tokens, room))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"{label:<15}{cpu:7.2f} s CPU{wall:8.2f} s wall{mx.get_peak_memory() / 2**20:8.1f} MiB peak")
    print(f"{sum(one == other for one, other in zip(*answers, strict=True))} of {len(prompts)} answers are equal")


if __name__ == "__main__":
    main()
