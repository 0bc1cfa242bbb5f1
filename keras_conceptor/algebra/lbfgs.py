"""Minimizing a smooth convex function. SciPy's L-BFGS-B spends more time on its bounds, for a
vector of a layer's size, than all evaluations of the function take."""

import collections
from collections.abc import Callable

import numpy as np

_HISTORY, _TRIES, _ROUNDING = 6, 10, 1e-6


def minimize(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    steps: int,
    tolerance: float,
) -> np.ndarray:
    """The best point that L-BFGS finds, which is `start` if the function is not finite there.

    Args:
        evaluate: Gives the value and the gradient.
        tolerance: It stops once the next step promises less than this share of the value.
    """
    point, (value, gradient) = start, evaluate(start)
    history = collections.deque[tuple[np.ndarray, np.ndarray, float]](maxlen=_HISTORY)
    for _ in range(steps):
        direction = _direction(gradient, history)
        if not (slope := float(np.vdot(gradient, direction))) < -tolerance * abs(value):
            break
        for stride in (0.4**count for count in range(_TRIES)):
            next_value, next_gradient = evaluate(point + stride * direction)
            # Near the end, rounding hides the fall of the value, and the slope still shows it.
            is_level = next_value <= value + _ROUNDING * abs(value)
            if next_value < value or (is_level and np.vdot(next_gradient, direction) < -slope):
                break
        else:
            break
        move, turn = stride * direction, next_gradient - gradient
        if (curvature := float(np.vdot(move, turn))) > 0:
            history.append((move, turn, curvature))
        point, value, gradient = point + move, next_value, next_gradient
    return point


def _direction(
    gradient: np.ndarray, history: collections.deque[tuple[np.ndarray, np.ndarray, float]]
) -> np.ndarray:
    """Minus the gradient, times the inverse Hessian that the last moves imply."""
    if not history:
        return -gradient / (float(np.linalg.norm(gradient)) or 1.0)
    direction, shares = -gradient, []
    for move, turn, curvature in reversed(history):
        shares.append(float(np.vdot(move, direction)) / curvature)
        direction -= shares[-1] * turn
    _, turn, curvature = history[-1]
    direction *= curvature / float(np.vdot(turn, turn))
    for (move, turn, curvature), share in zip(history, reversed(shares), strict=True):
        direction += (share - float(np.vdot(turn, direction)) / curvature) * move
    return direction
