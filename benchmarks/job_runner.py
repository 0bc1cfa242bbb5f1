"""Takes a job through its parts: protected at the default, with a term left out, and by rivals."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import numpy as np

import keras_conceptor as kc
from keras_conceptor.replay import tally
from keras_conceptor.state.site import Site

Data = tuple[np.ndarray, np.ndarray]
Predict = Callable[[np.ndarray], np.ndarray]
Scores = dict[str, float]
#: The share of old rows that the rival with a buffer keeps.
BUFFER = 0.02


@dataclass(eq=False)
class Job:
    """Scores are in points, and higher is better.

    Attributes:
        build: The net, from the width of its output.
        parts: Inputs and complete labels, in the order of their arrival.
        widths: The output's width at each part.
        score: Named scores, from the predicting function and the index of the part just learned.
        marks: The labels that the updates get, from the complete ones that retraining has.
        feed: `fit`'s arguments, from inputs and labels.
        every: Whether to score after each update and take the mean, or only at the end.
        beside_first: More scores, from the predicting function and that of the first model.
    """

    build: Callable[[int], keras.Model]
    parts: list[Data]
    widths: list[int]
    score: Callable[[Predict, int], Scores]
    loss: Any = "sparse_categorical_crossentropy"
    epochs: int = 8
    rate: float = 3e-3
    batch: int = 64
    marks: Callable[[np.ndarray], np.ndarray] = lambda y: y
    feed: Callable[[np.ndarray, np.ndarray], dict[str, Any]] | None = None
    every: bool = False
    beside_first: Callable[[Predict, Predict], Scores] | None = None

    def ready(self, model: keras.Model) -> keras.Model:
        model.compile(keras.optimizers.Adam(self.rate), self.loss)
        return model

    def fit(self, model: keras.Model, data: Data, step: int) -> keras.Model:
        x, y = data[0], self.narrow(data[1], step)
        given = self.feed(x, y) if self.feed else {"x": x, "y": y, "batch_size": self.batch}
        model.fit(**given, epochs=self.epochs, verbose=0)
        return model

    def narrow(self, y: np.ndarray, step: int) -> np.ndarray:
        """Without the classes that come later: no column for them, or background in their place."""
        if callable(self.loss) and y.ndim > 1:
            return y[..., : self.widths[step]]
        if y.ndim == 1 or "crossentropy" not in self.loss:
            return y
        return y * (y < self.widths[step]) if "sparse" in self.loss else y[:, : self.widths[step]]

    def updates(self) -> Iterator[tuple[int, Data]]:
        return ((step, (x, self.marks(y))) for step, (x, y) in enumerate(self.parts) if step)

    def is_scored(self, step: int) -> bool:
        return self.every or step == len(self.parts) - 1


Models = Iterator[tuple[int, keras.Model]]


def joined(parts: list[Data]) -> Data:
    return np.concatenate([x for x, _ in parts]), np.concatenate([y for _, y in parts])


def rows(data: Data, which: Any) -> Data:
    return data[0][which], data[1][which]


@functools.lru_cache(maxsize=1)
def first_model(job: Job, seed: int) -> keras.Model:
    """Every update starts from this stock model, and leaves it as it is."""
    keras.utils.set_random_seed(seed)
    return job.fit(job.ready(job.build(job.widths[0])), job.parts[0], 0)


def protected(job: Job, seed: int, patch: Any = None, **settings: Any) -> Models:
    first = first_model(job, seed)
    keras.utils.set_random_seed(seed)
    model, last = job.ready(kc.protect(first, kc.TwoSidedRegularizer(**settings))), job.parts[0]
    for step, data in job.updates():
        model.consolidate(last[0], job.narrow(last[1], step - 1), verbose=0)
        if more := job.widths[step] - job.widths[step - 1]:
            model = kc.add_classes(model, more)
        with patch or contextlib.nullcontext():
            model, last = job.fit(model, data, step), data
        yield step, model


def fading(job: Job, seed: int) -> Models:
    """`update` with `decay="auto"`. A rejected update leaves the model as it was."""
    model = job.ready(kc.protect(first_model(job, seed)))
    model.consolidate(*job.parts[0], verbose=0)
    for step, data in job.updates():
        with contextlib.suppress(kc.UpdateRejected):
            kc.update(
                model, *data, decay="auto", batch_size=job.batch, epochs=job.epochs, verbose=0
            )
        yield step, model


def retrained(job: Job, seed: int) -> Models:
    for step in filter(job.is_scored, range(1, len(job.parts))):
        yield (
            step,
            job.fit(job.ready(job.build(job.widths[step])), joined(job.parts[: step + 1]), step),
        )


def tuned(job: Job, seed: int, buffer: float = 0.0) -> Models:
    model = first_model(job, seed)
    keras.utils.set_random_seed(seed)
    for step, data in job.updates():
        old, wide = joined(job.parts[:step]), job.build(job.widths[step])
        weights = wide.get_weights()
        for new, known in zip(weights, model.get_weights(), strict=True):
            new[tuple(map(slice, known.shape))] = known
        wide.set_weights(weights)
        kept = rows(old, np.random.default_rng(seed).random(len(old[1])) < buffer)
        model = job.fit(job.ready(wide), joined([kept, data]), step)
        yield step, model


METHODS: dict[str, Callable[[Job, int], Models]] = {
    "protected": protected,
    "untouched": lambda job, seed: iter([(len(job.parts) - 1, first_model(job, seed))]),
    "fading": fading,
    "retrained": retrained,
    "tuned": tuned,
    "buffer": functools.partial(tuned, buffer=BUFFER),
    "no_penalty": functools.partial(
        protected, patch=mock.patch.object(Site, "scale", lambda *_: 0.0)
    ),
    "no_replay": functools.partial(protected, replay_weight=0),
    "no_shift": functools.partial(
        protected, patch=mock.patch.object(tally, "shift", lambda _, new, *rest: 0 * new)
    ),
    "no_refit": functools.partial(protected, refit=False),
}


def run(job: Job, method: str, seed: int) -> Scores:
    def predicting(model: keras.Model) -> Predict:
        return functools.partial(model.predict, batch_size=500, verbose=0)

    found = []
    for step, model in METHODS[method](job, seed):
        if job.is_scored(step):
            found.append(job.score(predicting(model), step))
            if job.beside_first:
                found[-1] |= job.beside_first(predicting(model), predicting(first_model(job, seed)))
    return {name: float(np.mean([each[name] for each in found])) for name in found[0]}
