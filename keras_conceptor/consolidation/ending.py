"""`consolidate`."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_conceptor import _checks, backend
from keras_conceptor.backend import internals, processes, training_internals
from keras_conceptor.consolidation import (
    calibration,
    fullness,
    own_loss,
    privacy,
    statistics,
    summarizing,
)
from keras_conceptor.consolidation.census import Census
from keras_conceptor.layers import RidgeHead
from keras_conceptor.layers.base import TaskLayer
from keras_conceptor.methods import TwoSidedRegularizer
from keras_conceptor.observation import batches, forward, naming
from keras_conceptor.observation.batches import Batch, Source
from keras_conceptor.observation.losses import spread_of
from keras_conceptor.observation.observer import Observer
from keras_conceptor.protection import (
    class_names,
    coverage,
    freezing,
    lineage,
    optimizers,
    soundness,
    structure,
    tasks,
    undo,
)
from keras_conceptor.protection.outputs import losses_of
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay import memory
from keras_conceptor.state import budget, guard, history
from keras_conceptor.state.diagonal_site import DiagonalSite

# The mock task is close to the worst that a task can do. Real ones do about this share of it.
USUAL_SHARE = 0.5


def consolidate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    keep: int = 0,
    *,
    sample_weight: Any = None,
    class_weight: Mapping[Any, float] | None = None,
    weight: float | None = None,
    decay: float = 1.0,
    batch_size: int | None = None,
    steps: int | None = None,
    verbose: int | str = "auto",
) -> None:
    """Ends the open task: freezes its weights and head, and adds its statistics to the memories.

    Weights that nothing protects stop training. No prediction changes, except a `RidgeHead`'s.
    If anything goes wrong the model is left exactly as it was.

    Args:
        model: A protected model. Compile it first: what is protected is the loss it has then.
        x: The task's inputs, in any form that `fit` takes.
        y: Labels. A `RidgeHead` needs them, and a loss of your own is measured on them. Otherwise
            the model's own predictions serve.
        keep: How many inputs to store in all, of this task and earlier ones, for later tasks to
            replay. With 0 none are added, and any that were stored stay.
        sample_weight: As for `fit`. Rows of weight 0 are left out.
        class_weight: As for `fit`. Give the one that the task was trained with.
        weight: How much this task counts. By default a task with a new head counts 1, and any
            other by its rows: 1 if it is the largest so far, and less in proportion.
        decay: The factor, from 0 to 1, by which all earlier tasks count from now on.
        batch_size: Examples per pass through the model. The default suits the model's size.
        steps: The number of batches to read. An endless dataset needs it.
        verbose: 0 hides the progress bar.
    """
    weight, decay = _checks.optional_size("weight", weight), _checks.share("decay", decay)
    keep = _checks.count("keep", keep) if keep != 0 else 0
    steps = None if steps is None else _checks.count("steps", steps)
    protection = Protection.of(model)
    before = protection.progress
    # With nothing to train there is no `fit` to open a task, so each call is one.
    layers = structure.layers_of(model, TaskLayer)
    only_solves = layers and all(isinstance(layer, RidgeHead) for layer in layers)
    if before.open is None and not (only_solves and not structure.sites_of(model)):
        raise RuntimeError(
            f"No task is open: task {before.last} is already consolidated, and would "
            "count twice. `fit` or `begin_task` opens the next one."
        )
    if type(model).call is keras.Model.call:
        raise ValueError(
            f"Model '{model.name}' has no `call` method. Give it one: its outputs are what later "
            "tasks must leave as they are."
        )
    soundness.require_sound(model)
    size = (
        forward.batch_size(model) if batch_size is None else _checks.count("batch_size", batch_size)
    )
    with processes.failing_together("consolidate"):
        source = Source(model, Batch(x, y, sample_weight), size, steps)
        stream = (
            iter(source)
            if class_weight is None
            else batches.weighted(source, naming.by_number(model, class_weight))
        )
        first = collections.deque(itertools.islice(stream, -(-256 // size)))
        if not first:
            raise ValueError("`consolidate` needs the task's inputs, and received no examples.")
    if not all(
        layer.built for layer in internals.all_layers(model) if layer is model or layer in layers
    ):
        model(first[0].x)

    with undo.all_or_nothing(protection):
        protection.session = None  # Its samples take much room, and nothing needs them now.
        protection.cover()
        structure.check(model)
        with tasks.open_task_selected(protection):
            start = Batch.join([each for each in first if each.shapes == first[0].shapes])
            observer, cap = _observer(protection, start, keep), privacy.RowCap(start)
            del start
            rng = (layers or structure.sites_of(model))[0].random_generator()
            shown = 2 if verbose == 2 else int(bool(verbose))
            bar = keras.utils.Progbar(source.size, unit_name="example", verbose=shown)
            stream = itertools.chain((first.popleft() for _ in range(len(first))), stream)
            stream = batches.in_pieces(model, stream) if batch_size is None else stream
            census = Census(observer, rng)
            task = statistics.gather(observer, stream, size, census, cap, bar)
            ridges = list(zip(observer.ridges, task.ridges, strict=True))
            if before.open is None and any(ridge.has_just_seen(sums) for ridge, sums in ridges):
                raise RuntimeError(
                    "No task is open, and this is the data that was just consolidated: it would "
                    "count twice. If that is meant, call `begin_task` first."
                )
            rows_before = protection.state.largest_rows
            share = _weigh(protection, observer, task, weight, size)
            privacy.blur_older_format(protection, rows_before)
            if task.sample is not None:
                summarizing.add_task(census, share, decay, keep)
        data = (each.moments["inputs"].full_diagonal() for each in task.matrices)
        with lineage.recording(protection, share, decay, task.rows, data):
            for ridge, sums in ridges:
                ridge.absorb(sums, weight or 1.0, decay)
            _close(protection, observer, task, share, decay)
    training_internals.forget_restored_epoch(model)


def _observer(protection: Protection, start: Batch, keep: int) -> Observer:
    """Reads the loss, and notes it. A head's real numbers keep their first spread and noise."""
    model, head = protection.model, protection.head_key()
    earlier = losses_of(protection, head)
    first = forward.first_rows(model, start, len(start))
    answers = forward.answers(protection, first.x)
    losses = answers.read_losses(model, earlier)
    if not protection.heads:
        losses = processes.of_all(own_loss.measured(protection, losses, first, answers))[0]
    losses = summarizing.with_known_outputs(protection, losses)
    noises = calibration.noises(model, losses, answers, first)
    losses = [
        dataclasses.replace(loss, noise=(earlier[index].noise if earlier else 0) or noise)
        for index, (loss, noise) in enumerate(zip(losses, noises, strict=True))
    ]
    summarizing.choose_trunk(protection, keep)
    inputs, outputs = (
        keras.saving.serialize_keras_object(batches.each(_spec, each))
        for each in (first.x, answers.outputs)
    )
    class_names.require_fitting(protection, answers.outputs)
    by_head = {**protection.state.losses, head: losses}
    protection.commit(
        losses=by_head, inputs=inputs, outputs=outputs, stable=_spreads(protection, answers)
    )
    return Observer(
        protection,
        losses,
        answers.outputs,
        summarizing.is_wanted(protection, losses, answers.outputs, keep),
    )


