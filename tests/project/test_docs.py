"""The code in the docs runs. A page is one program, and its asserts are the test."""

import re
import string

import pytest
from helpers import ROOT

import keras_conceptor as kc

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow_only]
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def code_of(page):
    return "\n".join(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )


def run(page):
    assert "assert" in code_of(page)
    exec(compile(code_of(page), str(page), "exec"), {})


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_of(page) and "import keras_hub" not in code_of(page)],
    ids=lambda page: page.name,
)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page)


def tiny_classifier(hub, words, num_classes):
    marks = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    preprocessor = hub.BertTextClassifierPreprocessor(hub.BertTokenizer(marks + words))
    backbone = hub.BertBackbone(len(marks + words), 1, 2, 32, 32, max_sequence_length=8)
    return hub.BertTextClassifier(backbone, num_classes, preprocessor)


def tiny_language_model(hub, _):
    tokens = ["<|endoftext|>", "Ġ", *string.ascii_lowercase, "Ġm"]
    tokenizer = hub.GPT2Tokenizer({token: i for i, token in enumerate(tokens)}, ["Ġ m"])
    backbone = hub.GPT2Backbone(len(tokens), 1, 2, 16, 16, max_sequence_length=24)
    return hub.GPT2CausalLM(backbone, hub.GPT2CausalLMPreprocessor(tokenizer))


@pytest.mark.short
@pytest.mark.parametrize(
    ("name", "task", "tiny"),
    [
        ("text_classifier", "TextClassifier", tiny_classifier),
        ("language_model", "CausalLM", tiny_language_model),
    ],
)
def test_code_runs_on_a_tiny_preset(name, task, tiny, tmp_path, monkeypatch):
    hub, page = pytest.importorskip("keras_hub").models, ROOT / "docs" / "guides" / f"{name}.md"
    words = sorted(set(re.findall(r'"([a-z]+)"', code_of(page))))
    monkeypatch.setattr(getattr(hub, task), "from_preset", lambda _, **x: tiny(hub, words, **x))
    monkeypatch.chdir(tmp_path)
    run(page)


def test_links_outside_the_site_lead_somewhere():
    """`make docs` checks those within it."""
    for page in (ROOT / "README.md", ROOT / "benchmarks" / "README.md"):
        for name in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / name).exists(), f"{page.name} links to {name}"


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    public = {*kc.__all__, *(f"scenarios.{name}" for name in kc.scenarios.__all__)}
    assert set(re.findall(r":: keras_conceptor\.(\S+)", text)) == public - {"scenarios"}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda x: x.name)
def test_an_example_is_on_the_site_and_uses_public_names_alone(path):
    assert f"../examples/{path.name}" in (ROOT / "docs" / "examples.md").read_text("utf-8")
    code = path.read_text(encoding="utf-8")
    imported = set(re.findall(r"^ *(?:from|import) (\w+)", code, re.MULTILINE))
    assert not imported & {"examples", "benchmarks", *(x.stem for x in path.parent.iterdir())}
    assert re.findall(r".*keras_conceptor.*", code) == ["import keras_conceptor as kc"]
    assert set(re.findall(r"\bkc\.(\w+)", code)) <= set(kc.__all__)
