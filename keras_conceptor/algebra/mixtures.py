"""A description of inputs as a mixture, from which generative replay draws its samples.

An example is a row of numbers and any count of token sequences. Each component has a Gaussian of
low rank for the numbers, and for each sequence the rate of each token and a histogram of lengths.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

RANK = 12
#: No statistic is of fewer examples than this, and each direction of a moment takes as many.
#: Here and below, copies of an example count as one.
MIN_ROWS = 10
#: A direction of one component takes more: how near a row lies to those tells if it was a member.
ROWS_PER_DIRECTION = 40
#: A component or a vocabulary names a word only if this many different texts have it.
MIN_TEXTS = 3
#: The token that stands for all rarer words.
RARE = -1
# The fewest examples for which a group is given one more component, by whether it has numbers.
_ROWS_PER_COMPONENT = {True: 60, False: 40}

Counts = tuple[np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Examples:
    """`numbers` has a row for each example, perhaps an empty one. Sequences end in zeros."""

    numbers: np.ndarray
    sequences: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> Examples:
        return Examples(self.numbers[rows], [each[rows] for each in self.sequences])

    def originals(self) -> np.ndarray:
        """The rows that are no copy of an earlier one."""
        return originals([self.numbers, *self.sequences])

    @staticmethod
    def join(parts: list[Examples]) -> Examples:
        columns = zip(*(part.sequences for part in parts), strict=True)
        return Examples(np.vstack([x.numbers for x in parts]), list(map(stack_padded, columns)))


@dataclasses.dataclass(frozen=True)
class Component:
    """Some similar examples of one head and class (-1 if there are no classes).

    Attributes:
        mass: Their share of their task, times that task's weight.
        factor: Rows whose outer products add up to the covariance.
        tokens, lengths: For each sequence, the values that occur, and how often per example.
        is_guessed: Whether the label is only the answer that the model gave then.
    """

    head: int
    label: int
    mass: float
    mean: np.ndarray
    factor: np.ndarray
    tokens: list[Counts]
    lengths: list[Counts]
    is_guessed: bool = False

    @property
    def known_label(self) -> int:
        """An early guess is no target: it would hold back a model that has since learned better."""
        return -1 if self.is_guessed else self.label

    @property
    def nbytes(self) -> int:
        pairs = sum(len(values) for values, _ in (*self.tokens, *self.lengths))
        return 4 * self.mean.size + 2 * self.factor.size + 8 * pairs + 32

    def draw(self, count: int, spread: float, rng: np.random.Generator) -> Examples:
        noise = spread * rng.standard_normal((count, len(self.factor)), np.float32)
        pairs = zip(self.tokens, self.lengths, strict=True)
        return Examples(
            self.mean + noise @ self.factor, [_sentences(*x, count, rng) for x in pairs]
        )


def originals(arrays: list[np.ndarray]) -> np.ndarray:
    """The indices of the examples, with a row in each array, that are no copy of an earlier one."""
    return np.sort(np.unique(row_hashes(arrays), return_index=True)[1])


def row_hashes(arrays: list[np.ndarray]) -> list[int]:
    """For each example, with a row in each array, a number that only its copies share."""
    columns = [
        [tuple(row.flat) if array.dtype == object else row.tobytes() for row in array[:, None]]
        for array in arrays
    ]
    return list(map(hash, zip(*columns, strict=True)))


def describe(
    examples: Examples, labels: np.ndarray, masses: np.ndarray, most: int, head: int
) -> list[tuple[Component, np.ndarray]]:
    """Up to `most` components a class, each with the examples that it describes.

    Classes of too few examples are described together, with no label, or else not at all.
    """
    rng, least = np.random.default_rng(0), _ROWS_PER_COMPONENT[bool(examples.numbers.size)]
    is_original, described = np.zeros(len(labels), bool), []
    is_original[originals([labels, examples.numbers, *examples.sequences])] = True
    where = np.unique(labels, return_inverse=True)[1]
    labels = np.where(np.bincount(where, is_original)[where] < MIN_ROWS, -1, labels)
    order = np.argsort(labels, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        groups, size = [rows], is_original[rows].sum()
        if most > 1 and size >= 2 * least:
            points = _coordinates(examples[rows], rng)
            groups = [rows[x] for x in _clusters(points, is_original[rows], most, least)]
        for each in groups if size >= MIN_ROWS else ():
            kind = (head, int(labels[each[0]]), float(masses[each].sum()))
            described.append((component_of(examples[each], *kind, rng), each))
    return described


def widened(described: list[tuple[Component, np.ndarray]], numbers: np.ndarray) -> list[Component]:
    """Components of too few rows for a full rank borrow the main directions that all leave out."""
    if not described or min(len(each.factor) for each, _ in described) == RANK:
        return [each for each, _ in described]
    rests = np.vstack([rest_of(each, numbers[rows[:256]]) for each, rows in described])
    rank = min(RANK, len(originals([rests])) // ROWS_PER_DIRECTION)
    shared = _leading(rests / len(rests) ** 0.5, rank, np.random.default_rng(0))
    return [
        dataclasses.replace(x, factor=np.vstack([x.factor, shared])[:RANK]) for x, _ in described
    ]


def rest_of(component: Component, numbers: np.ndarray) -> np.ndarray:
    """What the component's mean and directions leave of these rows."""
    centred, axes = numbers - component.mean, np.linalg.qr(component.factor.T)[0]
    return centred - centred @ axes @ axes.T


