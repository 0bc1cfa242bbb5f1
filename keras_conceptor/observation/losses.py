"""What a model's loss makes of its outputs, found by evaluating it: no labels, and no names."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import backend
from keras_conceptor.backend import training_internals
from keras_conceptor.protection import structure
from keras_conceptor.state.output_loss import PROBE_DISTANCE, OutputLoss

_ROWS = 4
_LIBRARIES = ("keras", "keras_conceptor")
# Sequences with more outputs than this are read from their first few positions.
_MAX_FLOATS, _POSITIONS = 2**18, 2


def per_output(model: keras.Model, value: Any, outputs: Any) -> list[Any]:
    """Losses, labels or weights, given in any way that Keras allows, as one for each output."""
    count = len(keras.tree.flatten(outputs))
    if not keras.tree.is_nested(value):
        return [value] * count
    if not isinstance(value, dict):
        flat = keras.tree.flatten(value)
        return flat if len(flat) == count else [None] * count
    if isinstance(outputs, dict):
        return [
            each
            for key in sorted(outputs)
            for each in per_output(model, value.get(key), outputs[key])
        ]
    names = structure.output_names(model) if structure.has_graph(model) else sorted(value)
    return [value.get(name) for name in names]


def setting(loss: Any, name: str) -> Any:
    """An argument of a loss, which Keras's own do not all keep as attributes; `None` if unknown."""
    arguments = (
        training_internals.loss_arguments(loss)
        if isinstance(loss, keras.Loss)
        else getattr(loss, "keywords", {})
    )
    return arguments.get(name, getattr(loss, name, None))


def has_compiled_loss(model: keras.Model) -> bool:
    return training_internals.compile_arguments(model).get("loss") is not None


def has_stock_loss(model: keras.Model) -> bool:
    """Whether all of it is Keras's own, so that labels are known to mean what they usually do."""
    compiled = [
        x for x in keras.tree.flatten(training_internals.compile_arguments(model).get("loss")) if x
    ]
    modules = [
        "keras." if isinstance(x, str) else str(getattr(x, "__module__", "")) for x in compiled
    ]
    is_own = has_own_step(model) or has_own_loss(model)
    return bool(modules) and all(x.startswith("keras.") for x in modules) and not is_own


def read(
    model: keras.Model,
    outputs: Any,
    squashed: list[bool],
    spreads: Sequence[float | None],
    earlier: Sequence[OutputLoss] = (),
) -> list[OutputLoss]:
    """The loss on each output, given a sample of them. With no loss they are features to keep.

    What was measured `earlier` stands, unless a stock loss that needs no measuring has replaced it.
    """
    arguments = training_internals.compile_arguments(model)
    compiled, weights = (
        per_output(model, arguments.get(k), outputs) for k in ("loss", "loss_weights")
    )
    by_output = []
    for y, loss, weight, is_squashed, spread in zip(
        keras.tree.flatten(outputs), compiled, weights, squashed, spreads, strict=True
    ):
        if y is None or y.dtype.kind in "biuOSU" or (loss is None and has_compiled_loss(model)):
            by_output.append(OutputLoss("none", 0.0))
            continue
        each = _read_shortened(loss, y, is_squashed) or _read_one(
            loss, y.astype(np.float32), is_squashed, spread
        )
        known = earlier[len(by_output)] if earlier else each
        weight = 1.0 if weight is None else float(weight)
        is_own = each.is_guess or not has_stock_loss(model)
        mark, factor = _mark(loss, y) if is_own and loss is not None else 0.0, each.factor
        if known.is_measured and is_own and weight:
            each, ratio = known, mark / known.mark if mark and known.mark else 1.0
            # A new class or another size of image moves the mark a little.
            mark, ratio = (known.mark, 1.0) if 1 / 2 < ratio < 2 else (mark, ratio)
            factor = ratio * known.factor / known.loss_weight
        changes: dict[str, Any] = {"loss_weight": weight, "mark": mark, "presence": known.presence}
        by_output.append(dataclasses.replace(each, factor=factor * weight, **changes))
    return by_output


def has_own_step(model: keras.Model) -> bool:
    """Whether the model may minimize something other than its compiled loss."""
    own = (x for x in type(model).__mro__ if not x.__module__.startswith("keras"))
    return any({"train_step", "compute_loss"} & vars(each).keys() for each in own)


def has_own_loss(model: keras.Model) -> bool:
    """Whether `compute_loss` is not Keras's, so that it may read the inputs and the weights."""
    own = (x for x in type(model).__mro__ if x.__module__.split(".")[0] not in _LIBRARIES)
    return any({"compute_loss", "compute_metrics"} & vars(each).keys() for each in own)


