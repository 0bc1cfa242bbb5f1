"""Measuring by how much the statistics underrate what a new task would do to this model.

They take layers and positions one at a time, but a task moves them all the same way. So a mock
task on the old inputs takes the step that the penalty thinks cheapest, and the real change of the
outputs, on other examples, is set against the penalty's estimate.
"""

from collections.abc import Iterator

import keras
import numpy as np

from keras_conceptor.algebra import mixtures, quadratics
from keras_conceptor.consolidation.statistics import Gathered
from keras_conceptor.methods import gauge
from keras_conceptor.observation import batches, curvature, forward, losses, sizes
from keras_conceptor.observation.labels import Labels
from keras_conceptor.observation.observer import Observer
from keras_conceptor.state.output_loss import OutputLoss

#: Fewer examples than this tell too little.
MIN_ROWS = 128
# The step's estimated cost, as a share of the loss of a model that knows nothing.
_STEP_COST = 0.01
_DAMPING, _ROWS = 0.1, 256


def underrating(observer: Observer, task: Gathered, batch_size: int) -> float | None:
    """The real rise of the loss over the estimated one, or `None` if it cannot be measured."""
    # Each position of a text is an example.
    positions = batches.arrays(observer.outputs)[0].shape[1] if observer.losses[0].of_words else 1
    if task.sample is None or len(task.sample) < max(MIN_ROWS / positions, 2):
        return None
    batch_size = sizes.rows_at_once(observer.model, task.sample.x, batch_size)
    rows = min(len(task.sample) // 2, _ROWS)
    lesson, exam = task.sample[:rows], task.sample[rows : 2 * rows]
    gradients: dict[int, np.ndarray] = {}
    for start in range(0, min(rows, 4 * batch_size), batch_size):
        seen = observer.see(lesson[start : start + batch_size], batch_size, 0, mock=True)
        for key, gradient in (*seen.seen.items(), *seen.unseen.items()):
            gradients[key] = gradients.get(key, 0) + gradient.astype(np.float64)

    steps, size = [], 0.0
    for site, statistics in zip(observer.sites, task.matrices, strict=True):
        gradient = site.join([gradients.get(id(w), np.zeros(w.shape)) for w in site.weights])
        quadratic = site.quadratic(statistics.moments)
        is_seen = statistics.moments["curvature"].full_diagonal().any()
        steps.append(quadratics.Inverse(quadratic, _DAMPING)(gradient) * is_seen)
        size += np.vdot(steps[-1], quadratic(steps[-1])) / 2
    changes = {key: gradients[key] / each for key, each in task.diagonals.items()}
    estimate = sum(float(np.sum(task.diagonals[k] * each**2)) / 2 for k, each in changes.items())
    if not (size := size + estimate) > 0:
        return None
    stride = np.sqrt(_STEP_COST * sum(loss.scale for loss in observer.losses) / size)

    estimate, changes = estimate * stride**2, {key: stride * each for key, each in changes.items()}
    for site, statistics, step in zip(observer.sites, task.matrices, steps, strict=True):
        old = site.join(site.live_values())
        estimate += gauge.rise(site.block, statistics.moments, old, old + stride * step)
        for weight, change in zip(site.weights, site.split(stride * step), strict=True):
            changes[id(weight)] = changes.get(id(weight), 0) + change
    moved = [w for w in observer.weights if id(w) in changes]
    values = {id(w): np.asarray(np.array(w) + changes[id(w)]).astype(w.dtype) for w in moved}
    real = _real_rise(observer, exam[: 4 * batch_size], values)
    return float(real / estimate) if estimate > 0 and np.isfinite(real) else None


def noises(
    model: keras.Model,
    known: list[OutputLoss],
    answers: forward.Answers,
    batch: batches.Batch,
) -> Iterator[float]:
    """For each output, its `OutputLoss.noise` on the batch that gave these answers."""
    by_output = (losses.per_output(model, x, answers.outputs) for x in (batch.y, batch.weights))
    has_rows = len(mixtures.originals(batches.arrays(batch.x))) >= mixtures.MIN_ROWS
    for index, (loss, y, weights) in enumerate(zip(known, *by_output, strict=True)):
        noise = 0.0
        if has_rows and loss.family == "other" and not loss.is_measured:
            scores = answers.scores(index, loss)
            labels = Labels.read(loss, y, weights, scores.shape)
            if labels is not None and labels.values.shape == scores.shape:
                errors = np.mean(((labels.values - scores) / loss.spread) ** 2, axis=-1)
                counted = errors[(labels.masked(answers.mask).weights > 0) & np.isfinite(errors)]
                noise = counted.mean() if counted.size else 0.0
        yield float(f"{noise:.1g}")


def _real_rise(observer: Observer, exam: batches.Batch, values: forward.Values) -> float:
    rises: dict[int | str, list[np.ndarray]] = {}
    for piece in batches.in_pieces(observer.model, [exam]):
        pair = [forward.answers(observer.protection, piece.x, each) for each in (None, values)]
        for index, loss in enumerate(observer.losses):
            if loss.family != "none":
                before, after = (each.unpadded(index, loss, piece) for each in pair)
                rise = loss.factor * curvature.rise(loss, before, after)
                rises.setdefault(index, []).append(rise)
        for name, loss in observer.held.items():
            rise = loss.factor * curvature.rise(loss, *(each.held[name] for each in pair))
            rises.setdefault(name, []).append(rise.mean(axis=1))
    return sum(float(np.concatenate(each).mean()) for each in rises.values())
