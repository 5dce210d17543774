"""Compares the memory estimate with the peak that real mlx-lm training steps reach on this machine.

    python scripts/bench_memory.py                     small built-in shapes, with random weights
    python scripts/bench_memory.py --shapes lean       the lean loss and batches by token budget
    python scripts/bench_memory.py --shapes recurrent  gated-delta and convolution layers
    python scripts/bench_memory.py -c recipes/m4-16gb-4b.yaml --width 1024
    python scripts/bench_memory.py --model MODEL --width 512

A recipe or a model has its weights downloaded, and trains on random tokens in a temporary folder.
The exit status is 1 if an estimate is off by more than 15%, or if a lower bound is above the measurement.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from functools import partial
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from mlx_dataprep.errors import DataprepError
from mlx_dataprep.model.files import fetch_weights, resolve_model
from mlx_dataprep.preflight.machine import this_device
from mlx_dataprep.preflight.run import preflight
from mlx_dataprep.preflight.token_batches import EMPTY, token_batches
from mlx_dataprep.preflight.workload import SplitCounts
from mlx_dataprep.settings.merge import load_settings
from mlx_dataprep.storage.cache import Cache
from mlx_dataprep.version import versions

TOLERANCE = 0.15
BITS_4, BITS_8 = ({"quantization": {"bits": bits, "group_size": 64}} for bits in (4, 8))
F32, F16 = {"torch_dtype": "float32"}, {"torch_dtype": "float16"}
CHECKPOINT, FULL, DORA = {"grad_checkpoint": True}, {"fine_tune_type": "full"}, {"fine_tune_type": "dora"}
EXPERTS = {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN_EXPERTS = EXPERTS | {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 64, "sliding_window_pattern": 3}
UNTIED = {"tie_word_embeddings": False}
QV = {"lora_parameters": {"rank": 16, "scale": 2.0, "dropout": 0.1, "keys": ["self_attn.q_proj", "self_attn.v_proj"]}}
LEAN, EXACT = ({"train_on": "assistant", "loss": loss} for loss in ("lean", "full"))
HEAD = {"lora_parameters": {"rank": 8, "scale": 2.0, "dropout": 0.0, "keys": ["mlp.up_proj", "lm_head"]}}
DELTA = F32 | {
    "linear_num_value_heads": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 4,
}
CONVOLUTION = {
    "norm_eps": 1e-5,
    "conv_bias": False,
    "conv_L_cache": 3,
    "block_dim": 128,
    "block_ff_dim": 384,
    "block_multiple_of": 64,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": False,
    "full_attn_idxs": [2],
}

# Architecture, hidden size, layers, vocabulary, more of config.json; rows, tokens in a row, settings.
# The replay was developed while looking at the first set only. The gated-delta counts were fitted to none of these.
# Under an exact mask the last quarter of each row is trained. With batch_tokens, rows have from 8 to so many tokens.
SHAPES = {
    "development": [
        ("llama", 64, 4, 2000, F32, 2, 128, {}),
        ("llama", 64, 6, 2000, {}, 2, 256, CHECKPOINT),
        ("llama", 128, 6, 500, BITS_4, 1, 256, {"num_layers": 3}),
        ("llama", 256, 4, 500, F32, 1, 32, FULL),
        ("llama", 64, 2, 8000, {}, 2, 128, {}),
        ("llama", 128, 4, 1000, {}, 1, 128, DORA),
        ("llama", 64, 4, 500, {}, 1, 512, {"grad_accumulation_steps": 2}),
        ("llama", 192, 4, 500, {}, 1, 64, FULL | CHECKPOINT | {"grad_accumulation_steps": 2}),
        ("llama", 64, 4, 4000, {}, 2, 256, {"test": True, "adapter_path": ""}),
    ],
    "held-out": [
        ("qwen2", 128, 6, 3000, {}, 2, 160, {}),
        ("qwen2", 128, 8, 2048, BITS_4, 1, 224, CHECKPOINT),
        ("qwen3", 64, 12, 4000, {}, 1, 384, {"num_layers": 8, "optimizer": "adamw"}),
        ("qwen3", 128, 4, 6000, BITS_4, 2, 96, QV),
        ("qwen3", 192, 3, 1000, {}, 1, 64, FULL | {"optimizer": "adafactor"}),
        ("mistral", 128, 5, 1500, BITS_8 | F16 | UNTIED, 1, 192, DORA),
        ("mistral", 64, 8, 1000, {}, 1, 640, CHECKPOINT),
        ("gemma2", 64, 4, 12000, GEMMA, 2, 128, {}),
        ("gemma3_text", 128, 6, 5000, GEMMA | BITS_4, 1, 192, CHECKPOINT),
        ("phi3", 96, 6, 2500, F16 | UNTIED, 4, 96, {"optimizer": "sgd"}),
        ("phi3", 128, 3, 800, F32 | UNTIED, 2, 64, FULL | {"optimizer": "muon"}),
        ("starcoder2", 128, 4, 2000, F32, 3, 128, {"grad_accumulation_steps": 2}),
        ("cohere", 128, 4, 4000, {}, 2, 128, DORA | CHECKPOINT),
        ("olmo2", 256, 4, 1200, {}, 1, 96, FULL | {"num_layers": 2, "optimizer": "adamw"}),
        ("mixtral", 64, 4, 2000, EXPERTS | F32, 2, 128, {}),
        ("qwen3_moe", 128, 4, 1500, QWEN_EXPERTS | F32, 1, 192, CHECKPOINT),
        ("llama", 64, 24, 3000, BITS_4, 1, 256, {"num_layers": 16}),
        ("llama", 64, 3, 32000, {}, 1, 192, CHECKPOINT),
    ],
    "lean": [
        ("llama", 64, 2, 49152, F32, 1, 2048, LEAN | CHECKPOINT),
        ("qwen3", 128, 4, 16000, BITS_4, 2, 256, LEAN),
        ("gemma2", 64, 4, 12000, GEMMA, 4, 256, LEAN | CHECKPOINT | {"grad_accumulation_steps": 2}),
        ("mistral", 64, 4, 8000, UNTIED, 1, 768, LEAN | HEAD),
        ("llama", 64, 4, 8000, F32, 1, 512, LEAN | {"test": True, "adapter_path": ""}),
        ("qwen2", 128, 4, 3000, F32, 24, 200, EXACT | {"batch_tokens": 512}),
        ("llama", 64, 6, 2000, F32, 24, 384, EXACT | CHECKPOINT | {"batch_tokens": 400}),
        ("qwen3", 64, 4, 16000, F32, 24, 256, LEAN | {"batch_tokens": 1024}),
        ("phi3", 96, 4, 6000, F32 | UNTIED, 24, 128, LEAN | CHECKPOINT | {"batch_tokens": 512}),
    ],
    "recurrent": [
        ("qwen3_5", 64, 4, 500, DELTA, 1, 160, {}),
        ("qwen3_5", 64, 4, 500, DELTA | {"linear_num_key_heads": 4}, 2, 96, CHECKPOINT),
        ("qwen3_5", 64, 8, 500, DELTA | {"linear_key_head_dim": 128}, 1, 64, {"num_layers": 6}),
        ("qwen3_5", 64, 4, 2000, DELTA | {"torch_dtype": "bfloat16"}, 1, 224, LEAN | CHECKPOINT),
        ("qwen3_5", 64, 4, 500, DELTA | {"torch_dtype": "bfloat16"}, 1, 192, {"num_layers": 3}),
        ("lfm2", 128, 4, 2000, CONVOLUTION | F32, 2, 256, {}),
    ],
}


def write_model(folder, architecture, hidden, layers, vocabulary, more):
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten
    from mlx_lm.utils import _get_classes

    config = {
        "model_type": architecture,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": hidden // 4,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    } | more
    model_class, arguments = _get_classes(config)
    model = model_class(arguments.from_dict(config))
    model.set_dtype(getattr(mx, config["torch_dtype"]))
    if "quantization" in config:
        nn.quantize(model, **config["quantization"])
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))


class RandomRows(list):
    def process(self, row):
        return row


def row_lengths(rows, tokens, batch_tokens):
    return np.geomspace(min(8, tokens), tokens, rows).round().astype(int) if batch_tokens else np.full(rows, tokens)


def exact_mask(job):
    """The loss and the batches of a run under --train-on, as arguments for mlx-lm's loop."""
    import mlx.core as mx
    from mlx_lm.tuner.trainer import default_loss

    from mlx_dataprep.objectives import lean_loss

    lengths, limit = np.array(job["lengths"]), job["trainer"]["max_seq_length"]
    if job["batch_tokens"]:
        planned = token_batches(lengths, lengths // 4, job["batch_tokens"])
        batches = [planned.batch(step) for step in range(len(planned))]
    else:
        width = min(1 + 32 * -(-lengths.max() // 32), limit)
        batches = [(np.arange(len(lengths)), int(width), int((lengths // 4).sum()))]

    def iterate_batches(loop=False, **_):
        for rows, width, size in cycle(batches) if loop else batches:
            ends = np.where(rows == EMPTY, 0, lengths[rows])[:, None]
            starts, columns = ends - ends // 4, np.arange(width)
            positions = lean_loss.trained_positions((starts <= columns) & (columns < ends), size)
            mask = positions if job["lean"] else np.hstack([starts, ends - 1])
            yield mx.array(np.random.randint(100, size=(len(rows), width), dtype=np.int32)), mx.array(mask)

    return {"loss": lean_loss.loss if job["lean"] else default_loss, "iterate_batches": iterate_batches}


def measure(job):
    """Train in this process. Each shape needs its own, since checkpointing changes a model's class for good."""
    import mlx.core as mx
    from mlx_lm import lora
    from mlx_lm.utils import load_model

    args = SimpleNamespace(**job["trainer"])
    model, _ = load_model(Path(args.model), trust_remote_code=args.trust_remote_code)
    rows = RandomRows((np.random.randint(100, size=length).tolist(), 0) for length in job["lengths"])
    if job["exact"]:
        lora.train, lora.evaluate = (partial(loop, **exact_mask(job)) for loop in (lora.train, lora.evaluate))
    if args.train:
        lora.train_model(args, model, rows, RandomRows())
    else:
        lora.evaluate_model(args, model, rows)
    Path(job["result"]).write_text(str(mx.get_peak_memory()))


def compare(label, settings, model, rows, tokens):
    """Print one line. Return the estimate's relative error, or None if the line is a miss of another kind."""
    trainer, options = settings.trainer, settings.options
    lengths = row_lengths(rows, min(tokens, trainer.max_seq_length), options.batch_tokens)
    splits = {"train" if trainer.trains else "test": SplitCounts(lengths, np.ones(rows, int), lengths // 4)}
    steps = len(token_batches(lengths, lengths // 4, options.batch_tokens)) if options.batch_tokens else 1
    settings = settings.with_values(iters=max(2 * trainer.grad_accumulation_steps, 2 + steps), epochs=None, fit=False)
    # As in a launch, the estimate is for this machine's device, whatever machine the recipe names.
    settings = settings.with_values(machine=None, memory=None)
    plan = preflight(settings, model, splits, frozen_bytes=0, launching=False, cache=Cache()).plan
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "peak")
        run = {"model": str(fetch_weights(model)), "adapter_path": scratch, "train": trainer.trains}
        job = {"trainer": asdict(settings.trainer) | run, "lengths": lengths.tolist(), "result": str(result)}
        job |= {"exact": bool(options.train_on), "lean": plan.loss == "lean", "batch_tokens": options.batch_tokens}
        done = subprocess.run([sys.executable, __file__, "--job", json.dumps(job)], capture_output=True, text=True)
        if done.returncode:
            print(f"| {label} | failed: {(done.stderr.strip().splitlines() or [done.returncode])[-1]} | | | |")
            return None
        measured = int(result.read_text())
    error = plan.peak_bytes and plan.peak_bytes / measured - 1
    estimate = f"{plan.peak_bytes / 2**20:,.1f} | {error:+.1%}" if plan.peak_bytes else f"{plan.not_modelled} |"
    print(f"| {label} | {measured / 2**20:,.1f} | {estimate} | {plan.least_bytes / 2**20:,.1f} |", flush=True)
    return error if plan.least_bytes <= measured else None


def compare_shape(architecture, hidden, layers, vocabulary, more, rows, tokens, flags):
    precision = f"{more['quantization']['bits']}-bit" if "quantization" in more else more.get("torch_dtype", "bfloat16")
    shown = {name: value for name, value in flags.items() if name not in ("train_on", "adapter_path")}
    notes = [name if value is True or isinstance(value, dict) else f"{name} {value}" for name, value in shown.items()]
    label = ", ".join(
        [f"{architecture} {layers}x{hidden}", f"vocabulary {vocabulary}", precision, f"{rows}x{tokens}", *notes]
    )
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), architecture, hidden, layers, vocabulary, more)
        settings = load_settings({"batch_size": rows, "num_layers": layers} | flags)
        return compare(label, settings, resolve_model(folder), rows, tokens)


def compare_model(args):
    settings = load_settings({"model": args.model}, args.config)
    if not settings.trainer.model:
        sys.exit("The recipe names no model. Add --model.")
    model = resolve_model(settings.trainer.model, settings.options.revision)
    widths = args.width or [settings.trainer.max_seq_length]
    rows = 24 if settings.options.batch_tokens else settings.trainer.batch_size
    return [compare(f"{model.id}, {rows}x{width}", settings, model, rows, width) for width in widths]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-c", "--config", help="a recipe")
    parser.add_argument("--model", help="a model on the Hub, or a local folder")
    parser.add_argument("--width", type=int, nargs="+", help="tokens in a row; by default max_seq_length")
    parser.add_argument("--shapes", choices=SHAPES, default="held-out")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return measure(args.job)
    device = this_device()
    print(device.name, "Metal" if device.working_set else "CPU", *(f"{k} {v}" for k, v in versions().items()), sep=", ")
    print("\n| Shape | Measured, MiB | Estimate, MiB | Error | Lower bound, MiB |\n|---|--:|--:|--:|--:|")
    try:
        real = args.config or args.model
        errors = compare_model(args) if real else [compare_shape(*shape) for shape in SHAPES[args.shapes]]
    except DataprepError as error:
        sys.exit(str(error))
    good = sum(error is not None and abs(error) <= TOLERANCE for error in errors)
    print(f"\n{good} of {len(errors)} within {TOLERANCE:.0%}, with a true lower bound.")
    return int(good < len(errors))


if __name__ == "__main__":
    sys.exit(main())
