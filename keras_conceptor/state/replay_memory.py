"""What is stored in the place of the old data."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, Required, Self, TypedDict

import keras
import numpy as np

from keras_conceptor.algebra import columns, features, mixtures, patches
from keras_conceptor.algebra.columns import Columns
from keras_conceptor.algebra.features import FeatureMixture
from keras_conceptor.algebra.mixtures import Component, Examples
from keras_conceptor.state import guard, legacy, records
from keras_conceptor.state.matrix_site import MatrixSite
from keras_conceptor.state.records import Arrays

#: The most of the budget that this memory takes, unless a mean for each class takes more.
SHARE_OF_BUDGET = 1 / 3
#: A component of low rank is narrower than its examples, so it is drawn this much wider.
SPREAD = 1.4
#: The least share of replayed rows that are exemplars, if any were kept.
EXEMPLAR_SHARE = 0.25

_SMALL = ("codes", "distance", "withheld", "margins", "softness", "mass", "is_blurred", "layout")


class Code(TypedDict, total=False):
    """How `replay.encoding` turns one of the model's inputs into what a mixture describes.

    Attributes:
        kind: Real "numbers"; the "tokens" of a text; "fields" of ids, such as user and item; a
            "bag" of words; or a "follower" of tokens, such as their mask.
        columns, missing: Of numbers, which columns are of a special kind, and how often NaN.
        padding, front: The value that pads a sequence of numbers, and whether padding comes first.
        first, last: The tokens with which every text begins and ends, or 0.
        lookup, value, places: Of a bag, its layer, a word's entry, and its one-hot rows or 0.
        of, values: Of a follower, the input that it follows, and its values at tokens and padding.
    """

    kind: Required[Literal["numbers", "tokens", "fields", "bag", "follower"]]
    shape: Required[list[int]]
    dtype: Required[str]
    columns: Columns
    missing: list[float]
    padding: float
    front: bool
    first: int
    last: int
    lookup: int
    value: float
    places: int
    of: int
    values: list[int]


@dataclasses.dataclass(frozen=True)
class Exemplars:
    """The user's own examples. `marks` has the head, label and priority of each."""

    examples: Examples
    marks: np.ndarray


