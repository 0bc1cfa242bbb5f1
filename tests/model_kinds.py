"""One small model of each kind. Each has the Dense layers `hidden` and `out`, and 6 inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import two_tasks
from helpers import tensorflow
from keras import layers, ops

register = keras.saving.register_keras_serializable("tests")


def hidden():
    return layers.Dense(8, "tanh", name="hidden")


def out():
    return layers.Dense(3, name="out")


def sequential():
    stack = [
        keras.Input((6,)),
        layers.Normalization(mean=0.0, variance=2.0),
        layers.GaussianNoise(0.01),
        layers.Lambda(halved),
    ]
    return keras.Sequential([*stack, hidden(), out()])


@register
def halved(x):
    return ops.divide(x, 2)


@register
class Costly(keras.Layer):
    def call(self, x):
        self.add_loss(1e-3 * ops.mean(ops.square(x)))
        return x


def nested():
    first, second = keras.Input((6,), name="first"), keras.Input((6,), name="second")
    inner = keras.Sequential([keras.Input((6,)), hidden(), layers.Dropout(0.01)], name="inner")
    features = inner(first)
    outputs = {"main": out()(features), "side": layers.Dense(2)(Costly()(second))}
    return keras.Model({"first": first, "second": second}, outputs)


@register
class Subclassed(keras.Model):
    def __init__(self, width=8, **kwargs):
        super().__init__(**kwargs)
        self.width, self.hidden, self.out = width, layers.Dense(width, "tanh", name="hidden"), out()

    def call(self, x, training=False):
        return self.out(self.hidden(x))

    def get_config(self):
        return {**super().get_config(), "width": self.width}


class Configless(keras.Model):
    """A wrapper whose `call` has no `training`, and whose arguments Keras cannot save."""

    def __init__(self, parts):
        super().__init__()
        self.body, self.out = keras.Sequential([parts.hidden]), parts.out

    def call(self, x):
        return self.out(self.body(x))

    def describe(self):
        return "mine"


@dataclass
class Parts:
    hidden: keras.Layer
    out: keras.Layer


@register
class Siamese(keras.Model):
    """Its `compute_loss` has the four arguments of Keras 2, and ignores `self.losses`."""

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ops.mean(ops.square(y - y_pred))


def siamese():
    first, second = keras.Input((6,)), keras.Input((6,))
    tower = keras.Sequential([keras.Input((6,)), hidden(), out()])
    return Siamese([first, second], tower(first) - tower(-second))


@register
class Autoencoder(keras.Model):
    """A variational one, with a step of its own for each back end, as on keras.io."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden, self.spread = layers.Dense(8, name="hidden"), layers.Dense(8)
        self.out, self.seeds = layers.Dense(6, name="out"), keras.random.SeedGenerator(0)
        self.tracker = keras.metrics.Mean(name="loss")

    def build(self, shape):
        self.hidden.build(shape), self.spread.build(shape), self.out.build((None, 8))

    @property
    def metrics(self):
        return [self.tracker]

    def call(self, x):
        return self.out(self.hidden(x))

    def free_energy(self, x, y):
        mean, log_variance = self.hidden(x), self.spread(x) - 6
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        divergence = ops.mean(ops.square(mean) + ops.exp(log_variance) - log_variance)
        drawn = self.out(mean + ops.exp(log_variance / 2) * noise)
        return ops.mean(ops.square(drawn - y)) + 1e-3 * divergence

    def train_step(self, *arguments):
        return getattr(self, f"step_on_{keras.backend.backend()}")(*arguments)

    def step_on_tensorflow(self, data):
        tf = tensorflow()
        with tf.GradientTape() as tape:
            loss = self.free_energy(*data)
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"loss": loss}

    def step_on_torch(self, data):
        import torch

        self.zero_grad()
        (loss := self.free_energy(*data)).backward()
        with torch.no_grad():
            weights = self.trainable_weights
            self.optimizer.apply([weight.value.grad for weight in weights], weights)
        return {"loss": loss.detach()}

    def step_on_jax(self, state, data):
        import jax

        trainable, fixed, moments, metrics = state

        def evaluate(trainable):
            variables = (*self.trainable_variables, *self.non_trainable_variables)
            with keras.StatelessScope(list(zip(variables, (*trainable, *fixed), strict=True))) as s:
                loss = self.free_energy(*data)
            return loss, [s.get_current_value(each) for each in self.non_trainable_variables]

        (loss, fixed), gradients = jax.value_and_grad(evaluate, has_aux=True)(trainable)
        trainable, moments = self.optimizer.stateless_apply(moments, gradients, trainable)
        return {"loss": loss}, (trainable, fixed, moments, metrics)


@dataclass
class Kind:
    make: Callable
    loss: object = "mse"
    arrange: Callable = lambda x: x
    in_place: bool = False

    def build(self):
        keras.utils.set_random_seed(0)
        model = self.make()
        model(self.inputs()[0])
        return model

    def inputs(self):
        return list(map(self.arrange, two_tasks.inputs_of((6,))))

    def compile(self, model):
        model.compile(two_tasks.adam(), self.loss)
        return model

    def tasks_for(self, model):
        old_x, new_x, mirrored = self.inputs()
        old_y, new_y = (two_tasks.predict(model, x) for x in (old_x, mirrored))
        return two_tasks.Tasks(old_x, old_y, new_x, new_y)


KINDS = {
    "sequential": Kind(sequential),
    "nested": Kind(nested, {"main": "mse", "side": "mse"}, lambda x: {"first": x, "second": x}),
    "subclassed": Kind(Subclassed),
    "configless": Kind(lambda: Configless(Parts(hidden(), out())), in_place=True),
    "siamese": Kind(siamese, None, lambda x: [x, x[::-1].copy()]),
    "autoencoder": Kind(Autoencoder, None, in_place=True),
}
