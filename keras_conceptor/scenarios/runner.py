"""Taking a model through a sequence of tasks."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_conceptor import _files
from keras_conceptor.layers import TaskHeads
from keras_conceptor.scenarios.results import Results
from keras_conceptor.scenarios.tasks import Task
from keras_conceptor.training import consolidate, select_task, structure
from keras_conceptor.training.tasks import begin_task, progress_of

_TEST_BATCH = 1000


def run(
    model: keras.Model,
    tasks: Sequence[Task],
    *,
    checkpoint: _files.PathLike | None = None,
    seed: int | None = None,
    after_task: Callable[[keras.Model, int], None] | None = None,
    verbose: int | str = "auto",
    **fit_options: Any,
) -> Results:
    """Fits and consolidates each task in turn, and tests on all of them after each.

    Args:
        model: A compiled model that has finished no task yet.
        tasks: The sequence.
        checkpoint: A folder in which to save after each task. A run that finds a save there loads
            it into `model` and goes on from it.
        seed: Seeds Keras anew for each task, so that a resumed run shuffles as an unbroken one.
        after_task: Called with the model and the task's number, after `consolidate`.
        verbose: As for `fit`.
        **fit_options: For `fit`, such as `epochs` and `batch_size`.
    """
    if progress_of(model).finished:
        raise ValueError(
            "`run` takes a model that has finished no task. To resume, use `checkpoint`."
        )
    results = Results([task.name for task in tasks])
    weights, record = (
        Path(checkpoint or "") / name for name in ("model.weights.h5", "results.json")
    )
    if checkpoint is not None and weights.exists():
        saved = Results.load(record)
        if saved.task_names != results.task_names:
            raise ValueError(f"'{checkpoint}' holds a run on other tasks. Use another folder.")
        model.load_weights(weights)
        done = progress_of(model).finished  # The results are written first, so may be one ahead.
        results = Results(saved.task_names, saved.rows[:done], saved.initial, saved.seconds[:done])
    else:
        results.initial = _test(model, tasks, learned=0)

    for index in range(len(results.rows), len(tasks)):
        if verbose:
            print(f"Task {index + 1} of {len(tasks)}: {tasks[index].name}", flush=True)
        if seed is not None:
            keras.utils.set_random_seed(seed * 1000 + index)
        x, y = tasks[index].train
        start = time.perf_counter()
        begin_task(model)
        if model.trainable_variables:
            model.fit(x, y, verbose=verbose, **fit_options)
        consolidate(model, x, y, verbose=verbose)
        results.seconds.append(round(time.perf_counter() - start, 2))
        if after_task is not None:
            after_task(model, index)
        results.rows.append(_test(model, tasks, learned=index + 1))
        if checkpoint is not None:
            results.save(record)
            with _files.replacing(weights) as scratch:
                model.save_weights(scratch)
    return results


def accuracy(scores: np.ndarray, y: np.ndarray, threshold: float = 0.0) -> float:
    """The percentage right: by the largest score, or for one output by whether it passes."""
    guesses = scores.argmax(axis=-1) if scores.shape[-1] > 1 else scores[..., 0] > threshold
    is_one_hot = scores.shape[-1] > 1 and np.shape(y) == scores.shape
    labels = np.argmax(y, axis=-1) if is_one_hot else np.reshape(y, guesses.shape)
    return round(100 * float(np.mean(guesses == labels)), 4)


def largest_head_accuracy(model: keras.Model, x: np.ndarray, y: np.ndarray) -> float:
    """The accuracy with no task id: all heads side by side, and the largest output wins."""
    scores = [_predict(model, task, x) for task in range(progress_of(model).finished)]
    return accuracy(np.hstack(scores), y)


def _test(model: keras.Model, tasks: Sequence[Task], learned: int) -> list[float | None]:
    """A shared head is also tested on tasks to come, as forward transfer needs."""
    has_heads = bool(structure.layers_of(model, TaskHeads))
    count = learned if has_heads else learned + 1 if learned else len(tasks)
    last = next(layer for layer in reversed(model.layers) if not hasattr(layer, "protected_layer"))
    threshold = 0.5 if getattr(last, "activation", None) is keras.activations.sigmoid else 0.0
    row: list[float | None] = [None] * len(tasks)
    for index, task in enumerate(tasks[:count]):
        x, y = task.test
        row[index] = accuracy(_predict(model, index if has_heads else None, x), y, threshold)
    return row


def _predict(model: keras.Model, task: int | None, x: np.ndarray) -> np.ndarray:
    selected = progress_of(model).selected
    try:
        if task is not None:
            select_task(model, task)
        return model.predict(x, batch_size=_TEST_BATCH, verbose=0)
    finally:
        select_task(model, selected)
