"""Taking a model through a sequence of tasks."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_conceptor import _files
from keras_conceptor.layers import TaskHeads
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.scenarios import devices, fingerprint
from keras_conceptor.scenarios.checkpoint import RunFolder
from keras_conceptor.scenarios.results import Results
from keras_conceptor.scenarios.tasks import Task
from keras_conceptor.training.attaching import adopt
from keras_conceptor.training.functions import begin_task, consolidate, select_task

Metric = Callable[[np.ndarray, np.ndarray], float]


def run(
    model: keras.Model,
    tasks: Sequence[Task],
    *,
    checkpoint: _files.PathLike | None = None,
    seed: int | None = None,
    after_task: Callable[[keras.Model, int], None] | None = None,
    metric: Metric | None = None,
    verbose: int | str = "auto",
    progress: bool | None = None,
    **fit_options: Any,
) -> Results:
    """Fits and consolidates each task in turn, and tests on all of them after each.

    Args:
        model: A compiled model that has finished no task yet.
        tasks: The sequence.
        checkpoint: A folder in which to save after each task. A run that finds a save there loads
            it into `model` and goes on from it. It raises if the data, the model's settings,
            `seed` or `fit_options` have changed; callbacks and first weights are not compared.
        seed: Seeds Keras anew for each task, so that a resumed run shuffles as an unbroken one.
        after_task: Called with the model and the task's number, after `consolidate`.
        metric: Scores the outputs against the targets; higher is better. By default `accuracy`,
            or for real-valued targets the percentage of their variance explained.
        verbose: As for `fit`.
        progress: Whether to print a line for each task, with the time left; by default if verbose.
        **fit_options: For `fit`, such as `epochs` and `batch_size`.
    """
    if adopt(model).progress.finished:
        raise ValueError(
            "`run` takes a model that has finished no task. To resume, use `checkpoint`."
        )
    for task in (task for task in tasks if not len(task.test[1])):
        raise ValueError(
            f"The task '{task.name}' has no test examples in '{task.data.name}'. Add some, or "
            "leave the task out."
        )
    store, saved = None, None
    if checkpoint is not None:
        layers = structure.layers_of(model, keras.Layer)
        layers = [layer for layer in layers if not isinstance(layer, keras.Model)]
        settings = fingerprint.of_fit(fit_options) | fingerprint.of(
            {"seed": seed, "metric": metric}
        )
        store = RunFolder(checkpoint, model, layers, tasks, settings)
        saved = store.load()
    if saved is not None:
        done = Protection.of(model).progress.finished
        results = Results(saved.task_names, saved.rows[:done], saved.initial, saved.seconds[:done])
    else:
        results = Results([task.name for task in tasks], initial=_test(model, tasks, 0, metric))

    took = list(results.seconds)
    for index in range(len(results.rows), len(tasks)):
        if verbose if progress is None else progress:
            left = time_left(took, len(tasks) - index)
            print(f"Task {index + 1} of {len(tasks)}: {tasks[index].name}{left}", flush=True)
        if seed is not None:
            keras.utils.set_random_seed(seed * 1000 + index)
        x, y = tasks[index].train
        start = time.perf_counter()
        begin_task(model)
        if model.trainable_variables:
            devices.fit(model, x, y, verbose=verbose, **fit_options)
        consolidate(model, x, y, verbose=verbose)
        results.seconds.append(round(time.perf_counter() - start, 2))
        if after_task is not None:
            after_task(model, index)
        results.rows.append(_test(model, tasks, index + 1, metric))
        if store is not None:
            store.save(results, (x, y))
        took.append(time.perf_counter() - start)
    return results


def accuracy(scores: np.ndarray, y: np.ndarray, threshold: float = 0.0) -> float:
    """The percentage right: by the largest score, or for one output by whether it passes."""
    guesses = scores.argmax(axis=-1) if scores.shape[-1] > 1 else scores[..., 0] > threshold
    is_one_hot = scores.shape[-1] > 1 and np.shape(y) == scores.shape
    labels = np.argmax(y, axis=-1) if is_one_hot else np.reshape(y, guesses.shape)
    return round(100 * float(np.mean(guesses == labels)), 4)


def largest_head_accuracy(
    model: keras.Model, x: np.ndarray, y: np.ndarray, classes: Sequence[int] | None = None
) -> float:
    """The accuracy with no task id: all heads side by side, and the largest output wins.

    `classes` is the label of each output. By default outputs count from 0, unless `y` has just
    one label for each and they do not: then they stand for those labels in order.
    """
    scores = np.hstack(
        [_predict(model, task, x) for task in range(Protection.of(model).progress.finished)]
    )
    if classes is None and np.size(y) == len(y) and len(np.unique(y)) == scores.shape[-1] > 1:
        classes = np.unique(y).tolist()
    if classes is None:
        return accuracy(scores, y)
    return round(100 * float(np.mean(np.take(classes, scores.argmax(axis=-1)) == np.ravel(y))), 4)


def _variance_explained(scores: np.ndarray, y: np.ndarray) -> float:
    error = np.mean((scores - np.reshape(y, scores.shape)) ** 2)
    return round(100 * float(1 - error / (np.var(y, axis=0).mean() or 1.0)), 4)


def _test(
    model: keras.Model, tasks: Sequence[Task], learned: int, metric: Metric | None
) -> list[float | None]:
    """A shared head is also tested on tasks to come, as forward transfer needs."""
    has_heads = bool(structure.layers_of(model, TaskHeads))
    count = learned if has_heads else learned + 1 if learned else len(tasks)
    last = next(layer for layer in reversed(model.layers) if not hasattr(layer, "protected_layer"))
    threshold = 0.5 if getattr(last, "activation", None) is keras.activations.sigmoid else 0.0
    row: list[float | None] = [None] * len(tasks)
    for index, task in enumerate(tasks[:count]):
        x, y = task.test
        scores = _predict(model, index if has_heads else None, x)
        if metric is not None:
            row[index] = float(metric(scores, y))
        elif task.data.has_classes or np.isin(y, (0, 1)).all() or np.asarray(y).dtype.kind != "f":
            row[index] = accuracy(scores, y, threshold)
        else:
            row[index] = _variance_explained(scores, y)
    return row


def _predict(model: keras.Model, task: int | None, x: np.ndarray) -> np.ndarray:
    selected = Protection.of(model).progress.selected
    try:
        if task is not None:
            select_task(model, task)
        return devices.predict(model, x)
    finally:
        select_task(model, selected)


def time_left(seconds: Sequence[float], remaining: int) -> str:
    """The end of a line of progress, from what the finished steps took; empty if there are none."""
    if not seconds:
        return ""
    left = remaining * sum(seconds) / len(seconds)
    if left < 90:
        return f" (about {max(left, 1):.0f} s left)"
    if left < 90 * 60:
        return f" (about {left / 60:.0f} min left)"
    return f" (about {left / 3600:.1f} h left)"
