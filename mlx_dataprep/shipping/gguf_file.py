"""Finds and reads the base model's GGUF file, and copies it with the run's template and stop token."""

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mlx_dataprep.errors import ModelError, UsageError, first_line, import_extra
from mlx_dataprep.model.files import fetch_file
from mlx_dataprep.progress import Progress
from mlx_dataprep.shipping.chat import ChatSetup

gguf = import_extra("gguf", "gguf", "--format gguf")

ADDS_START = "tokenizer.ggml.add_bos_token"
_TEMPLATE = "tokenizer.chat_template"
# llama.cpp sets these to today's date. The run left them undefined, for which Llama 3.1 prints a fixed day.
_SERVER_VARIABLES = ("date_string", "datetime")
_TYPES = {bool: gguf.GGUFValueType.BOOL, int: gguf.GGUFValueType.UINT32, str: gguf.GGUFValueType.STRING}

Metadata = Mapping[str, bool | int | str]


class _QuickReader(gguf.GGUFReader):  # type: ignore[misc,name-defined]
    """The reader slices its file twice for each token, and slicing a plain array is much quicker than a `memmap`."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, np.asarray(value) if isinstance(value, np.memmap) else value)


class GgufFile:
    def __init__(self, name: str, progress: Progress) -> None:
        """`name` is a path, or a Hub repository and a file in it, as `org/name:file.gguf`."""
        self.name, self.path = name, _find(name, progress)
        progress.start(f"Reading {name}")
        try:
            self._reader = _QuickReader(self.path)
        except (ValueError, LookupError, OverflowError) as error:
            raise ModelError(
                f"{name} is damaged, or is no GGUF file ({first_line(error, 80)}). Download it again."
            ) from None
        self.tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        self.architecture = self.value("general.architecture")
        if self.value("split.count") is not None:
            raise UsageError(f"{name} is one part of a split model. Join the parts with llama-gguf-split --merge.")
        if self.value("general.type") not in (None, "model") or not self.setting("block_count"):
            raise UsageError(f"{name} holds no language model. Give --base-gguf the base model's own GGUF file.")

    def value(self, key: str) -> Any:
        return field.contents() if (field := self._reader.fields.get(key)) else None

    def setting(self, key: str) -> Any:
        return self.value(f"{self.architecture}.{key}")

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def tensor_name(self, name: str) -> str | None:
        """llama.cpp's name for one of mlx-lm's parameters."""
        return self._names.get_name(name.removeprefix("language_model."), try_suffixes=(".weight", ".bias"))

    @cached_property
    def _names(self) -> Any:
        known = {text: architecture for architecture, text in gguf.MODEL_ARCH_NAMES.items()}
        if self.architecture not in known:
            raise UsageError(
                f"The gguf package does not know the architecture {self.architecture!r} of {self.name}. "
                "Upgrade that package, or use --format hf and llama.cpp's converter."
            )
        return gguf.get_tensor_name_map(known[self.architecture], self.setting("block_count"))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(reversed(self.tensors[name].shape.tolist()))

    def bits(self, name: str) -> float:
        """For each value of a tensor, its share of the scales included."""
        return 8 * self.tensors[name].n_bytes / self.tensors[name].n_elements

    def values(self, name: str, rows: Any = ...) -> Any:
        tensor = self.tensors[name]
        return gguf.dequantize(np.array(tensor.data[rows]), tensor.tensor_type).astype(np.float32)

    def copy(self, path: Path, metadata: Metadata, progress: Progress) -> None:
        """Write this model with other values for some keys."""
        progress.start("Setting the template and the stop token", self.size)
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.data_alignment = int(self._reader.alignment)
        for key, field in self._reader.fields.items():
            is_replaced = key in metadata or (_TEMPLATE in metadata and key.startswith(_TEMPLATE))
            if not (is_replaced or key.startswith("GGUF.") or key == "general.architecture") and field.data:
                inner = field.types[-1] if len(field.types) > 1 else None
                writer.add_key_value(key, field.contents(), field.types[0], inner)
        for key, value in metadata.items():
            writer.add_key_value(key, value, _TYPES[type(value)])
        for name, tensor in self.tensors.items():
            writer.add_tensor_info(name, tensor.data.shape, tensor.data.dtype, tensor.n_bytes, tensor.tensor_type)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in self.tensors.values():
                # Reading through the map would leave the whole file in this process's memory.
                writer.write_tensor_data(np.fromfile(self.path, np.uint8, tensor.n_bytes, offset=tensor.data_offset))
                progress.advance(tensor.n_bytes)
        finally:
            writer.close()


def chat_metadata(chat: ChatSetup, base: GgufFile) -> Metadata:
    """The keys with which llama.cpp prompts and stops as the run did."""
    engine, found = chat.engine, dict[str, bool | int | str]()
    unset = (name for name in _SERVER_VARIABLES if chat.reads(name))
    opening = "".join(f"{{%- set {name} = not_set %}}\n" for name in unset)
    for name, source in chat.templates.items():
        found[_TEMPLATE if name == "default" else f"{_TEMPLATE}.{name}"] = opening + source
    if not chat.is_chat:
        return found
    if engine.info.eos_id is not None and chat.reads("eos_token"):
        found["tokenizer.ggml.eos_token_id"] = engine.info.eos_id
    end = found.get("tokenizer.ggml.eos_token_id", base.value("tokenizer.ggml.eos_token_id"))
    others = [id for id in chat.stops.values() if id != end]
    found |= zip(("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"), others, strict=False)
    # The template decides which tokens a prompt has, so llama.cpp may add a start token or a space only as it does.
    has_start = chat.opening[:1] == [engine.info.bos_id]
    found[ADDS_START] = has_start and base.value(ADDS_START) is not False
    if has_start:
        found["tokenizer.ggml.bos_token_id"] = chat.opening[0]
    if base.value("tokenizer.ggml.model") == "llama" and engine.tokenizer.eos_token:
        after = engine.tokenizer.convert_ids_to_tokens(engine.encode(f"{engine.tokenizer.eos_token}a"))[1]
        found["tokenizer.ggml.add_space_prefix"] = after.startswith("\u2581")
    return found


def _find(name: str, progress: Progress) -> Path:
    if (path := Path(os.path.expanduser(name))).is_file():
        return path.absolute()
    if not (match := re.fullmatch(r"(\w[\w.-]*/[\w.-]+):(.+)", name, re.ASCII)):
        raise ModelError(f"There is no file {name}. Give --base-gguf a GGUF file, or org/name:file.gguf on the Hub.")
    progress.start(f"Downloading {name}")
    if found := fetch_file(match[1], match[2]):
        return found
    raise ModelError(f"{match[1]} has no file {match[2]}. Give the file's whole name, as its Hub page lists it.")
