"""What the host sends along with each batch of an update. These are tuples of arrays, which every
back end can trace, and an empty tuple stands for a part that is absent."""

from typing import Any, NamedTuple

from keras_conceptor.backend.internals import Tensor


class UnmarkedClasses(NamedTuple):
    """1 at the old classes that the update's labels never mark, and at a softmax's background."""

    unmarked: Tensor
    background: Tensor


class OldAnswers(NamedTuple):
    """By position, the old model's scores, and what they count as targets of unmarked classes."""

    scores: Tensor
    weights: Tensor


class OutputTerms(NamedTuple):
    """For one output that all tasks share.

    Attributes:
        shift: By class, what is added to the logits in the loss.
        among: By class, what its target on a replayed sample counts.
        loss_scale, power: Those of the output's loss.
    """

    shift: Tensor
    among: Tensor
    loss_scale: Tensor
    power: Tensor
    classes: UnmarkedClasses | tuple[()]


class Replayed(NamedTuple):
    """Samples like the old inputs, and their targets."""

    entries: list[Tensor]
    targets: list[Tensor]


class Extras(NamedTuple):
    """What is the same for all rows of a batch.

    Attributes:
        penalty_weight, new_weight, replay_weight: What the three parts of the objective count.
        finished_heads: Under `TaskHeads`, their matrices side by side.
    """

    penalty_weight: Tensor
    new_weight: Tensor
    replay_weight: Tensor
    outputs: list[OutputTerms]
    finished_heads: Tensor | tuple[()]


class FedBatch(NamedTuple):
    """What `train_step` is given in a later task. All but the extras is split among the devices.

    Attributes:
        data: The batch as Keras made it.
        by_row: For each output that can have unmarked classes, `OldAnswers.weights`.
    """

    data: Any
    extras: Extras
    by_row: list[Tensor | tuple[()]]
    replayed: Replayed | tuple[()]
