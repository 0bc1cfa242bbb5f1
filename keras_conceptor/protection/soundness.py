"""Keeping a model usable through errors, interrupts and NaN."""

import contextlib
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from keras_conceptor import _keras, backend
from keras_conceptor.memory import guard
from keras_conceptor.protection import optimizers, structure
from keras_conceptor.protection.state import Protection


def ruined_weight(model: keras.Model) -> str | None:
    """Names a weight that holds NaN, or that trains and holds infinity."""
    for layer in _keras.all_layers(model):
        for weight in (each for each in _keras.own_weights(layer) if "float" in each.dtype):
            values = np.array(weight)
            if not np.isfinite(values).all():
                if weight.trainable or np.isnan(values).any():
                    return f"weight '{weight.name}' of layer '{layer.name}'"
    return None


def require_sound(model: keras.Model) -> None:
    if name := ruined_weight(model):
        raise ValueError(
            f"The {name} holds NaN or infinity: training diverged. Call `rollback` or load the "
            "last good save, and lower the learning rate."
        )


class Lifeline:
    """Copies of a model's variables from the last moment at which they were sound.

    A JAX loop gives its arrays away to each step, so an error can leave the model with none.
    """

    def __init__(self, model: keras.Model, trains: bool) -> None:
        self.model, self.trains = model, trains
        self.changing: list[keras.Variable] = []
        kept = optimizers.rate_variables(model) if trains else []
        if keras.backend.backend() == "jax":
            kept += [*model.variables, *model.metrics_variables]
            for optimizer in optimizers.of(model) if trains else ():
                kept += optimizer.variables
        if trains:
            self.changing = [*structure.variables_of(model), *_keras.seed_states(model)]
        variables = {id(each): each for each in (*kept, *self.changing)}
        self.copies = {key: (each, _copy(each)) for key, each in variables.items()}
        self.guards = list(filter(None, map(guard.guard_of, self.changing)))

    def renew(self) -> None:
        self.copies |= {id(variable): (variable, _copy(variable)) for variable in self.changing}

    def restore(self) -> None:
        _keras.abandon_loop(self.model)
        for variable, value in self.copies.values():
            variable.assign(backend.copy(value))
        for each in self.guards:
            each.is_split = False
        for metric in (each for each in self.model.metrics_variables if _keras.is_lost(each)):
            metric.assign(ops.zeros(metric.shape, metric.dtype))
        if self.trains:
            optimizers.clear_state(self.model)
            Protection.of(self.model).forget_data()  # It may be what ruined the weights.

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """If the block fails, the weights stay as far as they came, if they are sound."""
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(RuntimeError):  # The arrays may be deleted.
                _keras.take_state_back(self.model)
            is_lost = any(_keras.is_lost(variable) for variable, _ in self.copies.values())
            if is_lost or self._is_torn(error) or (self.trains and ruined_weight(self.model)):
                self.restore()
            _keras.abandon_loop(self.model)
            if is_lost and isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None  # Keras's own tidying up tripped over the arrays.
            raise

    def _is_torn(self, error: BaseException) -> bool:
        """Whether a weight may lack its frozen part. A TensorFlow graph can stop anywhere."""
        in_graph = any(cls.__name__ == "OpError" for cls in type(error).__mro__)
        return any(each.is_split or (in_graph and each.splits) for each in self.guards)


def _copy(variable: keras.Variable) -> _keras.Tensor:
    return backend.copy(ops.convert_to_tensor(variable))
