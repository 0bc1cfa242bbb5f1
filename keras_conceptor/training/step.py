"""The training step of a protected model: whatever step it has, with the penalty beside it.

The penalty's gradient is taken first, and joins the step's own at the optimizer. So it does not
matter how the step makes its loss, or whether it looks at `model.losses`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_conceptor import _keras, backend
from keras_conceptor._keras import Tensor
from keras_conceptor.memory import guard
from keras_conceptor.protection import freezing, structure
from keras_conceptor.protection.state import Protection
from keras_conceptor.sites.taps import all_of
from keras_conceptor.training import updates
from keras_conceptor.training.objective import Objective


@contextlib.contextmanager
def installed(
    protection: Protection, tracker: keras.Metric | None, shows_penalty: bool
) -> Iterator[None]:
    """Within the block, the model's `train_step` is the protected one.

    Args:
        protection: That of the model.
        tracker: A metric for the penalty.
        shows_penalty: Whether the penalty is a part of the loss that is logged.
    """
    model, remembers = protection.model, bool(protection.progress.finished)
    terms: dict[int, Callable[[], Tensor]] = {id(each): each.penalty for each in protection.heads}
    for site in structure.sites_of(model):
        if site.carrier is not None:
            terms[id(site)] = functools.partial(site.penalty, remembers)
    objective = Objective(protection) if remembers else None
    if objective is not None and objective.replay is not None:
        terms[id(protection)] = objective.replay_loss
    key = (list(terms), objective and objective.key, shows_penalty)
    if protection.caches.step != key:
        protection.caches.step, model.train_function = key, None
    step = _penalized(model, model.train_step, terms, tracker, shows_penalty, remembers)
    managers = [updates.hooked(protection), _keras.overriding(model, "train_step", step)]
    if objective is not None:
        managers += [objective.in_the_loss(), _feeding(protection)]
    for weight in freezing.held_weights(model) if remembers else ():
        managers.append(_keras.overriding(weight, "assign", _outside_steps(weight.assign)))
    # These constraints only watch for loops that have no penalty, and would cost a step a copy.
    guards = filter(None, map(guard.guard_of, model.trainable_variables))
    idle = [each for each in guards if each.own_constraint is None]
    try:
        for each in idle:
            each.variable.constraint = None
        with all_of(managers):
            yield
    finally:
        for each in idle:
            each.variable.constraint = each.constraint if each.sites else None


def _feeding(protection: Protection) -> contextlib.AbstractContextManager[None]:
    """Shows each batch to the `Session`, whatever it came from, so that no data is read ahead."""
    model, make = protection.model, protection.model.make_train_function

    def make_fed(force: bool = False) -> None:
        if force or model.train_function is None:
            make(force=True)
            model.train_function = backend.fed(
                model, model.train_function, lambda data: protection.session.feed(data)
            )

    return _keras.overriding(model, "make_train_function", make_fed)


def _penalized(
    model: keras.Model,
    train_step: Callable[..., Any],
    terms: dict[int, Callable[[], Tensor]],
    tracker: keras.Metric | None,
    shows_penalty: bool,
    remembers: bool,
) -> Callable[..., Any]:
    def objective() -> tuple[Tensor, dict[int, Tensor]]:
        values = {key: ops.convert_to_tensor(term(), "float32") for key, term in terms.items()}
        total = sum(values.values(), ops.zeros((), "float32"))
        if tracker is not None:
            tracker.update_state(ops.stop_gradient(total))
        shown = values if shows_penalty else {}
        return total, {k: ops.stop_gradient(v) / backend.num_replicas() for k, v in shown.items()}

    def step(*arguments: Any) -> Any:
        token = guard.current_step.set(state := guard.Step({}, {}, {}))
        try:
            if remembers:
                given = arguments[-1]
                arguments, state.extras = (*arguments[:-1], given["data"]), given
                state.scale, state.own_scale = (
                    given["shared"]["scales"][0],
                    given["shared"]["scales"][1],
                )
            found = backend.differentiate_step(model, objective, arguments)
            state.gradients, state.shown, state.values, arguments = found
            waiting = len(state.gradients)
            result = train_step(*arguments)
            if isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
                result = backend.count_batch(model.optimizer, result)
        finally:
            guard.current_step.reset(token)
        if remembers and waiting and len(state.gradients) == waiting:
            raise RuntimeError(
                f"The `train_step` of model '{model.name}' gave its weights to no Keras optimizer "
                "that is an attribute of the model, so nothing would protect them. Update them "
                "with `self.optimizer`."
            )
        return result

    return step


def _outside_steps(assign: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda value: assign(value) if guard.current_step.get() is None else value
