"""The checks that name a cause speak only when they are sure."""

import numpy as np
import pytest

from keras_conceptor.observation.labels import Labels
from keras_conceptor.reviewing import inputs, labels
from keras_conceptor.reviewing.comparing import pair_of
from keras_conceptor.reviewing.scoring import Scorecard
from keras_conceptor.state.output_loss import OutputLoss

pytestmark = pytest.mark.jax_only


def sheet_of(old, new, y, family="softmax"):
    card, loss = Scorecard(), OutputLoss(family)
    card.add([pair_of(None, loss, old, new, labels=Labels.read(loss, y, None, new.shape))])
    return card.sheets[None]


def said(old, new, y, family="softmax", marked=None, may_change=False):
    sheet = sheet_of(old, new, y, family)
    return labels.findings(sheet, sheet.sums["y"] > 0 if marked is None else marked, may_change)


def has(findings, words, kind):
    return any(words in each.text and each.kind == kind for each in findings)


def test_labels_that_are_numbered_anew_fail_even_if_they_were_learned():
    y = np.arange(300) % 3
    old, swapped = 9 * np.eye(3)[y], np.array([1, 0, 2])[y]
    learned = 9 * np.eye(3)[swapped]
    assert said(old, old, y) == []
    assert has(said(old, learned, swapped), "numbered anew", "fault")
    assert [x.kind for x in said(old, learned, swapped, may_change=True)] == ["clue"]
    assert has(said(old, old, swapped, may_change=True), "were not learned", "fault")


def test_inputs_of_a_new_kind_may_contradict_the_old_model_if_they_are_learned():
    guesses, y = np.random.default_rng(0).integers(8, size=(2, 300))
    old = 9 * np.eye(8)[guesses]
    assert [each.kind for each in said(old, 9 * np.eye(8)[y], y)] == ["clue"]
    assert has(said(old[:35], old[:35], y[:35]), "contradict", "fault")


def test_two_classes_of_many_that_have_changed_places_are_named():
    y = np.arange(1000) % 20
    old = 9 * np.eye(20)[y]
    assert has(said(old, old, np.where(y < 2, 1 - y, y)), "of class 0 and class 1,", "fault")


def test_more_rows_of_one_class_contradict_nothing():
    old = 9 * np.eye(3)[np.where(np.arange(600) % 10, 1, 2)]
    assert said(old, old, np.ones(600, int)) == []


def test_one_label_for_all_rows_is_believed_only_with_a_reason():
    def kind(answers, shares, width=3):
        old, new = 9 * np.eye(3)[answers], 9 * np.eye(3)[0 * answers + 2]
        sheet = sheet_of(old[:, :width], new, 0 * answers + 2)
        return labels.of_one_class(sheet, np.array(shares))[0].kind

    others = np.arange(90) % 2
    assert kind(others, [0.4, 0.3, 0.3]) == "doubt"
    assert kind(2 * np.arange(90).clip(0, 1), [0.4, 0.3, 0.3]) == "clue"  # The model agrees.
    assert kind(others, [0.1, 0.1, 0.8]) == "clue"  # It is the background.
    assert kind(others, [0.5, 0.5, 0]) == kind(others, [0.5, 0.5], 2) == "clue"  # It is new.
    assert kind(others, [], 0) == "fault"  # All of a new head.


def test_new_classes_that_were_not_learned_or_not_checked_are_named():
    y = 2 + np.arange(60) % 3
    logits = 9 * np.eye(7)[np.where(y == 2, 0, y)]
    findings = said(logits[:, :2], logits, y, marked=np.arange(7) >= 2)
    assert has(findings, "not learned class 2: it finds 0% of 20", "note")
    assert has(findings, "no example of class 5 and class 6", "unknown")
    assert has(said(logits[:, :2], 9 * np.eye(5)[0 * y], y), "not learned", "fault")


def test_old_labels_that_are_not_annotated_are_no_fault():
    y = np.random.default_rng(0).random((300, 3)) < 0.3
    logits, is_annotated = np.where(y, 5.0, -5.0), np.arange(300)[:, None] < [0, 10, 300]
    assert said(logits[:, :2], logits, y * is_annotated, "sigmoid") == []


def test_odd_inputs_are_named():
    mean, spread = np.array([40.0, 0.5, 3, 900]), np.array([10.0, 0.5, 1, 200])

    def found(new_mean, new_spread):
        return inputs.oddities("the input", (mean, spread), (new_mean, new_spread), 200)

    crossed = [2, 1, 0, 3]
    assert found(mean + spread / 2, 1.5 * spread) == []
    assert has(found(255 * mean, 255 * spread), "255 times", "fault")
    assert has(found(5 * mean, 5 * spread), "5 times", "note")
    assert has(found(mean[crossed], spread[crossed]), "Columns 0 and 2", "fault")
    assert has(found(mean[crossed] * [1, 9, 1, 1], spread[crossed]), "Columns 0 and 2", "fault")
    assert has(found(mean * [1, 1, 60, 1], spread * [1, 1, 60, 1]), "Check its unit", "note")
    # A column that has only moved, or a rare flag that has become common, is in the same unit.
    for factors in ((60, 1), (60, 8)):
        (finding,) = found(mean * [1, 1, factors[0], 1], spread * [1, 1, factors[1], 1])
        assert finding.kind == "clue" and "unit" not in finding.text
