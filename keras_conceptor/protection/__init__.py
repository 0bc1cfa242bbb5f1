"""Keeping a model and what it remembers in step: tasks, widths, optimizers, files and undoing."""
