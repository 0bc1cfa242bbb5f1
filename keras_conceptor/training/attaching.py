"""Making any model a `Continual` one, by a subclass of its own class that has the same name."""

import functools
from typing import Any

import keras

from keras_conceptor.backend import internals
from keras_conceptor.copying.strip import strip
from keras_conceptor.protection import hooks, structure
from keras_conceptor.protection.loading import opened
from keras_conceptor.protection.protection import Protection
from keras_conceptor.training.model import Continual

_KEY = "conceptor_class"
_ADDED = (
    "num_tasks",
    "open_task",
    "selected_task",
    "task_names",
    "begin_task",
    "select_task",
    "consolidate",
)


def attach(model: keras.Model, is_plain: bool = False) -> Protection:
    if not isinstance(model, Continual):
        taken = tuple(name for name in _ADDED if hasattr(model, name))
        stock: Any = type(model)
        object.__setattr__(model, "__class__", _subclass(stock, is_plain, taken))
    hooks.install(Protection.start(model))
    protection = opened(model)
    protection.usage.held = {}  # The model saves them now.
    return protection


def adopt(model: keras.Model) -> Protection:
    """For a model that must be protected already, if only by having memories in its graph."""
    opened(model)
    return attach(model, is_plain=True)


@keras.saving.register_keras_serializable("keras_conceptor")
class Protected:
    """What files call every such subclass. It makes a model of the stock class, and attaches."""

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError  # Keras registers no class without it. Each subclass has its own.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Model:
        config = dict(config)
        stock = dict(config.pop(_KEY))
        is_plain, stock["class_name"] = stock.pop("is_plain"), stock.pop("name")
        model = keras.saving.deserialize_keras_object({**stock, "config": config})
        if structure.has_graph(model) and not isinstance(model, keras.Sequential):
            model.output_names = structure.output_names(model)
        attach(model, is_plain)
        return model


@functools.cache
def _subclass(stock: Any, is_plain: bool, taken: tuple[str, ...]) -> type:
    registered = keras.saving.get_registered_name(stock)
    module = "keras" if stock is keras.Sequential else stock.__module__
    origin = {"module": module, "name": stock.__name__, "is_plain": is_plain}
    origin["registered_name"] = None if stock is keras.Sequential else registered

    def get_config(self: keras.Model) -> dict[str, Any]:
        return {**stock.get_config(self), _KEY: origin}

    def from_config(cls: type, config: dict[str, Any], custom_objects: Any = None) -> keras.Model:
        with keras.saving.custom_object_scope({registered: stock, **(custom_objects or {})}):
            return Protected.from_config(config)

    internals.inherit_auto_config(get_config, stock.get_config)
    has_stock_step = (
        stock.train_step is keras.Model.train_step and stock.metrics is keras.Model.metrics
    )
    members = {
        "__module__": stock.__module__,
        "__doc__": stock.__doc__,
        "stock_class": stock,
        "get_config": get_config,
        "from_config": classmethod(from_config),
        "_is_plain": is_plain,
        "_logs_penalty": has_stock_step and not is_plain,
        # The model's own attributes win over those that it would gain.
        **{name: getattr(stock, name, None) for name in taken},
        **{
            name: getattr(stock, name)
            for name in ("train_step", "compute_loss", "compute_metrics")
            if getattr(stock, name) is not getattr(keras.Model, name)
        },
    }
    if hasattr(stock, "save_to_preset"):
        members["save_to_preset"] = _save_to_preset
    cls = type(stock)(stock.__name__, (Continual, stock), members)
    keras.saving.register_keras_serializable("keras_conceptor", Protected.__name__)(cls)
    keras.saving.get_custom_objects()[keras.saving.get_registered_name(cls)] = Protected
    return cls


def _save_to_preset(self: keras.Model, *args: Any, **kwargs: Any) -> None:
    """Writes a KerasHub preset of the stock model, which loads without this package."""
    strip(self).save_to_preset(*args, **kwargs)
