"""Writing a model for inference."""

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_conceptor import _files
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import intercept
from keras_conceptor.copying.strip import strip, tasks_with_heads
from keras_conceptor.layers import TaskHeads
from keras_conceptor.protection import class_names, soundness, structure
from keras_conceptor.protection.loading import opened
from keras_conceptor.protection.protection import Protection

_PLATFORMS = ("cpu", "cuda", "tpu")


def export(
    model: keras.Model,
    filepath: _files.PathLike,
    format: str = "tf_saved_model",
    *,
    verbose: bool = False,
    input_signature: Any = None,
    **options: Any,
) -> None:
    """Writes a model without its training state. An old export is replaced in one step.

    A SavedModel needs only TensorFlow to run, takes any batch size, and has the signatures
    `serve` (the selected task, also `serving_default`), `task_0`, `task_1`, ... and `all_tasks`
    (the heads side by side). Any other format of `keras.Model.export` holds the selected task.

    Any `class_names` go into `assets.extra/class_names.json` of a SavedModel, and beside a file of
    another format, under its name with `.class_names.json` added.
    """
    protection = opened(model)
    progress, names = protection.progress, class_names.public(protection)
    soundness.require_sound(model)
    if input_signature is None and not structure.has_graph(model):
        specs = protection.state.input_specs()
        input_signature = (
            [keras.tree.map_structure(_spec, specs)]
            if specs is not None
            else internals.input_signature(model)
        )
    with _files.replacing(filepath, folder=format == "tf_saved_model") as scratch:
        if format != "tf_saved_model":
            stock = strip(model, progress.selected)
            stock.export(str(scratch), format, verbose, input_signature, **options)
            if names:
                _files.write_json(f"{filepath}.class_names.json", names)
            return
        try:
            stock, side_by_side = strip(model), True
        except ValueError:  # What follows the heads takes only one of them.
            stock, side_by_side = strip(model, progress.selected), False
        archive = keras.export.ExportArchive()
        archive.track(stock)
        signature = input_signature or [
            keras.tree.map_structure(_spec, internals.input_structure(stock))
        ]
        if keras.backend.backend() == "jax":  # Each signature would carry its gradient's graph.
            # By default it would also run only on the kind of machine that it was made on.
            lowering = {"with_gradient": False, "native_serialization_platforms": _PLATFORMS}
            options = {**options, "jax2tf_kwargs": {**lowering, **options.get("jax2tf_kwargs", {})}}
        endpoints = _endpoints(model, stock, side_by_side)
        default = endpoints.get(f"task_{progress.selected}") or endpoints["all_tasks"]
        for name, function in {"serve": default, **endpoints}.items():
            archive.add_endpoint(name, function, signature, **copy.deepcopy(options))
        archive.write_out(str(scratch), verbose=verbose)
        if names:
            _files.write_json(Path(scratch, "assets.extra", "class_names.json"), names)


def _endpoints(
    model: keras.Model, stock: keras.Model, side_by_side: bool
) -> dict[str, Callable[..., Any]]:
    """One function per signature. They share the weights of the stripped model."""
    all_heads = structure.layers_of(model, TaskHeads)
    dense = {layer.name: layer for layer in structure.layers_of(stock, keras.layers.Dense)}

    def for_task(task: int) -> Callable[..., Any]:
        # Made here, not while tracing, when weights cannot be read.
        calls = {
            heads.name: _one_head(heads, task, dense[heads.name] if side_by_side else None)
            for heads in all_heads
        }

        def serve(inputs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for name, call in calls.items():
                    stack.enter_context(intercept(dense[name], "call", call))
                return stock(inputs, training=False)

        return serve

    count = Protection.of(model).progress.count
    served = [task for task in range(count) if all(each.has_head(task) for each in all_heads)]
    endpoints = {f"task_{task}": for_task(task) for task in served}
    if side_by_side:
        endpoints["all_tasks"] = lambda inputs: stock(inputs, training=False)
    return endpoints


def _one_head(heads: TaskHeads, task: int, dense: keras.layers.Dense | None) -> Callable[..., Any]:
    if dense is None:
        matrix = heads.head(task)
        return lambda x, **_: keras.ops.matmul(x, matrix[:-1]) + matrix[-1]
    start = sum(heads.head(each).shape[1] for each in tasks_with_heads(heads) if each < task)
    columns = slice(start, start + heads.head(task).shape[1])
    return lambda x, **_: keras.ops.matmul(x, dense.kernel[:, columns]) + dense.bias[columns]


def _spec(tensor: keras.KerasTensor) -> keras.InputSpec:
    return keras.InputSpec(shape=(None, *tensor.shape[1:]), dtype=tensor.dtype, name=tensor.name)
