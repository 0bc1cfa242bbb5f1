"""Writing replaces what an earlier write left, in one step, and nothing else."""

import os
import time
from pathlib import Path

import keras
import pytest
from helpers import answers, assert_same, learn, mlp, toy

from keras_conceptor import _display, _files, scenarios
from keras_conceptor.backend import internals

pytestmark = pytest.mark.tensorflow_only
X, Y = toy()
MINE = [".git/HEAD", ".env", "assets/mine.txt", "variables/mine.txt", "assets.extra/warmup"]
RESULTS = scenarios.Results(["a"], [[90.0]])


@pytest.fixture(scope="module")
def model():
    model = mlp()
    learn(model, X, Y)
    return model


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder, names=None):
    files = (file for file in folder.rglob("*") if file.is_file())
    names = names or [file.relative_to(folder).as_posix() for file in files]
    return {name: (folder / name).read_text() for name in names}


def export_of(text, shards=1):
    names = [f"variables/variables.data-{i:05}-of-{shards:05}" for i in range(shards)]
    return dict.fromkeys(["saved_model.pb", *names], text)


def write(path, files):
    with _files.replacing(path) as scratch:
        put(scratch, files)


@pytest.mark.parametrize("export", [True, False])
def test_a_model_written_to_the_working_folder_keeps_other_files(
    model, tmp_path, monkeypatch, export
):
    monkeypatch.chdir(tmp_path)
    mine = dict.fromkeys(MINE, "mine")
    for added in (mine, {"README.md": "later"}):
        put(tmp_path, added)
        model.export(".") if export else model.save(".", zipped=False)
        assert contents(tmp_path, mine | added) == mine | added
    assert Path.cwd() == tmp_path
    if export:
        assert "saved_model.pb" in os.listdir()
    else:
        assert_same([answers(keras.saving.load_model(tmp_path), X)], [answers(model, X)])


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("fail_at", range(1, 10))
def test_an_interrupt_leaves_the_old_folder_or_the_new(
    tmp_path, monkeypatch, can_exchange, fail_at
):
    mine, old, new = {".env": "mine"}, export_of("old", shards=2), export_of("new")
    put(tmp_path / "served", mine | old)
    link, calls = _files._link, iter(range(1, 99))

    def interrupted(*paths):
        if next(calls) == fail_at:
            raise KeyboardInterrupt
        link(*paths)

    monkeypatch.setattr(_files, "_link", interrupted)
    if not can_exchange:
        monkeypatch.setattr(_files, "_exchange", lambda *_: False)
    try:
        write(tmp_path / "served", new)
    except KeyboardInterrupt:
        assert contents(tmp_path / "served") in (mine | old, mine | new)
    else:
        assert contents(tmp_path / "served") == mine | new
    assert os.listdir(tmp_path) == ["served"]


def test_a_file_that_only_shares_a_name_with_a_save_is_kept(model, tmp_path):
    put(tmp_path, {"config.json": "mine"})
    with pytest.raises(ValueError, match="config.json.*folder of its own"):
        model.save(tmp_path, zipped=False)
    assert contents(tmp_path) == {"config.json": "mine"}


def test_read_only_files_are_kept(model, tmp_path):
    files = {"m.keras": "old"} | {f"served/{name}": "old" for name in export_of("")}
    put(tmp_path, files)
    for name in ("m.keras", "served/saved_model.pb"):
        (tmp_path / name).chmod(0o444)
    with pytest.raises(PermissionError, match="m.keras' is read-only"):
        model.save(tmp_path / "m.keras")
    with pytest.raises(PermissionError, match="saved_model.pb' is read-only"):
        write(tmp_path / "served", export_of("new"))
    assert contents(tmp_path) == files


