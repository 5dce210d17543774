"""An adapter folder for PEFT and vLLM, under the original checkpoint's names."""

import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_unflatten

from mlx_dataprep.errors import ModelError
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.preflight.adapter_files import ADAPTER_CONFIG
from mlx_dataprep.preflight.weights import damage
from mlx_dataprep.records import Json
from mlx_dataprep.shipping.adapter import LowRank
from mlx_dataprep.shipping.checkpoint import Tensors, write_json, write_shards
from mlx_dataprep.shipping.proof import Precision
from mlx_dataprep.shipping.readback import FolderRuntime
from mlx_dataprep.shipping.readings import ProofRow, Runtime
from mlx_dataprep.shipping.writer import OriginalWriter

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_VLLM_RANK = 16


class PeftWriter(OriginalWriter):
    name = library = "peft"

    def precisions(self) -> list[Precision]:
        adapter = self.cargo.adapter
        if adapter.kind == "full":
            raise self.refuse("a full fine-tune", "--format hf")
        if adapter.has_experts:
            raise self.refuse("LoRA on experts", "--format hf")
        self.require_jinja()
        if adapter.kind == "dora":
            self.warnings.append("PEFT loads DoRA, but vLLM does not. For vLLM, use --format hf.")
        elif adapter.rank > _VLLM_RANK:
            self.warnings.append(f"For rank {adapter.rank}, vLLM needs a --max-lora-rank of at least that.")
        if "text_config" in self.base.files.config:
            self.notes.append(f"In transformers, load the base model with {self._loader}, as the model card shows.")
        return [Precision("float32", 32)]

    def bytes_needed(self, precision: Precision) -> int:
        return sum(array.nbytes for array in self._tensors().values())

    def write(self, folder: Path, precision: Precision) -> None:
        write_shards(folder, {_WEIGHTS: self._tensors()}, "pt", self.progress)
        write_json(folder / ADAPTER_CONFIG, self._config())
        self.cargo.chat.write(folder, self.base.files, self.cargo.trained.files)

    def open(self, folder: Path, precision: Precision, rows: list[ProofRow]) -> AbstractContextManager[Runtime]:
        return nullcontext(
            FolderRuntime(folder, lambda: self._load(folder), self.base.trust_remote_code, self.progress)
        )

    def usage(self, folder: str, precision: Precision) -> tuple[str, str]:
        files, loader = self.base.files, self._loader
        source = f"{files.id!r}, revision={files.revision!r}" if files.revision else repr(files.folder.name)
        return "python", (
            f"from peft import PeftModel\nfrom transformers import AutoTokenizer, GenerationConfig, {loader}\n\n"
            f"base = {loader}.from_pretrained({source})\n"
            f"base.generation_config = GenerationConfig.from_pretrained({folder!r})  # the stop tokens\n"
            f"model = PeftModel.from_pretrained(base, {folder!r})\n"
            f"tokenizer = AutoTokenizer.from_pretrained({folder!r})"
        )

    @property
    def _loader(self) -> str:
        """The class whose layers have the checkpoint's names. AutoModelForCausalLM may choose another."""
        return next(iter(self.base.files.config.get("architectures") or ()), "AutoModelForCausalLM")

    def _module(self, name: str) -> str:
        """The path in transformers of the layer that has this weight in mlx-lm."""
        if name not in self.base.stored_names:
            raise self.refuse(f"a change to {name}, which the original stores in another form", "--format hf")
        return self.base.stored_names[name].removesuffix(".weight")

    def _tensors(self) -> Tensors:
        weights = self.base.weights()
        tensors: Tensors = {}
        is_tied = not any(name.endswith("lm_head.weight") for name in weights)
        for name, factors in self.cargo.adapter.factors.items():
            path = _PREFIX + self._module(name)
            if not weights[name].is_embedding:
                tensors |= {f"{path}.lora_A.weight": factors.a, f"{path}.lora_B.weight": factors.b}
            elif is_tied or factors.magnitude is not None:
                raise self.refuse("DoRA on an embedding, or LoRA on one that is also the head", "--format hf")
            else:
                tensors |= {f"{path}.lora_embedding_A": factors.b.T, f"{path}.lora_embedding_B": factors.a.T}
            if factors.magnitude is not None:
                tensors[f"{path}.lora_magnitude_vector"] = factors.magnitude
        return tensors

    def _config(self) -> Json:
        adapter, files = self.cargo.adapter, self.base.files
        alpha = adapter.scale * adapter.rank
        # Whole paths, since only some layers are tuned. transformers 5 moves the text model of a model with vision.
        # PEFT then renames the tensors to match, but not these, so both spellings are listed.
        paths = {self._module(name) for name in adapter.factors}
        paths |= {re.sub(r"^language_model\.model\.", "model.language_model.", path) for path in paths}
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": files.id if files.revision else str(files.folder),
            "revision": files.revision,
            "r": adapter.rank,
            "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
            "lora_dropout": 0.0,
            "target_modules": sorted(paths),
            "use_dora": adapter.kind == "dora",
            "bias": "none",
            "inference_mode": True,
        }

    def _load(self, folder: Path) -> Any:
        """The original model, with the written adapter applied by PEFT's rules."""
        if fault := damage(folder / _WEIGHTS):
            raise ModelError(f"{_WEIGHTS} {fault}.")
        config = ModelFiles(str(folder), None, folder).read_json(ADAPTER_CONFIG)
        tensors, weights, merged = mx.load(str(folder / _WEIGHTS)), self.base.weights(), []
        for name in self.base.stored_names.keys() & weights.keys():
            if not any(f".{self._module(name)}".endswith(f".{target}") for target in config["target_modules"]):
                continue
            path = _PREFIX + self._module(name)
            if (factors := _read_factors(tensors, path, config)) is None:  # PEFT only warns, and changes nothing
                continue
            if factors.a.shape[0] != config["r"] or (factors.b.shape[0], factors.a.shape[1]) != weights[name].shape:
                raise ModelError(f"Its tensors for {path} have the wrong shape.")
            change = factors.change(weights[name], config["lora_alpha"] / config["r"])
            merged.append((name, weights[name].values() + change))
        model = self.base.load()
        return model.update(tree_unflatten(merged)) if merged else model


def _read_factors(tensors: Tensors, path: str, config: Json) -> LowRank | None:
    if {f"{path}.lora_embedding_A", f"{path}.lora_embedding_B"} <= tensors.keys():
        return LowRank(tensors[f"{path}.lora_embedding_B"].T, tensors[f"{path}.lora_embedding_A"].T)
    if {f"{path}.lora_A.weight", f"{path}.lora_B.weight"} <= tensors.keys():
        magnitude = tensors.get(f"{path}.lora_magnitude_vector") if config.get("use_dora") else None
        return LowRank(tensors[f"{path}.lora_A.weight"], tensors[f"{path}.lora_B.weight"], magnitude)
    return None


WRITER = PeftWriter
