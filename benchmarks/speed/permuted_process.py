"""One side of `avalanche.py`: `permuted_process.py SIDE SEED ARRAYS` prints an accuracy.

It runs in two environments, so each side imports its own libraries.
"""

import sys
from typing import Any

import numpy as np

TASKS, WIDTH, EPOCHS, BATCH_SIZE, RATE = 10, 100, 2, 128, 2e-3


def two_sided(data: list[np.ndarray], orders: list[np.ndarray], seed: int) -> float:
    import keras

    import keras_conceptor as kc

    x, y, x_test, y_test = data
    keras.utils.set_random_seed(seed)
    stack = [
        keras.layers.Dense(WIDTH, "relu"),
        keras.layers.Dense(WIDTH, "relu"),
        keras.layers.Dense(10),
    ]
    model = kc.protect(keras.Sequential([keras.Input(x.shape[1:]), *stack]), trained=False)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(RATE, _steps(x))),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=67,  # Divides the 469 steps of an epoch of MNIST.
        jit_compile=True,
    )
    for order in orders:
        shuffled = x.take(order, axis=1)
        model.fit(shuffled, y, BATCH_SIZE, EPOCHS, verbose=0)
        model.consolidate(shuffled[:10_000], verbose=0)  # A sample is enough for second moments.
    scores = [np.argmax(model(x_test.take(order, axis=1)), axis=1) == y_test for order in orders]
    return 100 * float(np.mean(scores))


def avalanche(side: str, data: list[np.ndarray], orders: list[np.ndarray], seed: int) -> float:
    import torch
    from avalanche.benchmarks import benchmark_from_datasets
    from avalanche.benchmarks.utils import AvalancheDataset
    from avalanche.core import SupervisedPlugin
    from avalanche.training import EWC, SynapticIntelligence
    from avalanche.training.plugins import EvaluationPlugin, SynapticIntelligencePlugin
    from torch import nn

    class CosineDecay(SupervisedPlugin):
        """The other side's optimizer: fresh state for each task, and a rate that falls to 0."""

        def before_training_exp(self, strategy: EWC, **_: object) -> None:
            strategy.optimizer.state.clear()
            self.step = 0

        def before_training_iteration(self, strategy: EWC, **_: object) -> None:
            for group in strategy.optimizer.param_groups:
                group["lr"] = RATE * (1 + np.cos(np.pi * self.step / _steps(data[0]))) / 2
            self.step += 1

    def copy_weights(model: nn.Module, target: dict[str, Any], excluded: object) -> None:
        for key, weight in model.named_parameters():
            target[key].data = weight.detach().flatten().clone()

    # On a CPU, Avalanche's SI keeps views of the weights, not copies, so its penalty is always 0.
    SynapticIntelligencePlugin.extract_weights = staticmethod(copy_weights)
    torch.manual_seed(seed)
    x, y, x_test, y_test = map(torch.from_numpy, data)
    hidden = [nn.Linear(x.shape[1], WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(WIDTH, 10))
    name, strength = side.split("=")
    strategy = {"ewc": EWC, "si": SynapticIntelligence}[name](
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), RATE),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=BATCH_SIZE,
        train_epochs=EPOCHS,
        plugins=[CosineDecay()],
        evaluator=EvaluationPlugin(loggers=[]),
        **{f"{name}_lambda": float(strength)},
    )
    for order in orders:
        task = torch.utils.data.TensorDataset(x[:, order], y.long(), torch.zeros_like(y).long())
        strategy.train(benchmark_from_datasets(train=[AvalancheDataset([task])]).train_stream[0])
    with torch.no_grad():
        scores = [(model(x_test[:, order]).argmax(dim=1) == y_test).numpy() for order in orders]
    return 100 * float(np.mean(scores))


def _steps(x: np.ndarray) -> int:
    return EPOCHS * -(-len(x) // BATCH_SIZE)


def main(side: str, seed: int, path: str) -> None:
    data, rng = list(np.load(path).values()), np.random.default_rng(seed)
    orders = [rng.permutation(data[0].shape[1]) for _ in range(TASKS)]
    print(
        two_sided(data, orders, seed)
        if side == "two_sided"
        else avalanche(side, data, orders, seed)
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
