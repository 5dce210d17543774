"""The batch encoders, fastest first. Each reads the tokenizer that transformers built, saved as JSON."""

from array import array
from collections.abc import Callable
from pathlib import Path

from mlx_dataprep.model.engine import Batch

Encoder = Callable[[list[str]], Batch]


def _fastokens(path: Path) -> Encoder:
    import fastokens

    tokenizer = fastokens.Tokenizer.from_json_str(path.read_text("utf-8"))

    def encode(texts: list[str]) -> Batch:
        ids, bounds = tokenizer.encode_batch_flat(texts)
        return Batch(array("I", ids), array("Q", bounds).tolist())

    return encode


def _tokie(path: Path) -> Encoder:
    import tokie

    # Its splitting of byte-level text differs in cases too rare for probes to be sure of.
    if '"ByteLevel"' in path.read_text("utf-8"):
        raise ValueError("not exact on byte-level tokenizers")
    tokenizer = tokie.Tokenizer.from_json(str(path))
    return lambda texts: Batch.of(encoding.ids for encoding in tokenizer.encode_batch(texts, False))


def _tokenizers(path: Path) -> Encoder:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    return lambda texts: Batch.of(each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False))


ENCODERS: dict[str, Callable[[Path], Encoder]] = {"fastokens": _fastokens, "tokie": _tokie, "tokenizers": _tokenizers}
