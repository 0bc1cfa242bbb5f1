"""Each model chose from its own data how to encode inputs, such as whether texts have a marker."""

import dataclasses
import warnings
from typing import cast

import keras
import numpy as np

from keras_conceptor.algebra import mixtures
from keras_conceptor.algebra.mixtures import Component, Examples
from keras_conceptor.editing.merging.family import Member
from keras_conceptor.replay import encoding
from keras_conceptor.state.replay_memory import Code, Exemplars, ReplayMemory

_DRAWS = 256


def in_one_code(
    model: keras.Model, summaries: dict[Member, ReplayMemory]
) -> dict[Member, ReplayMemory]:
    """The summaries that describe inputs, all with the same codes."""
    usable: dict[Member, ReplayMemory] = {}
    codes: list[Code] = []
    for member, summary in summaries.items():
        if summary.codes:
            common = list(map(_common, codes or summary.codes, summary.codes))
            if None in common:
                warnings.warn(
                    f"The inputs of {member.label} had another shape than those of the others, so "
                    "the merged model cannot replay them, and keeps none of its examples.",
                    stacklevel=5,
                )
            else:
                usable[member], codes = summary, list(filter(None, common))
    return {member: _recoded(model, summary, codes) for member, summary in usable.items()}


def _common(a: Code, b: Code) -> Code | None:
    """A code that holds whatever either does."""
    kinds = {a["kind"], b["kind"]}
    if "fields" in kinds:
        return a if a == b else None
    if "numbers" in kinds:
        floats = next(each for each in (a, b) if each["kind"] == "numbers")
        # What holds of one model's columns need not hold of another's.
        own = {
            k: x
            for k, x in floats.items()
            if k in ("kind", "dtype", "shape") or a.get(k) == b.get(k)
        }
        return cast(Code, own) if a["shape"] == b["shape"] else None
    code: Code = {**a, "shape": max(a["shape"], b["shape"])}
    if kinds == {"bag"} or _form(a) == _form(b):
        return code
    first = a.get("first", 0) if a.get("first") == b.get("first") else 0
    last = a.get("last", 0) if a.get("last") == b.get("last") else 0
    front = bool(a.get("front") and b.get("front"))
    return {
        "kind": "tokens",
        "shape": code["shape"],
        "dtype": a["dtype"],
        "front": front,
        "first": first,
        "last": last,
    }


def _form(code: Code) -> dict[str, object]:
    return {
        key: each
        for key, each in code.items()
        if key not in ("shape", "dtype", "value", "columns", "missing")
    }


def _recoded(model: keras.Model, summary: ReplayMemory, codes: list[Code]) -> ReplayMemory:
    if list(map(_form, summary.codes)) == list(map(_form, codes)):
        return dataclasses.replace(summary, codes=codes)
    rng, numbers = np.random.default_rng(0), []

    def translated(examples: Examples) -> Examples:
        recoded = encoding.encode(codes, encoding.decode(model, summary.codes, examples))
        numbers.append(recoded.numbers)
        return recoded

    def described(each: Component) -> Component:
        draws = summary.replace(components=[each]).draw(np.ones(1), _DRAWS, 1.0, rng)[0]
        component = mixtures.component_of(translated(draws), each.head, each.label, each.mass, rng)
        return mixtures.guessed([component], each.is_guessed)[0]

    components, bounds = list(map(described, summary.components)), None
    if components:
        bounds = np.stack([np.vstack(numbers).min(axis=0), np.vstack(numbers).max(axis=0)])
    kept = summary.kept and Exemplars(translated(summary.kept.examples), summary.kept.marks)
    return dataclasses.replace(
        summary, codes=codes, components=components, bounds=bounds, kept=kept
    )