def variances(components: list[Component]) -> np.ndarray:
    """Of each number, over the whole mixture."""
    shares = np.array([each.mass for each in components]) + 1e-30
    shares, means = shares / shares.sum(), np.array([each.mean for each in components])
    own = [np.sum(np.square(each.factor), axis=0) for each in components]
    return shares @ (own + np.square(means - shares @ means))


def withheld(described: list[tuple[Component, np.ndarray]], numbers: np.ndarray) -> float:
    """The variance in directions for which there were too few rows, over that of the mixture."""
    rng, total = np.random.default_rng(0), variances([each for each, _ in described]).sum()
    lacking = sum(
        np.sum(_leading(rest_of(each, numbers[rows]), RANK - len(each.factor), rng) ** 2)
        for each, rows in described
        if len(each.factor) < RANK
    )
    return (
        float(f"{lacking / sum(len(rows) for _, rows in described) / total:.2g}") if total else 0.0
    )


def scaled(components: list[Component], factor: float) -> list[Component]:
    return [dataclasses.replace(each, mass=factor * each.mass) for each in components]


def guessed(components: list[Component], is_guessed: bool) -> list[Component]:
    return [dataclasses.replace(each, is_guessed=is_guessed) for each in components]


def unlabelled(components: list[Component]) -> list[Component]:
    return [dataclasses.replace(each, label=-1) for each in components]


def nbytes(components: list[Component]) -> int:
    return sum(each.nbytes for each in components)


def shrink(components: list[Component], size: float) -> list[Component]:
    """Merges the most alike within a class, then lowers the rank, until they take `size` bytes.

    If a mean for each class takes more than that, those are what is left.
    """
    rng, excess = np.random.default_rng(0), nbytes(components) - size
    groups: dict[tuple[int, int], list[Component]] = {}
    for each in components:
        groups.setdefault((each.head, each.label), []).append(each)
    best = {key: _nearest_pair(group) for key, group in groups.items()} if excess > 0 else {}
    while excess > 0 and best and np.isfinite(best[key := min(best, key=lambda k: best[k])][0]):
        second, first = (groups[key].pop(index) for index in best[key][:0:-1])
        groups[key].append(_merged(first, second, rng))
        excess += groups[key][-1].nbytes - first.nbytes - second.nbytes
        best[key] = _nearest_pair(groups[key])
    components = [each for group in groups.values() for each in group]
    for rank in (RANK, 8, 4, 2, 0):
        cut = [dataclasses.replace(each, factor=each.factor[:rank]) for each in components]
        if nbytes(cut) <= size:
            break
    return cut


