"""Chooses by a seed which rows are held out as valid and test."""

from pathlib import Path

import numpy as np

from mlx_dataprep.checking.earlier_splits import NEW, match_earlier
from mlx_dataprep.checking.hash_index import Rows, distinct
from mlx_dataprep.checking.row_table import RowTable
from mlx_dataprep.checking.sampling import scrambled, shares
from mlx_dataprep.findings import Fault, plural
from mlx_dataprep.formats.native import Features
from mlx_dataprep.records import SPLITS
from mlx_dataprep.settings.merge import flag_name
from mlx_dataprep.settings.options import Options

METHOD = "seeded hash order of groups; a group is all rows linked by prompt, group-by value or source line"
DEFAULT_SIZE = 0.1
_SIZE_TOLERANCE = 0.2  # how far --splits-from may take a split from its size without a warning


def hold_out(
    table: RowTable,
    split_of: Rows,
    kept: Rows,
    options: Options,
    present: set[str],
    features: Features,
    strata: Rows | None = None,
) -> list[Fault]:
    """Move whole groups of training rows to valid and test, by changing `split_of`.

    The choice depends on the rows' content and the seed, not on their order. `present` names the splits that have
    files of their own. With --splits-from, the earlier rows are placed first, and new ones fill up the sizes.
    `strata` has a number for each row, whose shares every split is to keep.
    """
    readable = kept & (table["keys"] > 0)
    pool = np.flatnonzero(readable & (split_of == 0))
    rows = pool
    faults: list[Fault] = []
    if options.splits_from and readable.any():
        rows, faults = _keep_earlier_splits(table, split_of, np.flatnonzero(readable), options, features)
    if not len(pool):
        return faults
    if options.group_by and not table.index.column("group")[pool].any():
        message = f"No row has the field {options.group_by!r} to group by."
        hint = "Name one of the rows' fields; a.b is a nested one."
        hint += " To match rows by user text alone, use --group-by ''." if options.splits_from else ""
        return [Fault("invalid-setting", message, hint)]
    placed = np.bincount(split_of[np.setdiff1d(pool, rows, assume_unique=True)], minlength=len(SPLITS))
    labels = scrambled(_group_labels(table, rows), options.data_seed)
    _, group_of, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    target = np.zeros(len(sizes), np.uint8)
    # Test is filled from the other end, so that changing one size leaves the other split as it is.
    for name, size, step in (("valid", options.valid_size, 1), ("test", options.test_size, -1)):
        if not size:
            continue
        flag, number = flag_name(f"{name}_size"), SPLITS.index(name)
        wanted = round(size) if size >= 1 else max(round(size * len(pool)), 1)
        missing, free = wanted - placed[number], np.flatnonzero(target == 0)[::step]
        if name in present:
            faults.append(Fault("invalid-setting", f"The data has a {name} split already.", f"Remove {flag}."))
        elif not placed[0] and missing > 0 and (len(free) < 2 or missing >= sizes[free].sum()):
            have = f"{plural(int(sizes[free].sum()), 'row')} in {plural(len(free), 'group')}"
            hint = _how_to_split(table, pool, options, flag, len(free) < 2)
            faults.append(Fault("invalid-setting", f"{flag} {size:g} leaves nothing to train on, of {have}.", hint))
        else:
            if strata is None:
                chosen = _groups_that_fit(free, sizes, missing)
            else:
                counts = np.bincount(strata[pool])
                earlier = np.bincount(strata[pool[split_of[pool] == number]], minlength=len(counts))
                owed = np.maximum(shares(counts, wanted, np.maximum(counts - 1, 0)) - earlier, 0)
                chosen = _groups_by_stratum(free, sizes, _strata_of(group_of, strata[rows], counts), owed, missing)
            if not chosen and not placed[number] and len(free):
                chosen = [int(free[np.argmin(sizes[free])])]
            target[chosen] = number
            count = int(placed[number] + sizes[chosen].sum())
            if placed.any() and abs(count - wanted) > _SIZE_TOLERANCE * wanted:
                message = (
                    f"{flag} asks for {plural(wanted, 'row')}, but {name} has {count:,}: earlier rows keep their split."
                )
                faults.append(
                    Fault("ignored-setting", message, f"Remove {flag}, or remove --splits-from to split afresh.")
                )
    split_of[rows] = target[group_of]
    return faults


