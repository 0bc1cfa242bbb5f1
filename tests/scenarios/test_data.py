"""Files as people have them."""

import gzip
import http.server
import struct
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import tensorflow
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from keras_conceptor import scenarios
from keras_conceptor.scenarios import download

pytestmark = pytest.mark.tensorflow_only
X = np.random.default_rng(0).integers(256, size=(12, 4, 5), dtype="uint8")
Y = np.repeat(np.arange(3, dtype="uint8"), 4)
PARTS = {"train": (X, Y), "t10k": (X[::2], Y[::2])}


def assert_clean(source):
    data = scenarios.load(source)
    assert data.x_train.dtype == "float32"
    assert_allclose(data.x_train, X / 255, atol=1e-6)
    assert_allclose(data.x_test, X[::2] / 255, atol=1e-6)
    assert_array_equal(data.y_train, Y)
    assert_array_equal(data.y_test, Y[::2])


def write_idx(folder, separator="-", suffix="", compress=False):
    for split, arrays in PARTS.items():
        for kind, array in zip(("images", "labels"), arrays, strict=True):
            raw = (
                struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            )
            path = folder / f"{split}-{kind}{separator}idx{array.ndim}-ubyte{suffix}"
            path.write_bytes(gzip.compress(raw) if compress else raw)
    return path


def write_folders(folder):
    for split, (images, labels) in zip(("train", "test"), PARTS.values(), strict=True):
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            path = folder / split / ("2", "9", "10")[label] / f"{index:02}.PNG"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
    return path


def write_npz(folder, convert=lambda x: x, label=lambda y: y):
    arrays = {
        "x_train": convert(X),
        "y_train": label(Y),
        "x_test": convert(X[::2]),
        "y_test": label(Y[::2]),
    }
    np.savez(folder / "mnist.npz", **arrays)
    return folder / "mnist.npz"


@pytest.mark.parametrize("separator", ["-", "."])
@pytest.mark.parametrize(("suffix", "compress"), [("", False), (".gz", True), (".gz", False)])
def test_idx_files(tmp_path, separator, suffix, compress):
    write_idx(tmp_path, separator, suffix, compress)
    (tmp_path / "._train-images-idx3-ubyte").write_text("resource fork")
    assert_clean(tmp_path)


def test_npz_files(tmp_path):
    assert_clean(write_npz(tmp_path))
    assert_clean(write_npz(tmp_path, lambda x: x.astype(float)[..., None], lambda y: np.eye(3)[y]))
    assert_clean(write_npz(tmp_path, lambda x: x / 255, lambda y: y[:, None]))


def test_class_folders_with_stray_files(tmp_path):
    write_folders(tmp_path)
    for stray in (
        "README.md",
        "train/.DS_Store",
        "train/2/Thumbs.db",
        "train/2/._00.png",
        "test/x/a.txt",
    ):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("stray")
    assert_clean(tmp_path)


