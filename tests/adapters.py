"""Adapters with random weights, as plain mlx_lm.lora leaves them, so that tests of shipping need not train."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from support import chats, write_data


def build_adapter(folder, model, *, strength=0.01, kind="lora", keys=None, rows=None, num_layers=2, seed=1, **stored):
    """`strength` is the size of its random part. `stored` are further settings of the run, such as `system`."""
    folder, loaded = Path(folder), load_model(Path(model))[0]
    settings = {"rank": 4, "scale": 20.0, "dropout": 0.0} | ({"keys": keys} if keys else {})
    mx.random.seed(seed)
    loaded.freeze()
    if kind == "full":
        for layer in loaded.layers[-num_layers:]:
            layer.unfreeze()
    else:
        linear_to_lora_layers(loaded, num_layers, settings, use_dora=kind == "dora")
    weights = {
        name: array if name.endswith("lora_a") else array + strength * mx.random.normal(array.shape, array.dtype)
        for name, array in tree_flatten(loaded.trainable_parameters())
    }
    data = write_data(folder / "data", train=chats(2), valid=rows or chats(3, 2))
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"model": str(Path(model).absolute()), "data": str(data.absolute()), "fine_tune_type": kind}
    config |= {"num_layers": num_layers, "lora_parameters": settings, "max_seq_length": 256}
    (folder / "adapter_config.json").write_text(json.dumps(config | stored))
    return folder


def converted(source, folder, *, bits=None, dtype=None, card=None):
    """The model as mlx_lm.convert saves it."""
    folder = Path(shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*")))
    model, config = load_model(Path(source))
    if dtype:
        model.set_dtype(dtype)
    if bits:
        model, config = quantize_model(model, config, 32, bits)
    save_model(folder, model)
    save_config(config, folder / "config.json")
    if card:
        (folder / "README.md").write_text(card)
    return folder


def logprobs(model, ids, adapter=None):
    """What plain mlx-lm gives."""
    loaded = load_model(Path(model))[0]
    if adapter:
        load_adapters(loaded, str(adapter))
    logits = loaded.eval()(mx.array([ids]))[0].astype(mx.float32)
    return logits - mx.logsumexp(logits, axis=-1, keepdims=True)


def edit_tensors(path, edit):
    tensors = mx.load(str(path))
    mx.eval(tensors)
    mx.save_safetensors(str(path), edit(tensors), {"format": "pt"})


def edit_json(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))
