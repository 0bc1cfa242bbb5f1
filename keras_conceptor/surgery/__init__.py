"""Making one protected model out of others, and taking an update back."""

from keras_conceptor.surgery.grow import add_classes, add_words, grow
from keras_conceptor.surgery.merge import merge
from keras_conceptor.surgery.protect import protect
from keras_conceptor.surgery.trade_off import trade_off
from keras_conceptor.surgery.undo import blend, rollback
from keras_conceptor.surgery.update import UpdateRejected, update

__all__ = [
    "UpdateRejected",
    "add_classes",
    "add_words",
    "blend",
    "grow",
    "merge",
    "protect",
    "rollback",
    "trade_off",
    "update",
]
