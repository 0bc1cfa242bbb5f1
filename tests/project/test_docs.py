"""The code in the docs runs. A page is one program, and its asserts are the test."""

import inspect
import re

import pytest
from helpers import ROOT

import keras_conceptor as kc

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow_only]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if code_of(page)], ids=lambda p: p.name
)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert" in code_of(page)
    exec(compile(code_of(page), str(page), "exec"), {})


def test_links_lead_somewhere():
    for page in PAGES:
        links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
        for name, anchor in links:
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors_of(target), f"{page.name} links to #{anchor}"


@pytest.mark.parametrize(("page", "module"), [("api.md", kc), ("data.md", kc.scenarios)])
def test_the_reference_has_every_public_name(page, module):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert [name for name in module.__all__ if f"`{name}" not in text] == []


@pytest.mark.parametrize("name", [name for name in kc.__all__ if not name.endswith("Warning")])
def test_the_reference_has_the_true_signatures(name):
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    written = re.search(rf"`{name}\((.*?)\)`", text)
    if name in ("scenarios", "ConceptorModel", "ConceptorSequential"):
        assert not written  # A module, and two classes whose arguments are those of Keras.
        return

    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(x.name, x.kind, x.default) for x in parameters if x.kind != x.VAR_KEYWORD]

    owner = getattr(kc, name)
    actual = described(owner.__init__)[1:] if inspect.isclass(owner) else described(owner)
    assert described(eval(f"lambda {written[1]}: None")) == actual
