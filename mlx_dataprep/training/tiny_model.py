"""Builds the random model and the chat rows of `doctor --self-test`, with no download."""

import json
import random
from pathlib import Path
from typing import NamedTuple

_CONTROL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_HEAD_SIZE = 64  # a size that Metal's fused attention takes


class ModelSize(NamedTuple):
    hidden: int
    vocabulary: int
    row_tokens: int  # about the longest row
    dtype: str


# On a GPU the model must be large enough that Metal's 16 KiB pages do not blur its memory.
GPU_SIZE = ModelSize(hidden=256, vocabulary=8192, row_tokens=512, dtype="bfloat16")
CPU_SIZE = ModelSize(hidden=64, vocabulary=1024, row_tokens=128, dtype="float32")


def write_model(folder: Path, size: ModelSize) -> None:
    """Write a two-layer 4-bit Llama with one token for each byte."""
    import mlx.core as mx
    import mlx.nn as nn
    from mlx.utils import tree_flatten
    from mlx_lm.models import llama
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder.mkdir()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(_CONTROL_TOKENS + alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(described))

    config = {
        "model_type": "llama",
        "vocab_size": size.vocabulary,
        "hidden_size": size.hidden,
        "intermediate_size": 2 * size.hidden,
        "num_hidden_layers": 2,
        "num_attention_heads": size.hidden // _HEAD_SIZE,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
        "eos_token_id": _CONTROL_TOKENS.index("<|end|>"),
        "quantization": {"group_size": 64, "bits": 4},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        model = llama.Model(llama.ModelArgs.from_dict(config))
        model.set_dtype(getattr(mx, size.dtype))
        nn.quantize(model, group_size=64, bits=4)
        mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))


def write_rows(folder: Path, size: ModelSize) -> None:
    """Write train.jsonl and valid.jsonl, with rows of many lengths that ask for the first of some numbers."""
    folder.mkdir()
    generator = random.Random(0)
    for split, count in (("train", 8), ("valid", 2)):
        with (folder / f"{split}.jsonl").open("w") as stream:
            for row in range(count):
                numbers = [str(generator.randrange(100, 1000)) for _ in range(size.row_tokens * (row + 3) // 80)]
                messages = [
                    {"role": "user", "content": f"Repeat half: {' '.join(numbers)}"},
                    {"role": "assistant", "content": " ".join(numbers[: len(numbers) // 2]) + "."},
                ]
                stream.write(json.dumps({"messages": messages}) + "\n")
