"""BERT gains a class on one device, and with its weights split between two: on JAX, FOLDER."""

import contextlib
import os
import sys

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import keras
import keras_hub
import numpy as np

import keras_conceptor as kc

rng, y = np.random.default_rng(0), np.arange(768) % 3
ids = (2 + 6 * y[:, None] + rng.integers(6, size=(768, 4))).astype("int32")


def part(rows):
    x = ids[rows]
    return {"token_ids": x, "segment_ids": 0 * x, "padding_mask": np.ones_like(x)}, y[rows]


def compiled(model):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=keras.optimizers.Adam(0.005), loss=loss, metrics=[])
    return model


mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"])
layouts = keras.distribution.LayoutMap(mesh)
layouts["token_embedding/embeddings"] = (None, "model")
layouts["self_attention_layer/(query|key|value)/kernel"] = (None, "model", None)
layouts["feedforward_intermediate_dense/kernel"] = (None, "model")
sharded = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")

for name, scope in {"one": contextlib.nullcontext, "sharded": sharded.scope}.items():
    with scope():
        keras.utils.set_random_seed(0)
        backbone = keras_hub.models.BertBackbone(20, 1, 2, 16, 16, 0.0, max_sequence_length=4)
        model = compiled(keras_hub.models.BertTextClassifier(backbone, 2, dropout=0.0))
        options = {"batch_size": 32, "epochs": 3, "shuffle": False, "verbose": 0}
        model.fit(*part(y < 2), **options)
        model = compiled(kc.protect(model))
        model.consolidate(*part(y < 2), verbose=0)
        model = kc.add_classes(model, 1)
        model.fit(*part(y == 2), **options)
        split = sum(not each.value.is_fully_replicated for each in model.trainable_weights)
        found = keras.ops.softmax(model.predict(part(y >= 0)[0], 256, verbose=0))
    np.savez(f"{sys.argv[1]}/{name}.npz", found=found, split=split, y=y)
