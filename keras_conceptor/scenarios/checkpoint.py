"""The folder in which a run is saved after each task."""

import json
from collections.abc import Sequence
from typing import Any

import keras

from keras_conceptor import _files
from keras_conceptor.scenarios import fingerprint
from keras_conceptor.scenarios.results import Results
from keras_conceptor.scenarios.tasks import Task


class RunFolder:
    """Saves a run, and gives it back only to a run on the same data with the same settings.

    Args:
        folder: Where to save.
        model: The model, before any training.
        layers: Its layers, at any depth.
        tasks: The sequence.
        settings: Whatever else the results depend on, by name.
    """

    def __init__(
        self,
        folder: _files.PathLike,
        model: keras.Model,
        layers: Sequence[keras.Layer],
        tasks: Sequence[Task],
        settings: dict[str, Any],
    ) -> None:
        self.folder = _files.output_path(folder, folder=True)
        self.weights, self.record = self.folder / "model.weights.h5", self.folder / "results.json"
        self.model, self.tasks = model, tasks
        self.settings = settings | fingerprint.of_model(model, layers)
        for task_number, task in enumerate(tasks):
            self.settings[f"the test data of task {task_number}"] = fingerprint.of_data(task.test)

    def load(self) -> Results | None:
        """Loads the saved weights into the model. The results may be a task ahead of them."""
        if not self.weights.exists():
            return None
        if not self.record.exists():
            raise ValueError(
                f"'{self.folder}' holds weights that are not of a run. Use another folder."
            )
        results, saved = Results.load(self.record), json.loads(self.record.read_bytes())
        if results.task_names != [task.name for task in self.tasks]:
            raise ValueError(f"'{self.folder}' holds a run on other tasks. Use another folder.")
        for task_number in range(len(results.rows)):
            self._note_training_data(task_number, self.tasks[task_number].train)
        if "settings" not in saved:
            raise ValueError(
                f"'{self.folder}' does not record its data and settings, so it may hold another "
                "run. Use another `checkpoint` folder, or delete this one to start again."
            )
        # A setting that only one side knows comes from another version of a layer or of Keras.
        for name, before in saved["settings"].items():
            if (now := self.settings.get(name, before)) != before:
                raise ValueError(
                    f"'{self.folder}' holds another run: {name} was {before!r}, and is now "
                    f"{now!r}. Use another `checkpoint` folder, or delete this one to start again."
                )
        self.model.load_weights(self.weights)
        return results

    def save(self, results: Results, train: Any) -> None:
        """Saves after a task, given its training data."""
        self._note_training_data(len(results.rows) - 1, train)
        _files.write_json(self.record, results.to_dict() | {"settings": self.settings})
        self.model.save_weights(self.weights)

    def _note_training_data(self, task_number: int, train: Any) -> None:
        self.settings[f"the training data of task {task_number}"] = fingerprint.of_data(train)
