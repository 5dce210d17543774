"""Where an export goes: a folder of its own, or files under a prefix in a folder that others share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mlx_dataprep.errors import OutputError
from mlx_dataprep.exports.vocabulary import TOKENIZER_FILE
from mlx_dataprep.frozen.manifest import MANIFEST, REJECTED, SUMS, BadManifest, is_sealed, parse, read_small
from mlx_dataprep.storage.atomic import atomic_folder, contents, draft_folder, occupied, refuse_inputs, sync
from mlx_dataprep.storage.paths import expand_home


@dataclass(frozen=True)
class Destination:
    folder: Path
    prefix: str = ""  # with its closing underscore

    @classmethod
    def under(cls, output_prefix: str) -> "Destination":
        folder, name = os.path.split(output_prefix)
        if "\\" in name or "\n" in name:
            raise OutputError(f"A manifest cannot list files named after {name!r}. Choose another prefix.")
        return cls(expand_home(folder), f"{name}_")

    def __str__(self) -> str:
        return os.path.join(self.folder, self.prefix[:-1]).removeprefix("./") if self.prefix else str(self.folder)

    def stem(self, split: str) -> str:
        """How the names of a split's Megatron files begin."""
        if not self.prefix:
            return split
        return self.prefix[:-1] if split == "train" else self.prefix + split

    @contextmanager
    def draft(self, inputs: list[str], notes: list[str]) -> Iterator[Path]:
        """Yield a folder to fill and seal. An error in the block leaves the place as it was."""
        if self.prefix:
            if is_sealed(self.folder):
                raise OutputError(f"{self.folder} has a manifest, and must gain no files. Choose another folder.")
            with draft_folder(self.folder / self.prefix) as draft:
                yield draft
                self._publish(draft, inputs, notes)
            return
        refuse_inputs(self.folder, inputs)
        if contents(self.folder) and not is_sealed(self.folder):
            raise occupied(self.folder)
        with atomic_folder(self.folder) as draft:
            yield draft

    def _publish(self, draft: Path, inputs: list[str], notes: list[str]) -> None:
        """Move the draft's files into the shared folder, which cannot be done in one atomic step.

        Manifests and indices are removed first and added last, so none ever stands beside files that it does not match.
        """
        names = sorted(contents(draft), key=_publishing_order)
        earlier = self.listed_files() - set(names)
        records = earlier & {self.prefix + REJECTED, self.prefix + TOKENIZER_FILE}
        for name in (*names, *records):
            refuse_inputs(self.folder / name, inputs)
            if (self.folder / name).is_dir():
                raise OutputError(f"{self.folder / name} is a folder. Remove it, or choose another prefix.")
        for name in names:
            sync(draft / name)
        # Deleting a large file takes a while, so the old ones are moved, and go with the draft.
        for number, name in enumerate((*reversed(names), *records)):
            with suppress(FileNotFoundError):
                (self.folder / name).replace(draft / f"{number}.old")
        for name in names:
            (draft / name).replace(self.folder / name)
        if left := sorted(name for name in earlier - records if (self.folder / name).exists()):
            notes.append(f"Left from an earlier export, and in no manifest now: {', '.join(left)}.")

    def listed_files(self) -> set[str]:
        with suppress(BadManifest):
            return set(parse(read_small(self.folder / f"{self.prefix}{MANIFEST}"))["files"])
        return set()


def _publishing_order(name: str) -> tuple[bool, bool, bool, str]:
    return name.endswith(MANIFEST), name.endswith(SUMS), name.endswith(".idx"), name


def _prefixes(folder: Path) -> list[str]:
    """The prefixes of the exports in a folder. A manifest or a checksum file is enough, so a missing one is noticed."""
    names = contents(folder) if os.access(folder, os.R_OK) else set()
    found = {name.removesuffix(end) for name in names for end in (MANIFEST, SUMS) if name.endswith(f"_{end}")}
    return sorted(prefix for prefix in found if is_sealed(folder, prefix))


def find_places(path: Path) -> list[Destination]:
    """The exports that a path names. It may be a folder with a manifest, a prefix, a folder of prefixes, or a file."""
    if path.is_dir() and (is_sealed(path) or (path / MANIFEST).exists()):
        return [Destination(path)]
    if path.is_dir() and (inside := _prefixes(path)):
        return [Destination(path, prefix) for prefix in inside]
    beside = _prefixes(path.parent)
    if f"{path.name}_" in beside:
        return [Destination(path.parent, f"{path.name}_")]
    if not ((path.suffix in (".bin", ".idx", ".parquet") and path.is_file()) or Path(f"{path}.idx").is_file()):
        return []
    places = [Destination(path.parent, prefix) for prefix in ("", *beside)]
    return [place for place in places if {path.name, f"{path.name}.idx"} & place.listed_files()][-1:]
