"""Ways through a `Job`: protected at the default, with a term left out, and the rivals."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_conceptor as kc
from benchmarks.ablations import PATCHES
from benchmarks.job import Job, Predict, Scores, joined, rows

#: The index of each part that was learned, and the model after it.
Models = Iterator[tuple[int, keras.Model]]
#: The number of old rows that `kept` and `rehearsed` may keep.
KEPT = 200
RANDOM_FEATURES = 3000


@functools.lru_cache(maxsize=1)
def first_model(job: Job, seed: int) -> keras.Model:
    """Every update starts from this stock model, and leaves it as it is."""
    keras.utils.set_random_seed(seed)
    return job.fit(job.ready(job.build(job.widths[0])), job.parts[0], 0)


def protected_first(job: Job, seed: int, **settings: Any) -> keras.Model:
    """The first model, protected and compiled. A job with heads gets `TaskHeads`."""
    model = first_model(job, seed)
    if job.has_heads:
        last, heads = model.layers[-1], kc.TaskHeads(job.widths[0])
        model = keras.Model(model.input, heads(last.input))
        for variable, value in zip(heads.trainable_variables, last.get_weights(), strict=True):
            variable.assign(value)
    keras.utils.set_random_seed(seed)
    return job.ready(kc.protect(model, kc.TwoSidedRegularizer(**settings)))


def protected(job: Job, seed: int, patch: Any = None, keep: int = 0, **settings: Any) -> Models:
    model, last = protected_first(job, seed, **settings), job.parts[0]
    for step, data in job.updates():
        labels = job.narrow(last[1], step - 1) if job.gives_labels else None
        model.consolidate(job.inputs(last[0]), labels, keep, verbose=0)
        if more := job.widths[step] - job.widths[step - 1]:
            model = kc.add_classes(model, more)
        with patch or contextlib.nullcontext():
            model, last = job.fit(model, data, step), data
        yield step, model


def fading(job: Job, seed: int) -> Models:
    """`update` with `decay="auto"`. A rejected update leaves the model as it was."""
    model = protected_first(job, seed)
    model.consolidate(*job.parts[0], verbose=0)
    for step, data in job.updates():
        with contextlib.suppress(kc.UpdateRejected):
            kc.update(
                model, *data, decay="auto", batch_size=job.batch, epochs=job.epochs, verbose=0
            )
        yield step, model


def ridge(job: Job, seed: int) -> Models:
    """A `RidgeHead` on the job's inputs, in the place of its net."""
    head = kc.RidgeHead(job.widths[0], random_features=RANDOM_FEATURES)
    model = kc.ConceptorSequential([keras.Input(job.parts[0][0].shape[1:]), head])
    model.consolidate(*job.parts[0], verbose=0)
    for step, data in job.updates():
        model = kc.add_classes(model, job.widths[step] - job.widths[step - 1])
        model.consolidate(*data, verbose=0)
        yield step, model


