"""A merged model for transformers, vLLM and llama.cpp's converter.

The changes are added to the original checkpoint's own tensors. What mlx-lm loads is never saved: it may be renamed,
transposed or shifted, and other runtimes would read that wrongly with no error.
"""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import mlx.core as mx

from mlx_dataprep.errors import ModelError
from mlx_dataprep.model.files import ModelFiles
from mlx_dataprep.records import Json
from mlx_dataprep.shipping.checkpoint import Checkpoint, Tensors, size_of, write_json, write_shards
from mlx_dataprep.shipping.proof import Precision
from mlx_dataprep.shipping.readback import FolderRuntime
from mlx_dataprep.shipping.readings import ProofRow, Runtime
from mlx_dataprep.shipping.writer import OriginalWriter

_FLOAT32 = Precision("float32", 32)


class HfWriter(OriginalWriter):
    name, library = "hf", "transformers"

    def precisions(self) -> list[Precision]:
        """16 bits can be too coarse for the changes of a very short or gentle run."""
        self.require_jinja()
        return [_FLOAT32] if self.base.dtype == "float32" else [Precision(self.base.dtype, 16), _FLOAT32]

    def bytes_needed(self, precision: Precision) -> int:
        return size_of(self._shards(precision))

    def write(self, folder: Path, precision: Precision) -> None:
        write_shards(folder, self._shards(precision), "pt", self.progress)
        config = self.base.files.config
        if precision.name != self.base.dtype:
            config = _with_dtype(config, precision.name) | {"dtype": precision.name}
        write_json(folder / "config.json", self.cargo.chat.with_stops(config))
        self.cargo.chat.write(folder, self.base.files, self.cargo.trained.files)

    def open(self, folder: Path, precision: Precision, rows: list[ProofRow]) -> AbstractContextManager[Runtime]:
        written = Checkpoint(ModelFiles("the shipped model", None, folder), self.base.trust_remote_code)
        # mlx-lm reads its own layout as well, so only the names and shapes show that this is the original's.
        own, wanted = ({(name, each.shape) for name, each in model.stored().items()} for model in (written, self.base))
        if own != wanted:
            raise ModelError(f"Its tensors are not laid out as the original's: see {min(own ^ wanted)[0]}.")
        return nullcontext(FolderRuntime(folder, written.load, written.trust_remote_code, self.progress))

    def usage(self, folder: str, precision: Precision) -> tuple[str, str]:
        return "python", (
            "from transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
            f'model = AutoModelForCausalLM.from_pretrained({folder!r}, dtype="auto")\n'
            f"tokenizer = AutoTokenizer.from_pretrained({folder!r})"
        )

    def _shards(self, precision: Precision) -> dict[str, Tensors]:
        weights, shards = self.base.weights(), self.base.shards()
        if missing := sorted(self.cargo.adapter.tuned - weights.keys()):
            raise self.refuse(f"a change to {missing[0]}, which the original does not store", "--format mlx")
        own = self.cargo.adapter.changes(weights)
        changes = self.base.as_stored(own)
        # A tied head that is stored a second time must stay equal to the embedding. mlx-lm drops that copy.
        if not any(name.endswith("lm_head.weight") for name in weights):
            for name in filter(lambda name: weights[name].is_embedding, own):
                heads = (each for shard in shards.values() for each in shard if each.endswith("lm_head.weight"))
                changes |= dict.fromkeys(heads, own[name])
        for shard in shards.values():
            for name in shard.keys() & changes.keys():
                dtype = mx.float32 if precision == _FLOAT32 else shard[name].dtype
                shard[name] = (shard[name].astype(mx.float32) + changes[name]).astype(dtype)
        return shards


def _with_dtype(config: Json, dtype: str) -> Json:
    """transformers rounds every tensor to the type that the configuration names."""
    nested = {key: _with_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return config | nested | {key: dtype for key in ("dtype", "torch_dtype") if key in config}


WRITER = HfWriter
