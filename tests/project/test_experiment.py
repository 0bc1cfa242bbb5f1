"""What the examples report and leave behind is of the run that was asked for."""

import json
import runpy

import numpy as np
import pytest
from harness import experiment

pytestmark = pytest.mark.jax_only
SCRIPT = """
def trial(seed, folder):
    (folder / "outputs").mkdir(parents=True)
    (folder / "outputs" / "model.txt").write_text("{score}")
    return dict(accuracy={score})
"""


@pytest.fixture
def run(tmp_path):
    x, y = np.eye(4, dtype="float32"), np.arange(4)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)

    def run(*options, score=1, **settings):
        script = tmp_path / f"script_{score}.py"
        script.write_text(SCRIPT.format(score=score))
        trial = runpy.run_path(str(script))["trial"]
        experiment.FLAGS(["", f"--data={tmp_path / 'data.npz'}", f"--output={tmp_path}", *options])
        try:
            trials = experiment.Experiment("trial")
            trials.compare({"a": trial, "b": trial}, **settings)
        finally:
            experiment.FLAGS.unparse_flags()
        return json.loads((tmp_path / "trial.json").read_text())

    return run


def test_the_report_and_the_files_follow_the_script(run, tmp_path, capsys):
    for score in (8, 4, 8):
        assert run("--methods=a", score=score)["a"]["accuracy"] == score
        assert (tmp_path / "model.txt").read_text() == str(score)
    assert capsys.readouterr().out.count("done already") == 1


def test_one_method_leaves_the_others_in_the_report(run):
    run(width=8)
    report = run("--methods=b", width=4)
    assert {name: each["settings"]["width"] for name, each in report.items()} == {"a": 8, "b": 4}


def test_a_run_saved_without_its_script_is_used_with_a_warning(run, tmp_path):
    run("--methods=a", score=8)
    (folder,) = (tmp_path / "runs" / "trial").iterdir()
    folder.rename(folder.with_name(f"{folder.name[:10]}-seed0"))
    with pytest.warns(UserWarning, match="cannot be verified"):
        assert run("--methods=a", score=4)["a"]["accuracy"] == 8


def test_an_output_of_the_wrong_kind_stops_it_before_training(run, tmp_path):
    with pytest.raises(SystemExit, match="is a folder"):
        run(f"--json={tmp_path}")
    with pytest.raises(SystemExit, match="is a file"):
        run(f"--output={tmp_path / 'data.npz'}")
    assert not (tmp_path / "runs").exists()


def test_a_word_after_a_switch_is_refused(monkeypatch):
    monkeypatch.setattr(experiment.app, "run", lambda main: main(experiment.FLAGS(arguments)))
    arguments = ["script", "--fresh", "false"]
    try:
        with pytest.raises(SystemExit, match=r"\['false'\].*--name=false"):
            experiment.start(print)
    finally:
        experiment.FLAGS.unparse_flags()