def test_a_path_of_the_wrong_kind(model, tmp_path):
    put(tmp_path, {"file": "mine", "folder.keras/a": "mine"})
    for save in (model.save, RESULTS.save, lambda path: scenarios.plot({"a": RESULTS}, path)):
        with pytest.raises(IsADirectoryError, match="is a folder. Give the name of a file"):
            save(tmp_path / "folder.keras")
        with pytest.raises(NotADirectoryError, match="file' is a file"):
            save(tmp_path / "file" / "m.keras")
    for save in (model.export, lambda path: model.save(path, zipped=False)):
        with pytest.raises(NotADirectoryError, match="is a file. Give the name of a folder"):
            save(tmp_path / "file")
    assert contents(tmp_path) == {"file": "mine", "folder.keras/a": "mine"}


def test_the_home_folder_and_asking_before_overwriting(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    RESULTS.save("~/m.keras")
    monkeypatch.setattr("builtins.input", lambda _: "n")
    model.save("~/m.keras", overwrite=False)
    assert scenarios.Results.load("~/m.keras") == RESULTS
    monkeypatch.setattr("builtins.input", lambda _: "y")
    model.save("~/m.keras", overwrite=False)
    assert keras.saving.load_model(tmp_path / "m.keras").num_tasks == 1
    assert os.listdir(tmp_path) == ["m.keras"]


def test_names_in_a_plot_are_plain_text(tmp_path):
    name = "_cost_$5_to_$10"  # As a formula it cannot be drawn.
    figure = scenarios.plot({name: RESULTS}, tmp_path / "a.png", title=name)
    assert [text.get_text() for text in figure.axes[0].get_legend().texts] == [name]
    figure, (axes,) = _display.panels(1)
    axes.bar(["a", name], [1, 1000], log=True)
    _display.save(figure, tmp_path / "b.png")
    assert all(label.get_parse_math() for label in axes.get_yticklabels())


def test_a_save_removes_what_killed_saves_left_and_spares_live_ones(model, tmp_path):
    put(tmp_path, {f".writing-{name}/m.keras": "" for name in ("dead", "a@remote", "b@remote")})
    for item in (stale := tmp_path / ".writing-b@remote", stale / "m.keras"):
        os.utime(item, (time.time() - 2 * 24 * 3600,) * 2)
    with _files.replacing(tmp_path / "live.txt") as scratch:
        Path(scratch).write_text("whole")
        model.save(tmp_path / "m.keras")
    assert sorted(os.listdir(tmp_path)) == [".writing-a@remote", "live.txt", "m.keras"]


def test_a_remote_file_is_not_replaced_without_asking(model, monkeypatch):
    written = []
    monkeypatch.setattr(internals.file_utils, "exists", lambda path: "://" in str(path))
    monkeypatch.setattr(keras.Model, "save", lambda _, path, *rest: written.append(str(path)))
    for answer in "ny":
        monkeypatch.setattr("builtins.input", lambda _, answer=answer: answer)
        model.save("gs://bucket/m.keras", overwrite=False)
    assert ["://" in path for path in written] == [False, True]


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="Files have no numbered owners here")
def test_a_file_keeps_its_owner_and_group(model, tmp_path, monkeypatch):
    model.save(path := tmp_path / "m.keras")
    if os.getuid() == 0:
        os.chown(path, 1234, 4321)
    before, asked, chown = path.stat(), [], os.chown
    monkeypatch.setattr(os, "chown", lambda file, *ids: (asked.extend(ids), chown(file, *ids)))
    model.save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (before.st_uid, before.st_gid)
    assert {before.st_uid, before.st_gid} <= set(asked)


def test_a_save_through_a_link_has_the_format_of_the_links_name(model, tmp_path):
    put(tmp_path, {"blob": "old"})
    (tmp_path / "latest.keras").symlink_to(tmp_path / "blob")
    model.save(tmp_path / "latest.keras")
    assert (tmp_path / "latest.keras").is_symlink()
    assert keras.saving.load_model(tmp_path / "latest.keras").num_tasks == 1
