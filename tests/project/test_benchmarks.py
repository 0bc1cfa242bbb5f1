"""The runner reports the runs that were asked for, and each method takes a job through."""

import json

import keras
import numpy as np
import pytest

from benchmarks import methods, runner
from benchmarks.job import ON_LOGITS, Job

pytestmark = [pytest.mark.slow, pytest.mark.jax_only]


@pytest.fixture
def compare(tmp_path):
    def compare(score, *options):
        runner.FLAGS(["", f"--json={tmp_path / 'runs.json'}", *options])
        ways = {"a": lambda job, seed: {"score": score + seed}, "b": lambda job, seed: None}
        try:
            runner.compare("test", {"job": list}, ways)
        finally:
            runner.FLAGS.unparse_flags()
        return json.loads((tmp_path / "runs.json").read_text())["job"]

    return compare


def test_saved_runs_are_kept_unless_fresh_ones_are_asked_for(compare):
    assert compare(10) == {"a": {"0": {"score": 10}}}
    assert compare(20, "--seeds=2")["a"] == {"0": {"score": 10}, "1": {"score": 21}}
    assert compare(30, "--fresh")["a"] == {"0": {"score": 30}, "1": {"score": 21}}
    with pytest.raises(SystemExit, match=r"Unknown --methods \['c'\]"):
        compare(0, "--methods=c")


def clouds(has_heads):
    """Three classes, and then three more."""
    rng, y = np.random.default_rng(0), np.arange(1200) % 6
    x = (2 * rng.normal(size=(6, 8))[y] + rng.normal(0, 0.5, (1200, 8))).astype("float32")

    def build(width):
        inputs = keras.Input((8,))
        return keras.Model(
            inputs, keras.layers.Dense(width)(keras.layers.Dense(16, "relu")(inputs))
        )

    def score(predict, _):
        outputs = predict(x)
        own = outputs + 1e3 * has_heads * (np.arange(6) // 3 == y[:, None] // 3)
        return {"all": 100 * np.mean(own.argmax(axis=1) == y)}

    parts = [(x[y < 3], y[y < 3]), (x[y >= 3], y[y >= 3] - 3 * has_heads)]
    widths = [3, 3 if has_heads else 6]
    return Job(build, parts, widths, score, ON_LOGITS, rate=0.03, has_heads=has_heads)


def test_whatever_keeps_old_classes_beats_fine_tuning():
    job = clouds(has_heads=False)
    tuned = methods.scores("tuned", job, 0)["all"]
    for method in ("protected", "retrained", "rehearsed", "distilled", "nearest_mean"):
        assert methods.scores(method, job, 0)["all"] > tuned + 10, method


@pytest.mark.parametrize("method", ["protected", "retrained"])
def test_heads_are_scored_side_by_side(method):
    assert methods.scores(method, clouds(has_heads=True), 0)["all"] > 98
