"""Users' jobs under losses of their own. The nets and losses are those of two examples."""

import functools
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from benchmarks import corpora
from benchmarks.job import Job, Predict, Scores, rows
from benchmarks.jobs.parts import by_class, folder, half
from benchmarks.runner import FLAGS
from examples import new_detector_class as detector
from examples import stable_index


def retrieval() -> Job:
    """An embedding of 50 intents gains 27. A query is right if its nearest training row is.

    The index has the first model's vectors of the old rows, unless it is "rebuilt".
    """
    data = corpora.intents(FLAGS.data, False)
    x, y = rows(
        (data.x_train, data.y_train), np.random.default_rng(0).permutation(len(data.y_train))
    )
    xt, yt = data.x_test[half()], data.y_test[half()]

    def score(predict: Predict, first: Predict) -> Scores:
        vectors, queries, scores = predict(x), predict(xt), Scores()
        for kind, index in (
            ("", np.where(y[:, None] < 50, first(x), vectors)),
            (", rebuilt", vectors),
        ):
            hits = 100 * (y[(queries @ index.T).argmax(axis=1)] == yt)
            scores |= {f"old{kind}": hits[yt < 50].mean(), f"new{kind}": hits[yt >= 50].mean()}
        return scores

    build = functools.partial(stable_index.encoder, 2600, corpora.WORDS)
    parts = by_class(x, y, [50, 77])
    return Job(
        build,
        parts,
        [64, 64],
        lambda *_: {},
        stable_index.contrastive,
        10,
        batch=256,
        beside_first=score,
    )


def detection(unmarked: bool = False) -> Job:
    """Ten kinds of photograph in scenes, then one more: alone, or beside old ones left unmarked.

    The backbone is frozen, so its features are computed once and kept in `--output`.
    """
    path = Path(FLAGS.output) / "detection_features.npz"
    if not path.exists():
        data, rng, old = (
            np.load(folder("photos") / "cifar11.npz"),
            np.random.default_rng(0),
            [*range(10)],
        )
        train, test = ((data[f"x_{part}"], data[f"y_{part}"]) for part in ("train", "test"))
        backbone, arrays = detector.backbone(), []
        for photos, count, classes in (
            (train, 1500, old),
            (train, 250, [10]),
            (train, 500, old + [10] * 10),
            (test, 1200, [*old, 10]),
        ):
            images, labels = detector.scenes(*photos, count, classes, rng)
            missing = detector.FIRST_CLASS + 11 - labels.shape[-1]
            arrays += [
                backbone.predict(images, verbose=0),
                np.pad(labels, [(0, 0)] * 3 + [(0, missing)]),
            ]
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, *arrays)
    arrays = list(np.load(path).values())
    first, alone, mixed, held = zip(arrays[::2], arrays[1::2], strict=True)
    xt, yt = rows(held, half())

    def score(predict: Predict, _: int) -> Scores:
        precisions = detector.average_precisions(predict(xt), yt)
        return {"old": precisions[:10].mean(), "new": precisions[10:].sum()}

    def build(width: int) -> keras.Model:
        return keras.Sequential([keras.Input(xt.shape[1:]), *detector.head(width)])

    widths, parts = [yt.shape[-1] - 1, yt.shape[-1]], [first, mixed if unmarked else alone]
    return Job(
        build, parts, widths, score, detector.grid_loss, 16, 1e-3, 32, lambda y: y * y[..., -1:]
    )


JOBS: dict[str, Callable[[], Job]] = {
    "retrieval": retrieval,
    "detection": detection,
    "detection_unmarked": functools.partial(detection, unmarked=True),
}
