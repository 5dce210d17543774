"""One merged GGUF file with an Ollama Modelfile, and the small GGUF adapter. llama.cpp merges, quantizes and judges."""

import re
import shlex
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

from mlx_dataprep.errors import UsageError, did_you_mean
from mlx_dataprep.shipping import llama_cpp
from mlx_dataprep.shipping.gguf_adapter import ForeignTensor, Placement, place_matrices, write_adapter
from mlx_dataprep.shipping.gguf_file import ADDS_START, GgufFile, chat_metadata
from mlx_dataprep.shipping.modelfile import go_template, modelfile
from mlx_dataprep.shipping.proof import Mismatch, MismatchCause, Precision
from mlx_dataprep.shipping.readings import LogProbs, ProofRow, Runtime
from mlx_dataprep.shipping.writer import Writer

_ADAPTER, _MODELFILE = "adapter.gguf", "Modelfile"
_FLOATS = {"F32": 32, "F16": 16, "BF16": 16}
_THROUGH_HF = "--format hf, and give that folder to llama.cpp's convert_hf_to_gguf.py"
_OTHER_FILE = f"Give --base-gguf a recent GGUF file of the model that was trained. Or use {_THROUGH_HF}."


class GgufWriter(Writer):
    name = library = "gguf"
    takes = ("base_gguf", "quantize")
    judge = "llama-server"
    _placements: dict[str, Placement]  # found while the base is checked

    def precisions(self) -> list[Precision]:
        adapter = self.cargo.adapter
        if adapter.kind != "lora":
            raise self.refuse("DoRA" if adapter.kind == "dora" else "a full fine-tune", _THROUGH_HF)
        if adapter.has_experts:
            raise self.refuse("LoRA on experts", _THROUGH_HF)
        self.require_jinja()
        for name in ("llama-export-lora", "llama-server"):
            llama_cpp.find_program(name)
        if self.options.quantize is None:
            name = self._base_type if self._base_type in _FLOATS else f"{self._base_type}-F16"
        elif (name := self.options.quantize.upper()) not in (known := llama_cpp.quantization_types()):
            advice = did_you_mean(name, map(str.lower, known)) or " Q8_0 and Q4_K_M are the usual ones."
            raise UsageError(f"llama-quantize has no type {self.options.quantize!r}.{advice}")
        elif self._base_type not in _FLOATS:
            self.warnings.append(f"{self._file.name} is quantized, so it is rounded twice. An F16 base loses less.")
        if name in _FLOATS:
            return [Precision(name, 16, is_quantized=self._base_type not in _FLOATS)]  # the server's cache has 16 bits
        return [Precision(name, int(digit[0]) if (digit := re.search(r"\d", name)) else 8, is_quantized=True)]

    @cached_property
    def _file(self) -> GgufFile:
        if self.options.base_gguf is None:
            raise UsageError(
                f"--format gguf needs the base model, {self.base.files.id}, as a GGUF file; F16 is best. "
                "Name it with --base-gguf FILE, or --base-gguf org/name:file.gguf for one on the Hub. "
                f"If there is none, use {_THROUGH_HF}."
            )
        return GgufFile(self.options.base_gguf, self.progress)

    @cached_property
    def _base_type(self) -> str:
        """The type of most of the layers' matrices."""
        tensors = self._file.tensors.values()
        types = [each.tensor_type.name for each in tensors if each.name.startswith("blk.") and len(each.shape) > 1]
        return max(dict.fromkeys(types), key=types.count, default="F16")

    def base_mismatch(self) -> Mismatch | None:
        try:
            self._placements = place_matrices(self.base, self._file, self.progress)
        except ForeignTensor as error:
            message = f"{self._file.name} is not {self.base.files.id}: {error}."
            return Mismatch("another-base", message, _OTHER_FILE)
        if missing := sorted(self.cargo.adapter.tuned - self._placements.keys()):
            raise self.refuse(f"a change to {missing[0]}, which llama.cpp stores in another form", _THROUGH_HF)
        return None

    def bytes_needed(self, precision: Precision) -> int:
        """Each step reads one file and writes the next, and then the first is deleted."""
        tensors, tuned = self._file.tensors, {self._placements[name].tensor for name in self.cargo.adapter.tuned}
        merged = self._file.size + sum(max(2 * tensors[name].n_elements - tensors[name].n_bytes, 0) for name in tuned)
        bits = _FLOATS.get(precision.name, precision.bits + 3) if self.options.quantize else 0
        return merged + max(self._file.size, bits * sum(each.n_elements for each in tensors.values()) // 8)

    def control(self, scratch: Path, precision: Precision, rows: list[ProofRow]) -> LogProbs:
        model = self._file.path
        if self.options.quantize:
            self._quantize(model, model := scratch / "base.gguf", precision, "the base model")
        # Only tokens are sent, so the file's own template need not work.
        with llama_cpp.serving(model, rows, "the base model", self.progress, "--chat-template", "chatml") as server:
            return server.read(rows)

    def write(self, folder: Path, precision: Precision) -> None:
        chat, model = self.cargo.chat, folder / self._model_name(precision)
        base, merged = folder / "base.part", folder / "merged.part"
        write_adapter(folder / _ADAPTER, self.cargo.adapter, self._placements, self._file)
        metadata = chat_metadata(chat, self._file)
        self._file.copy(base, metadata, self.progress)
        self.progress.start("Merging with llama-export-lora")
        # By their bare names, since --lora would split a path at its commas.
        llama_cpp.run_program("llama-export-lora", "-m", base.name, "--lora", _ADAPTER, "-o", merged.name, cwd=folder)
        base.unlink()
        if self.options.quantize:
            self._quantize(merged, model, precision, "the merged model")
            merged.unlink()
        else:
            merged.rename(model)
        template = go_template(chat, adds_start=bool(metadata.get(ADDS_START))) if chat.is_chat else "{{ .Prompt }}"
        if template is None:
            self.warnings.append(
                "This template has no form in Ollama's own language, so the Modelfile has none. "
                "Use an Ollama that reads the file's Jinja template, and check it with 'mlx-dataprep eval --endpoint'."
            )
        elif self.cargo.has_tools:
            self.warnings.append(
                "The Modelfile's template is for plain chats. For tools, use llama-server, or an Ollama that reads "
                "the file's Jinja template, and check it with 'mlx-dataprep eval --endpoint'."
            )
        (folder / _MODELFILE).write_bytes(modelfile(model.name, chat, template, self.cargo.context).encode())

    def open(self, folder: Path, precision: Precision, rows: list[ProofRow]) -> AbstractContextManager[Runtime]:
        model = folder / self._model_name(precision)
        return llama_cpp.serving(model, rows, "the shipped model", self.progress, "--jinja")

    def usage(self, folder: str, precision: Precision) -> tuple[str, str]:
        return "sh", "\n".join(map(shlex.join, self.next_commands(Path(folder), precision)))

    def next_commands(self, folder: Path, precision: Precision) -> list[list[str]]:
        return [
            ["llama-server", "--jinja", "--model", str(folder / self._model_name(precision))],
            ["ollama", "create", self.cargo.name, "-f", str(folder / _MODELFILE)],
        ]

    def hint(self, cause: MismatchCause, precision: Precision) -> str:
        if cause in ("another-base", "wrong-tokens"):
            return _OTHER_FILE
        if cause in ("too-coarse", "lost-adapter") and self._base_type != "F16":
            return "Give --base-gguf the base model in F16, and choose a finer --quantize or none."
        if cause in ("too-coarse", "lost-adapter") and self.options.quantize:
            return "Choose a finer --quantize, or leave it out."
        if cause == "wrong-prompt":
            return "llama.cpp renders this template its own way. Run 'brew upgrade llama.cpp', or use --format mlx."
        return super().hint(cause, precision)

    def _model_name(self, precision: Precision) -> str:
        return f"{self.cargo.name}-{precision.name}.gguf"

    def _quantize(self, source: Path, target: Path, precision: Precision, label: str) -> None:
        self.progress.start(f"Quantizing {label} to {precision.name}")
        llama_cpp.run_program("llama-quantize", "--allow-requantize", source, target, precision.name, cwd=target.parent)


WRITER = GgufWriter
