"""The methods that protect a layer, one in each file. All attach as a `kernel_regularizer`."""

from keras_conceptor.methods.backprop import ConceptorAidedBackprop
from keras_conceptor.methods.base import Method
from keras_conceptor.methods.conceptor import ConceptorRegularizer
from keras_conceptor.methods.two_sided import TwoSidedRegularizer

__all__ = ["ConceptorAidedBackprop", "ConceptorRegularizer", "Method", "TwoSidedRegularizer"]
