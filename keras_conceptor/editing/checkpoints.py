"""Taking back the checkpoints that callbacks wrote of an update that was not kept."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

from keras_conceptor import _files
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import intercept


@contextlib.contextmanager
def undone_on_failure(
    model: keras.Model, callbacks: list[keras.callbacks.Callback]
) -> Iterator[None]:
    """If the block fails, each path that the model was saved to is as it was before.

    A `BackupAndRestore` keeps its folder, since that is there to resume what was interrupted.
    """
    backups = tuple(os.path.join(x.backup_dir, "") for x in callbacks if hasattr(x, "backup_dir"))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        earlier = _EarlierFiles(Path(folder))

        def noting(save: Callable[..., None]) -> Callable[..., None]:
            def noted(filepath: _files.PathLike, *args: Any, **kwargs: Any) -> None:
                if not os.fspath(filepath).startswith(backups):
                    earlier.keep(os.fspath(filepath))
                save(filepath, *args, **kwargs)

            return noted

        for name in ("save", "save_weights"):
            stack.enter_context(intercept(model, name, noting(getattr(model, name))))
        for callback in callbacks:
            if hasattr(callback, "checkpointer"):  # An `OrbaxCheckpoint`.
                earlier.keep(os.fspath(callback.directory))
        best = [(x, x.best) for x in callbacks if getattr(x, "save_best_only", False)]
        try:
            yield
        except BaseException:
            earlier.restore()
            for callback, value in best:  # Or the next update would have to beat this one.
                callback.best = value
            raise


class _EarlierFiles:
    """Copies of files and folders from before they were first written to."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.copies: dict[str, Path] = {}

    def keep(self, path: str) -> None:
        path = os.path.expanduser(path)
        if path in self.copies:
            return
        copy = self.folder / str(len(self.copies))
        if os.path.isdir(path):
            shutil.copytree(path, copy, symlinks=True)
        elif internals.file_utils.exists(path):
            internals.file_utils.copy(path, str(copy))
        self.copies[path] = copy

    def restore(self) -> None:
        for path, copy in self.copies.items():
            if os.path.isdir(path):
                _restore_folder(copy, Path(path))
            elif copy.exists():
                with _files.replacing(path) as scratch:
                    internals.file_utils.copy(str(copy), os.fspath(scratch))
            elif internals.file_utils.exists(path):
                internals.file_utils.remove(path)


def _restore_folder(copy: Path, folder: Path) -> None:
    """Of what is new in it only Orbax's numbered steps go, since the rest may be the user's."""
    for step in folder.iterdir():
        if step.name.isdigit() and step.is_dir() and not (copy / step.name).exists():
            shutil.rmtree(step)
    for item in copy.iterdir() if copy.exists() else ():
        if item.name.isdigit() and not (folder / item.name).exists():
            shutil.copytree(item, folder / item.name)
