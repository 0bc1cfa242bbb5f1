"""What the host sends along with each batch of an update. These are tuples of arrays, which every
back end can trace, and an empty tuple stands for a part that is absent."""

from typing import Any, NamedTuple

from keras_conceptor.backend.internals import Tensor


class UnmarkedClasses(NamedTuple):
    """1 at the old classes that the update's labels never mark, and at a softmax's background."""

    unmarked: Tensor
    background: Tensor


class UnmarkedTargets(NamedTuple):
    """By position, the old model's probabilities for those classes, and what it counts for them."""

    targets: Tensor
    weights: Tensor


class OutputTerms(NamedTuple):
    """For one output that all tasks share.

    Attributes:
        shift: By class, what is added to the logits in the loss.
        among: By class, what its target on a replayed sample counts.
        loss_scale: That of the output's loss.
    """

    shift: Tensor
    among: Tensor
    loss_scale: Tensor
    classes: UnmarkedClasses | tuple[()]


class Replayed(NamedTuple):
    """Samples like the old inputs, their targets, and what is the same for all steps."""

    entries: list[Tensor]
    targets: list[Tensor]
    fixed: list[Tensor]


class Extras(NamedTuple):
    """What is the same for all rows of a batch.

    Attributes:
        penalty_weight, new_weight, replay_weight: What the three parts of the objective count.
    """

    penalty_weight: Tensor
    new_weight: Tensor
    replay_weight: Tensor
    outputs: list[OutputTerms]
    replayed: Replayed | tuple[()]


#: For each output, what has a row for each example, and so is split among devices as the batch is.
ByRow = list[UnmarkedTargets | tuple[()]]


class FedBatch(NamedTuple):
    """What `train_step` is given in a later task. `data` is the batch as Keras made it."""

    data: Any
    extras: Extras
    by_row: ByRow
