"""Measurements of the package. README.md in this folder says how to run them."""
