"""A rival that did not work would flatter the library, so each must beat fine-tuning."""

import dataclasses

import keras
import pytest

from keras_conceptor import scenarios

pytestmark = [pytest.mark.slow, pytest.mark.jax_only]


def test_each_rival_forgets_less_than_fine_tuning(digits):
    from benchmarks.studies.rivals import RIVALS
    from benchmarks.studies.suites import SUITES, mlp

    suite = dataclasses.replace(
        SUITES["permuted"], make_layers=mlp(32), heads="separate", epochs=4, rate=0.02
    )
    old = scenarios.Task("digit", digits)
    new = scenarios.Task("ink", digits, lambda x, y: (x, (x.sum(axis=(1, 2)) > 25).astype(int)))
    scores = {}
    for name, setting in {
        "finetune": 0,
        "last_layer": 0,
        "ewc": 100,
        "lwf": 1,
        "gpm": 0.95,
    }.items():
        keras.utils.set_random_seed(0)
        learner = RIVALS[name](suite, digits, setting)
        for task in (old, new):
            learner.learn(*task.train)
        scores[name] = scenarios.accuracy(learner.logits(0, old.test[0]), old.test[1])
    baseline = scores.pop("finetune")
    assert min(scores.values()) > baseline + 3, (baseline, scores)


def test_the_search_ends_on_the_best_peak_and_tries_both_its_neighbours():
    from benchmarks.studies.rivals import climb

    heights = {1: 5, 2: 6, 3: 2, 4: 3, 5: 7, 6: 9, 7: 8, 8: 1}
    assert sorted(climb(list(heights), [2, 5], heights.get)) == [2, 4, 5, 6, 7]
    assert climb([], [], heights.get) == {}
