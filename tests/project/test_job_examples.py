"""The examples that read a user's tables, on small made-up ones."""

import datetime
import gzip
import json
import re

import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow_only]


def figure(printed, name):
    return float(re.search(rf"^{name}:? +([\d.]+)", printed, re.MULTILINE)[1])


def test_new_intents_from_a_csv_to_a_served_model(script, tmp_path, capsys):
    rng, names = np.random.default_rng(0), ["card", "loan", "fee", "$pin"]
    rows = [
        f"my {name.strip('$')}{rng.integers(3)} please{rng.integers(5)};{name}"
        for name in rng.choice(names, 400)
    ]
    (tmp_path / "own.csv").write_text("\n".join(["Text;Label", "", *rows]))
    options = [f"--data={tmp_path / 'own.csv'}", f"--output={tmp_path}", "--epochs=10"]
    script("new_intents", *options)
    assert figure(capsys.readouterr().out, "Accuracy") > 95
    labels = json.loads((tmp_path / "new_intents/assets.extra/class_names.json").read_text())
    assert sorted(labels) == sorted(names)


def test_twelve_months_of_a_pipeline(script, tmp_path, capsys):
    rng = np.random.default_rng(0)
    for name, rows in (("train", 6000), ("test", 300)):
        lines = [
            f"w{y}x{rng.integers(2)} hi{rng.integers(5)},is {y}"
            for y in rng.integers(12, size=rows)
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["text,category", *lines]))
    options = [f"--data={tmp_path}", f"--output={tmp_path}", "--epochs=6"]
    script("monthly_pipeline", *options)
    printed = capsys.readouterr().out
    assert (
        re.findall(r"Month (\d+): rejected", printed) == ["7"] and figure(printed, "Updated") > 95
    )
    assert [len(list(tmp_path.glob(f"month_*.{x}"))) for x in ("html", "keras")] == [12, 12]


def test_drifting_sensors(script, tmp_path, capsys):
    """The second batch has other gases than the first."""
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 1, (6, 128))
    for number, opener, suffix in ((1, open, ""), (2, gzip.open, ".gz")):
        with opener(tmp_path / f"batch{number}.dat{suffix}", "wt") as file:
            for gas in rng.integers(3, size=1000) + 3 * (number - 1):
                values = enumerate(rng.normal(centres[gas]), 1)
                print(f"{gas + 1};10.0", *(f"{i}:{x:.3f}" for i, x in values), file=file)
    script("drifting_sensors", f"--data={tmp_path}", "--epochs=20")
    printed = capsys.readouterr().out
    assert figure(printed, "Accuracy") > 95 and "Update 1: passed" in printed


def test_forecast_bikes(script, tmp_path, capsys):
    """Rentals follow the hour. Guessing their mean is off by 64."""
    lines = ["dteday,hr,cnt,workingday,temp,hum,windspeed,weathersit"]
    for hour in range(24 * 24):
        day = datetime.date(2011, 3, 20) + datetime.timedelta(hour // 24)
        lines.append(f"{day},{hour % 24},{100 + 100 * np.sin(hour * np.pi / 12):.0f},1,.5,.5,0,1")
    (tmp_path / "hour.csv").write_text("\n".join(lines))
    script("forecast_bikes", f"--data={tmp_path}", "--epochs=8")
    printed = capsys.readouterr().out
    # No Gaussian stands in for a pure wave, and the review says so.
    assert figure(printed, "Error") < 30 and "Quarter 2: unverified" in printed


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("new_intents", "PolyAI"),
        ("drifting_sensors", "UCI"),
        ("forecast_bikes", "UCI"),
        ("language_model", "PolyAI"),
        ("merge_models", "PolyAI"),
    ],
)
def test_without_its_data_an_example_says_where_to_get_it(name, source, script, tmp_path):
    with pytest.raises(SystemExit, match=source):
        script(name, f"--data={tmp_path / 'missing'}")


def test_new_photo_classes_from_folders(tmp_path, capsys, monkeypatch):
    """A small frozen net stands in for the download. Each class has its own colour."""
    import keras
    from keras import layers

    from examples import new_photo_classes

    def build(classes, size):
        trunk = [layers.Conv2D(16, 3, trainable=False), layers.GlobalAveragePooling2D()]
        head = layers.Dense(classes, "softmax")
        return keras.Sequential([keras.Input((size, size, 3)), *trunk, head])

    rng = np.random.default_rng(0)
    for label, colour in enumerate(200 * np.vstack([np.eye(3), 1 - np.eye(3)])):
        (folder := tmp_path / str(label // 2) / f"kind {label}").mkdir(parents=True)
        for index in range(48):  # A review needs 30 held-out rows of each side.
            image = colour + rng.uniform(0, 55, (8, 8, 3))
            keras.utils.save_img(folder / f"{index}.png", image, scale=False)
    monkeypatch.setattr(new_photo_classes, "build", build)
    monkeypatch.setattr("sys.argv", ["", f"--data={tmp_path}", "--size=8", "--epochs=10"])
    new_photo_classes.main()
    printed = capsys.readouterr().out
    assert printed.count("Passed.") == 2 and figure(printed, "Accuracy on all classes") > 95


def test_stable_index(tmp_path, capsys, monkeypatch):
    from examples import stable_index

    rng = np.random.default_rng(0)
    for name, rows in (("train", 1500), ("test", 200)):
        lines = [
            f"w{y}x{rng.integers(3)} hi{rng.integers(40)} so{rng.integers(40)},{y}"
            for y in rng.integers(9, size=rows)
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["text,category", *lines]))
    monkeypatch.setattr("sys.argv", ["", f"--data={tmp_path}"])
    stable_index.main()
    printed = capsys.readouterr().out
    assert "can stay" in printed and figure(printed, "Old after") > 97
    assert figure(printed, "New after") > figure(printed, "New before")


def test_new_detector_class(tmp_path, capsys, monkeypatch):
    """A small frozen net stands in for the download. Each class has its own colour."""
    import keras
    from keras import layers

    from examples import new_detector_class

    def backbone():
        stack = [
            layers.Rescaling(1 / 64, -2),
            layers.AveragePooling2D(8),
            layers.Conv2D(16, 1, activation="relu"),
        ]
        return keras.Sequential([keras.Input((128, 128, 3)), *stack, layers.Conv2D(96, 4, 4)])

    y = np.arange(30) % 3
    x = np.broadcast_to(255 * np.eye(3, dtype="uint8")[y, None, None], (30, 8, 8, 3))
    np.savez(tmp_path / "photos.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    monkeypatch.setattr(new_detector_class, "backbone", backbone)
    monkeypatch.setattr("sys.argv", ["", f"--data={tmp_path / 'photos.npz'}", "--epochs=12"])
    new_detector_class.main()
    printed = capsys.readouterr().out
    assert figure(printed, "Old classes after") > figure(printed, "Old classes before") - 5
    assert figure(printed, "New class") > 70
