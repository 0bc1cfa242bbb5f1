"""Giving each step on JAX its `FedBatch`, without reading anything back from the device.

A batch is seen on the host before Keras sends it over. What is sent along with it is split among
the devices as it is.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from keras_conceptor.backend import internals, training_internals


@contextlib.contextmanager
def feeding(model: keras.Model, from_arrays: bool) -> Iterator[Callable[..., Any]]:
    feeder, own = _Feeder(model), (lambda batch: batch) if from_arrays else _copied
    with training_internals.queueing_batches(model, feeder.take_from, own):
        yield feeder.call


class _Feeder:
    def __init__(self, model: keras.Model) -> None:
        self.model, self.queue = model, collections.deque[Any]()
        self.is_stacked = model.steps_per_execution > 1 and internals.STACKS_BATCHES
        self.fixed: list[keras.Variable] = []
        self.function: Callable[..., Any] | None = None

    def take_from(self, queue: collections.deque[Any]) -> None:
        self.queue = queue

    def call(self, feed: Any, function: Callable[..., Any], state: Any, batches: Any) -> Any:
        if function is not self.function:  # A model whose variables change is traced again.
            self.function, self.fixed = function, self.model.non_trainable_variables

        def fed(data: Any) -> Any:
            # `train_on_batch` has no queue, and waits for its step in any case.
            host = self.queue.popleft() if self.queue else data
            with training_internals.showing(
                self.fixed, state[1]
            ):  # The loop has taken their arrays.
                return self._execution(feed, data, host)

        # All are fed first, since the first step uses the state up.
        count = 1 if self.is_stacked else self.model.steps_per_execution
        return function(state, iter(list(map(fed, itertools.islice(batches, count)))))

    def _execution(self, feed: Any, data: Any, host: Any) -> Any:
        """Keras hands over the batches of one execution as a list, or stacked."""
        if self.is_stacked and isinstance(data, list):
            parts = (keras.tree.map_structure(_own_rows, each) for each in host)
            return type(data)(map(functools.partial(_fed, feed), data, parts))
        return _fed(feed, data, keras.tree.map_structure(_own_rows, host), self.is_stacked)


def _fed(feed: Any, data: Any, host: Any, is_stacked: bool = False) -> Any:
    first = next(each for each in keras.tree.flatten(data) if each is not None)
    axis, sharding = int(is_stacked), getattr(first, "sharding", None)
    mesh: Any = getattr(sharding, "mesh", None)
    names = (*getattr(sharding, "spec", ()), None, None)[axis]
    size, devices = first.shape[axis], math.prod(mesh.shape[x] for x in jax.tree.leaves(names))
    if is_stacked:
        steps = [jax.tree.map(lambda x, i=i: x[i], host) for i in range(len(first))]
        batch = jax.tree.map(lambda *x: np.stack(x), *(feed(x, size, devices) for x in steps))
    else:
        batch = feed(host, size, devices)
    if devices > 1:
        split = NamedSharding(mesh, PartitionSpec(*[None] * axis, names))
        batch = batch._replace(
            by_row=jax.tree.map(
                functools.partial(jax.make_array_from_process_local_data, split), batch.by_row
            ),
            replayed=jax.tree.map(
                lambda x: jax.make_array_from_callback(x.shape, split, x.__getitem__),
                batch.replayed,
            ),
        )
    return batch._replace(data=data)


def _copied(batch: Any) -> Any:
    """A batch may wait to be counted, while a generator fills the same arrays again."""
    return keras.tree.map_structure(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)


def _own_rows(array: Any) -> np.ndarray | None:
    """A part of a batch in NumPy: of one that spans processes, the rows that this one has."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        shards = {each.index[0].start or 0: each.data for each in array.addressable_shards}
        return np.concatenate([shards[start] for start in sorted(shards)])
    if array is None:
        return None
    return np.asarray(array.todense() if hasattr(array, "todense") else array)
