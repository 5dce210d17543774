"""The batch encoders, fastest first. Each reads the tokenizer that transformers built, saved as JSON."""

import json
import re
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from mlx_dataprep.model.engine import Encoded, any_of

Encoder = Callable[[list[str]], Encoded]
_PARTS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_BUILT_AHEAD: dict[bytes, tuple[Any, re.Pattern[str] | None]] = {}


def build_ahead(model: Path) -> None:
    """Build the first encoder from a model's own tokenizer.json, before transformers has loaded that.

    Building takes as long as encoding many megabytes. The result is used only if transformers' pipeline is the same.
    """
    with suppress(Exception):  # whatever is wrong with the file is reported when it is loaded in earnest
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        config = json.loads((model / "tokenizer_config.json").read_bytes())
        # transformers gives this class its own pre-tokenizer, whatever the file says.
        if config.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast"):
            with_space = config.get("add_prefix_space", False)
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=with_space)
        source = tokenizer.to_str()
        _BUILT_AHEAD[_pipeline_hash(source)] = _build_fastokens(source)


def _pipeline_hash(source: str) -> bytes:
    """A hash of all that decides a text's ids, when no start or end token is added."""
    parts = _PARTS.decode(source)
    model = {key: value for key, value in _PARTS.decode(parts["model"]).items() if bytes(value) not in (b'""', b"null")}
    steps = [parts[key] for key in ("added_tokens", "normalizer", "pre_tokenizer", "truncation", "padding")]
    return xxh3_128_digest(msgspec.json.encode([model, steps]).replace(b'"trim_offsets":false', b'"trim_offsets":true'))


def _build_fastokens(source: str) -> tuple[Any, re.Pattern[str] | None]:
    import fastokens

    source, unprefixed = _without_metaspace(source) if '"Metaspace"' in source else (source, None)
    return fastokens.Tokenizer.from_json_str(source), unprefixed


def _fastokens(path: Path) -> Encoder:
    source = path.read_text("utf-8")
    built = _BUILT_AHEAD.get(_pipeline_hash(source)) if _BUILT_AHEAD else None
    _BUILT_AHEAD.clear()
    tokenizer, unprefixed = built or _build_fastokens(source)
    slower = cache(lambda: _tokenizers(path))

    def encode(texts: list[str]) -> Encoded:
        given = [text if unprefixed.match(text) else f" {text}" for text in texts] if unprefixed else texts
        try:
            ids, bounds = tokenizer.encode_batch_flat(given)
        except ValueError:
            # fastokens refuses a byte that the vocabulary lacks. Only the texts with such a byte go to `tokenizers`.
            return slower()(texts) if len(texts) == 1 else Encoded.of(encode([text]).ids for text in texts)
        return Encoded(array("I", ids), array("Q", bounds).tolist())

    return encode


def _without_metaspace(source: str) -> tuple[str, re.Pattern[str] | None]:
    """fastokens lacks SentencePiece's pre-tokenizer, which in its usual form only replaces spaces and adds a first one.

    Returns a tokenizer that does the replacing, and the pattern of the texts that get no first space.
    """
    described = json.loads(source)
    match described:
        case {"normalizer": None, "pre_tokenizer": {"type": "Metaspace", "split": False, "replacement": mark} as step}:
            if step.get("prepend_scheme") in ("first", "never"):
                replace = {"type": "Replace", "pattern": {"String": " "}, "content": mark}
                starts = any_of([" ", mark, *(token["content"] for token in described["added_tokens"])])
                source = json.dumps(described | {"normalizer": replace, "pre_tokenizer": None, "decoder": None})
                return source, re.compile(rf"{starts}|\Z") if step["prepend_scheme"] == "first" else None
    return source, None


def _tokenizers(path: Path) -> Encoder:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    return lambda texts: Encoded.of(each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False))


ENCODERS: dict[str, Callable[[Path], Encoder]] = {"fastokens": _fastokens, "tokenizers": _tokenizers}
