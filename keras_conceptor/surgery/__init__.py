"""Making one model out of another. The original is never changed."""

from keras_conceptor.surgery.export import export
from keras_conceptor.surgery.grow import grow
from keras_conceptor.surgery.protect import protect
from keras_conceptor.surgery.strip import strip

__all__ = ["export", "grow", "protect", "strip"]
