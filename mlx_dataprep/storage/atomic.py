"""Writes files and folders atomically: a result appears whole or not at all.

Output goes to a hidden draft beside the target and is renamed into place. A lock keeps two runs from writing one
target. The system releases it when its holder dies, so a draft found while holding the lock is stale and is removed.
"""

import errno
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlx_dataprep.errors import OutputError
from mlx_dataprep.storage.paths import descriptor_of, real_path

_HINTS = {
    errno.ENOSPC: "Free some space or choose another disk.",
    errno.EDQUOT: "Free some space or choose another disk.",
    errno.EPIPE: "Its reader stopped early.",
    errno.EFBIG: "Choose a disk that allows larger files.",
}


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turn an OSError into an OutputError that names the target."""
    try:
        yield
    except OSError as error:
        advice = _HINTS.get(error.errno or 0, "Choose a place that you can write to.")
        raise OutputError(f"Cannot write {target}: {error.strerror or error}. {advice}") from None


def refuse_inputs(target: Path, inputs: Iterable[Path | str]) -> None:
    """Raise if `target` is an input, or a folder that holds one."""
    real = real_path(target)
    for path in map(Path, inputs):
        source = next((each for each in path.parents if each.is_file()), path)  # the archive that a file is in
        if source.exists() and target.exists() and (source.samefile(target) or real in source.resolve().parents):
            raise OutputError(f"{target} would replace the input {source}. Choose another output.")


@contextmanager
def locked(target: Path) -> Iterator[None]:
    """Hold the lock for writing `target`, or raise if another run has it."""
    path = target.with_name(f".{target.name}.lock")
    while True:
        with writing(target):
            path.parent.mkdir(parents=True, exist_ok=True)
            handle = os.open(path, os.O_CREAT | os.O_RDWR, 0o644)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(handle)
            raise OutputError(f"Another run is writing {target}. Wait for it, or choose another output.") from None
        # The previous holder may have removed the file between our open and our lock.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(handle), path.stat()):
                break
        os.close(handle)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        os.close(handle)


def remove(path: Path) -> None:
    """Delete a file or a folder of ours, read-only or not."""
    if path.is_dir() and not path.is_symlink():
        for folder, _, _ in os.walk(path):
            os.chmod(folder, stat.S_IRWXU)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _draft(target: Path) -> Iterator[Path]:
    target = Path(os.path.abspath(target))
    if not target.name:
        raise OutputError(f"Cannot write {target}. Choose another output.")
    draft = target.with_name(f".{target.name}.partial")
    with locked(target), writing(target):
        remove(draft)
        try:
            yield draft
        finally:
            remove(draft)


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """Yield a path to write. It replaces `target` if the block ends without an error.

    A stream such as /dev/stdout is never replaced: the output is added to it, also when it is redirected to a file.
    """
    if (descriptor := descriptor_of(target)) is not None:
        with writing(target), _appending(target, descriptor) as draft:
            yield draft
        return
    real = real_path(target)
    if target.is_dir():
        raise OutputError(f"{target} is a folder. Name a file.")
    if target.exists() and not target.is_file():
        with writing(target):
            yield target  # a pipe or a device cannot be replaced
        return
    target = real if target.is_symlink() else target
    with _draft(target) as draft:
        yield draft
        sync(draft)
        draft.replace(target)


@contextmanager
def _appending(target: Path, descriptor: int) -> Iterator[Path]:
    """Opening a redirected descriptor's path would truncate its file, so the output goes through a temporary one."""
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISCHR(mode):
        yield target
        return
    with tempfile.NamedTemporaryFile(prefix="mlx-dataprep-") as draft:
        yield Path(draft.name)
        if stat.S_ISREG(mode):
            os.lseek(descriptor, 0, os.SEEK_END)
        with open(draft.name, "rb") as source, open(descriptor, "wb", closefd=False) as stream:
            shutil.copyfileobj(source, stream)


@contextmanager
def draft_folder(near: Path) -> Iterator[Path]:
    """Yield an empty folder beside `near`, for `publish`. What is not published is removed."""
    if near.exists() and not near.is_dir():
        raise OutputError(f"{near} is a file. Name a folder.")
    with _draft(real_path(near)) as draft:
        draft.mkdir()
        yield draft


def contents(folder: Path) -> set[str]:
    return {name for name in os.listdir(folder) if not is_litter(name)} if folder.is_dir() else set()


def publish(draft: Path, target: Path, *, read_only: bool = False) -> None:
    """Rename a draft folder to `target`, which must be absent or empty."""
    target = real_path(target)
    for path in draft.iterdir():
        sync(path)
        if read_only:
            path.chmod(0o444)
    for litter in filter(is_litter, os.listdir(target) if target.exists() else ()):
        (target / litter).unlink()
    draft.replace(target)
    # macOS refuses to rename a read-only folder, so this comes last.
    if read_only:
        target.chmod(0o555)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a folder to fill. It becomes `target`, which must be absent, empty, or hold the very same files."""
    with draft_folder(target) as draft:
        yield draft
        if not contents(target):
            publish(draft, target)
        elif not _same_files(draft, target):
            raise occupied(target)


def occupied(target: Path) -> OutputError:
    return OutputError(f"{target} already holds something different. Choose another folder, or remove it.")


def is_litter(name: str) -> bool:
    """Whether this is one of the metadata files that macOS adds to any folder."""
    return name == ".DS_Store" or name.startswith("._")


def _same_files(draft: Path, target: Path) -> bool:
    import filecmp

    names = contents(draft)
    return names == contents(target) and all(filecmp.cmp(draft / name, target / name, shallow=False) for name in names)
