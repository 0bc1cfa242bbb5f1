"""The layer that closes a protected block."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_conceptor import _checks, _keras, maps
from keras_conceptor._keras import Tensor
from keras_conceptor.algebra import Conceptor
from keras_conceptor.layers.site import Site
from keras_conceptor.layers.state import HostWeight, TaskLayer
from keras_conceptor.maps.blocks import Block
from keras_conceptor.methods import ConceptorAidedBackprop, Method

DEFAULT_BUDGET_MB = 32.0
_MAX_DENSE_CONCEPTOR = 8192
_PROBES, _INCREMENT = 1, 2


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
            plus a diagonal.
        output_name: The name under which a `ConceptorModel` knows this layer's output, for
            losses, metrics and labels given by name. By default it is the layer's own.
    """

    _costly = ("conceptor", "input_conceptor")

    def __init__(
        self,
        aperture: float = 4.0,
        budget_mb: float = DEFAULT_BUDGET_MB,
        output_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.aperture = _checks.number("aperture", aperture, positive=True)
        self.budget_mb = _checks.number("budget_mb", budget_mb, positive=True)
        self.output_name = output_name
        _keras.set_untracked(self, "sites", [])
        _keras.set_untracked(self, "_source", lambda: None)

    sites: list[Site]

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
                "Sequential or functional model, which a subclassed model may then contain."
            )
        for index, site in enumerate(self.sites):
            site.allocate(self, f"{index}_", int(self._seed.value) + index)
            site.linear.kernel.regularizer = _SitePenalty(self, site)
            bias = site.linear.bias
            if bias is not None and bias.regularizer is not None:
                bias.regularizer = _OnIncrement(bias.regularizer, site.frozen_bias)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        self._ran_for_inference = not training
        return inputs

    def compute_output_spec(self, inputs: keras.KerasTensor, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def penalty(self) -> Tensor:
        kernels = ((site, site.linear.kernel) for site in self.sites)
        return sum(site.penalty(kernel) for site, kernel in kernels if kernel.trainable)

    def check_plain_training(self) -> None:
        if any(isinstance(site.method, ConceptorAidedBackprop) for site in self.sites):
            raise TypeError(
                f"Layer '{self.protected_layer().name}' has ConceptorAidedBackprop, which this "
                "model's training step cannot apply. Build the model as a ConceptorSequential or "
                "a ConceptorModel, or use TwoSidedRegularizer."
            )
        super().check_plain_training()

    def refresh(self) -> None:
        for index, site in enumerate(self.sites):
            site.refresh(self.random_generator(_PROBES, index))

    def start_task(self) -> None:
        for index, site in enumerate(self.sites):
            site.start_task(self.random_generator(_INCREMENT, index))

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().set_state(state)
        self.refresh()

    def get_config(self) -> dict[str, Any]:
        own = {"aperture": self.aperture, "budget_mb": self.budget_mb}
        return {**super().get_config(), **own, "output_name": self.output_name}

    def _host_weights(self) -> list[HostWeight]:
        return [weight for site in self.sites for weight in site.host.values()]

    def _saved_weights(self) -> dict[str, Any]:
        weights = super()._saved_weights()
        for index, site in enumerate(self.sites):
            weights |= {f"{index}_{key}": each for key, each in site.saved_weights().items()}
        return weights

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
        return Conceptor.from_correlation(site.moment(side).first(dim).dense(), self.aperture)

    def _find_block(self, tensor: keras.KerasTensor) -> None:
        followers: list[Any] = []
        layer, inputs = _keras.producer(tensor)
        while len(inputs) == 1 and _may_follow(layer):
            followers.insert(0, layer)
            layer, inputs = _keras.producer(inputs[0])
        if layer is None or layer is self.protected_layer():
            return
        where = f"ConceptorMemory '{self.name}' follows '{layer.name}'"
        if self.sites:
            raise ValueError(
                f"{where}, but it already closes '{self.protected_layer().name}'. "
                "Give each layer a ConceptorMemory of its own."
            )
        try:
            linears = maps.maps_of(layer)
        except maps.UnsupportedLayer as reason:
            raise ValueError(
                f"{where}, which it cannot protect: {reason}. Put the memory directly after a "
                "Dense, convolution, Embedding, EinsumDense or attention layer."
            ) from None
        sites = []
        for linear in linears:
            method = _method_of(linear, where)
            block = Block(linear, followers, method.excluded_activations)
            sites.append(Site(block, method, self.aperture, self.budget_mb))
        # Consolidation holds about four times the stored size: float64 sums, and their factors.
        size = 4 * sum(site.size_in_bytes() for site in sites)
        _checks.room(layer.name, size, "Give its ConceptorMemory a smaller `budget_mb`.")
        _keras.set_untracked(self, "sites", sites)
        # Behind a function, or Keras would save the layer a second time as part of this one.
        _keras.set_untracked(self, "_source", lambda: layer)


class _SitePenalty:
    """Takes a method's place on a kernel, and gives Keras the penalty of that kernel's site."""

    def __init__(self, memory: ConceptorMemory, site: Site) -> None:
        self.memory, self.site = memory, site

    def __call__(self, kernel: Tensor) -> Tensor:
        return self.memory.keras_loss(lambda: self.site.penalty(kernel))


class _OnIncrement:
    """Keeps a user's regularizer from wearing down the frozen part of a weight."""

    def __init__(self, regularizer: Any, frozen: keras.Variable) -> None:
        self.regularizer, self.frozen = regularizer, frozen

    def __call__(self, weight: Tensor) -> Tensor:
        return self.regularizer(keras.ops.subtract(weight, self.frozen))


def bound_memory(weight: Any) -> ConceptorMemory | None:
    """The memory that protects a kernel, if one does."""
    regularizer = getattr(weight, "regularizer", None)
    return regularizer.memory if isinstance(regularizer, _SitePenalty) else None


def _may_follow(layer: Any) -> bool:
    """Whether an operation can stand between a protected layer and its memory."""
    if isinstance(layer, TaskLayer | keras.Model) or maps.adapted_class(layer):
        return False
    return not any(isinstance(w.regularizer, Method) for w in getattr(layer, "variables", ()))


def _method_of(linear: maps.LinearMap, where: str) -> Method:
    if linear.bias is not None and isinstance(linear.bias.regularizer, Method):
        raise ValueError(
            f"{where}, which has a {type(linear.bias.regularizer).__name__} as "
            "`bias_regularizer`. Give it as `kernel_regularizer` alone: that covers the bias too."
        )
    if (other := bound_memory(linear.kernel)) is not None:
        raise ValueError(f"{where}, which '{other.name}' already closes. Remove one of the two.")
    if not isinstance(linear.kernel.regularizer, Method):
        argument = linear.kernel.name.replace("wise_kernel", "wise") + "_regularizer"
        raise ValueError(
            f"{where}, which has no conceptor regularizer, so nothing would protect it. "
            f"Give that layer `{argument}=TwoSidedRegularizer()`, or remove the memory."
        )
    return linear.kernel.regularizer
