"""Making one protected model out of others, and taking an update back."""

from keras_conceptor.editing.grow import add_words, grow
from keras_conceptor.editing.merge import merge
from keras_conceptor.editing.protect import protect
from keras_conceptor.editing.taxonomy import (
    add_classes,
    merge_classes,
    remove_classes,
    rename_classes,
    split_class,
)
from keras_conceptor.editing.trade_off import trade_off
from keras_conceptor.editing.undo import blend, rollback
from keras_conceptor.editing.update import UnverifiedWarning, UpdateRejected, update

__all__ = [
    "UnverifiedWarning",
    "UpdateRejected",
    "add_classes",
    "add_words",
    "blend",
    "grow",
    "merge",
    "merge_classes",
    "protect",
    "remove_classes",
    "rename_classes",
    "rollback",
    "split_class",
    "trade_off",
    "update",
]
