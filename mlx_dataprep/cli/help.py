"""`--help` shows an example and the flags that most runs need. `--help-all` shows every flag, in groups."""

import inspect
import shutil
from itertools import groupby
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup

from mlx_dataprep.cli.console import COULD_NOT_RUN

_WIDTH = 110


class ShortHelp(NamedTuple):
    summary: str  # for the list of commands
    example: str
    flags: str = ""  # without their dashes; empty for all of them


SHORT_HELP = {
    "check": ShortHelp(
        "Report every fault in the data, and whether the run fits.",
        "chats.jsonl --model MODEL --train-on assistant",
        "config model train-on type map fix drop valid-size max-seq-length overflow machine report json",
    ),
    "train": ShortHelp(
        "Check the data, freeze it, and train an adapter on that copy.",
        "chats.jsonl --model MODEL --train-on assistant \\\n    --valid-size 0.1 --epochs 2 --learning-rate 1e-4",
        "config model train-on type valid-size epochs learning-rate sweep batch-size max-seq-length fit "
        "adapter-path resume detach",
    ),
    "eval": ShortHelp(
        "Decide whether the adapter beats its base model on held-out rows.",
        "adapters --report eval.html",
        "data task samples require few-shot endpoint report json",
    ),
    "ship": ShortHelp(
        "Convert the adapter for mlx-lm, PEFT, transformers or llama.cpp.",
        "adapters --format mlx --out my-model",
        "format out base bits base-gguf quantize json",
    ),
    "init": ShortHelp("Write a recipe for a job.", "--for classifier --data tickets.csv"),
    "doctor": ShortHelp("Say whether this machine is ready.", "--self-test"),
    "status": ShortHelp("Show how far a run has come, or how it ended.", "adapters"),
    "show": ShortHelp(
        "Show which tokens of a row are trained.",
        "chats.jsonl --line 12 --model MODEL --train-on assistant",
        "config model line split tokens train-on chat-template type max-seq-length",
    ),
    "explain": ShortHelp("Say what a rule finds, and how to fix it.", "split-leak"),
    "compare": ShortHelp(
        "Compare models on your data: lengths, faults, memory and time.",
        "chats.jsonl --model A --model B --machine m4-16gb",
        "config model machine train-on type max-seq-length epochs report json",
    ),
    "diff": ShortHelp(
        "List what differs between two versions of the data.", "frozen/ID chats.jsonl", "config model type map json"
    ),
    "verify": ShortHelp("Check that a folder which this tool wrote is unchanged.", "ready"),
    "convert": ShortHelp(
        "Convert tables, exports or Hub datasets to JSONL.",
        "faq.csv --out faq.jsonl",
        "out type map gap encoding sheet drop keep split",
    ),
    "split": ShortHelp(
        "Split rows into train, valid and test.",
        "chats.jsonl --out data --valid-size 0.1 --test-size 0.1",
        "out valid-size test-size group-by stratify splits-from type map json",
    ),
    "freeze": ShortHelp(
        "Check the data, and write a read-only copy to train on later.",
        "chats.jsonl --model MODEL --train-on assistant --out ready",
        "config model out train-on type map fix drop valid-size test-size max-seq-length overflow json",
    ),
    "export": ShortHelp(
        "Write token bins, a Megatron dataset or parquet.",
        "corpus.jsonl --format bin --model MODEL --out tokens",
        "format out model train-on type valid-size max-seq-length append-eod json",
    ),
}
_CLOSING = """
Start with 'mlx-dataprep init', or see 'mlx-dataprep COMMAND --help'.
Options: --version, --install-completion, --show-completion.
Exit status: 0 passed, 1 a check failed, 2 could not run, 3 training failed.
"""


class Overview(TyperGroup):
    """The program's own help: one line for each command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:
            typer.echo(ctx.get_help())
            raise typer.Exit(COULD_NOT_RUN)
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write_usage(ctx.command_path, "COMMAND [OPTIONS]")
        formatter.write(f"\n{self.help}\n")
        for title, names in groupby(self.commands, lambda name: getattr(self.commands[name], "rich_help_panel", "")):
            formatter.write(f"\n{title}:\n")
            formatter.write("".join(f"  {name:<9}{SHORT_HELP[name].summary}\n" for name in names))
        formatter.write(_CLOSING)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--help-all" in args[: args.index("--") if "--" in args else None]:
            formatter = ctx.make_formatter()
            self._write_help(ctx, formatter, everything=True)
            typer.echo(formatter.getvalue().rstrip("\n"))
            raise typer.Exit
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        self._write_help(ctx, formatter, everything=False)

    def _write_help(self, ctx: Any, formatter: Any, *, everything: bool) -> None:
        short = SHORT_HELP[str(self.name)]
        formatter.width = min(_WIDTH, max(shutil.get_terminal_size((_WIDTH, 0)).columns, 60))
        formatter.write_usage(ctx.command_path, " ".join(piece.strip("{}") for piece in self.collect_usage_pieces(ctx)))
        formatter.write_paragraph()
        formatter.write_text(inspect.cleandoc(self.help or ""))
        formatter.write(f"\nExample:\n  mlx-dataprep {self.name} {short.example}\n")
        listed = [each for each in self.params if not getattr(each, "hidden", False)]
        options = {name: each for each in listed for name in each.opts if name.startswith("--")}
        flags = list(dict.fromkeys(options.values()))
        common = [options[f"--{name}"] for name in short.flags.split() if f"--{name}" in options] or flags
        groups = {"Arguments": [each for each in listed if each not in flags], "Options": common}
        others = [each for each in flags if each not in common]
        for each in others if everything else ():
            groups.setdefault(getattr(each, "rich_help_panel", None) or "More options", []).append(each)
        for title, members in groups.items():
            if members:
                with formatter.section(title):
                    formatter.write_dl([_entry(each) for each in members], col_max=20)
        if others and not everything:
            formatter.write(f"\n--help-all lists {len(others)} more options.\n")


def _entry(parameter: Any) -> tuple[str, str]:
    text = (parameter.help or "").replace("\\[", "[")
    if not parameter.opts[0].startswith("-"):
        return parameter.metavar or parameter.name.upper(), text
    names = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    if parameter.is_flag:
        return names, text
    if parameter.show_default and parameter.default not in (None, ""):
        text += f" Default: {parameter.default}."
    kind = parameter.type.name.lower()
    return f"{names} {parameter.metavar or ('N' if 'int' in kind or 'float' in kind else 'TEXT')}", text
