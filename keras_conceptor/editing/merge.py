"""One protected model out of several that were trained apart."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras

from keras_conceptor import backend
from keras_conceptor.editing import duplicate
from keras_conceptor.editing.merging import likeness, numbering, solving, statistics, summaries
from keras_conceptor.editing.merging.family import Family, Member
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.protection import resizing, soundness, structure
from keras_conceptor.protection.loading import opened
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import memory
from keras_conceptor.state import budget


def merge(
    models: Iterable[keras.Model],
    *,
    base: keras.Model | None = None,
    names: Sequence[str | None] | None = None,
) -> keras.Model:
    """One model from several that left the same base, were trained apart and consolidated.

    It needs no data. Each matrix is the one for which the estimated rise of all tasks' losses is
    least, `Σₜ Aₜ (W - Wₜ) Gₜ = 0`. The result has every task with its name and head, and can go on
    learning. The models stay as they are, and their order decides only the tasks' numbers.

    ```python
    model = merge([keras.saving.load_model(path) for path in paths])
    model.select_task("refunds")
    ```

    Args:
        models: Protected models of one shape, with no open task.
        base: The protected model that they left, if it had finished tasks. Those count once
            without it too, but its share of the statistics is then an estimate.
        names: A name or `None` for each task of the result, in the place of the models' own.

    Returns:
        A new model, compiled if they were.
    """
    members = _members(models)
    likeness.require_alike(members)
    family, tasks = Family.of(members, _ancestor(base, members)), numbering.Numbering(members)
    task_names, first = tasks.names(names), family.members[0]
    protection = duplicate.duplicate(first.model)
    with backend.variable_scope(protection.model):
        merged = Member(protection, "the merged model")
        numbering.carry_tasks(family, tasks, task_names, protection)
        solving.merge_sites(family, merged)
        for key, ridge in merged.ridges.items():
            statistics.merge_ridge(family, key, ridge)
        protection.commit(replay=summaries.join(family, tasks, protection).as_stored())
        summaries.solve_new_classes(family, protection)
        _settle(protection)
    duplicate.compile_like(protection.model, first.model)
    return protection.model


def _members(models: Any) -> list[Member]:
    if isinstance(models, str | dict) or not isinstance(models, Iterable):
        raise ValueError(f"`models` must be a list of protected models. Received: {models!r}")
    members = [_member(model, f"models[{index}]") for index, model in enumerate(models)]
    if not members:
        raise ValueError("`models` must be a list of protected models, and is empty.")
    for each in members:
        if each.protection.state.class_names != members[0].protection.state.class_names:
            raise ValueError(f"{each.label} has other `class_names` than {members[0].label}.")
        if (task := each.protection.progress.open) is not None:
            raise ValueError(
                f"Task {task} of {each.label} is still open, so nothing says what it needs of the "
                "weights. Call `consolidate` with its data first, or `rollback`."
            )
        if name := soundness.ruined_weight(each.model):
            raise ValueError(f"In {each.label}, the {name} holds NaN or infinity.")
    return members


def _member(model: Any, label: str) -> Member:
    if not isinstance(model, keras.Model):
        raise ValueError(f"{label} must be a protected Keras model. Received: {model!r}")
    return Member(opened(model), label)


def _ancestor(base: Any, members: list[Member]) -> Member | None:
    """A base with no finished tasks has no share in the statistics, so it is not needed."""
    if base is None or (isinstance(base, keras.Model) and not _has_tasks(base)):
        return None
    ancestor = _member(base, "`base`")
    heirs = [each for each in members if ancestor.stamps <= each.stamps]
    if not heirs:
        raise ValueError(
            "`base` has finished tasks that none of the models has. Give the model as it was when "
            "they left it."
        )
    if (growth := heirs[0].protection.state.growth) != ancestor.protection.state.growth:
        copy = duplicate.duplicate(base)
        resizing.match(copy, growth)
        ancestor = Member(copy, ancestor.label)
    likeness.require_alike([heirs[0], ancestor])
    return ancestor


def _has_tasks(model: keras.Model) -> bool:
    is_protected = structure.sites_of(model) or structure.layers_of(model, TaskLayer)
    return bool(is_protected and Protection.of(model).progress.finished)


def _settle(protection: Protection) -> None:
    """Leaves the model as `consolidate` does."""
    sites = structure.sites_of(protection.model)
    budget.fit_within(sites, memory.total_bytes(protection) - protection.state.replay.nbytes)
    for site in sites:
        site.rewind_clock()
        site.bind()
    for site in structure.matrices_of(protection.model):
        site.history = {}
        if site.task_weight:
            site.record_spectrum()
    protection.earlier_values, protection.trained = {}, None
    protection.last_values()
