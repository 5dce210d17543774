"""Reading a GGUF file, and writing an adapter for it. What needs llama.cpp itself is in test_peers.py."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from mlx_dataprep.errors import DataprepError
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.progress import SILENT
from mlx_dataprep.shipping.adapter import Adapter
from mlx_dataprep.shipping.checkpoint import Checkpoint
from mlx_dataprep.shipping.gguf_adapter import ForeignTensor, place_matrices, write_adapter
from mlx_dataprep.shipping.gguf_file import GgufFile

NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)


def as_converted(tensors, *, interleave=True, join=False):
    """Under llama.cpp's names, with the two halves of each of two heads interleaved."""
    found = {NAMES.get_name(name, try_suffixes=(".weight",)): array for name, array in tensors.items()}
    for name, array in found.items():
        if interleave and name.endswith(("attn_q.weight", "attn_k.weight")):
            found[name] = array.reshape(2, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
    for block in range(2 * join):
        found[f"blk.{block}.attn_qkv.weight"] = np.vstack([found.pop(f"blk.{block}.attn_{x}.weight") for x in "qkv"])
    return found


def write_gguf(tensors, quantization=gguf.GGMLQuantizationType.F16, **strings):
    writer = gguf.GGUFWriter("base.gguf", "llama")
    writer.add_block_count(2)
    writer.add_head_count(2)
    writer.add_token_list(["a", "b"])
    for key, text in strings.items():
        writer.add_string(key, text)
    for name, array in tensors.items():
        kind = quantization if array.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return GgufFile("base.gguf", SILENT)


@pytest.fixture
def tensors(original):
    return load_file(original / "model.safetensors")


@pytest.fixture
def trained(original):
    return Checkpoint(ModelFiles("", None, original))


@pytest.mark.parametrize("layout", [{}, {"interleave": False}, {"join": True}])
def test_the_adapter_follows_the_files_own_layout(tensors, trained, adapter, layout):
    base = write_gguf(as_converted(tensors, **layout), gguf.GGMLQuantizationType.Q4_0)
    write_adapter(Path("lora.gguf"), Adapter.open(adapter, trained), place_matrices(trained, base, SILENT), base)
    own = load_file(adapter / "adapters.safetensors")
    paths = {name.rpartition(".")[0] for name in own}
    wanted = as_converted({f"{p}.weight": 20 * (own[f"{p}.lora_a"] @ own[f"{p}.lora_b"]).T for p in paths}, **layout)
    reader = gguf.GGUFReader("lora.gguf")
    alpha, written = reader.fields["adapter.lora.alpha"].contents(), {each.name: each.data for each in reader.tensors}
    assert len(written) == 2 * len(wanted)
    for name, change in wanted.items():
        a, b = written[f"{name}.lora_a"], written[f"{name}.lora_b"]
        assert np.abs(alpha / len(a) * b @ a - change).max() < 1e-6


@pytest.mark.parametrize(
    ("name", "factor"), [("blk.1.ffn_up.weight", 1.02), ("blk.0.attn_norm.weight", 1.01), ("output_norm.weight", 2)]
)
def test_a_fine_tune_or_a_shifted_norm_is_another_model(tensors, trained, name, factor):
    tensors = as_converted(tensors)
    with pytest.raises(ForeignTensor, match=name):
        place_matrices(trained, write_gguf(tensors | {name: tensors[name] * factor}), SILENT)


def test_a_copy_changes_only_its_metadata(tensors):
    base = write_gguf(
        as_converted(tensors), gguf.GGMLQuantizationType.Q8_0, **{"tokenizer.chat_template.tool_use": "x"}
    )
    base.copy(Path("copy.gguf"), {"tokenizer.chat_template": "new", "tokenizer.ggml.eot_token_id": 1}, SILENT)
    copy = GgufFile("copy.gguf", SILENT)
    keys = ("chat_template", "chat_template.tool_use", "ggml.eot_token_id", "ggml.tokens")
    assert [copy.value(f"tokenizer.{key}") for key in keys] == ["new", None, 1, ["a", "b"]]
    assert all((copy.values(name) == base.values(name)).all() for name in base.tensors)


def test_files_that_are_no_base(tensors):
    with pytest.raises(DataprepError, match="holds no language model"):
        write_gguf({}, **{"general.type": "adapter"})
    whole = write_gguf(as_converted(tensors)).path.read_bytes()
    for number, content in enumerate([b"", b"<html>", whole[:100], whole[:-999]]):
        Path(f"{number}.gguf").write_bytes(content)
        with pytest.raises(DataprepError, match="damaged, or is no GGUF"):
            GgufFile(f"{number}.gguf", SILENT)
    with pytest.raises(DataprepError, match="There is no file"):
        GgufFile("missing.gguf", SILENT)
