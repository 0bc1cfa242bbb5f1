"""Continual learning for Keras: new tasks without the old data, and without forgetting."""

from keras_conceptor import scenarios
from keras_conceptor._version import __version__ as __version__
from keras_conceptor.algebra import Conceptor, Correlation, best_aperture
from keras_conceptor.consolidation.fullness import CapacityWarning
from keras_conceptor.copying.export import export
from keras_conceptor.copying.strip import strip
from keras_conceptor.editing import (
    UnverifiedWarning,
    UpdateRejected,
    add_classes,
    add_words,
    blend,
    grow,
    merge,
    merge_classes,
    protect,
    remove_classes,
    rename_classes,
    rollback,
    split_class,
    trade_off,
    update,
)
from keras_conceptor.layers import ConceptorMemory, RidgeHead, TaskHeads
from keras_conceptor.methods import (
    ConceptorAidedBackprop,
    ConceptorRegularizer,
    TwoSidedRegularizer,
)
from keras_conceptor.protection.freezing import UnguardedWeightsWarning
from keras_conceptor.reviewing import Review, review
from keras_conceptor.reviewing.capacity import capacity
from keras_conceptor.reviewing.drift import DriftMonitor, DriftWarning, drift
from keras_conceptor.reviewing.history import history
from keras_conceptor.reviewing.summary import summary
from keras_conceptor.training.functions import BeginTask, begin_task, consolidate, select_task
from keras_conceptor.training.model import ConceptorModel, ConceptorSequential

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
    "DriftWarning",
    "Review",
    "RidgeHead",
    "TaskHeads",
    "TwoSidedRegularizer",
    "UnguardedWeightsWarning",
    "UnverifiedWarning",
    "UpdateRejected",
    "add_classes",
    "add_words",
    "begin_task",
    "best_aperture",
    "blend",
    "capacity",
    "consolidate",
    "drift",
    "export",
    "grow",
    "history",
    "merge",
    "merge_classes",
    "protect",
    "remove_classes",
    "rename_classes",
    "review",
    "rollback",
    "scenarios",
    "select_task",
    "split_class",
    "strip",
    "summary",
    "trade_off",
    "update",
]