@pytest.mark.parametrize(
    "write",
    [write_idx, lambda folder: write_idx(folder, "-", ".gz", True), write_npz, write_folders],
)
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_cut_off_file_is_named(tmp_path, write, share):
    path = write(tmp_path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{path.name}.*cut off"):
        scenarios.load(path if path.suffix == ".npz" else tmp_path)


def test_missing_things_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        scenarios.load(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="neither IDX files nor class folders"):
        scenarios.load(tmp_path)
    write_idx(tmp_path).unlink()
    with pytest.raises(FileNotFoundError, match="t10k-labels-idx1-ubyte"):
        scenarios.load(tmp_path)


def test_the_sample_is_balanced_and_validation_comes_from_training_data():
    data = scenarios.load("sample")
    assert np.bincount(data.y_train).tolist() == [1000] * 10
    assert np.bincount(data.y_test).tolist() == [200] * 10
    split = data.validation()
    assert_array_equal(np.vstack([split.x_train, split.x_test]), data.x_train)
    assert set(scenarios.Dataset(X, Y, X, Y).validation().y_test) == {0, 1, 2}


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The real `mnist` builder, pointed at small files on a server on this machine."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.image_classification import mnist

    sample = scenarios.load("sample")
    images, labels = (
        (255 * sample.x_train[:20]).round().astype("uint8"),
        sample.y_train[:20].astype("uint8"),
    )
    monkeypatch.setitem(PARTS, "train", (images, labels))
    monkeypatch.setitem(PARTS, "t10k", (images[:5], labels[:5]))
    write_idx(tmp_path, "-", ".gz", True)

    class Files(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=tmp_path)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/"
    infos = {
        url + f.name: tfds.download.checksums.compute_url_info(f) for f in tmp_path.glob("*.gz")
    }
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr(mnist.MNIST, "URL", url)
    monkeypatch.setattr(mnist.MNIST, "url_infos", infos)
    monkeypatch.setattr(mnist, "_TRAIN_EXAMPLES", 20)
    monkeypatch.setattr(mnist, "_TEST_EXAMPLES", 5)
    yield server, labels, images
    server.shutdown()
    server.server_close()


def test_tfds_downloads_once(served):
    server, labels, images = served
    scenarios.load("tfds:mnist")
    server.shutdown()
    data = scenarios.load("tfds:mnist")
    assert sorted(data.y_train) == sorted(labels) and data.x_test.shape == (5, 28, 28)
    assert_allclose(data.x_train.sum(axis=0), images.sum(axis=0) / 255, atol=1e-4)


def test_an_example_falls_back_to_the_sample_when_the_server_is_silent(served, monkeypatch, capsys):
    from examples import disjoint_mnist

    served[0].shutdown()  # It still accepts connections, and never answers.
    monkeypatch.setattr(download, "_PATIENCE_SECONDS", 0.2)
    assert disjoint_mnist.read("tfds:mnist").name == "MNIST sample"
    assert "Cannot download" in capsys.readouterr().out


def test_tfds_images_of_several_sizes_are_not_padded(tmp_path, monkeypatch):
    tf = tensorflow()
    import tensorflow_datasets as tfds

    def white():
        yield from ((np.full((side, side, 3), 255, "uint8"), side % 2) for side in (2, 2, 5))

    def as_dataset(split, as_supervised, batch_size=None):
        spec = (tf.TensorSpec((None, None, 3), "uint8"), tf.TensorSpec((), "int64"))
        return tf.data.Dataset.from_generator(white, output_signature=spec)

    features = {"x": tfds.features.Image(), "y": tfds.features.ClassLabel(names=["even", "odd"])}
    info = SimpleNamespace(splits=["train", "dev"], supervised_keys="xy", features=features)
    builder = SimpleNamespace(is_prepared=lambda: True, info=info, as_dataset=as_dataset)
    monkeypatch.setattr(tfds, "builder", lambda *_, **__: builder)
    data = scenarios.load("tfds:photos", size=4)
    assert_array_equal(data.x_train, np.ones((3, 4, 4, 3)))
    assert data.class_names == ("even", "odd")


@pytest.mark.parametrize(
    "keys",
    [
        "X_train Y_train X_test Y_test",
        "train_images train_labels val_images val_labels",
        "trainX trainY testX testY",
    ],
)
def test_other_keys(tmp_path, keys):
    np.savez(tmp_path / "a.npz", **dict(zip(keys.split(), (X, Y, X[::2], Y[::2]), strict=True)))
    assert_clean(tmp_path / "a.npz")


def test_an_npz_that_cannot_be_used_says_why(tmp_path):
    with pytest.raises(ValueError, match=r"'y_train'.*Python objects.*astype\(str\)"):
        scenarios.load(write_npz(tmp_path, label=lambda y: y.astype(object)))
    np.savez(tmp_path / "a.npz", X, Y)
    with pytest.raises(ValueError, match=r"It holds \['arr_0', 'arr_1'\]"):
        scenarios.load(tmp_path / "a.npz")


@pytest.mark.parametrize(("train", "test"), [(X, X[::2] / 255), (X / 255, X[::2])])
def test_each_set_is_scaled_by_its_own_type(tmp_path, train, test):
    np.savez(tmp_path / "a.npz", x_train=train, y_train=Y, x_test=test, y_test=Y[::2])
    assert_clean(tmp_path / "a.npz")


def test_token_ids_keep_their_values(tmp_path):
    path = write_npz(tmp_path, lambda x: x[:, 0].astype("int64") // 2)
    with pytest.warns(UserWarning, match="left as they are.*`scale`"):
        assert_array_equal(scenarios.load(path).x_train, X[:, 0] // 2)
    assert_allclose(scenarios.load(path, scale=255).x_train, X[:, 0] // 2 / 255, atol=1e-6)


@pytest.mark.parametrize("kind", [str, bytes, object])
def test_labels_may_be_names(kind):
    names = np.array(["cat", "dog", "eel"], kind)
    data = scenarios.Dataset(X, names[Y], X[-1:], names[2:])
    assert (data.y_train.tolist(), data.y_test.tolist()) == (Y.tolist(), [2])
    assert data.class_names == data.validation().class_names == ("cat", "dog", "eel")


def test_real_targets_keep_their_values():
    for y in (Y - 0.5, np.stack([Y / 3, Y * 2.0], axis=1)):
        data = scenarios.Dataset(X, y, X, y)
        assert_array_equal(scenarios.permuted(data.validation(), 2)[1].train[1], y[:10])
        with pytest.raises(ValueError, match="real-valued"):
            scenarios.one_vs_all(data)


def test_labels_from_one_give_no_empty_task():
    data = scenarios.Dataset(X, Y + 1, X, Y + 1)
    assert [task.name for task in scenarios.one_vs_all(data)] == ["is 1", "is 2", "is 3"]
    assert scenarios.split_by_class(data, 3, relabel=False)[2].train[1].tolist() == [3] * 4


def test_several_idx_sets_in_torchvision_s_folder(tmp_path, monkeypatch):
    raw = tmp_path / "EMNIST" / "raw"
    raw.mkdir(parents=True)
    for prefix, labels in (("letters", Y + 1), ("digits", Y)):
        monkeypatch.setitem(PARTS, "train", (X, labels))
        write_idx(raw)
        for path in list(raw.glob("t*")):
            path.rename(raw / f"emnist-{prefix}-{path.name}")
    for source in (tmp_path, raw.parent):
        with pytest.warns(UserWarning, match="emnist-digits.*emnist-letters.*`prefix`"):
            assert_clean(source)
    assert_array_equal(scenarios.load(tmp_path, prefix="emnist-letters").y_train, Y + 1)
