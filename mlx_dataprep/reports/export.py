"""Terminal text for the result of `export`, and for one exported document in `show`."""

import shlex
from collections.abc import Iterator

from mlx_dataprep.commands.show import Preview, Token, token_texts
from mlx_dataprep.exports.outcome import ExportResult
from mlx_dataprep.exports.reading import Sequence
from mlx_dataprep.findings import plural
from mlx_dataprep.frozen.manifest import REJECTED
from mlx_dataprep.judging.policy import RulePolicy
from mlx_dataprep.model.engine import Engine
from mlx_dataprep.records import Manifest
from mlx_dataprep.reports import outline
from mlx_dataprep.reports.preview import preview_lines
from mlx_dataprep.reports.terminal import finding_blocks, grid_lines
from mlx_dataprep.reports.text import paint, paragraphs, printable


def export_text(outcome: ExportResult, colour: bool) -> str:
    blocks = list(finding_blocks(outcome.report, colour))
    if outcome.ok:
        sections = [list(_notes(outcome)), grid_lines(_grid(outcome.manifest), 1), list(_closing(outcome))]
        blocks += paragraphs(sections)
    else:
        blocks.append(paint(f"{outline.verdict(outcome.report)} Nothing was written.", "red", colour))
    return "\n\n".join(blocks)


def _notes(outcome: ExportResult) -> Iterator[str]:
    yield from outcome.notes
    if outcome.rejected:
        rules = ", ".join(f"{rule} {count:,}" for rule, count in outcome.dropped.items())
        listed = outcome.place.folder / (outcome.place.prefix + REJECTED)
        yield f"Left out {plural(outcome.rejected, 'row')} ({rules}), listed in {listed}"
    if fields := outcome.manifest.get("json_fields"):
        yield f"Stored as JSON text: {', '.join(fields)}"


def _grid(manifest: Manifest) -> outline.Grid:
    splits = manifest["splits"]
    counts = [name for name in ("documents", "tokens", "trained") if all(s[name] is not None for s in splits.values())]
    grid = [["Split", *map(str.title, counts), ""]]
    for name, split in splits.items():
        files = list(split["files"].values())
        if manifest["format"] == "megatron":
            files = [f"{file.removesuffix('.bin')}.{{bin,idx}}" for file in files]
        grid.append([name, *(f"{split[count]:,}" for count in counts), files[0]])
        grid += [[""] * (1 + len(counts)) + [file] for file in files[1:]]
    return grid


def _closing(outcome: ExportResult) -> Iterator[str]:
    manifest, path = outcome.manifest, str(outcome.place)
    details = [manifest["format"]]
    if manifest["dtype"] and (model := manifest["model"]):
        details.append(f"{manifest['dtype']} ids from {model['id']}")
    if train_on := manifest["settings"]["train_on"]:
        details.append(f"--train-on {train_on}")
    yield f"Wrote {path}: {', '.join(details)}."
    yield f"Look at it: {shlex.join(['mlx-dataprep', 'show', f'./{path}' if path.startswith('-') else path])} --line 1"


def sequence_text(sequence: Sequence, engine: Engine, *, colour: bool, list_tokens: bool) -> str:
    ids = sequence.ids.tolist()
    if sequence.trained is not None:
        pieces = zip(ids, sequence.trained.tolist(), token_texts(engine, ids), strict=True)
        tokens = [Token(id, "trained" if is_trained else "masked", text) for id, is_trained, text in pieces]
        preview = Preview(sequence.title, tokens, [])
        return "\n".join(preview_lines(preview, RulePolicy(), colour=colour, list_tokens=list_tokens))
    lines = [f"{paint(sequence.title, 'bold', colour)}: {plural(len(ids), 'token')}", "", printable(engine.decode(ids))]
    if list_tokens:
        listed = enumerate(zip(ids, token_texts(engine, ids), strict=True))
        lines += ["", *(f"{index:>6} {id:>7}  {text!r}" for index, (id, text) in listed)]
    return "\n".join(lines)