@dataclasses.dataclass(frozen=True)
class ReplayMemory:
    """All of it is optional: a model may have inputs or outputs that it cannot describe.

    Attributes:
        codes: How the inputs are encoded.
        components: The mixture that describes them.
        bounds: The rounded range of each number.
        distance: How far the model sees the mixture's samples from real inputs, relative to the
            distance between classes.
        withheld: The variance that the mixture had too few rows to describe, over its own.
        counts: For each shared output, each class's share of the labels, times `mass`.
        features: By shared output, the inputs of its last layer.
        margins: Quantiles of how near the old predictions were to changing.
        softness: The rise of the loss for a change of every logit by 1, over the loss's scale.
        mass: The sum of the weights of the tasks.
        is_blurred: Whether it keeps to the limits on what a statistic may say about one row.
        objects, layout: Of scenes, the mixture of the patches around objects, and their size.
    """

    codes: list[Code] = dataclasses.field(default_factory=list)
    components: list[Component] = dataclasses.field(default_factory=list)
    bounds: np.ndarray | None = None
    distance: float = 0.0
    withheld: float = 0.0
    counts: list[np.ndarray] = dataclasses.field(default_factory=list)
    features: dict[int, FeatureMixture] = dataclasses.field(default_factory=dict)
    margins: list[float] = dataclasses.field(default_factory=list)
    softness: float = 0.0
    mass: float = 0.0
    kept: Exemplars | None = None
    is_blurred: bool = False
    objects: list[Component] = dataclasses.field(default_factory=list)
    layout: patches.Layout | None = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def scaled(self, factor: float) -> Self:
        if not factor:
            return self.replace(
                components=[], bounds=None, counts=[], features={}, mass=0.0, objects=[]
            )
        return self.replace(
            components=mixtures.scaled(self.components, factor),
            objects=mixtures.scaled(self.objects, factor),
            counts=[factor * each for each in self.counts],
            features={index: each.scaled(factor) for index, each in self.features.items()},
            mass=factor * self.mass,
        )

    def as_stored(self) -> Self:
        """Rounded as a file rounds it, so that a model goes on alike with or without a save."""
        return self.from_state(self.get_state())

    @property
    def nbytes(self) -> int:
        """Its size in a file, without the exemplars."""
        arrays = self.get_state().items()
        return sum(each.nbytes for key, each in arrays if not key.startswith("kept_"))

    @property
    def kept_count(self) -> int:
        return 0 if self.kept is None else len(self.kept.marks)

    def with_outputs(self, places: list[int], count: int) -> Self:
        """For `count` outputs that have a loss, of which the earlier ones are at these places."""
        counts = [np.zeros(0)] * count if self.counts else []
        for place, each in zip(places, self.counts, strict=False):
            counts[place] = each
        features = {places[index]: each for index, each in self.features.items()}
        moved = self.replace(counts=counts, features=features)
        if not places[0]:
            return moved
        kept = self.kept and Exemplars(self.kept.examples, self.kept.marks * [1, 0, 1] - [0, 1, 0])
        return moved.replace(components=mixtures.unlabelled(self.components), kept=kept)

    def with_classes(self, index: int, places: np.ndarray, width: int, is_one_of: bool) -> Self:
        """Follows the classes of one output to their new `places`, where -1 is none.

        Args:
            is_one_of: Whether the classes exclude each other, so that rows leave with their class.
        """
        # A row with no label has -1, which leads to the place that is added here.
        moved, is_gone = np.append(places, -1), np.append(places < 0, False) & is_one_of

        def followed(components: list[Component]) -> list[Component]:
            staying = (each for each in components if not is_gone[each.label])
            return [dataclasses.replace(each, label=int(moved[each.label])) for each in staying]

        counts, features = list(self.counts), dict(self.features)
        if counts:
            own = np.bincount(places[places >= 0], counts[index][places >= 0], width)
            counts[index] = own * (counts[index].sum() / (own.sum() or 1) if is_one_of else 1)
        if index in features:
            mixture = features.pop(index)
            if components := followed(mixture.components):
                features[index] = FeatureMixture(components, mixture.residual)
        memory, kept = self.replace(counts=counts, features=features), self.kept
        if index:  # Inputs are labelled by the first output alone.
            return memory
        if kept is not None:
            labels, marks = kept.marks[:, 1].astype(int), kept.marks.copy()
            marks[:, 1], rows = moved[labels], np.flatnonzero(~is_gone[labels])
            kept = Exemplars(kept.examples[rows], marks[rows]) if len(rows) else None
        return memory.replace(
            components=followed(self.components), objects=followed(self.objects), kept=kept
        )

    def blurred(self, rows: float) -> Self:
        """For a memory that is not blurred yet, whose largest task had that many rows."""
        components = legacy.blurred(self.components, rows)
        bounds = (
            legacy.bounds(components, self.bounds)
            if components and self.bounds is not None
            else None
        )
        by_output = {
            index: FeatureMixture(legacy.blurred(each.components, rows), each.residual)
            for index, each in self.features.items()
        }
        return self.replace(
            components=components,
            bounds=bounds,
            margins=[],  # They are of single labels, and not of examples.
            is_blurred=True,
            features={k: x for k, x in by_output.items() if x.components},
        )

    def within(self, size: float) -> Self:
        """Cut down to `size` bytes. Inputs too large for a component a class lose their labels."""
        share = size / 2 / max(len(self.features), 1)
        cut = self.replace(features={k: x.within(share) for k, x in self.features.items()})
        objects = mixtures.shrink(self.objects, size / 2)
        cut = cut.replace(objects=objects if mixtures.nbytes(objects) <= size / 2 else [])
        size -= min(cut.replace(components=[]).nbytes, size / 2)
        size -= 0 if self.bounds is None else self.bounds.nbytes
        components = mixtures.shrink(self.components, size)
        if mixtures.nbytes(components) > size:
            components = mixtures.shrink(mixtures.unlabelled(self.components), size)
        return cut.replace(components=components if mixtures.nbytes(components) <= size else [])

    @property
    def sample_gap(self) -> float:
        """How little the mixture's samples can stand for real inputs: near 0 for digits and short
        texts, and near 1 for photographs."""
        return min(self.distance**2 / 2, 1.0) if self.components else 1.0

    @property
    def exemplar_share(self) -> float:
        """Of the rows that are replayed."""
        return 0.0 if self.kept is None else max(EXEMPLAR_SHARE, self.sample_gap)

    def trust(self, novelty: float = 1.0) -> float:
        """What replayed rows count beside data of which that share has new classes.

        Samples that the net can tell from real inputs would teach it that whatever looks real is
        new. Beside the old classes there is no such lesson, and exemplars never teach it.
        """
        return 1 - novelty * self.sample_gap * (1 - self.exemplar_share)

    @property
    def masses(self) -> np.ndarray:
        return np.array([each.mass for each in self.components])

    def shares(self, index: int, old_width: int, width: int) -> np.ndarray:
        """Each class's share of an output's old labels. Without counts, the mixture tells it."""
        counts = (
            self.counts[index] / (self.mass or 1)
            if self.counts
            else np.ones(old_width) / max(old_width, 2)
        )
        labels = np.array([each.label for each in self.components], int)
        if not (self.counts or index) and len(labels) and labels.min() >= 0:
            counts = np.bincount(labels, self.masses / self.masses.sum(), max(old_width, 2))[
                -old_width:
            ]
        return np.pad(counts[:width], (0, max(width - len(counts), 0)))

    def draw(
        self,
        weights: np.ndarray,
        count: int,
        spread: float,
        rng: np.random.Generator,
        is_whole: bool = False,
    ) -> tuple[Examples, np.ndarray]:
        """Samples like the old inputs, with the head, the label and the known label of each.

        Args:
            is_whole: Whether noise stands in for the `withheld` variance.
        """
        examples, source = mixtures.draw(self.components, weights, count, spread, rng)
        if is_whole and self.withheld:
            size = spread * np.sqrt(self.withheld * mixtures.variances(self.components))
            examples.numbers[:] += size * rng.standard_normal(examples.numbers.shape, np.float32)
        assert self.bounds is not None
        np.clip(examples.numbers, *self.bounds, out=examples.numbers)
        if self.objects and self.layout:
            shape, rate = (
                self.codes[0]["shape"],
                sum(x.mass for x in self.objects) / self.masses.sum(),
            )
            low, high = self.bounds.reshape(2, -1, shape[-1])
            scenes, bounds = (
                examples.numbers.reshape(count, *shape),
                np.array([low.min(0), high.max(0)]),
            )
            patches.paste(scenes, self.objects, self.layout, rate, spread, bounds, rng)
        _make_valid(self.codes, examples, rng)
        marks = [(each.head, each.label, each.known_label) for each in self.components]
        return examples, np.array(marks)[source]

    def features_of(self, index: int, layer: keras.Layer) -> FeatureMixture | None:
        """Those of one output. If none were stored, the layer's input moment gives a Gaussian."""
        (site, *_) = [x for x in guard.sites_on(layer.weights) if isinstance(x, MatrixSite)]
        dim, stored = site.linear.input_dim, self.features.get(index)
        if stored is not None and stored.dim >= dim:
            return stored if stored.dim == dim else stored.take(np.arange(dim))
        if not site.task_weight:
            return None
        mean, covariance = features.gaussian(site.moment("inputs" if site.memory else "probes"))
        return FeatureMixture.of_gaussian(mean[0], covariance, site.task_weight)

    def get_state(self) -> Arrays:
        state = {"about": records.to_json({name: getattr(self, name) for name in _SMALL})}
        state |= records.under("mixture_", mixtures.get_state(self.components))
        state |= records.under("objects_", mixtures.get_state(self.objects))
        if self.components and self.bounds is not None:
            state["bounds"] = self.bounds
        state |= {f"counts_{index}": each for index, each in enumerate(self.counts)}
        for index, each in self.features.items():
            own = mixtures.get_state(each.components)
            own |= records.moment_state("residual", each.residual.astype(np.float32))
            state |= records.under(f"features_{index}_", own)
        if self.kept is not None:
            state |= {"kept_marks": self.kept.marks, "kept_numbers": self.kept.examples.numbers}
            state |= {f"kept_sequence_{i}": x for i, x in enumerate(self.kept.examples.sequences)}
        return state

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        fields: dict[str, Any] = {
            **records.from_json(state["about"]),
            "bounds": state.get("bounds"),
        }
        fields["components"] = mixtures.from_state(records.part("mixture_", state))
        fields["objects"] = mixtures.from_state(records.part("objects_", state))
        fields["layout"] = patches.Layout(*fields["layout"]) if fields.get("layout") else None
        fields["counts"], fields["features"] = _listed("counts_", state), {}
        for index in {int(key.split("_")[0]) for key in records.part("features_", state)}:
            own = records.part(f"features_{index}_", state)
            residual = records.read_moment("residual", own)
            fields["features"][index] = FeatureMixture(mixtures.from_state(own), residual)
        if "kept_marks" in state:
            examples = Examples(state["kept_numbers"], _listed("kept_sequence_", state))
            fields["kept"] = Exemplars(examples, state["kept_marks"])
        return cls(**fields)


def _listed(prefix: str, state: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    by_index = records.part(prefix, state)
    return [by_index[str(index)] for index in range(len(by_index))]


def _make_valid(codes: list[Code], examples: Examples, rng: np.random.Generator) -> None:
    """Gives, in place, the columns of samples values that real rows could have."""
    start = 0
    for code in (each for each in codes if each["kind"] == "numbers"):
        size = math.prod(code["shape"])
        if "columns" in code:
            columns.make_valid(code["columns"], examples.numbers[:, start : start + size], rng)
        if "missing" in code:
            is_missing = rng.random((len(examples), size)) < code["missing"]
            examples.numbers[:, start : start + size][is_missing] = np.nan
        start += size + ("padding" in code)
