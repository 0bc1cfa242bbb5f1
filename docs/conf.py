"""The settings of the site, which `make docs` builds with Sphinx."""

import re
import textwrap
from typing import Any

from sphinx.application import Sphinx

from keras_conceptor import __version__

project, release = "keras-conceptor", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 3

default_role = "literal"  # Docstrings put code between single backticks, as Markdown does.
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
napoleon_use_ivar = True
napoleon_use_rtype = False


def convert_fences(*arguments: Any) -> None:
    """Turns the Markdown code blocks of a docstring into those of reStructuredText."""
    lines = arguments[-1]
    text = re.sub(
        r"(?:Example:\n\n)?```python\n(.*?)```",
        lambda block: ".. code-block:: python\n\n" + textwrap.indent(block[1], "    "),
        "\n".join(lines),
        flags=re.DOTALL,
    )
    lines[:] = text.split("\n")


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", convert_fences, priority=100)  # Before Napoleon.