def resolved(loss: Any, is_sparse: bool, known: OutputLoss) -> Any:
    """A compiled loss as something to call."""
    if loss in ("crossentropy", "ce"):
        kind = "sparse_categorical" if is_sparse else "categorical"
        loss = f"{kind if known.family == 'softmax' else 'binary'}_crossentropy"
    return keras.losses.get(loss)


def size_on_rows(loss: Any, known: OutputLoss, labels: np.ndarray, y: np.ndarray) -> float | None:
    """The `factor` of a loss on outputs of one position each; `None` if it needs whole examples."""
    few = np.arange(_ROWS) % len(y)  # JAX compiles the loss anew for each number of rows.
    if not np.isfinite(_value(loss, labels[few], y[few])):
        return None
    return _read_one(loss, y, known.squashed, known.spread).factor


def spread_of(y: np.ndarray) -> float:
    y = y.astype(np.float64)
    return float(np.sqrt(y.var(axis=0).mean()) or np.sqrt(np.mean(y**2)) or 1.0)


def _read_shortened(loss: Any, y: np.ndarray, squashed: bool) -> OutputLoss | None:
    """A softmax over a vocabulary, whose made-up labels at every position could take gigabytes."""
    if y.ndim != 3 or y[0].size <= _MAX_FLOATS or not 2 * _POSITIONS < y.shape[1] < y.shape[2]:
        return None
    short, longer = (
        _read_one(loss, y[:_ROWS, :length].astype(np.float32), squashed, None)
        for length in (_POSITIONS, 2 * _POSITIONS)
    )
    if any((each.family, each.axis) != ("softmax", -1) for each in (short, longer)):
        return None
    adds_positions = longer.factor > 1.5 * short.factor
    factor = short.factor * (y.shape[1] / _POSITIONS if adds_positions else 1)
    return dataclasses.replace(short, factor=factor)


def _read_one(loss: Any, y: np.ndarray, squashed: bool, spread: float | None) -> OutputLoss:
    spread, in_range = spread or spread_of(y), y.min() >= 0 and y.max() <= 1
    axes = [a for a in (-1, *range(1, y.ndim - 1)) if y.ndim > 1 and y.shape[a] > 1]
    to_one = [a for a in axes if in_range and np.allclose(y.sum(axis=a), 1, atol=0.02)]
    if loss is None:
        if squashed and to_one:
            return OutputLoss("softmax", 1, True, to_one[0])
        if squashed:
            return OutputLoss("sigmoid", 1, True)
        return OutputLoss("other", 1 / spread**2, spread=spread)
    if isinstance(loss, keras.losses.CTC) or loss in ("ctc", "CTC", keras.losses.ctc):
        return OutputLoss("softmax", y.shape[1], aligned=False)  # A sum over the frames.
    if loss in ("crossentropy", "ce"):
        loss = "categorical_crossentropy" if to_one else "binary_crossentropy"
    loss, shape = keras.losses.get(loss), (_ROWS, *y.shape[1:])
    guesses = [OutputLoss("softmax", 1, True, axis) for axis in to_one]
    guesses += [OutputLoss("sigmoid", 1, True)] if in_range and not (squashed and to_one) else []
    if not squashed:
        guesses += [*(OutputLoss("softmax", 1, False, a) for a in axes), OutputLoss("sigmoid")]
    if squashed and setting(loss, "from_logits"):  # Keras then looks behind the activation.
        guesses = [OutputLoss("softmax", 1, False, axis) for axis in to_one] or [
            OutputLoss("sigmoid")
        ]
    for guess in guesses:
        guess = dataclasses.replace(guess, ignored=setting(loss, "ignore_class"))
        if as_classes := _as_classes(loss, guess, shape, squashed):
            return dataclasses.replace(as_classes, squashed=as_classes.squashed or squashed)
    return _as_numbers(loss, y[np.arange(_ROWS) % len(y)], spread)


