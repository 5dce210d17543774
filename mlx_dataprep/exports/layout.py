"""Writes a split's batches of documents in the chosen token format, with end tokens and labels as asked."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from mlx_dataprep.errors import UsageError
from mlx_dataprep.exports.bins import bin_dtype, write_bin
from mlx_dataprep.exports.documents import Documents, Written
from mlx_dataprep.exports.megatron import megatron_dtype, write_megatron
from mlx_dataprep.exports.options import Format
from mlx_dataprep.exports.place import Destination
from mlx_dataprep.model.engine import TokenizerInfo


@dataclass(frozen=True)
class ExportLayout:
    format: Format
    place: Destination
    append_eod: bool
    by_sentence: bool
    with_labels: bool
    as_ascend: bool

    def dtype(self, info: TokenizerInfo) -> str:
        if self.format == "bin":
            return bin_dtype(info.vocab_size)
        return megatron_dtype(info.vocab_size, as_ascend=self.as_ascend or self.with_labels)

    def write(self, draft: Path, split: str, batches: Iterable[dict[str, Documents]], info: TokenizerInfo) -> Written:
        if info.eos_id is None and (self.format == "bin" or self.append_eod):
            way = "Use --format megatron, whose index marks them" if self.format == "bin" else "Remove --append-eod"
            raise UsageError(f"The tokenizer has no end token to put after documents. {way}.")
        finished = ({key: self._finished(each, info) for key, each in batch.items()} for batch in batches)
        if self.format == "bin":
            return write_bin(draft, split, finished, self.dtype(info))
        level = "sentence" if self.by_sentence else "document"
        return write_megatron(draft, self.place.stem(split), finished, self.dtype(info), level)

    def _finished(self, documents: Documents, info: TokenizerInfo) -> Documents:
        documents = documents if self.with_labels else replace(documents, trained=None)
        if info.eos_id is None or not (self.format == "bin" or self.append_eod):
            return documents
        return documents.with_end_token(info.eos_id, always=self.format == "megatron" and not self.with_labels)
