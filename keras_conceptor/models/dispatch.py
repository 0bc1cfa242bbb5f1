"""Which part of a model carries the state of the whole, and what happens when that arrives."""

import keras

from keras_conceptor import _keras
from keras_conceptor.growth import resizing
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.memory.holder import Holder
from keras_conceptor.memory.progress import Progress
from keras_conceptor.memory.records import State
from keras_conceptor.models import attaching
from keras_conceptor.protection import legacy, structure, transfer
from keras_conceptor.protection.state import Notes, Protection
from keras_conceptor.training import tasks


class ModelDispatch:
    def courier(self, model: keras.Model) -> Holder | None:
        """It must be read before the optimizer, and be there in a plain clone of the model too."""
        if isinstance(model, Holder) and not structure.has_graph(model):
            return model
        holders = structure.layers_of(model, Holder)
        return next(
            (x for x in holders if isinstance(x, TaskLayer)), holders[0] if holders else None
        )

    def send(self, model: keras.Model) -> State:
        Protection.start(model)
        return transfer.get_state(Protection.of(model))

    def receive(self, model: keras.Model, courier: Holder, state: State, own: State) -> None:
        Protection.start(model)
        protection, saved = Protection.of(model), Progress.from_state(state or own)
        if protection.fitting is not None:
            _require_moment(saved, protection.fitting)
        began = _moment_of_stock_fit(protection)
        if saved.finished or saved.pretrained:
            attaching.adopt(model)
        if state:
            _match_widths(protection, transfer.notes_in(state))
            transfer.set_state(protection, state)
        elif int(own["format_version"]) == 1:
            _match_widths(protection, Notes())
            legacy.set_state(protection, saved)
        courier.set_state(own)
        if began is not None:  # Only now, since Keras would load the other layers all the same.
            _require_moment(saved, began)
            model.make_train_function()

    def intercept(self, *methods: str) -> None:
        """Has a plain model carry its tasks, if Keras is running one of these methods of it.

        Keras's own method goes on afterwards, and finds nothing left to change.
        """
        model = _keras.model_calling(*methods)
        if model is None or isinstance(model, Holder):
            return
        attaching.adopt(model)
        for name in (each for each in methods if each.startswith("set_")):
            if arguments := _keras.arguments_of_call(model, name):
                getattr(model, name)(*arguments)


def _match_widths(protection: Protection, saved: Notes) -> None:
    """Gives the model the classes, words and neurons that it had when it was saved."""
    notes = protection.notes
    if saved.growth == notes.growth:
        return
    if protection.is_fitting:
        raise ValueError(
            "The checkpoint has other classes, words or neurons than the model that `fit` is "
            "training. Load it before `fit`, or give each update a backup folder of its own."
        )
    if any(
        change["layer"] >= len(resizing.candidates(protection.model)) for change in saved.growth
    ):
        raise transfer.other_layers(protection.model)
    notes.inputs = saved.inputs or notes.inputs
    resizing.match(protection.model, notes.growth, saved.growth)
    notes.growth = saved.growth


def _require_moment(saved: Progress, moment: tuple[int, int | None]) -> None:
    if saved.moment != moment:
        raise ValueError(tasks.wrong_checkpoint(saved.open, moment[1]))


def _moment_of_stock_fit(protection: Protection) -> tuple[int, int | None] | None:
    """When Keras's own `fit` began, if that is running, as in an untouched plain model."""
    model = protection.model
    if protection.is_fitting or _keras.model_calling("fit") is not model:
        return None
    run = getattr(model, "history", None)  # Each `fit` has its own.
    caches = protection.caches
    if caches.stock_fit is None or caches.stock_fit[0] is not run:
        caches.stock_fit = (run, protection.progress.moment)
    return caches.stock_fit[1]
