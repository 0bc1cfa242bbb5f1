"""Data that comes month after month. The last model is scored on rows of all periods."""

import numpy as np

from benchmarks import corpora
from benchmarks.job import Job, Predict, Scores, joined
from benchmarks.jobs.parts import folder, right
from benchmarks.runner import FLAGS
from examples import drifting_sensors, forecast_bikes


def sensors() -> Job:
    batches = [corpora.gases(FLAGS.data, (n,), FLAGS.validate) for n in (1, 2, 3, 4, 5, 6, 8, 9)]
    x, y = joined([(each.x_test, each.y_test) for each in batches])
    return Job(
        lambda _: drifting_sensors.build(),
        [(each.x_train, each.y_train) for each in batches],
        [6] * len(batches),
        lambda predict, _: {"accuracy": right(predict(x), y)},
        epochs=30,
        rate=1e-3,
    )


def bikes() -> Job:
    quarters, (x, y) = forecast_bikes.read(folder("bikes"), test_day=int(FLAGS.validate))

    def score(predict: Predict, _: int) -> Scores:
        return {"error": 100 * np.abs(predict(x) - y).mean()}

    widths = [1] * len(quarters)
    return Job(
        lambda _: forecast_bikes.build(), quarters, widths, score, "mse", 15, gives_labels=False
    )


JOBS = {"sensors": sensors, "bikes": bikes}
