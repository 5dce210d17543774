"""Compares the memory estimate with the peak that real training steps reach on this machine.

    python scripts/bench_memory.py                     small built-in shapes, with random weights
    python scripts/bench_memory.py --shapes lean       the lean loss and batches by token budget
    python scripts/bench_memory.py --shapes shared     rows that share a start
    python scripts/bench_memory.py --shapes preference DPO, ORPO, SimPO and KTO
    python scripts/bench_memory.py --shapes recurrent  gated-delta and convolution layers
    python scripts/bench_memory.py --shapes traces     the process's growth for each compiled shape
    python scripts/bench_memory.py -c recipes/m4-16gb-4b.yaml --width 1024
    python scripts/bench_memory.py --model MODEL --width 512

A recipe or a model has its weights downloaded, and trains on random tokens in a temporary folder.
The exit status is 1 if an estimate is off by more than 15%, or if a lower bound is above the measurement.
"""

import argparse
import io
import json
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict, replace
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

from mlx_dataprep.errors import DataprepError
from mlx_dataprep.frozen.sequences import MaskedSequence, Sequences
from mlx_dataprep.model.files import fetch_weights, resolve_model
from mlx_dataprep.objectives.objective import choose_objective
from mlx_dataprep.objectives.shapes import CheaperSteps
from mlx_dataprep.preflight.layout import Batching
from mlx_dataprep.preflight.machine import this_device
from mlx_dataprep.preflight.run import preflight
from mlx_dataprep.records import Kind
from mlx_dataprep.settings.merge import load_settings
from mlx_dataprep.storage.cache import Cache
from mlx_dataprep.trainer.batches import Batcher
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
NARROW_DELTA = DELTA | {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "head_dim": 8}
LOOP = {"chunked_recurrence": False}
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
        ("qwen3_5", 64, 4, 2000, DELTA | {"torch_dtype": "bfloat16"}, 1, 224, LEAN | CHECKPOINT | LOOP),
        ("qwen3_5", 64, 4, 500, DELTA | {"torch_dtype": "bfloat16"}, 1, 192, {"num_layers": 3}),
        ("lfm2", 128, 4, 2000, CONVOLUTION | F32, 2, 256, {}),
        ("qwen3_5", 64, 4, 500, DELTA, 1, 512, EXACT),
        ("qwen3_5", 64, 8, 2000, DELTA | {"linear_key_head_dim": 64}, 2, 384, LEAN | CHECKPOINT),
        ("qwen3_5", 64, 4, 500, DELTA | {"torch_dtype": "bfloat16"}, 4, 256, EXACT | CHECKPOINT | {"shared": 192}),
    ],
    "shared": [
        ("qwen3", 128, 4, 2000, F32, 8, 320, LEAN | {"shared": 230}),
        ("llama", 64, 6, 1000, F32, 8, 510, EXACT | CHECKPOINT | {"shared": 380}),
        ("gemma3_text", 64, 6, 4000, GEMMA | F32, 4, 256, LEAN | CHECKPOINT | {"shared": 160}),
    ],
    "preference": [
        ("qwen3", 128, 4, 8000, F32, 2, 256, {"objective": "dpo"}),
        ("llama", 64, 6, 16000, F32, 1, 768, CHECKPOINT | {"objective": "dpo"}),
        ("qwen2", 128, 4, 2000, BITS_4, 2, 160, CHECKPOINT | {"objective": "dpo", "loss": "full"}),
        ("llama", 64, 4, 4000, F32, 4, 256, {"objective": "orpo", "shared": 128}),
        ("gemma2", 64, 4, 6000, GEMMA | F32, 2, 256, CHECKPOINT | {"objective": "simpo", "grad_accumulation_steps": 2}),
        ("mistral", 64, 4, 4000, F32, 4, 192, {"objective": "kto"}),
        ("qwen3", 64, 4, 4000, F32, 12, 256, CHECKPOINT | {"objective": "kto", "batch_tokens": 768}),
    ],
    # Each row is a batch, and 32 tokens longer than the one before.
    "traces": [
        ("qwen3", 16, 36, 100, F32, 6, 20, EXACT | {"num_layers": 16}),
        ("llama", 16, 32, 100, F32, 6, 20, EXACT | CHECKPOINT),
        ("qwen3_5", 16, 24, 100, NARROW_DELTA, 6, 40, EXACT | CHECKPOINT | {"num_layers": 16}),
        ("qwen3_5", 16, 8, 100, NARROW_DELTA, 6, 20, EXACT | LOOP),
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


def random_sequences(lengths, shared, objective):
    """Rows whose first `shared` tokens are the same. A pair's answers differ, and the second is a little shorter."""
    random, rows = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        ids, trained = random.integers(100, size=length), np.arange(length) >= length - length // 4
        ids[:shared] = 7
        rows.append([MaskedSequence(ids, trained, not objective.is_labelled or number % 2 == 0)])
        if objective.is_preference and not objective.is_labelled:
            rows[-1].append(MaskedSequence(np.where(trained, ids + 1, ids)[:-2], trained[:-2], False))
    return Sequences.of(rows, max(lengths))


def own_step(work, lengths, shared):
    """What `train` runs under an exact mask, as replacements for mlx-lm's `train` and `evaluate`."""
    import mlx.core as mx

    from mlx_dataprep.objectives.checkpointing import checkpoint_layers
    from mlx_dataprep.trainer.step import TrainingStep

    batcher = Batcher(random_sequences(lengths, shared, work.objective), work.objective, work.batching)
    trainer = work.trainer

    def train(*, model, optimizer, **_):
        if work.objective.needs_reference:
            batcher.reference = batcher.log_probs(model).log_probs
        if trainer.grad_checkpoint:
            checkpoint_layers(model)
        model.train()
        step = TrainingStep(model, optimizer, work.objective, trainer.grad_accumulation_steps, None)
        for done, batch in zip(range(1, trainer.iters + 1), batcher.training(), strict=False):
            mx.eval(step(batch, update=done % trainer.grad_accumulation_steps == 0), step.state)
            mx.clear_cache()
            resident.append(psutil.Process().memory_info().rss)

    def evaluate(*, model, **_):
        model.eval()
        return float(np.mean([work.objective.loss(model, batch)[0].item() for batch in batcher.one_pass()]))

    resident = []
    return train, evaluate, resident


def measure(work, lengths, shared):
    """Train in this process. Each shape needs its own, since checkpointing changes a model's class for good.

    Returns MLX's peak, and how much the process grew in each step after the second.
    """
    import mlx.core as mx
    from mlx_lm import lora
    from mlx_lm.utils import load_model

    from mlx_dataprep.objectives import chunked_recurrence

    args, resident = SimpleNamespace(**asdict(work.trainer)), []
    model, _ = load_model(Path(args.model), trust_remote_code=args.trust_remote_code)
    rows = RandomRows((np.random.randint(100, size=length).tolist(), 0) for length in lengths)
    if work.objective.name != "stock":
        lora.train, lora.evaluate, resident = own_step(work, lengths, shared)
    form = chunked_recurrence.compare(model).form if work.in_chunks else None
    mx.reset_peak_memory()
    with chunked_recurrence.used(form), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        if args.train:
            lora.train_model(args, model, rows, RandomRows())
        else:
            lora.evaluate_model(args, model, rows)
    return mx.get_peak_memory(), np.diff(resident[1:])


def compare(label, settings, model, rows, tokens, shared=0, *, traces=False):
    """Print one line. Return the estimate's relative error, or None if the line is a miss of another kind."""
    trainer, options = settings.trainer, settings.options
    kind = {None: Kind.CHAT, "sft": Kind.CHAT, "kto": Kind.KTO}.get(options.objective, Kind.PREFERENCE)
    objective = choose_objective(options, kind)
    lengths = row_lengths(rows, min(tokens, trainer.max_seq_length), options.batch_tokens)
    if traces:
        lengths = tokens + 32 * np.arange(rows)
    batching = Batching(1, trainer.max_seq_length, steps=CheaperSteps(shared_start=True))
    sizes = Batcher(random_sequences(lengths, shared, objective), objective, batching).sizes
    # As in a launch, the estimate is for this machine's device, whatever machine the recipe names.
    settings = settings.with_values(machine=None, memory=None, epochs=None, fit=False, iters=100)
    splits = {"train" if trainer.trains else "test": sizes}
    planned = preflight(settings, model, splits, frozen_bytes=0, launching=False, cache=Cache(), kind=kind)
    plan, chosen = planned.plan, planned.chosen
    iters = plan.batches if traces else max(2 * trainer.grad_accumulation_steps, 2 + plan.batches)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        run = replace(trainer, model=str(fetch_weights(model)), adapter_path=scratch, train=trainer.trains, iters=iters)
        batching = chosen.batching(chosen.loss.lean)
        work = SimpleNamespace(trainer=run, objective=objective, batching=batching, in_chunks=chosen.in_chunks)
        try:
            measured, growth = pool.submit(measure, work, lengths, shared).result()
        except Exception as error:
            print(f"| {label} | failed: {error!r} | | | |")
            return None
    estimated, least = plan.peak_bytes, plan.least_bytes
    if traces:
        measured, estimated, least = growth.mean(), plan.trace_bytes / plan.distinct_shapes, 0
    error = estimated and estimated / measured - 1
    estimate = f"{estimated / 2**20:,.1f} | {error:+.1%}" if estimated else f"{plan.not_modelled} |"
    print(f"| {label} | {measured / 2**20:,.1f} | {estimate} | {least / 2**20:,.1f} |", flush=True)
    return error if least <= measured else None


def compare_shape(architecture, hidden, layers, vocabulary, more, rows, tokens, flags, *, traces):
    precision = f"{more['quantization']['bits']}-bit" if "quantization" in more else more.get("torch_dtype", "bfloat16")
    shown = {name: value for name, value in flags.items() if name not in ("train_on", "adapter_path")}
    notes = [name if value is True or isinstance(value, dict) else f"{name} {value}" for name, value in shown.items()]
    label = ", ".join(
        [f"{architecture} {layers}x{hidden}", f"vocabulary {vocabulary}", precision, f"{rows}x{tokens}", *notes]
    )
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), architecture, hidden, layers, vocabulary, more)
        settings = load_settings({"batch_size": 1 if traces else rows, "num_layers": layers} | flags | {"shared": None})
        return compare(label, settings, resolve_model(folder), rows, tokens, flags.get("shared", 0), traces=traces)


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
    args = parser.parse_args()
    device = this_device()
    print(device.name, "Metal" if device.working_set else "CPU", *(f"{k} {v}" for k, v in versions().items()), sep=", ")
    print("\n| Shape | Measured, MiB | Estimate, MiB | Error | Lower bound, MiB |\n|---|--:|--:|--:|--:|")
    try:
        real = args.config or args.model
        errors = (
            compare_model(args)
            if real
            else [compare_shape(*shape, traces=args.shapes == "traces") for shape in SHAPES[args.shapes]]
        )
    except DataprepError as error:
        sys.exit(str(error))
    good = sum(error is not None and abs(error) <= TOLERANCE for error in errors)
    print(f"\n{good} of {len(errors)} within {TOLERANCE:.0%}, with a true lower bound.")
    return int(good < len(errors))


if __name__ == "__main__":
    sys.exit(main())
