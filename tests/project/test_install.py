"""The package works as installed, away from the checkout and without its optional extras."""

import importlib.metadata
import os
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, python
from packaging.requirements import Requirement
from test_docs import code_of

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow_only]


def required(name, found):
    """The distributions that a plain `pip install` of one would bring."""
    for line in importlib.metadata.requires(name) or ():
        need = Requirement(line)
        if (not need.marker or need.marker.evaluate({"extra": ""})) and need.name not in found:
            found.add(need.name)
            required(need.name, found)
    return found


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the files as they are now."""
    path = tmp_path_factory.mktemp("source")
    shutil.copytree(
        ROOT / "keras_conceptor",
        path / "keras_conceptor",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, path)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        subprocess.run(["git", *command], cwd=path, check=True, capture_output=True)
    return path


def clean_python(folder):
    """An environment with only the declared dependencies: linked, since they are gigabytes."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for name in required("keras-conceptor", set()):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                os.symlink(distribution.locate_file(top), packages / top)
    return str(folder / "bin" / "python"), packages


OPTIONAL = """
import importlib.util
assert not any(map(importlib.util.find_spec, ["jax", "matplotlib", "tensorflow_datasets"]))
for feature in (kc.capacity(model).plot, lambda: kc.scenarios.load("tfds:mnist")):
    try:
        feature()
    except ImportError as error:
        print(error)
print(kc.__file__)
"""


def files_of(folder):
    files = (folder / "keras_conceptor").rglob("*")
    return {x.relative_to(folder): x.read_bytes() for x in files if x.is_file()}


def test_the_quick_start_runs_as_installed_from_a_wheel_or_from_git(source, tmp_path):
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    assert "keras_conceptor/py.typed" in zipfile.ZipFile(wheel).namelist()
    for name, target in (("built", wheel), ("cloned", f"git+{source.as_uri()}")):
        python("-m", "pip", "install", *offline, "--no-compile", "-t", tmp_path / name, target)
    assert files_of(tmp_path / "cloned") == files_of(tmp_path / "built")
    executable, packages = clean_python(tmp_path / "env")
    for item in (tmp_path / "built").iterdir():
        item.rename(packages / item.name)

    seeded = "import keras; keras.utils.set_random_seed(0)\n"
    program = seeded + code_of(ROOT / "README.md") + OPTIONAL
    printed = python("-c", program, executable=executable, cwd=tmp_path, KERAS_BACKEND="tensorflow")
    assert "`plot` extra" in printed and "`data` extra" in printed and str(packages) in printed
    assert float(printed.split("On all ten:")[1].split()[0]) > 0.9
