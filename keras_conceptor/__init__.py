"""Continual learning for Keras: new tasks without the old data, and without forgetting."""

from keras_conceptor import scenarios
from keras_conceptor.algebra import Conceptor, Correlation, best_aperture
from keras_conceptor.diagnostics import DriftMonitor, capacity, drift, summary
from keras_conceptor.layers import ConceptorMemory, RidgeHead, TaskHeads
from keras_conceptor.methods import (
    ConceptorAidedBackprop,
    ConceptorRegularizer,
    TwoSidedRegularizer,
)
from keras_conceptor.surgery import export, grow, protect, strip
from keras_conceptor.training import (
    BeginTask,
    CapacityWarning,
    ConceptorModel,
    ConceptorSequential,
    UnguardedWeightsWarning,
    begin_task,
    consolidate,
    select_task,
)

__version__ = "0.1.0"

__all__ = [
    "BeginTask",
    "CapacityWarning",
    "Conceptor",
    "ConceptorAidedBackprop",
    "ConceptorMemory",
    "ConceptorModel",
    "ConceptorRegularizer",
    "ConceptorSequential",
    "Correlation",
    "DriftMonitor",
    "RidgeHead",
    "TaskHeads",
    "TwoSidedRegularizer",
    "UnguardedWeightsWarning",
    "begin_task",
    "best_aperture",
    "capacity",
    "consolidate",
    "drift",
    "export",
    "grow",
    "protect",
    "scenarios",
    "select_task",
    "strip",
    "summary",
]
