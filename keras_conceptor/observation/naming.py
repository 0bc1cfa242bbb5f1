"""Labels that are names, turned into the numbers that the compiled loss takes."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import keras
import numpy as np

from keras_conceptor.backend import training_internals
from keras_conceptor.observation import losses
from keras_conceptor.protection import class_names
from keras_conceptor.protection.outputs import losses_of, output_layers
from keras_conceptor.protection.protection import Protection

_NESTED = (list, tuple, set, frozenset, np.ndarray)


@dataclasses.dataclass(frozen=True)
class _Coder:
    """For one output.

    Attributes:
        form: A "number" for each name, a "one_hot" row for each, or one "multi_hot" row for all
            the names of an example.
        ignored: The number of an empty name, if the loss ignores one.
    """

    names: list[str]
    form: Literal["number", "one_hot", "multi_hot"]
    ignored: int | None

    def __call__(self, labels: Any) -> np.ndarray:
        if self.form == "multi_hot":
            rows = [[x for x in map(_text, _leaves(row)) if x] for row in _rows(labels)]
            hot = np.zeros((len(rows), len(self.names)), np.float32)
            places = np.repeat(np.arange(len(rows)), list(map(len, rows)))
            hot[places, self._numbers([name for row in rows for name in row])] = 1
            return hot
        rows = _rows(labels)
        if len(shapes := {np.shape(np.array(row, object)) for row in rows}) > 1:
            raise ValueError(
                "This model's loss takes one name for each example or position, so all rows of "
                "labels must be as long. Pad them as the inputs are padded."
            )
        numbers = self._numbers(list(map(_text, _leaves(rows)))).reshape(len(rows), *shapes.pop())
        numbers = numbers[:, 0] if numbers.shape[1:] == (1,) else numbers
        if self.form == "number":
            return numbers
        return (numbers[..., None] == np.arange(len(self.names))).astype(np.float32)

    def of_tensor(self, labels: Any, names: np.ndarray | None) -> Any:
        """Within `tf.data`. The labels are texts, or the numbers of these `names`."""
        import tensorflow as tf

        labels = labels.to_tensor() if isinstance(labels, tf.RaggedTensor) else labels
        shape = [None] if names is not None else labels.shape.as_list()
        shape = shape[:1] if self.form == "multi_hot" or shape[1:] == [1] else shape
        shape += [] if self.form == "number" else [len(self.names)]
        dtype = tf.int32 if self.form == "number" else tf.float32
        numbers = tf.numpy_function(lambda y: self(_named(y, names)), [labels], dtype)
        return tf.ensure_shape(numbers, shape)

    def _numbers(self, texts: list[str]) -> np.ndarray:
        places = {name: place for place, name in enumerate(self.names)}
        places |= {} if self.ignored is None else {"": self.ignored}
        try:
            return np.array([places[each] for each in texts], np.int32)
        except KeyError as error:
            raise class_names.unknown(error.args[0], self.names) from None


def numbers(model: keras.Model, y: Any) -> Any:
    """Labels in any structure. Those that are numbers already stay as they are."""
    return _by_output(model, y, lambda coder, each: coder(each) if _has_text(each) else each)


def by_number(model: keras.Model, class_weight: Any) -> Any:
    """The argument of `fit`, whose keys may be names."""
    names = class_names.public(Protection.peek(model))
    if not (isinstance(names, list) and isinstance(class_weight, Mapping)):
        return class_weight
    return {class_names.number_of(k, names, len(names)): x for k, x in class_weight.items()}


def prepared(model: keras.Model, x: Any, y: Any, for_keras: bool = True) -> tuple[Any, Any]:
    """Data with numbers for names, and in the model's order if a dataset has names of its own.

    Unless it is `for_keras`, names in a dataset are left for the reader of its batches to change,
    since `tf.data` would turn the error for an unknown one into another kind.
    """
    if not class_names.public(Protection.peek(model)) or y is not None:
        return x, numbers(model, y)
    own = getattr(x, "class_names", None)
    names = None if own is None else np.array(list(own), object)
    if names is None and not for_keras:
        return x, None

    def batch(item: Any, change: Callable[[_Coder, Any], Any]) -> Any:
        if not isinstance(item, tuple | list) or len(item) < 2:
            return item
        if names is not None:  # Any that is unknown is refused now.
            _by_output(model, item[1], lambda coder, _: coder(names))
        return (item[0], _by_output(model, item[1], change), *item[2:])

    def in_numpy(coder: _Coder, labels: Any) -> Any:
        return coder(_named(labels, names)) if names is not None or _has_text(labels) else labels

    def in_tensorflow(coder: _Coder, labels: Any) -> Any:
        is_named = names is not None or labels.dtype.name == "string"
        return coder.of_tensor(labels, names) if is_named else labels

    if isinstance(x, keras.utils.PyDataset):
        return _Changed(x, lambda item: batch(item, in_numpy)), None
    if isinstance(x, Iterator):
        return (batch(item, in_numpy) for item in x), None
    if hasattr(x, "map") and isinstance(getattr(x, "element_spec", None), tuple):
        import tensorflow as tf

        # AutoGraph would wrap an error in one of its own.
        plain = tf.autograph.experimental.do_not_convert(lambda *item: batch(item, in_tensorflow))
        return x.map(plain), None
    return x, None


def prepared_tuple(model: keras.Model, data: Any, for_keras: bool = True) -> Any:
    """`validation_data` or `old`: a dataset, or `(x, y)` with or without weights."""
    if isinstance(data, tuple | list) and len(data) in (2, 3):
        return type(data)((*prepared(model, data[0], data[1], for_keras), *data[2:]))
    return data if data is None else prepared(model, data, None, for_keras)[0]


def _by_output(model: keras.Model, y: Any, change: Callable[[_Coder, Any], Any]) -> Any:
    protection = Protection.peek(model)
    if protection is None or not protection.state.class_names or y is None:
        return y
    stored, outputs = protection.state.class_names, class_names.outputs_of(protection)
    if outputs is None:  # Only the labels tell what outputs there are.
        outputs = dict.fromkeys(y) if isinstance(y, dict) else None
    keys = class_names.output_keys(model, outputs)

    def changed(key: str, labels: Any) -> Any:
        names = stored.get(key, stored.get("") if len(keys) == 1 else None)
        if names is None or key not in keys or labels is None:
            return labels
        return change(_coder(protection, outputs, keys.index(key), names), labels)

    if isinstance(y, dict):
        return {key: changed(key, labels) for key, labels in y.items()}
    if len(keys) > 1:
        is_listed = isinstance(y, tuple | list) and len(y) == len(keys)
        return type(y)(map(changed, keys, y)) if is_listed else y
    return changed(keys[0], y)


def _coder(protection: Protection, outputs: Any, index: int, names: list[str]) -> _Coder:
    model = protection.model
    loss = losses.per_output(
        model, training_internals.compile_arguments(model).get("loss"), outputs
    )[index]
    kind = (
        loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    ).lower()
    ignored, recorded = losses.setting(loss, "ignore_class"), losses_of(protection, 0)[index:]
    if "binary" in kind or kind == "bce" or recorded and recorded[0].family == "sigmoid":
        spec, layer = keras.tree.flatten(outputs)[index], output_layers(model)[-1]
        shape = getattr(getattr(layer, "kernel", None) if spec is None else spec, "shape", ())
        is_one_unit = len(names) == 2 and tuple(shape[1:][-1:]) in ((), (1,))
        return _Coder(names, "number" if is_one_unit else "multi_hot", ignored)
    is_dense = "sparse" not in kind and ("categorical" in kind or kind.startswith("kl"))
    return _Coder(names, "one_hot" if is_dense else "number", ignored)


def _named(labels: np.ndarray, names: np.ndarray | None) -> np.ndarray:
    """From a dataset's own numbers, in any `label_mode` of Keras's."""
    if names is None or _has_text(labels):
        return labels
    rows = np.reshape(labels, (len(labels), -1))
    return names[rows.argmax(axis=1) if rows.shape[1] > 1 else rows[:, 0].astype(int)]


def _rows(labels: Any) -> list[Any]:
    return list(labels if isinstance(labels, list | tuple) else np.asarray(labels))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, _NESTED) and getattr(value, "ndim", 1) > 0:
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def _text(label: object) -> str:
    if _is_missing(label):
        raise ValueError("A label is missing (`None` or NaN). Leave out the rows that have none.")
    return label.decode() if isinstance(label, bytes) else str(label)


def _has_text(labels: Any) -> bool:
    dtype = getattr(labels, "dtype", None)
    if dtype is not None and getattr(dtype, "kind", "") not in ("O", "U", "S", "T"):
        if "string" not in str(dtype):
            return False
    # A missing label may come first, and an example may have no names at all.
    known = (x for x in _leaves(_rows(labels)) if not (isinstance(x, float) or _is_missing(x)))
    return isinstance(next(known, None), str | bytes)


def _is_missing(label: object) -> bool:
    return not isinstance(label, str) and str(label) in ("None", "nan", "<NA>")


class _Changed(keras.utils.PyDataset):
    def __init__(self, source: keras.utils.PyDataset, change: Callable[[Any], Any]) -> None:
        super().__init__(source.workers, source.use_multiprocessing, source.max_queue_size)
        self.source, self.change = source, change

    @property
    def num_batches(self) -> int | None:
        return self.source.num_batches

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Any:
        return self.change(self.source[index])

    def on_epoch_begin(self) -> None:
        self.source.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self.source.on_epoch_end()
