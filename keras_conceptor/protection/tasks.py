"""Opening and selecting tasks."""

import contextlib
from collections.abc import Iterator

from keras_conceptor import _checks, backend
from keras_conceptor.layers import TaskHeads
from keras_conceptor.protection import optimizers, structure
from keras_conceptor.protection.protection import Protection


def begin_task(
    protection: Protection, name: int | str | None = None, units: int | None = None
) -> int:
    model, before, heads = protection.model, protection.progress, protection.heads
    structure.check(model)
    task, names = _task_to_open(protection, name)
    if units is not None:
        units = _checks.count("units", units)
        if not heads:
            raise ValueError("`units` needs TaskHeads. To widen a shared head, use `add_classes`.")
        for layer in (each for each in heads if each.built):
            layer.require_room(units)
        optimizers.follow(model)  # So that it knows the head that is about to be replaced.
    is_under_way = task == before.open and _has_trained(protection)
    if is_under_way or task < before.finished:
        _require_width(heads, task, units)
    if not is_under_way:
        protection.last_values()
        protection.trained = None
        protection.forget_data()
        with backend.variable_scope(model):
            if before.open is None or units is not None:
                for layer in heads:
                    layer.start_task(task, units)
            if before.open is None and task == before.finished:
                for site in structure.matrices_of(model):
                    # Over many updates of a shared head, the noise would add up.
                    if heads or not site.method.weighs_by_loss:
                        site.start_task()
    protection.set_progress(open=task, selected=task, names=names)
    refresh_sites(protection)
    if not is_under_way:
        if before.open is None:  # A file may hold the rate that a callback left.
            optimizers.note_task_end(model)
        optimizers.clear_state(model)
        optimizers.prepare(model)
    return task


def refresh_sites(protection: Protection) -> None:
    with backend.variable_scope(protection.model):
        for site in structure.sites_of(protection.model):
            site.refresh()
    protection.follow()


def select_task(protection: Protection, task: int | str) -> None:
    progress = protection.progress
    index = progress.index(task)
    for heads in protection.heads:
        if index != progress.open and heads.built:
            width = heads.head(index).shape[1]
            if width != heads.widths()[0] and protection.is_fitting:
                raise RuntimeError(
                    f"Task {index} has a head of another width, which cannot be selected during "
                    f"`fit`. In a callback, evaluate `strip(model, {index})` instead."
                )
    protection.set_progress(selected=index)
    protection.follow(with_optimizer=False)


@contextlib.contextmanager
def open_task_selected(protection: Protection) -> Iterator[None]:
    before = protection.progress
    if before.open is not None:
        select_task(protection, before.open)
    try:
        yield
    finally:
        if protection.progress.selected != before.selected:
            select_task(protection, before.selected)


def wrong_checkpoint(saved: int | None, training: int | None) -> str:
    origin = "between two tasks" if saved is None else f"task {saved}"
    when = ", before it was last consolidated" if saved == training else ""
    return (
        f"The checkpoint is from {origin}{when}, and `fit` is training task {training}. "
        "Give each task a backup folder of its own."
    )


def _task_to_open(
    protection: Protection, name: int | str | None
) -> tuple[int, tuple[str | None, ...]]:
    progress = protection.progress
    names = [progress.name(task) for task in range(progress.count)]
    if name is not None and (not isinstance(name, str) or name in names):
        is_next = not isinstance(name, bool) and name == progress.finished
        task = progress.finished if is_next else progress.index(name)
        if progress.open in (None, task):
            return task, tuple(names)
    elif progress.open is None:
        return progress.finished, (*names, name)
    elif progress.open == progress.finished and not (
        progress.pretrained or _has_trained(protection)
    ):
        return progress.open, (*names[:-1], name or names[-1])
    raise RuntimeError(
        f"Task {progress.open} is still open, and opening another would let it be forgotten. "
        "Call `consolidate` with its data first, `fit` to go on training it, or `rollback`."
    )


def _has_trained(protection: Protection) -> bool:
    own = optimizers.of(protection.model)
    return protection.progress.started or any(map(optimizers.has_stepped, own))


def _require_width(heads: list[TaskHeads], task: int, units: int | None) -> None:
    for layer in heads:
        if units is not None and units != (width := layer.head(task).shape[1]):
            raise ValueError(
                f"Task {task} already has a head of {width} units in layer '{layer.name}'. "
                f"Received: units={units}. Leave `units` out."
            )
