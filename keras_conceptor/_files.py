"""Writing files so that a crash leaves the old one or the new one, and no other file is lost."""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_conceptor.backend import internals

PathLike = str | os.PathLike[str]

# What marks a folder as an earlier export, or an earlier unzipped save.
_MARKS = ({"saved_model.pb"}, {"config.json", "metadata.json", "model.weights.h5"})
_USUAL_FOLDERS = {"assets", "assets.extra", "variables"}
_SHARDS = "variables/variables.data-?????-of-?????"
_SCRATCH = ".writing-"
# Where no lock can tell, a write that has changed nothing for this long is taken to be dead.
_ABANDONED_SECONDS = 24 * 3600


def output_path(path: PathLike, folder: bool | None = None) -> Path:
    """`path` with `~` expanded, if it can be written to: as a folder, a file, or either."""
    target = Path(path).expanduser()
    if folder is False and (target.is_dir() or os.fspath(path).endswith(("/", os.sep))):
        raise IsADirectoryError(f"'{path}' is a folder. Give the name of a file to write.")
    if folder and target.exists() and not target.is_dir():
        raise NotADirectoryError(f"'{path}' is a file. Give the name of a folder to write.")
    nearest = next(each for each in (target, *target.absolute().parents) if each.exists())
    if nearest != target and not nearest.is_dir():
        raise NotADirectoryError(f"Cannot write '{path}', since '{nearest}' is a file.")
    # The mode as well, since the system lets an administrator write anywhere.
    marked = nearest == target and not target.stat().st_mode & 0o222
    if marked or not os.access(nearest, os.W_OK):
        raise PermissionError(f"'{nearest}' is read-only. Make it writable, or use another path.")
    return target


@contextlib.contextmanager
def replacing(
    path: PathLike, *, folder: bool | None = None, overwrite: bool = True
) -> Iterator[PathLike]:
    """Yields a scratch path of the same name, and moves it to `path` if the block succeeds.

    The block may write a file or a folder. Other files that it writes beside the scratch path
    (the shards of a weights file) are moved as well, before it. A folder keeps every file that
    the block did not write anew.

    Args:
        path: Where to write.
        folder: Whether the block writes a folder. If given, a path of the other kind is refused
            before the block runs rather than after.
        overwrite: If false, the user is asked before anything is replaced, as in Keras.
    """
    if "://" in str(path):  # A remote store: only the caller's library can write there.
        if overwrite or not internals.file_utils.exists(str(path)) or _user_agrees(path):
            yield path
        else:
            with tempfile.TemporaryDirectory() as unwanted:
                yield Path(unwanted, Path(path).name)
        return
    target = output_path(path, folder).resolve()
    wanted = overwrite or not target.exists() or _user_agrees(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(target.parent)
    with _scratch_folder(target.parent) as scratch:
        name = Path(path).name if os.path.islink(path) else target.name  # It tells the format.
        yield scratch / name
        if not wanted:
            return
        written = sorted(scratch.iterdir(), key=lambda item: item.name == name)
        places = {x: target if x.name == name else target.parent / x.name for x in written}
        for item, place in places.items():
            if output_path(path if place == target else place, item.is_dir()).is_dir():
                _require_no_loss(item, place)
        for file in _files_in(scratch):
            with open(scratch / file, "rb+") as handle:
                os.fsync(handle.fileno())
        for item, place in places.items():
            _move(item, place)


def copy(source: Path, path: PathLike) -> None:
    """Writes a copy of a file or a folder, as `replacing` does."""
    with replacing(path, folder=source.is_dir()) as scratch:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, Path(scratch))


def write_json(path: PathLike, content: Any) -> None:
    with replacing(path, folder=False) as scratch:
        Path(scratch).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


