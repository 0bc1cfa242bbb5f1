"""Seeing forgetting without the old data."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _display
from keras_conceptor.algebra.moments import Factored
from keras_conceptor.layers.site import Site
from keras_conceptor.training import structure

_PROBES = 1024


class DriftReport(dict[str, float]):
    """By layer, the estimated rise of the finished tasks' mean loss. It prints as a table."""

    @property
    def total(self) -> float:
        return float(sum(self.values()))

    def __repr__(self) -> str:
        rows = [(name, f"{value:.4g}") for name, value in (*self.items(), ("total", self.total))]
        return _display.table(("Layer", "Rise in old loss"), rows)


def drift(model: keras.Model) -> DriftReport:
    """Estimates how much the loss on finished tasks has risen since the last `consolidate`.

    Call it before consolidating the open task, which makes today's weights the reference. It
    works with every method, and with `gamma=0`. Layers with no memory are not seen.
    """
    sites = structure.named_sites(model)
    return DriftReport((name, _Gauge(site).read()) for name, site in sites.items())


class DriftMonitor(keras.callbacks.Callback):
    """Adds `drift` to each epoch's logs. Put it before callbacks that monitor it.

    Attributes:
        reports: The `DriftReport` of each epoch of the latest `fit`.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        self._gauges = {name: _Gauge(s) for name, s in structure.named_sites(self.model).items()}
        self.reports: list[DriftReport] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.reports.append(DriftReport((k, gauge.read()) for k, gauge in self._gauges.items()))
        if logs is not None:
            logs["drift"] = self.reports[-1].total


class _Gauge:
    """`½ E[Δᵀ G Δ]` on probes of its own, so that it is not the number that training minimized."""

    def __init__(self, site: Site) -> None:
        self.site = site
        mean, spread = site.probe_distribution()
        self.curvature: Factored = site.moment("curvature")
        rng = np.random.default_rng(0)
        self.variance = spread.diagonal
        self.probes = None
        if spread.factor.shape[-1]:
            noise = rng.standard_normal((_PROBES, spread.factor.shape[-1]))
            probes = mean + noise @ spread.factor.mT
            probes += np.sqrt(spread.diagonal)[..., None, :] * rng.standard_normal(probes.shape)
            self.probes = ops.convert_to_tensor(probes, site.frozen_kernel.dtype)

    def read(self) -> float:
        site = self.site
        if not site.task_weight:
            return 0.0
        if self.probes is None:  # An embedding: one probe per word, as often as it was seen.
            increment = np.array(site.linear.kernel) - np.array(site.frozen_kernel)
            change = increment * np.sqrt(self.variance)[:, None]
        else:
            new = site.respond(self.probes, site.linear.kernel, site.linear.bias)
            old = site.respond(self.probes, site.frozen_kernel, site.frozen_bias)
            change = np.array(site.block.activate(new) - site.block.activate(old)) / _PROBES**0.5
        strong = np.sum((change @ self.curvature.factor) ** 2)
        rest = np.sum(change**2 * self.curvature.diagonal[..., None, :])
        return float(strong + rest) / (2 * site.task_weight)
