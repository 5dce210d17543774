"""Tells which of a template's control tokens a model has never learned, from a few rows of its embeddings.

A token that pretraining never saw gets the same small push as every other unused token, so its row ends up a near copy
of theirs, or decays to zero. LoRA leaves embeddings as they are, and so cannot tell such tokens apart.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from mlx_dataprep.model.engine import TokenizerInfo
from mlx_dataprep.model.files import WEIGHT_FILES, ModelFiles, has_weights
from mlx_dataprep.model.templates import own_template
from mlx_dataprep.model.tensor_files import StoredTensor, stored_tensors

_MATRICES = ("embed_tokens", "wte", "tok_embeddings", "word_embeddings", "lm_head")
_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "U32": "u1"}
_NEIGHBOURS = 8  # unused tokens are reserved in blocks, beside the control tokens
# In SmolLM2-135M, unused tokens have a cosine of 1.000 with each other. After chat tuning, ChatML's have 0.993.
_SAME_DIRECTION, _NO_LENGTH = 0.995, 1e-3
_LEAST_DIMENSIONS = 16  # with fewer, rows are alike by chance
Reader = Callable[[int, int], NDArray[np.float32]]  # a first row and a number of rows


def new_tokens(model: ModelFiles, info: TokenizerInfo) -> dict[str, int]:
    """The template's control tokens that the model may never have seen.

    A chat model, which by itself stops where its template ends an answer, has been trained on that template's tokens.
    """
    own = own_template(model) or ""
    stops = {text for text, id in info.stops.items() if id in (info.eos_id, *model.stop_ids)}
    if model.chat_template is None:
        return {} if info.answer_end in (None, *stops) else info.template_tokens
    is_chat_model = any(stop in own for stop in (*stops, "eos_token"))
    return {text: id for text, id in info.template_tokens.items() if not (is_chat_model and text in own)}


def untrained_tokens(model: ModelFiles, tokens: dict[str, int]) -> list[str] | None:
    """Those of `tokens` whose input or output embedding was never trained. None if the weights cannot be read."""
    untrained: set[str] = set()
    try:
        with ExitStack() as stack:
            for rows, read in _matrices(model, stack):
                untrained.update(text for text, id in tokens.items() if id < rows and _is_untrained(read, id, rows))
    except Exception:  # damaged weights have their own finding, and the Hub's client has errors of many kinds
        return None
    return [text for text in tokens if text in untrained]


def _is_untrained(read: Reader, id: int, rows: int) -> bool:
    first = max(id - _NEIGHBOURS, 0)
    near = read(first, min(id + _NEIGHBOURS + 1, rows) - first)
    own, others = near[id - first], np.delete(near, id - first, axis=0)
    length, lengths = np.linalg.norm(own), np.linalg.norm(others, axis=1)
    if length <= _NO_LENGTH * np.median(np.linalg.norm(read(rows // 8, _NEIGHBOURS), axis=1)):
        return True
    return len(own) >= _LEAST_DIMENSIONS and bool((others @ own > _SAME_DIRECTION * length * lengths).any())


def _matrices(model: ModelFiles, stack: ExitStack) -> Iterator[tuple[int, Reader]]:
    """The number of rows and a reader, for the input embedding and for an output embedding that is stored apart."""
    for stream in map(stack.enter_context, _weight_streams(model)):
        tensors = stored_tensors(stream) or {}
        for name, tensor in tensors.items():
            if (path := name.removesuffix(".weight")).rpartition(".")[2] in _MATRICES and len(tensor.shape) == 2:
                parts = [tensors[key] for key in (f"{path}.scales", f"{path}.biases") if key in tensors]
                quantization = model.config.get("quantization") or {}
                group = (quantization.get(path) or quantization).get("group_size", 0)
                yield tensor.shape[0], partial(_embedding_rows, stream, tensor, parts, group)


def _weight_streams(model: ModelFiles) -> Iterator[BinaryIO]:
    """The weight files. Those that are still on the Hub are read there, a few kilobytes at a time."""
    if has_weights(model.folder) or not model.revision:
        yield from (path.open("rb") for path in sorted(model.folder.glob(WEIGHT_FILES[0])))
        return
    from huggingface_hub import HfFileSystem

    shards = model.read_json("model.safetensors.index.json").get("weight_map", {})
    names = {file for name, file in shards.items() if any(matrix in name for matrix in _MATRICES)}
    for name in sorted(names) or ["model.safetensors"]:
        yield HfFileSystem().open(f"{model.id}@{model.revision}/{name}", "rb", cache_type="none")


def _embedding_rows(
    stream: BinaryIO, tensor: StoredTensor, parts: list[StoredTensor], group: int, first: int, count: int
) -> NDArray[np.float32]:
    """`parts` are the scales and biases of a matrix that MLX has quantized in groups of `group` values."""
    values = _stored_rows(stream, tensor, first, count)
    if not parts:
        return values.astype(np.float32)
    scales, biases = (_stored_rows(stream, part, first, count).astype(np.float32)[..., None] for part in parts)
    bits = np.unpackbits(values, axis=1, bitorder="little").reshape(count, scales.shape[1], group, -1)
    return (bits @ 2.0 ** np.arange(bits.shape[-1]) * scales + biases).reshape(count, -1).astype(np.float32)


def _stored_rows(stream: BinaryIO, tensor: StoredTensor, first: int, count: int) -> NDArray[Any]:
    size = (tensor.end - tensor.start) // tensor.shape[0]
    stream.seek(tensor.start + first * size)
    values = np.frombuffer(stream.read(count * size), _TYPES[tensor.dtype]).reshape(count, -1)
    return (values.astype(np.uint32) << 16).view(np.float32) if tensor.dtype == "BF16" else values
