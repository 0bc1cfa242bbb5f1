"""Language models: which models are, and which of their positions are padding."""

from typing import Any

import keras
import numpy as np

from keras_conceptor.observation import sizes


def predicts_words(model: keras.Model, shapes: sizes.Shapes) -> bool:
    """Whether the one output scores, at each position, the words of one of the model's tables."""
    return [len(each) for each in shapes] == [2] and shapes[0][1] in sizes.vocabulary_sizes(model)


def real_positions(model: keras.Model, x: Any) -> np.ndarray | None:
    """Sample weights that leave a language model's padding out, if its inputs say where that is."""
    # That is KerasHub's name. Its models' outputs carry no mask.
    mask = x.get("padding_mask") if isinstance(x, dict) else None
    if mask is None or "mask_positions" in x:  # A masked model answers at those alone.
        return None
    shapes = sizes.output_shapes(model, x)
    is_aligned = predicts_words(model, shapes) and mask.shape[1:] == shapes[0][:1]
    return (mask != 0).astype(np.float32) if is_aligned else None