def _spreads(protection: Protection, answers: forward.Answers) -> dict[str, float]:
    """Of the stable layers, as they first were."""
    if unused := sorted(protection.state.stable.keys() - answers.held.keys()):
        raise ValueError(f"The stable layers {unused} are not called, or only inside a loop.")
    own = {k: x or spread_of(answers.held[k]) for k, x in protection.state.stable.items()}
    return processes.of_all(own)[0]


def _spec(array: np.ndarray) -> keras.KerasTensor:
    dtype = "string" if array.dtype == object else array.dtype.name
    return keras.KerasTensor((None, *array.shape[1:]), dtype)


def _weigh(
    protection: Protection,
    observer: Observer,
    task: statistics.Gathered,
    weight: float | None,
    size: int,
) -> float:
    """Scales the task's statistics to the units of the sum, and returns its weight there."""
    state, progress = protection.state, protection.progress
    measured = calibration.underrating(observer, task, size)
    of_all = backend.gather_from_processes(np.array(np.nan if measured is None else measured))
    curvature_scale = state.curvature_scale
    if np.isfinite(of_all).any():
        curvature_scale = float(np.clip(USUAL_SHARE * np.nanmean(of_all), 1, 1000))
    scale = sum(loss.scale for loss in observer.losses) or 1.0
    unit, largest_rows = state.loss_unit or scale, max(state.largest_rows, task.rows)
    task.scale(curvature_scale * unit / scale)
    protection.commit(curvature_scale=curvature_scale, loss_unit=unit, largest_rows=largest_rows)
    has_new_head = protection.heads and progress.open == progress.finished
    return weight or (1.0 if has_new_head else task.rows / largest_rows)