def _value(loss: Any, labels: np.ndarray, y: np.ndarray) -> float:
    """The loss of a batch; NaN if it refuses the labels, which it may do in any way at all."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values = backend.quick(loss)(
            *(backend.to_device(x.astype(np.float32)) for x in (labels, y))
        )
        values = ops.convert_to_numpy(values).astype(np.float64)
        if not isinstance(loss, keras.Loss):
            return float(values.mean())
        return float(values.sum()) * backend.num_replicas()
    return np.nan


def _mark(loss: Any, y: np.ndarray) -> float:
    """The size of the loss on numbers that are always the same; 0 if it refuses them."""
    if y[0].size > _MAX_FLOATS:
        return 0.0
    outputs = np.random.default_rng(0).uniform(0.1, 0.9, (_ROWS, *y.shape[1:]))
    forms = (np.resize([1, 0, 1], shape) for shape in (outputs.shape, outputs.shape[:-1] or _ROWS))
    values = (
        abs(_value(resolved(loss, False, OutputLoss("sigmoid")), each, outputs)) for each in forms
    )
    return next((each for each in values if 0 < each < np.inf), 0.0)


def _is_summed(loss: Any, labels: np.ndarray, y: np.ndarray) -> bool:
    twice = (np.concatenate([each, each]) for each in (labels, y))
    return abs(_value(loss, *twice)) > 1.5 * abs(_value(loss, labels, y))


def _label_forms(
    guess: OutputLoss, shape: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Labels in each usual form, with logits that favour them by 1."""
    rng = np.random.default_rng(0)
    if guess.family == "sigmoid":
        labels = np.resize([0, 1, 1], shape)
        yield labels, 2.0 * labels - 1
        return
    classes = [each for each in range(shape[guess.axis]) if each != guess.ignored]
    sparse = rng.choice(classes, np.delete(shape, guess.axis))
    one_hot = np.moveaxis(sparse[..., None] == np.arange(shape[guess.axis]), -1, guess.axis) * 1.0
    yield sparse, one_hot
    yield one_hot, one_hot


def _as_classes(
    loss: Any, guess: OutputLoss, shape: tuple[int, ...], sure: bool
) -> OutputLoss | None:
    """Tests whether the loss behaves like a cross-entropy of this kind, and finds its size."""
    is_softmax = guess.family == "softmax"

    def link(z: np.ndarray) -> np.ndarray:
        if not guess.squashed:
            return z
        return np.exp(z) / (
            np.exp(z).sum(guess.axis, keepdims=True) if is_softmax else 1 + np.exp(z)
        )

    for labels, z in _label_forms(guess, shape):
        blank = _value(loss, labels, link(0 * z))
        right = _value(loss, labels, link(3 * z))
        if not (blank > 0 and right < (0.999 if sure else 0.9) * blank):
            continue
        if guess.squashed:
            # Being wrong must cost no end, unless the output is known to be probabilities and the
            # loss is no distance, as that of a rating behind a sigmoid is.
            wrong, worse = (_value(loss, labels, link(-size * z)) for size in (5, 10))
            fits = worse > 1.4 * wrong or (sure and (is_softmax or not _is_distance(loss, shape)))
        elif is_softmax:
            shift = np.random.default_rng(0).uniform(1, 3, z.sum(guess.axis, keepdims=True).shape)
            fits = abs(_value(loss, labels, 3 * z + shift) - right) < 1e-3 * blank
        else:
            fits = _value(loss, labels, -3 * z) > blank
        if fits:
            summed = _is_summed(loss, labels, link(0 * z))
            usual = np.log(shape[guess.axis] if is_softmax else 2) * (_ROWS if summed else 1)
            return dataclasses.replace(guess, factor=float(blank / usual), summed=summed)
    return None


def _is_distance(loss: Any, shape: tuple[int, ...]) -> bool:
    """Whether a value between 0 and 1 costs nothing when it is met. Under Dice's loss it does."""
    y = np.resize([0.3, 0.5, 0.7], shape)
    return abs(_value(loss, y, y)) < 0.01 * _value(loss, y, y + 0.2)


def _as_numbers(loss: Any, y: np.ndarray, spread: float) -> OutputLoss:
    """The second difference of the loss around the model's own answers: exact for squared error.

    If it has none, the loss is taken to be the squared error relative to the outputs' variance.
    """
    distance = PROBE_DISTANCE * spread
    step = distance * np.random.default_rng(0).choice([-1, 1], y.shape)
    low, middle, high = (_value(loss, y, y + move) for move in (-step, 0, step))
    if not (bend := low + high - 2 * middle) > 1e-5 * abs(middle) or not np.isfinite(bend):
        return OutputLoss("other", 1 / spread**2, spread=spread, is_guess=True)
    summed = _is_summed(loss, y, y + step)
    curvature = bend / distance**2 / (_ROWS if summed else 1)
    growth = sum(_value(loss, y, y + move) for move in (-4 * step, 4 * step)) / bend
    is_distance = abs(middle) < 0.01 * bend and growth > 0
    power = float(np.clip(np.log(growth) / np.log(4), 1, 2).round(2)) if is_distance else 2.0
    return OutputLoss(
        "other", curvature, spread=spread, summed=summed, power=power, is_guess=not is_distance
    )
