"""Compares the memory estimate with the peak that real mlx-lm training steps reach on this machine.

    python scripts/bench_memory.py                     small built-in shapes, with random weights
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
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from mlx_dataprep.errors import DataprepError
from mlx_dataprep.model.files import fetch_weights, resolve_model
from mlx_dataprep.preflight.batches import SplitShape
from mlx_dataprep.preflight.machine import this_device
from mlx_dataprep.preflight.run import preflight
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

# Architecture, hidden size, layers, vocabulary, more of config.json; rows, tokens in a row, settings.
# The estimate has no fitted coefficient, but it was developed while looking at the first set only.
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


def measure(job):
    """Runs in a process of its own, since checkpointing changes a model's class for good."""
    import mlx.core as mx
    from mlx_lm import lora
    from mlx_lm.utils import load_model

    args = SimpleNamespace(**job["trainer"])
    model, _ = load_model(Path(args.model), trust_remote_code=args.trust_remote_code)
    rows = RandomRows((np.random.randint(100, size=job["tokens"]).tolist(), 0) for _ in range(args.batch_size))
    if args.train:
        lora.train_model(args, model, rows, RandomRows())
    else:
        lora.evaluate_model(args, model, rows)
    Path(job["result"]).write_text(str(mx.get_peak_memory()))


def compare(label, settings, model, tokens):
    """Prints one line. Returns the estimate's relative error, or None if the line is a miss of another kind."""
    trainer = settings.trainer
    settings = settings.with_values(iters=max(2 * trainer.grad_accumulation_steps, 3), epochs=None)
    shape = SplitShape(np.full(trainer.batch_size, tokens), np.ones(trainer.batch_size, int))
    splits = {"train" if trainer.trains else "test": shape}
    plan = preflight(settings, model, splits, frozen_bytes=0, launching=False, cache=Cache()).plan
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "peak")
        run = {"model": str(fetch_weights(model)), "adapter_path": scratch, "train": trainer.trains}
        job = {"trainer": asdict(settings.trainer) | run, "tokens": tokens, "result": str(result)}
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
    notes = [
        name if value in (True, "") or isinstance(value, dict) else f"{name} {value}" for name, value in flags.items()
    ]
    label = ", ".join(
        [f"{architecture} {layers}x{hidden}", f"vocabulary {vocabulary}", precision, f"{rows}x{tokens}", *notes]
    )
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), architecture, hidden, layers, vocabulary, more)
        settings = load_settings({"batch_size": rows, "num_layers": layers} | flags)
        return compare(label, settings, resolve_model(folder), tokens)


def compare_model(args):
    settings = load_settings({"model": args.model}, args.config)
    if not settings.trainer.model:
        sys.exit("The recipe names no model. Add --model.")
    model = resolve_model(settings.trainer.model, settings.options.revision)
    widths = args.width or [settings.trainer.max_seq_length]
    return [compare(f"{model.id}, {settings.trainer.batch_size}x{width}", settings, model, width) for width in widths]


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
