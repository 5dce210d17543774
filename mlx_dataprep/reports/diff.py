"""The result of `diff`, for a terminal."""

from collections.abc import Iterator

from mlx_dataprep.commands.diff import KINDS, Diff, RowChange, RowPlace, Side
from mlx_dataprep.findings import place, plural
from mlx_dataprep.frozen.changes import SettingChange
from mlx_dataprep.frozen.inherit import setting_text
from mlx_dataprep.reports.text import paint, paragraphs
from mlx_dataprep.settings.merge import flag_name

_SHOWN = 10


def diff_text(diff: Diff, colour: bool) -> str:
    sections = [[f"Old  {_side(diff.old)}", f"New  {_side(diff.new)}"], diff.notes]
    sections.append(["Settings", *(f"  {_setting(change)}" for change in diff.settings)] if diff.settings else [])
    sections += [list(_row_lines(diff, kind)) for kind in KINDS if diff.counts[kind]]
    blocks = paragraphs(sections)
    return "\n\n".join([*blocks, paint(_verdict(diff), "green" if diff.equal else "red", colour)])


def _side(side: Side) -> str:
    return f"{side.name}: {plural(side.rows, 'row')}" + (f", id {side.id}" if side.id else "")


def _setting(change: SettingChange) -> str:
    if change.name == "tokenizer":
        return f"tokenizer: other content in {', '.join(change.old)}"
    if change.name == "template":
        return f"template: sha256 {(change.old or 'none')[:12]} -> {(change.new or 'none')[:12]}"
    if change.name == "model":
        return f"model: {change.old or 'none'} -> {change.new or 'none'}"
    return f"{flag_name(change.name)}: {setting_text(change.old)} -> {setting_text(change.new)}"


def _row_lines(diff: Diff, kind: str) -> Iterator[str]:
    count, shown = diff.counts[kind], diff.rows[kind][:_SHOWN]
    yield f"{kind.capitalize()}: {plural(count, 'row')}"
    yield from (f"  {_change(change)}" for change in shown)
    if count > len(shown):
        yield f"  ... and {count - len(shown):,} more"
    if kind == "moved" and diff.old.id:
        yield f"  hint: To keep earlier rows in their splits, freeze with --splits-from {diff.old.name}."


def _change(change: RowChange) -> str:
    old, new = change.old, change.new
    if old and new:
        split = new.split if old.split == new.split else f"{old.split} -> {new.split}"
        return f"{split}  {_where(new)}, was {_where(old)}"
    only = old or new
    assert only
    return f"{only.split}  {_where(only)}"


def _where(row: RowPlace) -> str:
    stored = place(row.file, row.line)
    return f"{place(row.source, row.source_line)} ({stored})" if row.source else stored


def _verdict(diff: Diff) -> str:
    if diff.equal:
        return f"EQUAL: the same {plural(diff.new.rows, 'row')} and settings."
    counts = ", ".join(f"{count:,} {kind}" for kind, count in diff.counts.items())
    return f"DIFFERENT: {counts}" + (f"; {plural(len(diff.settings), 'setting')} changed." if diff.settings else ".")