def _close(
    protection: Protection,
    observer: Observer,
    task: statistics.Gathered,
    weight: float,
    decay: float,
) -> None:
    model, before, scale = protection.model, protection.progress, protection.state.curvature_scale
    index = before.finished if before.open is None else before.open
    for heads in protection.heads:
        heads.finish_task(index)
    protection.set_progress(
        finished=max(before.finished, index + 1),
        consolidations=before.consolidations + 1,
        last=index,
        open=None,
        pretrained=False,
        started=False,
    )
    with backend.variable_scope(model):
        for matrix, gathered in zip(observer.sites, task.matrices, strict=True):
            matrix.note_curvature_scale(gathered.coherence * scale, weight, decay)
            matrix.absorb(gathered, weight, decay)
        for layer in structure.weighted_layers(model):
            for variable in internals.own_weights(layer):
                _absorb_diagonal(layer, variable, task.diagonals, scale, weight, decay)
        Protection.of(model)
        sites = structure.sites_of(model)
        budget.fit_within(sites, memory.total_bytes(protection) - protection.state.replay.nbytes)
        for site in sites:
            site.rewind_clock()
            site.strength.assign(1.0)
            # A loop of the user's own may be traced already, and would not ask again.
            site.refresh() if protection.usage.by_hand else site.bind()
    freezing.freeze_unguarded(model)
    entries = history.with_consolidation(protection.state.entries, before.name(index), task.rows)
    settled = len(protection.state.growth)
    protection.commit(last_selected=before.selected, settled=settled, entries=entries)
    protection.earlier_values, protection.trained, protection.usage.by_hand = {}, None, False
    protection.last_values()
    protection.follow()
    optimizers.note_task_end(model)
    optimizers.clear_state(model)  # Its momentum points along the last rows.
    protection.forget_data()
    fullness.warn_if_full(protection)


def _absorb_diagonal(
    layer: keras.Layer,
    variable: keras.Variable,
    curvatures: dict[int, np.ndarray],
    curvature_scale: float,
    weight: float,
    decay: float,
) -> None:
    sites = guard.sites_on([variable])
    diagonal = next((site for site in sites if isinstance(site, DiagonalSite)), None)
    if diagonal is None and id(variable) in curvatures:  # A matrix that is also used out of sight.
        method = sites[0].method if sites[0].method.weighs_by_loss else TwoSidedRegularizer()
        diagonal = coverage.add_diagonal(layer, variable, method)
    if diagonal is not None and diagonal.layer is layer:
        diagonal.note_curvature_scale(curvature_scale, weight, decay)
        diagonal.absorb(curvatures.get(id(variable), np.zeros(variable.shape)), weight, decay)
