"""Inner layers whose outputs others depend on, and that are held as the model's outputs are."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_conceptor import backend
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import all_of, intercept
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state.output_loss import STABILITY, OutputLoss


def of_argument(model: keras.Model, stable: str | Sequence[str] | None) -> dict[str, float]:
    """What the state is to hold, from the argument of `protect`."""
    names: Any = stable if isinstance(stable, list | tuple) else [] if stable is None else [stable]
    for name in names:
        if len(_named(model, name)) != 1:
            raise ValueError(
                "`stable` must name layers or nested models, each by a name that no other has. "
                f"Received: {name!r}. The model has {[each.name for each in model.layers]!r:.300}"
            )
    return dict.fromkeys(names, 0.0)


@contextlib.contextmanager
def noting(protection: Protection) -> Iterator[dict[str, Tensor]]:
    """By name, the vectors that each example gets in the block, from all calls of that layer."""
    held, level = dict[str, Tensor](), backend.trace_level()

    def noted(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
        call = layer.call

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            outputs = call(*args, **kwargs)
            if backend.trace_level() == level:
                first = ops.cast(keras.tree.flatten(outputs)[0], "float32")
                vectors = ops.reshape(first, (ops.shape(first)[0], -1, first.shape[-1]))
                earlier = [held[layer.name]] if layer.name in held else []
                held[layer.name] = ops.concatenate([*earlier, vectors], axis=1)
            return outputs

        return intercept(layer, "call", stand_in)

    layers = [x for name in protection.state.stable for x in _named(protection.model, name)]
    with all_of([*map(noted, layers), *map(internals.without_remat, layers)]):
        yield held


def losses_of(protection: Protection, scale: float = 1.0) -> dict[str, OutputLoss]:
    """What holds each of them, in a model whose own loss has that scale."""
    return {
        name: OutputLoss("other", 2 * STABILITY * scale / spread**2, spread=spread)
        for name, spread in protection.state.stable.items()
        if spread
    }


def require_same_width(protection: Protection, layer: keras.Layer) -> None:
    """Raises if more units in this layer would make the vectors of a stable one longer."""
    for name in protection.state.stable:
        for owner in _named(protection.model, name):
            last = [x.layer for x in structure.matrices_of(owner)][-1:]
            if layer in last and not isinstance(layer, keras.layers.Embedding):
                raise ValueError(
                    f"Layer '{layer.name}' cannot grow: it makes the vectors of the stable layer "
                    f"'{name}', which would no longer fit those in an index."
                )


def _named(model: keras.Model, name: object) -> list[keras.Layer]:
    return [x for x in internals.all_layers(model) if x.name == name and x is not model]
