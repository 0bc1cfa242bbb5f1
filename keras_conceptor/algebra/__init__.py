"""Conceptors and second moments, in NumPy float64. Nothing here knows Keras."""

from keras_conceptor.algebra.conceptor import Conceptor, Correlation, best_aperture

__all__ = ["Conceptor", "Correlation", "best_aperture"]
