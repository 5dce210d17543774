"""Runs under the Python that has torch, for test_peers.py: builds tiny checkpoints, converts them, and runs exports.

Its argument is the folder of llama.cpp's converter. Each line of its input is a JSON request, and gets one of output.
"""

import contextlib
import json
import runpy
import sys
import warnings
from pathlib import Path

import peft
import sentencepiece
import torch
import transformers

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
GEMMA = {"head_dim": 32, "sliding_window": 512, "query_pre_attn_scalar": 32, "num_hidden_layers": 6}
GATED_DELTA = {
    "head_dim": 32,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}
# For each family: its model type, its settings, its vision tower's, and whether its tokenizer is SentencePiece.
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}, None, False),
    "mistral": ("mistral", {"sliding_window": None}, None, True),
    "qwen2.5": ("qwen2", {}, None, False),
    "qwen3": ("qwen3", {"head_dim": 32}, None, False),
    "qwen3.5": (
        "qwen3_5",
        GATED_DELTA,
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1},
        False,
    ),
    "gemma3": ("gemma3_text", GEMMA, None, True),
    "gemma3-vision": ("gemma3", GEMMA, SIGLIP | {"image_size": 32, "patch_size": 2}, True),
    "phi3": ("phi3", {}, None, True),
}


def build(folder, family):
    """Save a checkpoint of the family in `folder`, with the tokenizer there, and convert it to GGUF."""
    folder = Path(folder)
    byte_level = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
    model_type, settings, vision, has_pieces = FAMILIES[family]
    home = folder / family
    home.mkdir()
    tokenizer = piece_tokenizer(home, byte_level) if has_pieces else byte_level
    tokenizer.save_pretrained(home)
    tokens = {"vocab_size": len(tokenizer) + 8, "bos_token_id": tokenizer.bos_token_id}  # padded, as many are
    tokens["eos_token_id"] = tokenizer.convert_tokens_to_ids("<|close|>")
    text = SIZES | settings | tokens
    config = transformers.AutoConfig.for_model(
        model_type, **({"text_config": text, "vision_config": vision} | tokens if vision else text)
    )
    torch.manual_seed(0)
    loader = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    model = loader.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # so that a lost or doubled shift shows
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(home)
    # Published checkpoints have these keys, which transformers now folds into others.
    published = json.loads((home / "config.json").read_text())
    section = published.get("text_config", published)
    if "rope_theta" in section["rope_parameters"]:
        section["rope_theta"] = section["rope_parameters"]["rope_theta"]
    (home / "config.json").write_text(json.dumps(published))
    convert(home, folder / f"{family}.gguf")


def piece_tokenizer(home, byte_level):
    """A SentencePiece tokenizer with the same control tokens and template."""
    words = [word for id in range(300, len(byte_level)) if (word := byte_level.decode([id]).strip()).isalpha()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(words), "user assistant system"] * 10),
        model_prefix=str(home / "tokenizer"),
        model_type="bpe",
        vocab_size=384,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        bos_piece="<|bos|>",
        eos_piece="<|eos|>",
        control_symbols=["<|open|>", "<|close|>"],
        minloglevel=2,
    )
    (home / "tokenizer.vocab").unlink()
    tokens = {"bos_token": "<|bos|>", "eos_token": "<|eos|>", "additional_special_tokens": ["<|open|>", "<|close|>"]}
    pieces = sentencepiece.SentencePieceProcessor(str(home / "tokenizer.model"))
    vocabulary = {pieces.id_to_piece(id): id for id in range(len(pieces))}
    halves = ((piece[:cut], piece[cut:]) for piece in vocabulary for cut in range(1, len(piece)))
    merges = [pair for pair in halves if set(pair) <= vocabulary.keys()]
    tokenizer = transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, legacy=False, **tokens)
    tokenizer.chat_template = byte_level.chat_template
    return tokenizer


def convert(source, target):
    from conversion import base, qwen

    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows tokenizers by their hashes
    qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()  # only the newest llama.cpp loads joined matrices
    qwen.Qwen3_5TextModel.no_mtp = True
    sys.argv = ["convert", str(source), "--outfile", str(target), "--outtype", "f16", "--model-name", "tiny"]
    runpy.run_path(str(CONVERTER / "convert_hf_to_gguf.py"), run_name="__main__")


def run(model, messages, ids, adapter=None, loader=None):
    """The prompt, the stop tokens and the log-probabilities, as a user of transformers or PEFT gets them."""
    config = transformers.AutoConfig.from_pretrained(model)
    loaded = getattr(transformers, loader or config.architectures[0]).from_pretrained(model, dtype=torch.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = peft.PeftModel.from_pretrained(loaded, adapter) if adapter else loaded
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter or model)
    with torch.no_grad():
        logprobs = loaded.eval()(torch.tensor([ids])).logits[0].log_softmax(-1)
    return {
        "prompt": tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False),
        "stops": transformers.GenerationConfig.from_pretrained(adapter or model).eos_token_id,
        "logprobs": logprobs.tolist(),
        "warnings": [str(each.message) for each in caught if each.category is UserWarning],
    }


if __name__ == "__main__":
    CONVERTER = Path(sys.argv[1])
    sys.path[:0] = [str(CONVERTER), str(CONVERTER / "gguf-py")]
    for request in map(json.loads, sys.stdin):
        with contextlib.redirect_stdout(sys.stderr):
            answer = {"build": build, "convert": convert, "run": run}[request.pop("job")](**request)
        print(json.dumps(answer), flush=True)
