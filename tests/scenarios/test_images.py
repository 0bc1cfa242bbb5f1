"""Folders of images come out as a viewer shows them, or with a warning."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image, features

from keras_conceptor import scenarios

pytestmark = [pytest.mark.tensorflow_only, pytest.mark.filterwarnings("error::UserWarning")]
RAMP = np.linspace(0, 1, 24).reshape(4, 6)
GREY = (255 * RAMP).round().astype("uint8")


def put(folder, *names, image=GREY, **options):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(image) if isinstance(image, np.ndarray) else image
        picture.save(folder / name, **options)
    return folder


def one_class(folder, image, suffix="png", **options):
    return put(folder, f"train/a/0.{suffix}", f"test/a/0.{suffix}", image=image, **options)


@pytest.mark.parametrize(
    ("image", "suffix"),
    [
        ((65535 * RAMP).astype("uint16"), "png"),
        ((65535 * RAMP).astype("uint16"), "pgm"),
        (RAMP.astype("float32"), "tif"),
        (np.dstack([0 * GREY, 255 - GREY]), "png"),
    ],
)
def test_deep_and_transparent_images(tmp_path, image, suffix):
    assert_allclose(scenarios.load(one_class(tmp_path, image, suffix)).x_train[0], RAMP, atol=3e-3)


def test_floats_of_unknown_range(tmp_path):
    one_class(tmp_path, (1000 * RAMP).astype("float32"), "tif")
    with pytest.warns(UserWarning, match="reach 1000.*`scale`"):
        assert_allclose(scenarios.load(tmp_path).x_train[0], RAMP, atol=1e-6)
    assert_allclose(scenarios.load(tmp_path, scale=2000).x_train[0], RAMP / 2, atol=1e-6)


def test_white_ink_needs_a_background(tmp_path):
    one_class(tmp_path, np.dstack([0 * GREY + 255] * 3 + [GREY]))
    with pytest.warns(UserWarning, match="show nothing on white.*`background`"):
        scenarios.load(tmp_path)
    assert_allclose(scenarios.load(tmp_path, background="black").x_test[0, ..., 1], RAMP, atol=3e-3)


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = scenarios.load(one_class(tmp_path, np.rot90(GREY), exif=exif))
    assert_allclose(data.x_train[0], RAMP, atol=3e-3)


def test_mixed_sizes_are_resized(tmp_path):
    put(one_class(tmp_path, GREY), "train/a/1.png", image=np.full((2, 2), 255, "uint8"))
    with pytest.warns(UserWarning, match=r"commonest, \(4, 6\).*`size"):
        assert_allclose(scenarios.load(tmp_path).x_train, [RAMP, np.ones((4, 6))], atol=3e-3)
    assert scenarios.load(tmp_path, size=(3, 5)).x_train.shape == (2, 3, 5)


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "valid"), ("Training", "Testing"), ("seg_train", "seg_test"), ("", "holdout")],
)
def test_the_layout_of_the_folders(tmp_path, train, test):
    names = ["10/0.jfif", "2/day/1/0.png", "2/0.avif" if features.check("avif") else "2/0.png"]
    put(
        tmp_path / "unpacked" / train,
        *names,
        "@eaDir/0.png",
        "2/@eaDir/0.png",
        "$RECYCLE.BIN/0.png",
    )
    put(tmp_path / "unpacked" / test, "10/0.png")
    data = scenarios.load(tmp_path)
    assert data.class_names == ("2", "10")
    assert (data.y_train.tolist(), data.y_test.tolist()) == ([0, 0, 1], [1])


def test_a_class_may_be_called_train(tmp_path):
    put(tmp_path, *(f"{name}/{index}.png" for name in ("car", "train") for index in range(5)))
    assert scenarios.load(tmp_path).class_names == ("car", "train")


@pytest.mark.parametrize("name", ["train/a/1.heic", "extra/a/0.png", "val/a/0.png", "train/0.png"])
def test_files_that_are_left_out_are_named(tmp_path, name):
    put(one_class(tmp_path, GREY), name, format="png")
    with pytest.warns(UserWarning, match=f"left out.*{name}"):
        assert len(scenarios.load(tmp_path).x_train) == 1