def side_by_side(job: Job) -> Job:
    """For stock Keras: a job's heads as one wide layer, of which each row sees its own part."""
    if not job.has_heads:
        return job
    units = job.widths[0]

    def own_head(y: Any, logits: Any) -> Any:
        head = ops.cast(ops.reshape(y, (-1, 1)), "int32") // units
        is_own = ops.equal(ops.arange(logits.shape[-1]) // units, head)
        return ops.sparse_categorical_crossentropy(y, ops.where(is_own, logits, -1e9), True)

    parts = [(x, y + step * units) for step, (x, y) in enumerate(job.parts)]
    widths = np.cumsum(job.widths).tolist()
    return dataclasses.replace(job, parts=parts, widths=widths, loss=own_head, has_heads=False)


def widened(job: Job, model: keras.Model, step: int) -> keras.Model:
    """A stock model for this step, which starts with the weights of the last."""
    wide = job.build(job.widths[step])
    weights = wide.get_weights()
    for new, known in zip(weights, model.get_weights(), strict=True):
        new[tuple(map(slice, known.shape))] = known
    wide.set_weights(weights)
    return wide


def retrained(job: Job, seed: int) -> Models:
    job = side_by_side(job)
    for step in filter(job.is_scored, range(1, len(job.parts))):
        model = job.ready(job.build(job.widths[step]))
        yield step, job.fit(model, joined(job.parts[: step + 1]), step)


def tuned(job: Job, seed: int, keep: int = 0) -> Models:
    """Plain fine-tuning. Any kept rows are repeated to fill a quarter of each update."""
    model, job = first_model(job, seed), side_by_side(job)
    keras.utils.set_random_seed(seed)
    for step, data in job.updates():
        if keep:
            old = joined(job.parts[:step])
            # One order for the rows of all parts, so that a row that was dropped never returns.
            order = np.argsort(np.random.default_rng(seed).random(len(old[1])))
            data = joined([rows(old, np.resize(order[:keep], max(len(data[1]) // 3, keep))), data])
        model = job.fit(job.ready(widened(job, model, step)), data, step)
        yield step, model


def distilled(job: Job, seed: int) -> Models:
    """LwF (Li and Hoiem, 2016): new classes learn among themselves, old ones keep their answers.

    It takes a job on logits. The two terms count alike, which did best of 1, 3 and 10.
    """

    def loss(targets: Any, logits: Any) -> Any:
        known = targets.shape[1] - 1
        soft = ops.softmax(targets[:, 1:] / 2)
        kept = ops.categorical_crossentropy(soft, logits[:, :known] / 2, True)
        labels = targets[:, 0] - known
        return kept + ops.sparse_categorical_crossentropy(labels, logits[:, known:], True)

    model, lesson = first_model(job, seed), dataclasses.replace(job, loss=loss)
    for step, (x, y) in job.updates():
        targets = np.hstack([y[:, None], predicting(job, model)(x)]).astype(np.float32)
        model = widened(job, model, step)
        for layer in model.layers:
            layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
        yield step, lesson.fit(lesson.ready(model), (x, targets), step)


def nearest_mean(job: Job, seed: int) -> Models:
    """The first model is frozen, and each class is the mean of its features."""
    first, (x, y), last = first_model(job, seed), joined(job.parts), len(job.parts) - 1
    features = predicting(job, keras.Model(first.inputs[0], first.layers[-2].output))(x)
    means = np.array([features[y == label].mean(axis=0) for label in range(job.widths[last])])
    model = widened(job, first, last)
    model.layers[-1].set_weights([means.T, -np.sum(means**2, axis=1) / 2])
    yield last, model


METHODS: dict[str, Callable[[Job, int], Models]] = {
    "protected": protected,
    "fading": fading,
    "kept": functools.partial(protected, keep=KEPT),
    "ridge": ridge,
    "untouched": lambda job, seed: iter([(len(job.parts) - 1, first_model(job, seed))]),
    "retrained": retrained,
    "tuned": tuned,
    "rehearsed": functools.partial(tuned, keep=KEPT),
    "distilled": distilled,
    "nearest_mean": nearest_mean,
    "no_replay": functools.partial(protected, replay_weight=0),
    "no_refit": functools.partial(protected, refit=False),
    "no_shift_or_refit": functools.partial(protected, patch=PATCHES["no_shift"], refit=False),
    **{name: functools.partial(protected, patch=patch) for name, patch in PATCHES.items()},
}


def predicting(job: Job, model: keras.Model) -> Predict:
    """A protected model's heads come side by side."""

    def predict(x: np.ndarray, task: int | None = None) -> np.ndarray:
        if task is not None:
            model.select_task(task)
        return model.predict(job.inputs(x), batch_size=500, verbose=0)

    if isinstance(model.layers[-1], kc.TaskHeads):
        return lambda x: np.hstack([predict(x, task) for task in range(len(job.parts))])
    return predict


def scores(method: str, job: Job, seed: int) -> Scores:
    by_step = []
    for step, model in METHODS[method](job, seed):
        if job.is_scored(step):
            by_step.append(job.score(predicting(job, model), step))
            if job.beside_first:
                first = predicting(job, first_model(job, seed))
                by_step[-1] |= job.beside_first(predicting(job, model), first)
    return {name: float(np.mean([each[name] for each in by_step])) for name in by_step[0]}
