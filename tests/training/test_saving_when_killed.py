import keras
import pytest
from helpers import ROOT, assert_same, python, snapshot

pytestmark = pytest.mark.slow


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="TensorFlow does not survive a fork")
def test_a_run_killed_ten_times_ends_as_an_unbroken_one(tmp_path):
    printed = python(ROOT / "tests" / "programs" / "restartable.py", tmp_path)
    starts = [tuple(line.split()[1:]) for line in printed.splitlines() if line.startswith("start")]
    assert len(starts) >= 12 and len(set(starts)) >= 4
    whole = keras.saving.load_model(tmp_path / "whole.keras")
    assert whole.num_tasks == 3 and (tmp_path / "killed_0.keras").exists()
    for path in tmp_path.glob("killed_*.keras"):
        assert_same(snapshot(keras.saving.load_model(path)), snapshot(whole))
