"""Which images in a folder belong to which class, and which are held out."""

import os
import re
import warnings
from pathlib import Path

from keras_conceptor.scenarios import formats, labels

ByClass = dict[str, list[Path]]

_IMAGES = {
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".avif", ".webp", ".gif"),
    *(".bmp", ".tif", ".tiff", ".tga", ".pbm", ".pgm", ".ppm", ".pnm"),
}
_NOT_IMAGES = {".txt", ".md", ".csv", ".json", ".xml", ".yaml", ".ini", ".db", ".xmp", ".aae"}
_SYSTEM = {
    *("@eadir", "@tmp", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"),
    *("$recycle.bin", "recycler", "system volume information", "lost+found"),
}


def find(folder: Path) -> tuple[list[str], ByClass, ByClass]:
    """The class names in order, and the training and the held-out images of each.

    The layout is `train/CLASS` and `test/CLASS`; or `CLASS`, with each fifth image held out.
    """
    inside = _by_class(folder)
    # A folder with no classes in it is itself a class, even if it is called "train".
    nested = [name for name in inside if _by_class(folder / name)]
    training, held_out = (_named(nested, words) for words in (formats.TRAINING, formats.HELD_OUT))
    if len(inside) == 1 and not training:
        ((name, paths),) = inside.items()
        if all(path.parent != folder / name for path in paths):
            return find(folder / name)  # As an archive unpacks.

    if training:
        train = _by_class(folder / training[0])
    else:
        train = {name: paths for name, paths in inside.items() if name not in held_out}
        for name in _named(list(train), formats.HELD_OUT):
            warnings.warn(
                f"'{folder / name}' is read as a class. To hold its images out, put them in a "
                "folder for each class inside it.",
                stacklevel=3,
            )
    if held_out and train:
        test = _by_class(folder / held_out[0])
    else:
        train = train or (_by_class(folder / held_out[0]) if held_out else {})
        test = {name: paths[4::5] for name, paths in train.items()}
        train = {k: [p for i, p in enumerate(paths) if i % 5 != 4] for k, paths in train.items()}
    if unknown := sorted(set(test) - set(train)):
        raise ValueError(
            f"'{folder / held_out[0]}' has the classes {unknown}, with no training image."
        )
    if train:
        _warn_of_the_rest(folder, train, test)
    return labels.in_order(train), train, test


def _named(names: list[str], words: tuple[str, ...]) -> list[str]:
    """The names such as `test`, `Test Set` or `seg_test`, those with the first of `words` first."""
    exact = [name for word in words for name in names if name.lower() == word]
    return exact + [
        name
        for word in words
        for name in names
        if name not in exact
        and re.search(
            rf"(^|[\W_]){word}(set|data|images)?($|[\W_\d])", name.lower().replace("-out", "out")
        )
    ]


def _warn_of_the_rest(folder: Path, *parts: ByClass) -> None:
    used = {path for part in parts for paths in part.values() for path in paths}
    rest = [
        path
        for path in _files(folder)
        if path not in used and path.suffix.lower() not in _NOT_IMAGES and path.parent != folder
    ]
    if rest:
        warnings.warn(
            f"{len(rest):,} files are left out, such as '{rest[0]}'. To use them, put them in the "
            "class folders of the training or the test set, in a format such as PNG or JPEG.",
            stacklevel=4,
        )


def _by_class(folder: Path) -> ByClass:
    images = {
        each.name: [path for path in _files(each) if path.suffix.lower() in _IMAGES]
        for each in sorted(folder.iterdir())
        if _is_visible(each.name) and each.is_dir()
    }
    return {name: paths for name, paths in images.items() if paths}


def _files(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    if (real := folder.resolve()) in above:
        return []  # A link that leads back up.
    paths = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_visible(entry.name) and entry.is_dir():
            paths += _files(folder / entry.name, (*above, real))
        elif _is_visible(entry.name) and entry.is_file():
            paths.append(folder / entry.name)
    return paths


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__")) and name.lower() not in _SYSTEM
