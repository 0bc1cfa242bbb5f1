"""Judging whether an update is safe to ship."""

from keras_conceptor.reviewing.judging import review
from keras_conceptor.reviewing.report import Review

__all__ = ["Review", "review"]