@contextlib.contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    """A new folder, which is locked until the block or the process ends."""
    while True:
        scratch = Path(tempfile.mkdtemp(f"@{_host()}", _SCRATCH, parent))
        try:
            with _locked(scratch, wait=True):
                if scratch.exists():  # Another write may have removed it before it was locked.
                    yield scratch
                    return
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Removes the scratch folders of writes that were killed."""
    for folder in parent.glob(f"{_SCRATCH}*"):
        with contextlib.suppress(OSError), _locked(folder, wait=False) as is_locked:
            # Not every shared file system shows one machine the locks of another.
            if not (is_locked and folder.name.partition("@")[2] in ("", _host())):
                changed = max(item.stat().st_mtime for item in (folder, *folder.rglob("*")))
                if time.time() - changed < _ABANDONED_SECONDS:
                    continue
            shutil.rmtree(folder)


@contextlib.contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[bool]:
    """Yields whether the system could lock it. Raises `BlockingIOError` if a write holds it."""
    with contextlib.ExitStack() as stack:
        is_locked = False
        if sys.platform != "win32":
            import fcntl

            try:
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_locked = True
            except BlockingIOError:
                raise
            except OSError:  # The folder has gone, or its file system has no locks.
                pass
        yield is_locked


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _user_agrees(path: PathLike) -> bool:
    answer = ""
    while answer not in ("y", "n"):
        answer = input(f"'{path}' already exists. Overwrite? [y/n] ").strip().lower()
    return answer == "y"


def _files_in(folder: Path) -> list[Path]:
    return [item.relative_to(folder) for item in sorted(folder.rglob("*")) if item.is_file()]


def _require_no_loss(new: Path, old: Path) -> None:
    """Raises unless `old` is an earlier write of the same kind, or has nothing in the way."""
    held, coming = set(os.listdir(old)), set(os.listdir(new))
    files = _files_in(new)
    others = [str(up) for file in files for up in file.parents[:-1] if (old / up).is_symlink()]
    if not any(marks <= held & coming for marks in _MARKS):
        others += sorted(name for name in held - _USUAL_FOLDERS if not name.startswith("."))
        others += [str(file) for file in files if (old / file).exists()]
    if others:
        raise ValueError(
            f"'{old}' holds other files, such as '{others[0]}', that are no part of an earlier "
            "save of this kind. Use a folder of its own."
        )
    for file in files:
        output_path(old / file, folder=False)


def _move(source: Path, target: Path) -> None:
    if not target.is_dir():
        if target.exists():
            _copy_access(target, source)
        os.replace(source, target)
        return
    # A complete stand-in takes the folder's place while the folder itself is brought up to date.
    # The folder then returns, so its owner, its other files and any process in it are untouched.
    stand_in = Path(tempfile.mkdtemp(dir=source.parent)) / target.name
    shutil.copytree(target, stand_in, symlinks=True, copy_function=_link)
    _update(stand_in, source)
    _swap(stand_in, target)
    _update(stand_in, source)
    _swap(stand_in, target)


def _copy_access(old: Path, new: Path) -> None:
    """Gives a file the group, the owner and the mode of the one that it replaces."""
    status = old.stat()
    for ids in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):  # Only an administrator can give a file away.
            os.chown(new, *ids)
    shutil.copymode(old, new)


def _update(folder: Path, source: Path) -> None:
    for shard in folder.glob(_SHARDS):
        if (source / "variables").is_dir() and not (source / shard.relative_to(folder)).exists():
            shard.unlink()
    for item in sorted(source.rglob("*")):
        place = folder / item.relative_to(source)
        if item.is_file():
            if place.exists():
                _copy_access(place, item)
            place.unlink(missing_ok=True)  # Writing into it would change its other links.
            _link(item, place)
        elif not os.path.lexists(place):
            place.mkdir()


def _link(source: PathLike, target: PathLike) -> None:
    try:
        os.link(source, target)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, target)


def _swap(source: Path, target: Path) -> None:
    if _exchange(source, target):
        return
    # A rename cannot replace a folder. A crash between the first two leaves the old one beside it.
    aside = Path(tempfile.mkdtemp(prefix=f"{target.name}.old-", dir=target.parent)) / target.name
    try:
        os.replace(target, aside)
        os.replace(source, target)
    finally:
        if aside.exists():
            os.replace(aside, source if target.exists() else target)
        aside.parent.rmdir()


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two paths in one step where the system can (Linux's `renameat2`)."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    working_dir, exchange = -100, 2
    return bool(swap and not swap(working_dir, bytes(first), working_dir, bytes(second), exchange))
