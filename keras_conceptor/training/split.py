"""What a training step does to the weights around the optimizer, on any backend."""

from collections.abc import Callable

import keras
from keras import ops

from keras_conceptor import _keras
from keras_conceptor._keras import Tensor
from keras_conceptor.layers import TaskHeads
from keras_conceptor.methods import ConceptorAidedBackprop
from keras_conceptor.training import optimizers, structure

Reader = Callable[[keras.Variable], Tensor]


class Split:
    """A layer's weight holds frozen part plus increment, so that the layer can stay a stock one.

    Attributes:
        shifted: Variables with the frozen part to take off them while the optimizer runs.
        projected: Weights whose update `project` corrects.
    """

    def __init__(self, model: keras.Model) -> None:
        optimizer = optimizers.inner(model.optimizer)
        self.shifted = optimizers.split_weights(model)
        self._sites = [
            (site, site.method)
            for site in structure.sites_of(model)
            if isinstance(site.method, ConceptorAidedBackprop) and site.linear.kernel.trainable
        ]
        self._hastened = [
            (weight, heads.rate_factor)
            for heads in structure.layers_of(model, TaskHeads)
            for weight in heads.trainable_weights
            if heads.rate_factor != 1
        ]
        self.projected = [weight for site, _ in self._sites for weight, _ in site.pairs]
        self.projected += [weight for weight, _ in self._hastened]
        if optimizer.use_ema and self._sites:
            raise ValueError(
                f"Layer '{self._sites[0][0].linear.layer.name}' has ConceptorAidedBackprop, and "
                "`use_ema=True` would average updates before they are projected. Turn it off."
            )
        if optimizer.use_ema:
            # Keras copies the averages over the weights outside the step, so they hold totals too.
            self.shifted += [(_keras.moving_average(optimizer, w), f) for w, f in self.shifted]

    def project(self, before: Reader, after: Reader) -> list[tuple[keras.Variable, Tensor]]:
        """New values for `projected`: a head's update scaled, and CAB's kept off old inputs."""
        values = [(w, before(w) + factor * (after(w) - before(w))) for w, factor in self._hastened]
        for site, method in self._sites:
            weights = [weight for weight, _ in site.pairs]
            update = site.join([after(weight) - before(weight) for weight in weights], ops)
            cache = {name: after(variable) for name, variable in site.cache.items()}
            used = site.split(method.used_part(cache, update), ops)
            values += [(w, after(w) - part) for w, part in zip(weights, used, strict=True)]
        return values
