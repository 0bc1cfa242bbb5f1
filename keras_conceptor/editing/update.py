"""`update`: fit, review, and then consolidate or roll back."""

import contextlib
import copy
import dataclasses
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_conceptor import _checks
from keras_conceptor.backend import internals
from keras_conceptor.backend.interception import all_of, intercept
from keras_conceptor.editing import checkpoints
from keras_conceptor.editing.undo import rollback
from keras_conceptor.observation import batches, naming
from keras_conceptor.observation.batches import Batch
from keras_conceptor.protection import optimizers, structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.replay.tally import DifferentRows
from keras_conceptor.reviewing import Review, comparing, holding_out, judging
from keras_conceptor.reviewing.evidence import Slices
from keras_conceptor.reviewing.figures import Side
from keras_conceptor.reviewing.history import history
from keras_conceptor.reviewing.holding_out import Split
from keras_conceptor.state.history import Entry
from keras_conceptor.training import attaching, callbacks, checks
from keras_conceptor.training.functions import consolidate
from keras_conceptor.training.session import Terms

#: What `decay="auto"` tries: from keeping all, to little more than fine-tuning.
DECAYS = (1.0, 0.3, 0.1)
#: What corrections count at least, if the largest task counts 1. By their rows they would change
#: nothing, and at 1 they cost other answers.
CORRECTIONS_WEIGHT = 0.2
# The callbacks that steer training and write nothing. Only these take part in the trials.
_STEERING = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
)


class UpdateRejected(RuntimeError):
    """`update` refused an update, and the model is as it was at the last `consolidate`.

    Attributes:
        review: The `Review`, with the reasons.

    Example:

    ```python
    try:
        update(model, new_x, new_y)
    except UpdateRejected as error:
        error.review.save("rejected.html")
    ```
    """

    def __init__(self, review: Review) -> None:
        super().__init__(review)
        self.review = review

    def __str__(self) -> str:
        lines = ["The update was rejected, and the model is as at the last `consolidate`."]
        return "\n- ".join(lines + self.review.reasons)


class UnverifiedWarning(UserWarning):
    """`update` has kept an update of which one side could not be judged."""


@dataclasses.dataclass(frozen=True)
class _Request:
    """The arguments of `update` that are not for `fit`."""

    name: str | None
    old: Any
    slices: Slices | None
    accept: Callable[[Review], bool] | None
    decay: float | str
    gamma: float | None
    corrections: bool


def update(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    name: str | None = None,
    old: Any = None,
    slices: Slices | None = None,
    accept: Callable[[Review], bool] | None = None,
    decay: float | str = 1,
    gamma: float | None = None,
    corrections: bool = False,
    **fit_options: Any,
) -> Review:
    """Trains on new data, reviews the result, and consolidates it unless it is rejected.

    A tenth of the data is held out for the review, unless there is `validation_data` or the data
    is tiny. All of it is consolidated. On a rejection, an error or Ctrl-C, the model goes back to
    the last `consolidate`, so classes and words that were added since go too, and the files that
    callbacks saved it to are as before. A bad argument raises before training and changes nothing.

    Args:
        model: A protected model that is compiled and consolidated. It is changed in place.
        x: The new data, in any form that `fit` takes and that can be read more than once.
        y: Its labels, unless `x` carries them.
        name: For the model's `history`. One that is there already is refused, so that a job which
            is run again does not count twice.
        old: As for `review`. It is never trained on.
        slices: As for `review`.
        accept: A further test, given the `Review` of an update that was not rejected. With
            `lambda review: review.passed`, an unverified update is rejected too.
        decay: The factor, from 0 to 1, by which all earlier data counts, in this training and from
            now on. Below 1, the review lets old answers give way. With "auto", for data in order
            of time, several are tried, and the one that best predicts the latest rows is used.
        gamma: The strength of protection in this update, in place of the regularizers' own.
        corrections: Whether these are a few examples that the model gets wrong, with their right
            labels. They then count for more than their number, and none is held out.
        **fit_options: For `fit`. `validation_split` is the share to hold out. If that or
            `callbacks` is given, the held-out rows give `val_` logs.

    Returns:
        The `Review`. If its verdict is "unverified", an `UnverifiedWarning` says why.

    Raises:
        UpdateRejected: If the review fails, or `accept` returns false.

    Example:

    ```python
    model = add_classes(model, 27)
    review = update(model, new_x, new_y, epochs=5)
    review.save("review.html")
    ```
    """
    judging.consolidated(model, "update")
    protection, options = attaching.adopt(model), dict(fit_options)
    request = _Request(name, old, slices, accept, decay, gamma, corrections)
    _check(model, request, options)
    x, y = naming.prepared(model, x, y, False)
    request = dataclasses.replace(request, old=naming.prepared_tuple(model, old, False))
    if "validation_data" in options:
        options["validation_data"] = naming.prepared_tuple(model, options["validation_data"], False)
    if "class_weight" in options:
        options["class_weight"] = naming.by_number(model, options["class_weight"])
    before = protection.state
    try:
        with checkpoints.undone_on_failure(model, callbacks.listed(options.get("callbacks"))):
            return _update(protection, Batch(x, y), request, options)
    except BaseException as error:
        # A `fit` that fails before its first step has put the same state back.
        is_bad_argument = isinstance(error, ValueError | TypeError)
        if not (is_bad_argument and protection.state is before):
            rollback(model)
        raise


