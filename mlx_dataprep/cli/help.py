"""`--help` shows an example and the flags that most runs need. `--help-all` shows every flag, in groups."""

import inspect
import shutil
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand

_WIDTH = 110


class ShortHelp(NamedTuple):
    example: str
    flags: str = ""  # without their dashes; empty for all of them


SHORT_HELP = {
    "check": ShortHelp(
        "chats.jsonl --model MODEL --train-on assistant",
        "config model train-on type map fix drop valid-size max-seq-length overflow epochs machine report json",
    ),
    "train": ShortHelp(
        "chats.jsonl --model MODEL --train-on assistant --valid-size 0.1 --epochs 2 --learning-rate 1e-4",
        "config model train-on type valid-size epochs learning-rate sweep batch-size max-seq-length fit keep-best "
        "adapter-path resume detach",
    ),
    "eval": ShortHelp("adapters --report eval.html", "data task samples require few-shot general endpoint report json"),
    "ship": ShortHelp("adapters --format mlx --out my-model"),
    "status": ShortHelp("adapters"),
    "show": ShortHelp(
        "chats.jsonl --line 12 --model MODEL --train-on assistant",
        "config model line split tokens train-on chat-template type max-seq-length",
    ),
    "explain": ShortHelp("split-leak"),
    "freeze": ShortHelp(
        "chats.jsonl --model MODEL --train-on assistant --valid-size 0.1 --out ready",
        "config model out train-on type map fix drop valid-size test-size max-seq-length overflow json",
    ),
    "verify": ShortHelp("ready"),
    "convert": ShortHelp("faq.csv --out faq.jsonl", "out type map gap encoding sheet drop keep split"),
    "split": ShortHelp(
        "chats.jsonl --out data --valid-size 0.1 --test-size 0.1",
        "out valid-size test-size group-by stratify splits-from data-seed type map json",
    ),
    "export": ShortHelp(
        "corpus.jsonl --format bin --model MODEL --out tokens",
        "format out model train-on type valid-size max-seq-length append-eod json",
    ),
    "diff": ShortHelp("frozen/ID chats.jsonl", "config model type map json"),
    "compare": ShortHelp(
        "chats.jsonl --model A --model B --machine m4-16gb",
        "config model machine train-on type max-seq-length epochs report json",
    ),
    "init": ShortHelp("--for classifier --data tickets.csv"),
    "doctor": ShortHelp("--self-test"),
}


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
        formatter.write_usage(ctx.command_path, " ".join(self.collect_usage_pieces(ctx)))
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
                    formatter.write_dl([_entry(each) for each in members], col_max=30)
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