def bounds_of(numbers: np.ndarray) -> np.ndarray:
    """The range of each column that several rows reach, rounded outwards."""
    places = [MIN_TEXTS - 1, len(numbers) - MIN_TEXTS]
    return rounded(np.partition(numbers, places, axis=0)[places])


def rounded(bounds: np.ndarray) -> np.ndarray:
    """Outwards, to a power of 2 that is an eighth to a quarter of the range."""
    span = np.where(bounds[1] > bounds[0], bounds[1] - bounds[0], np.inf)
    step = np.where(span < np.inf, 2.0 ** np.floor(np.log2(span) - 2), 1.0)
    outer = np.stack([np.floor(bounds[0] / step), np.ceil(bounds[1] / step)]) * step
    return np.where(span < np.inf, outer, bounds).astype(np.float32)


def draw(
    components: list[Component],
    weights: np.ndarray,
    count: int,
    spread: float,
    rng: np.random.Generator,
) -> tuple[Examples, np.ndarray]:
    """Examples in random order, and the component of each."""
    edges = np.cumsum(weights) / np.sum(weights)
    source = np.searchsorted(edges, (np.arange(count) + rng.random()) / count).clip(
        0, len(edges) - 1
    )
    counts = np.bincount(source, minlength=len(components))
    parts = [each.draw(n, spread, rng) for each, n in zip(components, counts, strict=True) if n]
    order = rng.permutation(count)
    examples = Examples.join(parts)[order]
    for index, sequence in enumerate(examples.sequences):  # A rare word is any of the named ones.
        named = np.unique(np.concatenate([each.tokens[index][0] for each in components]))
        is_rare = sequence == RARE
        sequence[is_rare] = rng.choice(
            named[named > 0] if named.max(initial=0) > 0 else [1], is_rare.sum()
        )
    return examples, source[order]


def get_state(components: list[Component]) -> dict[str, np.ndarray]:
    if not components:
        return {}
    sizes = [np.abs(each.factor).max(initial=1e-30) for each in components]
    state: dict[str, np.ndarray] = {
        "kinds": np.array([(x.head, x.label, len(x.factor)) for x in components], np.int32),
        "guessed": np.array([each.is_guessed for each in components], np.uint8),
        "masses": np.array([each.mass for each in components]),
        "means": np.array([each.mean for each in components], np.float32),
        "sizes": np.array(sizes, np.float32),
        "factors": np.vstack(
            [x.factor / size for x, size in zip(components, sizes, strict=True)]
        ).astype(np.float16),
    }
    counts = [pair for each in components for pair in (*each.tokens, *each.lengths)]
    if counts:
        state["ends"] = np.cumsum([len(values) for values, _ in counts])
        state["values"] = np.concatenate([values for values, _ in counts])
        is_wide = np.abs(state["values"]).max() >= 2**31  # Raw ids, which an `IntegerLookup` reads.
        state["values"] = state["values"].astype(np.int64 if is_wide else np.int32)
        state["rates"] = np.concatenate([rates for _, rates in counts]).astype(np.float32)
    return state


def from_state(state: Mapping[str, np.ndarray]) -> list[Component]:
    if "kinds" not in state:
        return []
    kinds, counts = state["kinds"].tolist(), []
    factors = np.split(state["factors"].astype(np.float32), np.cumsum(state["kinds"][:-1, 2]))
    if "ends" in state:
        columns = (np.split(state[key], state["ends"][:-1]) for key in ("values", "rates"))
        counts = list(zip(*columns, strict=True))
    half, components = len(counts) // len(kinds) // 2, []
    for i, (head, label, _) in enumerate(kinds):
        own, factor = counts[2 * half * i : 2 * half * (i + 1)], factors[i] * state["sizes"][i]
        mass, is_guessed = float(state["masses"][i]), state["guessed"][i]
        components.append(
            Component(
                head,
                label,
                mass,
                state["means"][i],
                factor,
                own[:half],
                own[half:],
                bool(is_guessed),
            )
        )
    return components


