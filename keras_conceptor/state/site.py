"""What every protected weight has: the value that it had, and a penalty for leaving it."""

import itertools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import backend
from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.methods.base import Method
from keras_conceptor.state import guard
from keras_conceptor.state.progress import Progress
from keras_conceptor.state.records import Arrays

# TensorFlow keeps int32 variables on the host, where an XLA step on a GPU cannot read them.
_COUNTER = "int64" if keras.backend.backend() == "tensorflow" else "int32"
# A state tree takes no two variables of one name.
_NUMBERS = itertools.count()


class Site:
    """One weight, or a kernel with its bias, however often the model uses it.

    Attributes:
        method: The `methods.Method` that protects it.
        anchor: The weights at the last `consolidate`; none before the first.
        offset: From there to the centre of the penalty. It is empty unless a file has one.
        frozen: That centre, as variables: the frozen part of each weight.
        cache: What else a step reads. It is derived from the statistics when training starts.
        task_weight: The sum of the weights of all finished tasks.
        curvature_scale: The factor in its statistics for what one weight at a time cannot see.
        memory: The layer that saves this site, if the model does not do so itself.
    """

    def __init__(
        self, layer: keras.Layer, weights: list[keras.Variable], method: Method, seed: int
    ) -> None:
        self.layer, self.weights, self.method, self.seed = layer, weights, method, seed
        self.progress, self.usage = Progress(), guard.Usage()
        self.memory: keras.Layer | None = None
        self.anchor: list[np.ndarray] = []
        self.offset: list[np.ndarray] = []
        self.frozen: list[keras.Variable] = []
        self.cache: dict[str, keras.Variable] = {}
        self.task_weight, self.curvature_scale, self.is_stale = 0.0, 1.0, False
        self._is_put_off = False
        # A seed and the number of steps taken. Keras would not save a SeedGenerator.
        self.clock = self._variable("clock", np.array([seed, 0]), _COUNTER)
        #: What the penalty counts beside replay, which guards the same tasks.
        self.strength = self._variable("strength", np.ones(()))

    @property
    def pairs(self) -> list[tuple[keras.Variable, keras.Variable]]:
        """Each weight with its frozen part."""
        return list(zip(self.weights, self.frozen, strict=False))

    @property
    def guarded(self) -> list[keras.Variable]:
        """All the variables whose change is penalized."""
        return self.weights

    @property
    def carrier(self) -> keras.Variable | None:
        """The one whose regularizer gives the penalty; none if nothing trains."""
        return next((each for each in self.guarded if each.trainable), None)

    @property
    def variables(self) -> list[keras.Variable]:
        self._catch_up()
        return [self.clock, self.strength, *self.frozen, *self.cache.values()]

    def bind(self) -> None:
        """Makes the site the regularizer of its weights, and makes what a step will read."""
        for variable in self.guarded:
            own = variable.regularizer
            own = None if hasattr(own, "increment_regularizer") else own
            guarded = guard.guard_of(variable) or guard.Guard(variable, own)
            guarded.variable = variable
            guarded.sites += [] if self in guarded.sites else [self]
        shapes = [tuple(weight.shape) for weight in self.weights]
        if [tuple(each.shape) for each in self.frozen] != shapes:
            self.frozen = [self._variable("frozen", np.zeros(shape)) for shape in shapes]
        known, self.cache = self.cache, {}
        for name, shape in self.cache_shapes().items():
            if name not in known or tuple(known[name].shape) != shape:
                known[name], self.is_stale = self._variable(name, np.zeros(shape, "f4")), True
            self.cache[name] = known[name]

    def unbind(self) -> None:
        for guarded in filter(None, map(guard.guard_of, self.guarded)):
            guarded.sites = [site for site in guarded.sites if site is not self]
            if not guarded.sites:
                guarded.release()

    def scale(self, factor: Tensor) -> Tensor:
        """What the penalty counts in a step that scales those in the units of the loss so."""
        return self.strength.value * ops.cast(factor, self.strength.dtype)

    def live_values(self) -> list[np.ndarray]:
        return [np.array(weight) for weight in self.weights]

    def centre(self) -> list[np.ndarray]:
        if not self.offset:
            return self.anchor or [np.zeros(w.shape, w.dtype) for w in self.weights]
        return [a + b.astype(a.dtype) for a, b in zip(self.anchor, self.offset, strict=True)]

    def random_generator(self, *purpose: int) -> np.random.Generator:
        """Randomness that depends on saved state alone, so that a resumed run repeats it."""
        return np.random.default_rng([self.seed, self.progress.consolidations, *purpose])

    def note_curvature_scale(self, curvature_scale: float, weight: float, decay: float) -> None:
        """Before a task is absorbed: keeps the mean over tasks."""
        share = weight / (decay * self.task_weight + weight)
        self.curvature_scale += share * (curvature_scale - self.curvature_scale)

    def rewind_clock(self) -> None:
        self.clock.assign(np.array([self.random_generator(0).integers(2**30), 0]))

    def refresh(self) -> None:
        """Derives the cache from the statistics, if they have changed."""
        self._is_put_off = False
        self.bind()
        if self.is_stale:
            arrays = self.prepare() if self.task_weight else {}
            for name, variable in self.cache.items():
                array = np.asarray(arrays.get(name, np.zeros(variable.shape)), variable.dtype)
                missing = np.subtract(variable.shape, array.shape)
                array = np.pad(array, [(0, n) for n in missing]) if any(missing) else array
                variable.assign(backend.to_device(array))
            self.is_stale = False

    def resume(self) -> None:
        """After a load. If a task is open, a loop of the user's own may go on with it at once.

        A model that only predicts needs no cache, so `refresh` waits until a loop asks for the
        variables or for the penalty, unless one is under way.
        """
        self._is_put_off = self.progress.open is not None
        is_asked = self.usage.managed or self.usage.by_hand
        if self._is_put_off and (is_asked or backend.num_replicas() > 1):
            self.refresh()

    def _catch_up(self) -> None:
        if self._is_put_off and not (self.usage.managed or internals.is_stateless()):
            with backend.outside_trace():
                self.refresh()

    def keras_loss(self) -> Tensor:
        self._catch_up()
        return guard.keras_loss(self)

    def get_state(self) -> Arrays:
        state = {"task_weight": np.array(self.task_weight), "seed": np.array(self.seed)}
        state["allowance"] = np.array(self.curvature_scale)
        state |= {f"anchor_{index}": each for index, each in enumerate(self.anchor)}
        state |= {f"offset_{index}": each for index, each in enumerate(self.offset)}
        return {**state, "clock": np.array(self.clock).astype(np.int64)}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        anchor, offset = (
            [state[key] for i in range(2) if (key := f"{name}_{i}") in state]
            for name in ("anchor", "offset")
        )
        expected = [tuple(weight.shape) for weight in self.weights]
        if anchor and [each.shape for each in anchor] != expected:
            raise ValueError(
                f"Layer '{self.layer.name}' has weights of shapes {expected}, and the file has a "
                f"memory for {[each.shape for each in anchor]}. Build the model as it was when it "
                "was saved."
            )
        self.seed, self.task_weight = int(state["seed"]), float(state["task_weight"])
        self.curvature_scale = float(state["allowance"])
        self.clock.assign(state["clock"].astype(self.clock.dtype))
        self.settle(anchor, offset)

    def settle(self, anchor: list[np.ndarray], offset: list[np.ndarray]) -> None:
        # Half precision keeps files small, and is ample for a difference.
        self.anchor, self.offset = anchor, [each.astype(np.float16) for each in offset]
        self.is_stale = True
        self.bind()
        for frozen, value in zip(self.frozen, self.centre(), strict=True):
            frozen.assign(backend.to_device(value.copy()))

    def _variable(self, name: str, value: np.ndarray, dtype: str | None = None) -> keras.Variable:
        return keras.Variable(
            lambda shape, dtype: backend.to_device(value.astype(dtype, copy=False)),
            value.shape,
            dtype or self.weights[0].dtype,
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name=f"conceptor_{name}_{next(_NUMBERS)}",
        )

    def cache_shapes(self) -> dict[str, tuple[int, ...]]:
        raise NotImplementedError

    def prepare(self) -> Arrays:
        """The cache's values. An array that is too small is filled up with zeros."""
        raise NotImplementedError

    def penalty(self, remembers: bool = True, factor: Tensor = 1.0) -> Tensor:
        """What the site adds to the loss.

        Args:
            remembers: If false, what needs statistics is left out.
            factor: On the part that is in the units of the loss.
        """
        raise NotImplementedError

    def absorb(self, statistics: Any, weight: float, decay: float) -> None:
        """Ends a task: adds its statistics, and moves the frozen part."""
        raise NotImplementedError

    def rise(self) -> float:
        """The estimated rise of the finished tasks' summed loss since the last `consolidate`."""
        raise NotImplementedError

    def stored_bytes(self) -> int:
        """The size of the statistics in a file."""
        raise NotImplementedError
