"""Reading what format version 1 saved. `records` and `progress` read its arrays as they are."""

from collections.abc import Mapping

import numpy as np

from keras_conceptor.memory.records import State


def site_state(state: Mapping[str, np.ndarray], budget_mb: float) -> State:
    """That version's statistics are of the same kind, with fitted factors where ours are measured.

    Its memories had a budget each, which they keep.
    """
    if "frozen_kernel" not in state:
        return dict(state)
    names = ("frozen_kernel", "frozen_bias") if state["task_weight"] else ()
    anchor = {f"anchor_{index}": state[name] for index, name in enumerate(names) if name in state}
    largest = max(state[name].nbytes for name in ("inputs", "outputs")) / 2**20
    budget = np.array(max(budget_mb, largest))
    return {**state, **anchor, "seed": state["clock"][0], "budget_mb": budget}