def stack_padded(parts: tuple[np.ndarray, ...] | list[np.ndarray]) -> np.ndarray:
    width = max(part.shape[1] for part in parts)
    return np.vstack([np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts])


def component_of(
    examples: Examples, head: int, label: int, mass: float, rng: np.random.Generator
) -> Component:
    count, mean, own = len(examples), examples.numbers.mean(axis=0), examples.originals()
    rank = min(RANK, len(own) // ROWS_PER_DIRECTION)
    factor = _leading((examples.numbers - mean) / count**0.5, rank, rng)

    def rates(values: np.ndarray) -> Counts:
        values, counts = np.unique(values, return_counts=True)
        return values, counts / count

    tokens = [rates(_without_rare_words(each, own)) for each in examples.sequences]
    lengths = [rates(np.count_nonzero(each, axis=1)) for each in examples.sequences]
    return Component(head, label, mass, mean, factor, tokens, lengths)


def _without_rare_words(sequences: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """All the tokens but padding. Only the `counted` rows make a word common."""
    ordered = np.sort(sequences[counted], axis=1)
    words, texts = np.unique(ordered[np.diff(ordered, prepend=0) != 0], return_counts=True)
    tokens = sequences[sequences != 0]
    return np.where(np.isin(tokens, words[texts >= MIN_TEXTS]), tokens, RARE)


def _leading(rows: np.ndarray, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Rows whose outer products give the best approximation of that rank to those of `rows`."""
    if not (rows.size and rank):
        return rows[:0]
    if min(rows.shape) > rank + 8:
        sketch = rows @ rng.standard_normal((rows.shape[1], rank + 8), np.float32)
        basis = np.linalg.qr(rows @ (np.linalg.qr(sketch)[0].T @ rows).T)[0]
        rows = basis.T @ rows
    gram = rows.astype(np.float64) @ rows.T if len(rows) <= 4 * rank + 32 else None
    if gram is None:
        return _leading(np.linalg.qr(rows)[1], rank, rng)
    return (np.linalg.eigh(gram)[1][:, ::-1][:, :rank].T @ rows).astype(np.float32)


def _coordinates(examples: Examples, rng: np.random.Generator) -> np.ndarray:
    """A few numbers for each example, near for examples that are alike."""
    parts = [examples.numbers]
    for sequence in examples.sequences:
        values, where = np.unique(sequence, return_inverse=True)
        bag = np.zeros((len(sequence), min(len(values), 2048)), np.float32)
        bag[np.arange(len(sequence))[:, None], where.reshape(sequence.shape) % 2048] = 1
        parts.append(bag / np.linalg.norm(bag, axis=1, keepdims=True))
    centred = [part - part.mean(axis=0) for part in parts if part.size]
    rows = np.hstack([part / (np.linalg.norm(part) or 1) for part in centred])
    directions = _leading(rows[:1024], 16, rng)
    return (
        rows @ (directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-20)).T
    )


def _clusters(
    every: np.ndarray, is_original: np.ndarray, most: int, least: int
) -> list[np.ndarray]:
    """Halves the largest group along its main axis, again and again; then a few k-means steps.

    Copies take no part, and then join the nearest centre.
    """
    points, places = every[is_original], np.flatnonzero(is_original)
    groups = [np.arange(len(points))]
    while len(groups) < most and len(groups[-1]) >= 2 * least:
        rows = groups.pop()
        centred = points[rows] - points[rows].mean(axis=0)
        along = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -1]
        cut = int(np.clip(np.sum(along < 0), least, len(rows) - least))
        groups = sorted([*groups, *np.split(rows[np.argsort(along)], [cut])], key=len)
    for _ in range(6):
        centres = np.array([points[rows].mean(axis=0) for rows in groups])
        nearest = np.argmax(points @ centres.T - np.sum(centres**2, axis=1) / 2, axis=1)
        if np.bincount(nearest, minlength=len(groups)).min() < least:
            break
        groups = [np.flatnonzero(nearest == index) for index in range(len(groups))]
    nearest = np.argmax(every @ centres.T - np.sum(centres**2, axis=1) / 2, axis=1)
    for index, rows in enumerate(groups):
        nearest[places[rows]] = index
    return [np.flatnonzero(nearest == index) for index in range(len(groups))]


def _sentences(tokens: Counts, lengths: Counts, count: int, rng: np.random.Generator) -> np.ndarray:
    """Evenly spaced picks from the tokens in random order, so that one seldom comes twice."""
    length = rng.choice(lengths[0], (count, 1), p=lengths[1] / lengths[1].sum(dtype=np.float64))
    places = np.arange(max(int(lengths[0].max()), 1))
    if not len(tokens[0]):
        return np.zeros((count, len(places)), np.int32)
    orders = np.argsort(rng.random((min(count, 64), len(tokens[0]))), axis=1)
    edges = np.cumsum((tokens[1] / tokens[1].sum(dtype=np.float64))[orders], axis=1)
    which = np.arange(count)[:, None] % len(orders)
    slots = np.argsort(np.where(places < length, rng.random((count, len(places))), 2), axis=1)
    targets = np.minimum((slots + rng.random((count, 1))) / np.maximum(length, 1), 1 - 1e-6)
    chosen = np.searchsorted((edges + np.arange(len(orders))[:, None]).ravel(), targets + which)
    picks = tokens[0][orders.ravel()[chosen.clip(0, orders.size - 1)]]
    return np.where(places < length, picks, 0)


def _nearest_pair(group: list[Component]) -> tuple[float, int, int]:
    """Ward's criterion: the pair whose merging adds the least spread. The lower index is first."""
    if len(group) < 2:
        return np.inf, 0, 0
    points = np.zeros((len(group), 512), np.float32)
    for row, each in zip(points, group, strict=True):
        for values, rates in each.tokens:
            np.add.at(row, values % len(row), rates)
    points = np.hstack([points, [each.mean for each in group]]).astype(np.float64)
    masses, norms = np.array([each.mass for each in group]) + 1e-30, np.sum(points**2, axis=1)
    costs = (norms[:, None] + norms - 2 * points @ points.T) / (1 / masses[:, None] + 1 / masses)
    costs[np.tril_indices(len(group))] = np.inf
    first, second = np.unravel_index(np.argmin(costs), costs.shape)
    return float(costs[first, second]), int(first), int(second)


def _merged(a: Component, b: Component, rng: np.random.Generator) -> Component:
    mass = a.mass + b.mass
    share = a.mass / mass if mass else 0.5
    apart = (share * (1 - share)) ** 0.5 * (a.mean - b.mean)
    rows = np.vstack([share**0.5 * a.factor, (1 - share) ** 0.5 * b.factor, apart[None]])

    def pooled(first: Counts, second: Counts) -> Counts:
        values, where = np.unique(np.concatenate([first[0], second[0]]), return_inverse=True)
        return values, np.bincount(
            where, np.concatenate([share * first[1], (1 - share) * second[1]])
        )

    mean = share * a.mean + (1 - share) * b.mean
    return dataclasses.replace(
        a if share >= 0.5 else b,
        mass=mass,
        mean=mean,
        factor=_leading(rows, min(RANK, len(a.factor) + len(b.factor)), rng),
        tokens=list(map(pooled, a.tokens, b.tokens)),
        lengths=list(map(pooled, a.lengths, b.lengths)),
    )
