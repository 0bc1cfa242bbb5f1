"""Giving each step on TensorFlow its `FedBatch`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_conceptor.backend.internals import Tensor

#: Takes this process's part of a batch in NumPy, the size of the whole batch, and the number of
#: devices that share it. Gives a `FedBatch`.
Feed = Callable[[Any, int, int], Any]
#: Takes a `Feed`, the model's `train_function` and its arguments, and makes that call.
Caller = Callable[..., Any]


@contextlib.contextmanager
def feeding(model: keras.Model, from_arrays: bool) -> Iterator[Caller]:
    """Around `fit` or `train_on_batch`. In the calls made with it, a step gets a `FedBatch`.

    Args:
        from_arrays: Whether Keras cuts the batches itself, and so knows if the last is short.
    """

    def spread(arrays: Any, ends: Any) -> Any:
        return model.distribute_strategy.experimental_distribute_values_from_function(
            lambda at: keras.tree.map_structure(
                lambda x: tf.constant(np.split(x, ends)[at.replica_id_in_sync_group]), arrays
            )
        )

    def fed(feed: Feed, data: Any) -> Any:
        host, first = keras.tree.map_structure(to_numpy, data), tf.nest.flatten(data)[0]
        shards = first.values if isinstance(first, tf.distribute.DistributedValues) else ()
        size = len(next(each for each in keras.tree.flatten(host) if each is not None))
        batch = feed(host, size, len(shards) or 1)._replace(data=data)
        if not shards:
            return batch
        ends = np.cumsum([each.shape[0] for each in shards])[:-1]
        return batch._replace(
            by_row=spread(batch.by_row, ends), replayed=spread(batch.replayed, len(shards))
        )

    def call(feed: Feed, function: Callable[..., Any], iterator: Any) -> Any:
        batches = list(itertools.islice(iterator, model.steps_per_execution))
        if not batches:
            raise StopIteration
        if model.run_eagerly or len(batches) > 1:
            return function(fed(feed, data) for data in batches)
        specs = tf.nest.flatten(getattr(iterator, "element_spec", ()) if from_arrays else ())
        any_size = any(isinstance(x, tf.TensorSpec) and x.shape[0] is None for x in specs[:1])
        step = vars(function).setdefault("flat", _FlatStep(function))
        return step(fed(feed, batches[0]), any_size)

    yield call


class _FlatStep:
    """Calls a `train_function` on one batch, by a trace that takes a flat list of tensors.

    TensorFlow would take longer to check the structure of a `FedBatch` than to run a small step.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.by_outline: dict[str, Any] = {}
        self.by_shapes: dict[Any, Any] = {}
        self.last: dict[int, tuple[Any, Tensor]] = {}

    def __call__(self, batch: Any, any_size: bool) -> Any:
        """With `any_size`, one trace serves the short batch at the end of an epoch too."""
        leaves = [each for each in tf.nest.flatten(batch) if each is not None]
        if not all(isinstance(each, np.ndarray | tf.Tensor) for each in leaves):
            return self.function(iter([batch]))
        # Most arrays are those of the last step, and need not be sent to the device again.
        self.last = {id(x): self.last.get(id(x)) or (x, tf.convert_to_tensor(x)) for x in leaves}
        tensors = [self.last[id(each)][1] for each in leaves]
        form = (repr(_outline(batch.data)), *map(type, batch.by_row), bool(batch.replayed))
        key = (form, *((each.dtype, *each.shape.as_list()) for each in tensors))
        if key not in self.by_shapes:
            outline = _outline(batch)
            traced = self.by_outline.setdefault(
                repr(outline), traced_function(self._taking_flat(outline))
            )
            by_row = set(map(id, tf.nest.flatten((batch.data, batch.by_row)) if any_size else ()))
            specs = (
                tf.TensorSpec([None, *x.shape[1:]] if id(leaf) in by_row else x.shape, x.dtype)
                for leaf, x in zip(leaves, tensors, strict=True)
            )
            self.by_shapes[key] = traced.get_concrete_function(*specs)
        return self.by_shapes[key]._call_flat(tensors, self.by_shapes[key].captured_inputs)

    def _taking_flat(self, outline: Any) -> Callable[..., Any]:
        def step(*tensors: Tensor) -> Any:
            given = iter(tensors)
            batch = tf.nest.map_structure(lambda is_set: next(given) if is_set else None, outline)
            return self.function(iter([batch]))

        return step


def _outline(tree: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: leaf is not None, tree)


def to_numpy(tensor: Any) -> np.ndarray | None:
    """A part of a batch, from whatever devices it is on."""
    if isinstance(tensor, tf.distribute.DistributedValues):
        return np.concatenate([keras.ops.convert_to_numpy(each) for each in tensor.values])
    if tensor is None or isinstance(tensor, tf.experimental.Optional):
        return None
    return tensor.numpy() if isinstance(tensor, tf.Tensor) else keras.ops.convert_to_numpy(tensor)


def traced_function(function: Callable[..., Any]) -> Any:
    # TensorFlow counts traces by code object, and would warn of unrelated closures' as of one's.
    return tf.function(functools.partial(function), autograph=False, reduce_retracing=True)
