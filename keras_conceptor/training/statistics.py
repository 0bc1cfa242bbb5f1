"""One pass over a task's data, which gathers statistics and changes nothing."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_conceptor import _keras
from keras_conceptor._keras import Tensor
from keras_conceptor.layers import RidgeHead
from keras_conceptor.layers.site import Site
from keras_conceptor.layers.state import State
from keras_conceptor.training import allowances, backend, curvature, structure
from keras_conceptor.training.batches import Batch, Source

# Batches are as large as leaves this many numbers in flight, up to the limit.
_FLOATS_PER_BATCH, _MAX_BATCH = 2**24, 1024
_CALIBRATION_EXAMPLES = 1024


class SiteSums:
    """The statistics of one site, summed over batches in float64."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.sums = {name: np.zeros(layout.shape) for name, layout in site.layouts.items()}
        self.sums |= {"rows": np.zeros(()), "loss_scale": np.zeros(()), "shift": np.zeros(2)}

    def add(self, tensors: list[np.ndarray], weights: np.ndarray, rng: np.random.Generator) -> None:
        linear, layouts, sums = self.site.linear, self.site.layouts, self.sums
        rows = linear.rows(tensors[0], tensors[1], tensors[2], rng)
        gradients = rows.gradients * np.sqrt(weights * rows.stands_for)[:, None, None]
        sensitivity = np.einsum("...i,...i->...", gradients, gradients)
        present = np.ones_like(sensitivity)
        outputs = rows.outputs
        if linear.may_be_padded and sensitivity.shape[-1] > 1:
            # Padding is whatever has no effect on the model's outputs, however it was masked.
            present *= np.any(sensitivity > 0, axis=tuple(range(len(linear.groups))))
            outputs = outputs * present[..., None]

        flat = (*linear.groups, -1, linear.output_dim)
        sums["inputs"] += linear.input_moment(layouts["inputs"], rows.inputs, present)
        sums["probes"] += linear.input_moment(layouts["probes"], rows.inputs, sensitivity)
        sums["outputs"] += layouts["outputs"].of_rows(outputs.reshape(flat))
        sums["curvature"] += layouts["curvature"].of_rows(gradients.reshape(flat))
        sums["rows"] += present.sum() / math.prod(linear.groups)
        if sensitivity.shape[-1] > 1:
            sums["shift"] += [each @ weights for each in rows.shift_effects()]

    def coherence(self) -> float:
        together, apart = self.sums["shift"]
        return float(together / apart) if together > apart > 0 else 1.0

    def means(self, total_weight: float) -> State:
        """Spaces are means over positions. Curvature adds up over them, as the loss does."""
        rows = max(float(self.sums["rows"]), 1.0)
        return {
            key: self.sums[key] / (rows if key in ("inputs", "outputs") else total_weight)
            for key in (*self.site.layouts, "loss_scale")
        }


def gather(
    model: keras.Model,
    x: Any,
    y: Any,
    *,
    seed: int,
    batch_size: int | None,
    steps: int | None,
    verbose: int,
) -> tuple[list[State], list[State]]:
    """The mean statistics for each site, and the sums for each `RidgeHead`, over all processes."""
    sites, ridges = structure.sites_of(model), structure.layers_of(model, RidgeHead)
    site_sums = [SiteSums(site) for site in sites]
    ridge_sums = [ridge.empty_sums() for ridge in ridges]
    total_weight = 0.0
    rng = np.random.default_rng(seed)

    with _failing_together(), np.errstate(over="ignore", invalid="ignore"):
        source = Source(model, x, y, steps, batch_size or _batch_size(model), bool(ridges))
        bar = keras.utils.Progbar(source.size, unit_name="example", verbose=verbose)
        observer, seen = _Observer.of(model), 0
        for batch, tensors, features in observer.watch(source, rng):
            for sums, each in zip(site_sums, tensors, strict=True):
                sums.add(each, batch.weights, rng)
                sums.sums["loss_scale"] += observer.loss_scale * batch.weights.sum()
            for ridge, totals, rows in zip(ridges, ridge_sums, features, strict=True):
                for key, value in ridge.sums(rows, batch.y, batch.weights).items():
                    totals[key] += value
            total_weight += float(batch.weights.sum(dtype=np.float64))
            seen += len(batch)
            if seen != source.size:
                bar.update(seen, finalize=False)
        if seen:
            bar.update(seen, finalize=True)

    total_weight = float(backend.sum_over_processes(np.array(total_weight)))
    if not total_weight:
        raise ValueError("`consolidate` needs the task's inputs, and received no examples.")
    owners = [site.linear.layer for site in sites] + ridges
    for owner, totals in zip(owners, [each.sums for each in site_sums] + ridge_sums, strict=True):
        totals.update({key: backend.sum_over_processes(value) for key, value in totals.items()})
        if not all(np.isfinite(value).all() for value in totals.values()):
            raise ValueError(
                f"The activations or gradients of layer '{owner.name}' are NaN or overflow on "
                "this data. Check the scale of the inputs, and that training did not diverge."
            )
    site_means = [each.means(total_weight) for each in site_sums]
    allowances.apply(model, site_means, [each.coherence() for each in site_sums])
    return site_means, ridge_sums


