"""Writing files so that a crash leaves the old one or the new one, never half of either."""

import contextlib
import ctypes
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[PathLike]:
    """Yields a scratch path of the same name, and moves it to `path` if the block succeeds.

    The block may write a file or a folder. Other files that it writes beside the scratch path
    (the shards of a weights file) are moved as well, before it.
    """
    if "://" in str(path):
        yield path  # A remote store: only the caller's library can write there.
        return
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".writing-", dir=target.parent))
    try:
        yield scratch / target.name
        for file in scratch.rglob("*"):
            if file.is_file():
                with open(file, "rb+") as handle:
                    os.fsync(handle.fileno())
        for written in sorted(scratch.iterdir(), key=lambda item: item.name == target.name):
            _move(written, target.parent / written.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def require_own_folder(path: PathLike, expected: set[str]) -> None:
    """Raises if replacing `path` would delete files that an earlier save did not put there."""
    names = {item.name for item in Path(path).iterdir()} if Path(path).is_dir() else set()
    if others := sorted(name for name in names - expected - {"assets"} if name[0] != "."):
        raise ValueError(
            f"'{path}' holds other files, such as '{others[0]}', and writing there would delete "
            "them. Use a folder of its own."
        )


def write_json(path: PathLike, content: Any) -> None:
    with replacing(path) as scratch:
        Path(scratch).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def _move(source: Path, target: Path) -> None:
    if source.is_file() and target.is_file():
        shutil.copymode(target, source)
    if not (source.is_dir() and target.is_dir()):
        os.replace(source, target)
    elif not _exchange(source, target):
        # A rename cannot replace a folder. A crash between these two leaves the old one beside it.
        aside = Path(tempfile.mkdtemp(prefix=f"{target.name}.old-", dir=target.parent))
        os.replace(target, aside / target.name)
        os.replace(source, target)
        shutil.rmtree(aside)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two paths in one step where the system can (Linux's `renameat2`)."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    working_dir, exchange = -100, 2
    return bool(swap and not swap(working_dir, bytes(first), working_dir, bytes(second), exchange))