def _keep_earlier_splits(
    table: RowTable, split_of: Rows, rows: Rows, options: Options, features: Features
) -> tuple[Rows, list[Fault]]:
    """Put earlier rows, and new ones of their groups, in their earlier splits. Returns the rows left to place."""
    matches = match_earlier(table, rows, Path(options.splits_from or ""), features, options.group_by)
    groups = _group_labels(table, rows)
    # Equal rows must stay together, since leaks between splits have been looked for already.
    own = _least_by(table.index.column("high")[rows], matches.same)
    splits = np.full(len(rows), NEW)
    # Later entries win. A new row in a valid or test file stays there.
    in_own_file = np.where((split_of[rows] > 0) & (matches.similar > 0), split_of[rows], NEW)
    for found in (_least_by(groups, matches.similar), _least_by(groups, own), in_own_file, own):
        splits = np.where(found < NEW, found, splits)
    split_of[rows[splits < NEW]] = splits[splits < NEW]
    faults = []
    if not (np.minimum(own, matches.similar) < NEW).any():
        message = f"No row matches one of {options.splits_from}."
        faults.append(Fault("ignored-setting", message, "Give --splits-from an earlier copy of this data."))
    if options.group_by and (apart := int(((own < NEW) & (own > _least_by(groups, own))).sum())):
        message = f"{plural(apart, 'held-out row')} of {options.splits_from} now share a group with another split."
        faults.append(Fault("ignored-setting", message, "To keep every group together, remove --splits-from."))
    return rows[splits == NEW], faults


def _least_by(labels: Rows, values: Rows) -> Rows:
    """For each row, the least value among the rows with its label."""
    _, index = np.unique(labels, return_inverse=True)
    least = np.full(len(labels), NEW)
    np.minimum.at(least, index, values)
    return least[index]


def _how_to_split(table: RowTable, rows: Rows, options: Options, flag: str, is_one_group: bool) -> str:
    if not is_one_group:
        return f"Lower {flag}, or add rows with other prompts" + (" and values." if options.group_by else ".")
    if options.group_by and len(distinct(_group_labels(table, rows, by_value=False))) > 1:
        return "The --group-by values link all the rows. Name a field with more values, or remove --group-by."
    if options.turns == "each" and len(distinct(table.source_keys(rows))) > 1:
        return (
            "With --turns each, conversations that open alike share a row, and so a group. "
            "Use --turns keep --train-on assistant, which trains every answer and keeps conversations whole."
        )
    if len(rows) > 1 and len(distinct(table.source_keys(rows))) == 1:
        return f"The parts of one document or conversation stay together. Save it as several, or remove {flag}."
    return f"Remove {flag}, or add rows with other prompts."


def _groups_that_fit(groups: Rows, sizes: Rows, wanted: int) -> list[int]:
    """The first groups that together have at most `wanted` rows."""
    chosen = []
    for group, size in zip(groups.tolist(), sizes[groups].tolist(), strict=True):
        if wanted <= 0:
            break
        if size <= wanted:
            chosen.append(group)
            wanted -= size
    return chosen


def _strata_of(group_of: Rows, strata: Rows, counts: Rows) -> Rows:
    """Each group's stratum: the rarest among its rows."""
    by_rarity = np.argsort(counts, kind="stable")
    ranks = np.full(group_of.max(initial=-1) + 1, len(counts))
    np.minimum.at(ranks, group_of, np.argsort(by_rarity)[strata])
    return by_rarity[ranks]


def _groups_by_stratum(groups: Rows, sizes: Rows, strata: Rows, owed: Rows, wanted: int) -> list[int]:
    """As `_groups_that_fit`, with `owed` rows of each stratum as far as the groups allow. Train keeps one of each."""
    chosen: list[int] = []
    spare = np.ones(len(sizes), bool)
    for stratum in np.argsort(owed, kind="stable").tolist():
        own = groups[strata[groups] == stratum]
        spare[own[-1:]] = False
        own, room = own[:-1], wanted - int(sizes[chosen].sum())
        fitting = _groups_that_fit(own, sizes, min(owed[stratum], room))
        if owed[stratum] and len(own) and not fitting:
            fitting = _groups_that_fit(own[[sizes[own].argmin()]], sizes, room)
        chosen += fitting
    spare[chosen] = False
    return chosen + _groups_that_fit(groups[spare[groups]], sizes, wanted - int(sizes[chosen].sum()))


def _group_labels(table: RowTable, rows: Rows, *, by_value: bool = True) -> Rows:
    """Label each row with its group: the least prompt hash among all the rows that it is linked to."""
    values = table.index.column("group")[rows] * by_value
    prompts, node_of = np.unique(table.index.column("prompt")[rows], return_inverse=True)
    sources = table.source_keys(rows)
    links = []
    for keys, nodes in ((sources, node_of), (values[values != 0], node_of[values != 0])):
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        links.append(np.stack([nodes, nodes[first][inverse]]))
    one, other = np.concatenate(links, axis=1)
    root = np.arange(len(prompts))
    while (apart := root[one] != root[other]).any():
        ends = root[one[apart]], root[other[apart]]
        np.minimum.at(root, np.maximum(*ends), np.minimum(*ends))
        while (root != root[root]).any():
            root = root[root]
    return prompts[root[node_of]]
