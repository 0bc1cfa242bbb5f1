"""The models, their training step, and the life of a task."""

from keras_conceptor.training.consolidation import CapacityWarning, consolidate
from keras_conceptor.training.models import ConceptorModel, ConceptorSequential
from keras_conceptor.training.structure import UnguardedWeightsWarning
from keras_conceptor.training.tasks import BeginTask, begin_task, select_task

__all__ = [
    "BeginTask",
    "CapacityWarning",
    "ConceptorModel",
    "ConceptorSequential",
    "UnguardedWeightsWarning",
    "begin_task",
    "consolidate",
    "select_task",
]
