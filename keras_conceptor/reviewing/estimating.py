"""What an update did to the old answers, when there are no old inputs to count on."""

import math
from dataclasses import dataclass

import numpy as np

from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.reviewing import changes, comparing
from keras_conceptor.reviewing.changes import ChangeCounts, Harm
from keras_conceptor.state.replay_memory import ReplayMemory

#: Past this `sample_gap` or `withheld` of a memory, samples get other answers than real inputs.
FAR = 0.25
#: On such samples a good update changes many answers too: the limits rise by this times the doubt.
LEEWAY = 0.1
# Enough draws to tell a class that vanishes from noise; fewer, down to a floor, of large inputs.
_DRAWS, _DRAWS_PER_CLASS, _MIN_DRAWS, _MAX_FLOATS = 2048, 48, 256, 2**25


@dataclass
class Estimate:
    """`caveat` says why it cannot be relied on, or is empty."""

    tally: ChangeCounts
    changed: float
    caveat: str = ""
    leeway: float = 0.0
    #: Without draws there is only the overall size of the change: a share, or one of variance.
    size: float = 0.0

    def harms(self, leeway: float = 0.0) -> list[Harm]:
        if self.size > changes.LIMIT + leeway:
            return [Harm(f"the old predictions changed by about {self.changed:.0%}")]
        return self.tally.harms(min(self.leeway + leeway, 1))


def estimate(protection: Protection, memory: ReplayMemory) -> Estimate:
    if not can_draw(memory):
        changed = _from_rise(protection, memory)
        size = changed if memory.margins or not protection.state.losses else changed**2
        caveat = (
            "The memory has no description of the old inputs, so this is a rough figure that "
            "cannot see single classes."
        )
        return Estimate(ChangeCounts(), changed, caveat, size=size)
    tally = ChangeCounts(comparing.on_draws(protection, memory, _count(memory)))
    causes = {
        "The model sees the memory's samples as far from real inputs": memory.sample_gap,
        "The memory had too few examples to describe their variety": memory.withheld,
    }
    cause = next((text for text, size in causes.items() if size > FAR), "")
    caveat = cause and f"{cause}, so the truth may be much better or much worse."
    changed = tally.share(memory.margins if memory.is_blurred else ())
    return Estimate(tally, changed, caveat, LEEWAY * memory.sample_gap)


def can_draw(memory: ReplayMemory) -> bool:
    return bool(memory.components) and memory.masses.sum() > 0


def seems_harmless(protection: Protection, memory: ReplayMemory) -> bool:
    """Whether an eighth of the draws shows so little that the rest need not be made."""
    if not can_draw(memory):
        return False
    glance = ChangeCounts(
        comparing.on_draws(protection, memory, max(_count(memory) // 8, _MIN_DRAWS))
    )
    leeway = LEEWAY * memory.sample_gap - changes.LIMIT / 2
    return not glance.harms(leeway, allow_for_noise=False)


def on_kept(protection: Protection, memory: ReplayMemory) -> ChangeCounts:
    assert memory.kept is not None
    heads = memory.kept.marks[:, 0].astype(int)
    return ChangeCounts(comparing.on_examples(protection, memory, memory.kept.examples, heads))


def _count(memory: ReplayMemory) -> int:
    classes = len({(each.head, each.label) for each in memory.components})
    fitting = _MAX_FLOATS // max(memory.components[0].mean.size, 1)
    return max(min(max(_DRAWS, _DRAWS_PER_CLASS * classes), fitting), _MIN_DRAWS)


def _from_rise(protection: Protection, memory: ReplayMemory) -> float:
    """What the estimated rise of the loss would change, if it came from noise on every logit."""
    rise = sum(x.rise() / (x.task_weight or 1) for x in structure.sites_of(protection.model))
    relative = rise / (protection.state.loss_unit or 1.0)
    if not memory.margins:
        is_numbers = any(
            x.family == "other" for each in protection.state.losses.values() for x in each
        )
        # With no margins, a usual classifier is assumed.
        return min(math.sqrt(relative) * (1 if is_numbers else 0.2), 1.0)
    noise = math.sqrt(2 * relative / memory.softness) + 1e-30
    return float(np.mean([math.erfc(margin / noise / 2**0.5) for margin in memory.margins])) / 2