def _update(
    protection: Protection, data: Batch, request: _Request, options: dict[str, Any]
) -> Review:
    model, decay, corrections = protection.model, request.decay, request.corrections
    steps, share = options.get("steps_per_epoch"), options.pop("validation_split", None) or 0.0
    data = holding_out.checked(Batch(data.x, data.y, options.pop("sample_weight", None)), steps)
    old = judging.old_data(request.old)
    if old is not None:  # So that a fault in it shows before training.
        old = holding_out.checked(old, None, "old")
        judging.census(protection, comparing.read(model, old), request.slices)
    validation = options.get("validation_data")
    validation = tuple(validation) if isinstance(validation, list) else validation
    validation = judging.old_data(validation, "validation_data")
    # An epoch may be a small part of a dataset. If it has no end, training shows its size.
    steps = steps and holding_out.is_dataset(data.x) and (batches.length_of(data.x) or steps)
    steps = steps or None
    first_pass = holding_out.FirstPass(share) if hasattr(data.x, "element_spec") else None
    counts = _count_labels(protection, data, steps, first_pass, request.slices)
    if validation is None and corrections:
        split = latest = Split(data, data, steps, "every correction is to be learned")
    elif validation is None:
        known = (first_pass, batches.fixed_size(model))
        split = latest = holding_out.split(data, steps, share, False, *known)
        if decay == "auto":
            latest = holding_out.split(data, steps, share, True, *known)
    else:
        count = options.get("validation_steps")
        validation = holding_out.checked(validation, count, "validation_data")
        split = latest = Split(data, validation, count)
    if decay == "auto" and latest.not_held_out == holding_out.NO_ORDER:
        raise ValueError(
            "`decay='auto'` needs data in order of time, and cannot tell the latest batches of "
            "this dataset. Give arrays, or the latest data as `validation_data`."
        )
    if split.train is not data and holding_out.is_dataset(data.x):
        held = judging.census(protection, split.read(model)).classes
        if any(holding_out.starves(held[name], counts.classes[name], share) for name in held):
            split = Split(data, data, None, holding_out.STARVED)

    verbose = options.get("verbose", "auto")
    with _with_gamma(model, request.gamma):
        if decay == "auto":
            _announce("Choosing the decay", verbose)
        factor = (
            _best_decay(protection, latest, options, share) if decay == "auto" else float(decay)
        )
        terms = Terms(factor, CORRECTIONS_WEIGHT * corrections, True, size := DifferentRows())
        _announce("Training", verbose)
        _fit(protection, split, terms, options, share)
    if steps and size.covering > steps:
        steps = size.covering
        counts = _count_labels(protection, data, steps)
        split = dataclasses.replace(split, steps=steps) if split.not_held_out else split
    leeway = 1.0 if decay == "auto" and not latest.not_held_out else 1 - factor
    class_weight = options.get("class_weight")
    given = judging.Circumstances(
        counts, factor, leeway, split.not_held_out, corrections, class_weight
    )
    _announce("Reviewing", verbose)
    review = judging.judge(protection, split.read(model), old, request.slices, given)
    if not review.reasons and request.accept is not None and not request.accept(review):
        review = dataclasses.replace(review, reasons=["`accept` refused the update."])
    if review.reasons:
        raise UpdateRejected(review)
    if review.unknowns:  # First, so that the update is undone if warnings are errors.
        text = "\n- ".join(["The update is kept, but it is unverified.", *review.unknowns])
        warnings.warn(text, UnverifiedWarning, stacklevel=3)
    _announce("Consolidating", verbose)
    protection.commit(entries=[*protection.state.entries, _entry(request.name, review)])
    consolidate(
        model,
        data.x,
        data.y,
        sample_weight=data.weights,
        class_weight=class_weight,
        decay=factor,
        steps=steps or batches.length_of(data.x),
        verbose=verbose,
    )
    return review


def _entry(name: str | None, review: Review) -> Entry:
    sides = {"old": review.kept, "new": review.learned}
    figures = {f"{side} {k}": x.after for side in sides for k, x in sides[side].metrics.items()}
    # Rounded, as all is that a file keeps of the data.
    figures = {key: float(f"{x:.3g}") for key, x in {"changed": review.changed, **figures}.items()}
    return Entry(name, verdict=review.verdict, figures=figures, is_pending=True)


