"""The layers that hold what a model remembers."""

from keras_conceptor.layers.heads import TaskHeads
from keras_conceptor.layers.memory import ConceptorMemory
from keras_conceptor.layers.ridge import RidgeHead

__all__ = ["ConceptorMemory", "RidgeHead", "TaskHeads"]