class _Observer:
    """The compiled pass that shows each site its inputs, outputs and random gradients."""

    @classmethod
    def of(cls, model: keras.Model) -> "_Observer":
        """The model's observer, which is kept so that later tasks need no new trace."""
        losses = curvature.output_losses(model)
        key = ([id(v) for v in model.variables], [(x.family, x.from_logits) for x in losses])
        observer = vars(model).get("_observer")
        if observer is None or observer.key != key:
            observer = cls(model, key)
            _keras.set_untracked(model, "_observer", observer)
        observer.losses = losses
        return observer

    def __init__(self, model: keras.Model, key: Any) -> None:
        self.model, self.key, self._kept_alive = model, key, model.variables
        self.losses: list[curvature.OutputLoss] = []
        self.loss_scale = 0.0
        self.sites, self.ridges = structure.sites_of(model), structure.layers_of(model, RidgeHead)
        self.function = backend.differentiate_taps(model, self._run)

    def watch(self, source: Source, rng: np.random.Generator) -> Iterator[tuple[Batch, Any, Any]]:
        """Yields each batch with the tensors of each site and the features of each ridge head."""
        batches = iter(source)
        samples: list[Any] = [None] * len(self.losses)
        if self.sites and any(loss.family == "other" for loss in self.losses):
            first = list(itertools.islice(batches, -(-_CALIBRATION_EXAMPLES // source.batch_size)))
            if not first:
                return
            batches = itertools.chain(first, batches)
            answers = [self._see(batch, source, np.ones(len(samples)), 0)[2][2] for batch in first]
            for index, loss in enumerate(self.losses):
                if loss.family == "other":
                    parts = [each[index] for each in answers]
                    same = [part for part in parts if part.shape[1:] == parts[0].shape[1:]]
                    samples[index] = np.concatenate(same)
        pairs = [loss.scales(sample) for loss, sample in zip(self.losses, samples, strict=True)]
        scales, loss_scales = np.array(pairs).T
        self.loss_scale = float(loss_scales.sum())
        for batch in batches:
            seen = self._see(batch, source, scales, int(rng.integers(2**30)))
            outputs, gradients, (inputs, features, _) = seen
            tensors = [[inputs[i], outputs[i], gradients[i]] for i in range(len(self.sites))]
            yield batch, tensors, [features[i] for i in range(len(self.ridges))]

    def _see(self, batch: Batch, source: Source, scales: np.ndarray, seed: int) -> Any:
        # A short batch is filled up with repeats, so that few shapes are ever traced.
        size = next(n for n in (source.batch_size // 8, source.batch_size) if n >= len(batch))
        x = batch.x if size == len(batch) else batch[np.arange(size) % len(batch)].x
        results = self.function(x, scales.astype(np.float32), np.array([seed, 0], np.int32))

        def trim(array: np.ndarray) -> np.ndarray:
            # A layer may see several rows per example, or one array for the whole batch.
            per_example, rest = divmod(len(array), size)
            array = array if rest else array[: per_example * len(batch)]
            return array if array.dtype.kind in "iu" else array.astype(np.float32, copy=False)

        return keras.tree.map_structure(trim, results)

    def _run(self, tap: Callable[..., Tensor], x: Any, scales: Tensor, seed: Tensor) -> Any:
        inputs: dict[int, Tensor] = {}
        tapped: dict[int, Tensor] = {}
        features: dict[int, Tensor] = {}
        with contextlib.ExitStack() as taps:
            for index, site in enumerate(self.sites):
                on_input = _recorder(inputs, index, site.linear.layer)
                on_output = _recorder(tapped, index, site.linear.layer, tap)
                taps.enter_context(site.block.tapped(on_input, on_output))
            for index, ridge in enumerate(self.ridges):
                record, call = _recorder(features, index, ridge), ridge.call
                taps.enter_context(_keras.overriding(ridge, "call", _after(record, call)))
            x = keras.tree.pack_sequence_as(_keras.input_structure(self.model), x)
            outputs = keras.tree.flatten(self.model(x, training=False))

        objective = ops.zeros((), "float32")
        for index, (loss, output) in enumerate(zip(self.losses, outputs, strict=True)):
            if loss.family != "none":
                objective += scales[index] * loss.random_direction(output, seed + index)
        return objective, tapped, (inputs, features, outputs)


def _recorder(
    record: dict[int, Tensor],
    key: int,
    layer: keras.Layer,
    tap: Callable[..., Tensor] | None = None,
) -> Callable[[Tensor], Tensor]:
    def note(tensor: Tensor) -> Tensor:
        if key in record:
            raise ValueError(
                f"Layer '{layer.name}' is called more than once. Use one layer a call."
            )
        record[key] = tensor if tap is None else tap(key, tensor)
        return record[key]

    return note


def _after(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: second(first(x))


def _batch_size(model: keras.Model) -> int:
    graphs = structure.layers_of(model, keras.Model)
    tensors = (t for graph in graphs for node in _keras.nodes(graph) for t in node.outputs)
    floats = sum(math.prod(size or 128 for size in tensor.shape[1:]) for tensor in tensors)
    fixed = model.inputs[0].shape[0]
    return fixed or int(
        np.clip(2 ** int(np.log2(max(_FLOATS_PER_BATCH / floats, 1))), 8, _MAX_BATCH)
    )


@contextlib.contextmanager
def _failing_together() -> Iterator[None]:
    """If the block fails in one process, it fails in all, and none is left waiting."""
    try:
        yield
    except Exception:
        backend.sum_over_processes(np.array(1.0))
        raise
    if backend.sum_over_processes(np.array(0.0)):
        raise RuntimeError("`consolidate` failed in another process. The model is unchanged.")
