"""The layer that closes a protected block."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_conceptor import _checks, adapters
from keras_conceptor.adapters.blocks import Block
from keras_conceptor.algebra import Conceptor
from keras_conceptor.backend import internals
from keras_conceptor.backend.internals import Tensor
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.methods import Method
from keras_conceptor.state import guard, records
from keras_conceptor.state.matrix_site import DEFAULT_BUDGET_MB, MatrixSite
from keras_conceptor.state.records import Arrays

_MAX_DENSE_CONCEPTOR = 8192


@keras.saving.register_keras_serializable("keras_conceptor")
class ConceptorMemory(TaskLayer):
    """Remembers what earlier tasks did with the nearest layer before it that has a regularizer.

    It passes its input through unchanged, and owns that layer's frozen weights and statistics.
    Activation, normalization, dropout and pooling layers may stand between the two.

    ```python
    x = Conv2D(32, 3, kernel_regularizer=TwoSidedRegularizer())(x)
    x = ReLU()(BatchNormalization()(x))
    x = ConceptorMemory()(x)
    ```

    Args:
        aperture: How readily a direction counts as used. Larger protects more.
            `TwoSidedRegularizer` does not depend on it.
        budget_mb: The most that any one of the four statistics may take, in MiB. The default
            holds a full matrix for up to 2,895 inputs. A wider side is kept as a low-rank matrix
            plus a diagonal. `None` shares the budget of the whole model, as `protect` does.
        output_name: The name under which a `ConceptorModel` knows this layer's output, for
            losses, metrics and labels given by name. By default it is the layer's own.
    """

    _costly = ("conceptor", "input_conceptor")

    def __init__(
        self,
        aperture: float = 4.0,
        budget_mb: float | None = DEFAULT_BUDGET_MB,
        output_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.aperture = _checks.number("aperture", aperture, positive=True)
        self.budget_mb = _checks.optional_size("budget_mb", budget_mb)
        self.output_name = output_name
        internals.set_untracked(self, "sites", [])
        internals.set_untracked(self, "_source", lambda: None)

    sites: list[MatrixSite]

    def protected_layer(self) -> keras.Layer:
        return self._source()

    @property
    def conceptor(self) -> Conceptor:
        """The space that the block's outputs took on finished tasks."""
        return self._conceptor("outputs")

    @property
    def input_conceptor(self) -> Conceptor:
        """The space that the block's inputs took. With a bias, the last coordinate is its 1."""
        return self._conceptor("inputs")

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, keras.KerasTensor):
            self._find_block(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def get_build_config(self) -> None:
        """None, or loading would build the memory before it is connected to its block."""

    def build(self, input_shape: Any) -> None:
        if not self.sites:
            raise ValueError(
                f"ConceptorMemory '{self.name}' cannot see the layer before it. Use it in a "
                "Sequential or functional model. A subclassed model needs no memories: give it "
                "to `protect`."
            )
        for site in self.sites:
            site.bind()

    @property
    def variables(self) -> list[keras.Variable]:
        return [*super().variables, *(each for site in self.sites for each in site.variables)]

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        self.usage.note_call(training)
        return inputs

    def compute_output_spec(self, inputs: keras.KerasTensor, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_state(self) -> Arrays:
        state = super().get_state()
        for index, site in enumerate(self.sites):
            state |= records.under(f"{index}_", site.get_state())
        return state

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        for index, site in enumerate(self.sites):
            site.progress = self.progress
            site.set_state(records.part(f"{index}_", state))
            site.resume()

    def get_config(self) -> dict[str, Any]:
        own = {"aperture": self.aperture, "budget_mb": self.budget_mb}
        return {**super().get_config(), **own, "output_name": self.output_name}

    def _conceptor(self, side: str) -> Conceptor:
        if len(self.sites) != 1 or self.sites[0].linear.groups:
            raise ValueError(
                f"ConceptorMemory '{self.name}' does not close a single matrix, so it has no "
                "single conceptor. `capacity(model)` gives the spectrum of each."
            )
        site = self.sites[0]
        dim = site.matrix_shape[-2 if side == "inputs" else -1]
        if dim > _MAX_DENSE_CONCEPTOR:
            raise ValueError(
                f"The {side} of layer '{site.linear.layer.name}' have {dim} dimensions, too many "
                "for a full conceptor. `capacity(model)` gives the spectrum."
            )
        return Conceptor.from_correlation(site.moment(side).dense()[:dim, :dim], self.aperture)

    def _find_block(self, tensor: keras.KerasTensor) -> None:
        followers: list[Any] = []
        layer, inputs = internals.producer(tensor)
        while len(inputs) == 1 and _may_follow(layer):
            followers.insert(0, layer)
            layer, inputs = internals.producer(inputs[0])
        if layer is None or layer is self.protected_layer():
            return
        where = f"ConceptorMemory '{self.name}' follows '{layer.name}'"
        if self.sites:
            raise ValueError(
                f"{where}, but it already closes '{self.protected_layer().name}'. "
                "Give each layer a ConceptorMemory of its own."
            )
        try:
            linears = adapters.maps_of(layer)
        except adapters.UnsupportedLayer as reason:
            raise ValueError(
                f"{where}, which it cannot protect: {reason}. Put the memory directly after a "
                "Dense, convolution, Embedding, EinsumDense, attention or recurrent layer."
            ) from None
        sites: list[MatrixSite] = []
        for linear in linears:
            # A recurrent layer's `kernel_regularizer` covers its other kernel too.
            is_recurrent = sites and isinstance(layer, keras.layers.RNN)
            method = sites[0].method if is_recurrent else _method_of(linear, where)
            block, seed = Block(linear, followers, method.excluded_activations), self._seed
            sites.append(
                MatrixSite(block, method, seed + len(sites), self.aperture, self.budget_mb)
            )
            sites[-1].memory, sites[-1].progress, sites[-1].usage = self, self.progress, self.usage
            sites[-1].require_room()
        internals.set_untracked(self, "sites", sites)
        # Behind a function, or Keras would save the layer a second time as part of this one.
        internals.set_untracked(self, "_source", lambda: layer)


def _may_follow(layer: Any) -> bool:
    """Whether an operation can stand between a protected layer and its memory."""
    if isinstance(layer, TaskLayer | keras.Model) or adapters.adapted_class(layer):
        return False
    if adapters.is_attention(layer):
        return False
    return not any(isinstance(w.regularizer, Method) for w in getattr(layer, "variables", ()))


def _method_of(linear: adapters.LinearMap, where: str) -> Method:
    if linear.bias is not None and isinstance(linear.bias.regularizer, Method):
        raise ValueError(
            f"{where}, which has a {type(linear.bias.regularizer).__name__} as "
            "`bias_regularizer`. Give it as `kernel_regularizer` alone: that covers the bias too."
        )
    for site in guard.sites_on([linear.kernel]):
        other = "`protect`" if site.memory is None else f"'{site.memory.name}'"
        raise ValueError(f"{where}, which {other} already closes. Remove one of the two.")
    if not isinstance(linear.kernel.regularizer, Method):
        argument = linear.kernel.name.replace("wise_kernel", "wise") + "_regularizer"
        raise ValueError(
            f"{where}, which has no conceptor regularizer, so nothing would protect it. "
            f"Give that layer `{argument}=TwoSidedRegularizer()`, or remove the memory."
        )
    return linear.kernel.regularizer
