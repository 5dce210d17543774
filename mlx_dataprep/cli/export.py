"""`mlx-dataprep export`."""

import os
from typing import Annotated, Any

import typer

from mlx_dataprep.cli import console
from mlx_dataprep.cli.arguments import AsJson
from mlx_dataprep.cli.flags import with_settings
from mlx_dataprep.cli.help import Command
from mlx_dataprep.settings.merge import Settings
from mlx_dataprep.settings.trainer import DATA

_MEGATRON, _HUB = "As in Megatron's and Ascend's preprocess_data.py", "Hub datasets"
_SETTINGS = (
    *("model", "revision", "trust_remote_code", "train_on", "template_arg", "allow", "drop", "max_line_bytes"),
    *("type", "map", "encoding", "sheet", "overflow", "valid_size", "test_size", "group_by", "data_seed"),
    *("workers", "engine", "cache"),
)
# Flags of those tools that change no token here: they tune logging, parallelism or the model's padded vocabulary.
_IGNORED_SWITCHES = (
    *("--keep-sequential-samples", "--legacy-tokenizer", "--overwrite-cache"),
    *("--tokenizer-not-use-fast", "--tokenizer-hf-no-use-fast"),  # transformers 5 ignores use_fast
)
_IGNORED_VALUES = (
    *("--log-interval", "--partitions", "--chunk-size", "--n-subs", "--cache-dir", "--seq-length"),
    *("--make-vocab-size-divisible-by", "--pad-vocab-size-to", "--vocab-size"),
)


class Parser(Command):
    """Parses as argparse does: a flag may be shortened, and --json-keys takes every word up to the next flag."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = [name for param in self.get_params(ctx) for name in (*param.opts, *param.secondary_opts)]
        end = args.index("--") if "--" in args else len(args)
        words = [_in_full(word, known) for word in args[:end]]
        has_input = any(word.partition("=")[0] == "--input" for word in words)
        spread: list[str] = []
        for word in words:
            is_key = not word.startswith("-") and (has_input or not os.path.exists(word))
            spread += ["--json-keys", word] if is_key and spread[-2:-1] == ["--json-keys"] else [word]
        return super().parse_args(ctx, spread + args[end:])


def _in_full(word: str, known: list[str]) -> str:
    name, equals, value = word.partition("=")
    matches = [flag for flag in known if flag.startswith(name)]
    return matches[0] + equals + value if name.startswith("--") and len(matches) == 1 else word


def _flag(help: str, *names: str, metavar: str | None = None, panel: str | None = _MEGATRON) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False, rich_help_panel=panel)


@with_settings(*_SETTINGS)
def export(
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="SRC...", help="Files, folders, globs, Hub datasets or a frozen copy.")
    ] = None,
    *,
    settings: Settings,
    format: Annotated[str | None, _flag("What to write.", metavar="bin|megatron|parquet", panel=None)] = None,
    out: Annotated[str | None, _flag("The folder to write.", "--out", "-o", metavar="DIR", panel=None)] = None,
    as_json: AsJson = False,
    config: Annotated[str | None, _flag("A recipe.", "--config", "-c", metavar="FILE", panel=DATA)] = None,
    limit: Annotated[
        int | None, _flag("Apply --overflow beyond this. Default: none.", "--max-seq-length", metavar="N", panel=DATA)
    ] = None,
    name: Annotated[str | None, _flag("The config.", metavar="CONFIG", panel=_HUB)] = None,
    split: Annotated[str | None, _flag("Read only this split, such as train[:1000].", panel=_HUB)] = None,
    input: Annotated[str | None, _flag("A file, or a folder whose files are merged.", metavar="PATH")] = None,
    output_prefix: Annotated[str | None, _flag("Implies --format megatron.", metavar="PREFIX")] = None,
    json_keys: Annotated[list[str] | None, _flag("The text fields. Default: text.", metavar="KEY...")] = None,
    handler_name: Annotated[str | None, _flag("An Ascend handler, or a --type.", metavar="NAME")] = None,
    append_eod: Annotated[bool, _flag("End each document with the end token.", "--append-eod")] = False,
    split_sentences: Annotated[bool, _flag("Make each sentence a sequence.", "--split-sentences")] = False,
    keep_newlines: Annotated[bool, _flag("Keep the space between sentences.", "--keep-newlines")] = False,
    lang: Annotated[str, _flag("The sentences' language. Default: English and Chinese.", metavar="NAME")] = "english",
    tokenizer_type: Annotated[
        str | None, _flag("PretrainedFromHF, GPT2BPETokenizer or a BertWordPiece type.", metavar="TYPE")
    ] = None,
    tokenizer_name_or_path: Annotated[str | None, _flag("The same as --model.", metavar="MODEL")] = None,
    tokenizer_model: Annotated[str | None, typer.Option(hidden=True)] = None,
    vocab_file: Annotated[str | None, _flag("The vocabulary.", "--vocab-file", "--vocab", metavar="FILE")] = None,
    merge_file: Annotated[str | None, _flag("The BPE merges.", metavar="FILE")] = None,
    no_special_tokens: Annotated[
        bool, _flag("Add no BOS or other special token to the text.", "--tokenizer-hf-no-include-special-tokens")
    ] = False,
    dataset_impl: Annotated[str, _flag("Only mmap is written.", metavar="mmap")] = "mmap",
    streaming: Annotated[bool, _flag("Read a Hub dataset without storing it.", "--streaming")] = False,
    hf_datasets_params: Annotated[str | None, _flag("load_dataset's arguments, as JSON.", metavar="FILE")] = None,
    ignored_switches: Annotated[bool, typer.Option(*_IGNORED_SWITCHES, hidden=True)] = False,
    ignored_values: Annotated[str | None, typer.Option(*_IGNORED_VALUES, hidden=True)] = None,
) -> None:
    """Write token bins for nanoGPT, a Megatron dataset, or parquet for the Hub.

    A command line for preprocess_data.py works as it is. Files named as valid or test become those splits.
    """
    from mlx_dataprep.commands.export import run_export
    from mlx_dataprep.exports.options import ExportOptions, SourceOptions, TokenizerOptions
    from mlx_dataprep.reports.export import export_text

    options = ExportOptions(
        SourceOptions(tuple(sources or ()), input, name, split, streaming, hf_datasets_params),
        TokenizerOptions(
            tokenizer_type, tokenizer_name_or_path or tokenizer_model, vocab_file, merge_file, not no_special_tokens
        ),
        format=format,
        out=out,
        output_prefix=output_prefix,
        dataset_impl=dataset_impl,
        limit=limit,
        json_keys=tuple(dict.fromkeys(json_keys or ())),
        handler=handler_name,
        append_eod=append_eod,
        split_sentences=split_sentences,
        keep_newlines=keep_newlines,
        lang=lang,
    )
    result = run_export(options, settings, console.progress)
    console.progress.finish()
    if as_json:
        console.say_json(result.to_json())
    else:
        console.show(export_text(result, console.use_colour()))
    raise typer.Exit(console.PASSED if result.ok else console.FAILED)
