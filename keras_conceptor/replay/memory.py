"""The replay memory of a model as it is now, and its budget."""

from keras_conceptor.observation.trunk import Trunk
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection
from keras_conceptor.state import budget
from keras_conceptor.state.replay_memory import ReplayMemory


def memory_of(protection: Protection) -> ReplayMemory:
    """Without what describes the features of a trunk that is no longer frozen."""
    memory = protection.state.replay
    if protection.state.trunk and not Trunk.of(protection):
        return memory.replace(
            codes=[], components=[], bounds=None, kept=None, objects=[], layout=None
        )
    return memory


def total_bytes(protection: Protection) -> float:
    """The budget for all statistics."""
    limits = [each.total_mb for _, each in protection.coverages() if each.total_mb]
    weights = structure.variables_of(protection.model)
    return 2**20 * (sum(limits) or budget.default_total_mb(weights))
