"""The notebook runs from top to bottom, and shows what its text says."""

import ast
import json

import matplotlib.pyplot as plt
import pytest
from helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.tensorflow_only]


def run(source, names):
    """Returns the value of a cell's last line, which a notebook would show."""
    tree = ast.parse(source)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(tree, "cell", "exec"), names)
    return eval(ast.unparse(last), names)


@pytest.mark.filterwarnings("error::keras_conceptor.DriftWarning")
def test_new_classes(tmp_path, monkeypatch):
    notebook = json.loads((ROOT / "examples" / "new_classes.ipynb").read_bytes())
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] for cell in cells)
    names, figures = {}, []
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: figures.append(plt.gcf()) or plt.close())
    shown = [run("".join(cell["source"]), names) for cell in cells]

    tables = [each._repr_html_() for each in shown if hasattr(each, "_repr_html_")]
    assert sum("<td>hidden</td>" in (table or "") for table in tables) == 3
    figures += [each for each in shown if isinstance(each, plt.Figure)]
    assert len(figures) == 3 and all(figure.axes[0].has_data() for figure in figures)

    scores, blended = names["scores"], names["blended"]
    assert scores["fine-tuned"].mean() + 30 < scores["protected"].mean()
    assert scores["protected"].mean() > scores["retrained"].mean() - 4
    assert 0 < names["share"] < 1 and blended[:8].mean() > scores["protected"][:8].mean()
    assert names["served_accuracy"] == pytest.approx(blended.mean(), abs=0.1)
    assert (tmp_path / "saved_models" / "digits.keras").exists()
