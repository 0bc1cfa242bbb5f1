"""Lets the scripts in this folder import `examples/harness`, as the examples do."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[1] / "examples" / "harness")]