def _announce(stage: str, verbose: int | str) -> None:
    if verbose:
        internals.print_message(f"{stage}:")


def _with_gamma(model: keras.Model, gamma: float | None) -> contextlib.AbstractContextManager[None]:
    methods = {id(site.method): site.method for site in structure.sites_of(model)}.values()
    return all_of([intercept(each, "gamma", gamma) for each in methods if gamma is not None])


def _count_labels(
    protection: Protection,
    data: Batch,
    steps: int | None,
    first_pass: holding_out.FirstPass | None = None,
    slices: Slices | None = None,
) -> judging.LabelCounts:
    """Reads all labels, and raises for any that training cannot use or a review would fail."""
    model, limits = protection.model, checks.label_limits(protection)

    def checked() -> Iterator[Batch]:
        for batch in comparing.read(model, data, steps, first_pass):
            checks.require_labels(model, batch.y)
            checks.require_known_labels(protection, batch.y, limits)
            yield batch

    if (counts := judging.census(protection, checked(), slices)).faults:
        unseen = Side("nothing: the update was refused before training")
        raise UpdateRejected(
            Review(model.name, counts.faults, [], unseen, unseen, rows=counts.rows)
        )
    return counts


def choose_decay(losses: Mapping[float, Sequence[float]]) -> float:
    """The largest decay whose loss, example by example, is within a standard error of the best."""
    arrays = {decay: np.asarray(each) for decay, each in losses.items()}
    best = min(arrays.values(), key=np.mean)
    gaps = {decay: each - best for decay, each in arrays.items()}
    return max(
        decay for decay, gap in gaps.items() if gap.mean() <= gap.std() / math.sqrt(len(gap))
    )


def _check(model: keras.Model, request: _Request, options: dict[str, Any]) -> None:
    accept, decay, slices = request.accept, request.decay, request.slices
    if not model.compiled:
        raise ValueError("You must call `compile()` before `update`.")
    if accept is not None and not callable(accept):
        raise ValueError(f"`accept` must be a function of a review. Received: accept={accept!r}")
    if request.name is not None and not (isinstance(request.name, str) and request.name):
        raise ValueError(
            f"`name` must be a string that is not empty. Received: name={request.name!r}"
        )
    if request.name and request.name in [entry.name for entry in history(model)]:
        raise ValueError(
            f"The model's history has '{request.name}' already, and that update would count twice. "
            "If this is other data, give it another `name`."
        )
    if slices is not None and not callable(slices):
        raise ValueError(f"`slices` must be a function of the inputs. Received: slices={slices!r}")
    if request.gamma is not None:
        _checks.number("gamma", request.gamma)
        if not any("gamma" in vars(site.method) for site in structure.sites_of(model)):
            raise ValueError("This model's method has no `gamma`. Leave it out.")
    if isinstance(decay, str) and decay != "auto":
        raise ValueError(f"`decay` must be from 0 to 1, or 'auto'. Received: decay={decay!r}")
    if not isinstance(decay, str):
        _checks.share("decay", decay)
    _checks.share("validation_split", options.get("validation_split") or 0)
    if unknown := sorted(set(options) - set(inspect.signature(keras.Model.fit).parameters)):
        raise TypeError(f"Neither `update` nor `fit` has these arguments: {unknown}")


def _fit(
    protection: Protection, split: Split, terms: Terms, options: dict[str, Any], share: float
) -> None:
    # Validation takes a refit in each epoch, so it is done only if asked for or if logs are read.
    is_wanted = share or callbacks.listed(options.get("callbacks"))
    if is_wanted and not split.not_held_out and options.get("validation_data") is None:
        held = split.held
        options = {
            **options,
            "validation_data": held.x if holding_out.is_dataset(held.x) else held.parts,
        }
    x, y, weights = split.train.parts
    protection.model._fit(terms, (x, y), {**options, "sample_weight": weights})


def _best_decay(
    protection: Protection, latest: Split, options: dict[str, Any], share: float
) -> float:
    """Trains with each decay from the same start. With no rows to tell by, nothing fades."""
    if latest.not_held_out:
        return 1.0
    model, losses = protection.model, {}
    start, theirs = model.get_weights(), callbacks.listed(options.get("callbacks"))
    for decay in DECAYS:
        steering = [copy.copy(each) for each in theirs if isinstance(each, _STEERING)]
        quiet = {**options, "callbacks": steering, "verbose": 0}
        _fit(protection, latest, Terms(decay, is_update=True), quiet, share)
        losses[decay] = judging.score(protection, latest.read(model)).losses
        if not losses[decay]:
            raise ValueError("`decay='auto'` needs labels, and the latest data has none.")
        optimizers.note_task_end(model)  # Each trial starts from the same learning rate.
        model.set_weights(start)
        optimizers.clear_state(model)
    return choose_decay(losses)
