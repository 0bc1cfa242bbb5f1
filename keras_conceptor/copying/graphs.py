"""Copies of whole models, with layers put in or left out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras

from keras_conceptor.backend import internals
from keras_conceptor.copying import layers as copies
from keras_conceptor.copying.layers import CannotCopy
from keras_conceptor.protection import structure
from keras_conceptor.protection.protection import Protection


def is_open_graph(layer: Any) -> bool:
    """Whether the model is made of its graph alone, so that another graph can take its place."""
    if isinstance(layer, keras.Sequential):
        return type(layer).__init__ is keras.Sequential.__init__
    return structure.has_graph(layer) and internals.takes_inputs_and_outputs(type(layer))


@dataclass
class Copier:
    """Makes one copy.

    Attributes:
        changes: For the config of each layer.
        replace: Given a layer of a graph and its copy, the layers, none or several, that take its
            place.
        class_of: The class for the copy of each graph.
        prepare: Called with the model and its copy, before the weights are copied.
        insists: Whether a layer with no config is copied all the same.
        pairs: Each layer that was copied, by `id`, with its copy.
    """

    changes: copies.Changes = lambda layer: {}
    replace: Callable[[keras.Layer, keras.Layer], list[keras.Layer]] = lambda old, new: [new]
    class_of: Callable[[keras.Model], type] = type
    prepare: Callable[[keras.Model, keras.Model], None] = lambda model, copy: None
    insists: bool = True
    pairs: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    _chains: dict[int, list[Any]] = field(default_factory=dict)
    _rebuilt: set[int] = field(default_factory=set)

    def __call__(self, model: keras.Model) -> keras.Model:
        """The copy has the same weights, but nothing of what the library's layers remember."""
        copy = self._copy(model)
        if not is_open_graph(model) and len(structure.variables_of(copy)) < len(
            structure.variables_of(model)
        ):
            if (protection := Protection.peek(model)) and protection.state.inputs:
                copy(protection.state.input_specs())
        self.prepare(model, copy)
        self._pair(model, copy)
        for layer in (*internals.all_layers(model), *self._pair_preprocessors()):
            if id(layer) in self.pairs:
                copies.copy_values(*self.pairs[id(layer)])
        internals.list_adapters(copy)
        return copy

    def _copy(self, layer: Any) -> Any:
        if id(layer) not in self.pairs:
            self._copy_together(self._leaves(layer))
        if id(layer) not in self.pairs:
            self.pairs[id(layer)] = (layer, self._rebuild(layer))
        return self.pairs[id(layer)][1]

    def _leaves(self, item: Any) -> list[Any]:
        if not is_open_graph(item):
            return [] if id(item) in self.pairs else [item]
        parts = item.layers if isinstance(item, keras.Sequential) else _operations(item)
        return list({id(x): x for part in parts for x in self._leaves(part)}.values())

    def _copy_together(self, items: list[Any]) -> None:
        try:
            for old, new in zip(items, copies.through_configs(items, self.changes), strict=True):
                self.pairs[id(old)] = (old, new)
        except CannotCopy:
            if not self.insists:
                raise
            for item in items:
                if len(items) > 1:
                    self._copy(item)
                elif structure.has_graph(item) or isinstance(item, keras.Sequential):
                    self.pairs[id(item)] = (item, self._rebuild(item))
                else:
                    self.pairs[id(item)] = (item, copies.by_attributes(item, self._copy))

    def _pair(self, old: Any, new: Any) -> None:
        """Finds the copies of the layers inside layers, now that they are built."""
        self.pairs[id(old)] = (old, new)
        if id(old) in self._rebuilt:
            inner = [self.pairs[id(x)] for x in internals.sublayers(old) if id(x) in self.pairs]
        else:
            before, after = internals.sublayers(old), internals.sublayers(new)
            # KerasHub keeps a preprocessor that was taken off, and makes some parts on first use.
            kinds = {type(each) for each in after}
            if len(before) > len(after) and type(old).__module__.startswith("keras_hub."):
                before = [x for x in before if type(x) in kinds or structure.variables_of(x)]
            if len(before) != len(after):
                raise CannotCopy(f"the copy of layer '{old.name}' has other layers in it")
            inner = list(zip(before, after, strict=True))
        for pair in inner:
            if self._chains.get(id(pair[0]), [pair[1]])[:1] == [pair[1]]:
                self._pair(*pair)
            else:
                self.pairs.pop(id(pair[0]))

    def _pair_preprocessors(self) -> list[keras.Layer]:
        """A KerasHub task may not list its preprocessor as a layer. Returns the layers in those."""
        inner_layers = []
        for pair in list(self.pairs.values()):
            old, new = (getattr(each, "preprocessor", None) for each in pair)
            if isinstance(old, keras.Layer) and new is not None and id(old) not in self.pairs:
                self._pair(old, new)
                inner_layers += internals.all_layers(old)
        return inner_layers

    def _chain(self, operation: Any) -> list[Any]:
        if id(operation) not in self._chains:
            copy = self._copy(operation)
            is_leaf = isinstance(operation, keras.Layer) and not is_open_graph(operation)
            self._chains[id(operation)] = self.replace(operation, copy) if is_leaf else [copy]
        return self._chains[id(operation)]

    def _rebuild(self, source: keras.Model) -> keras.Model:
        cls, graph = self.class_of(source), self._graph_like(source)
        self._rebuilt.add(id(source))
        if cls.__init__.__module__.startswith(("keras.", "keras_conceptor.")):  # type: ignore[misc]
            return cls(*graph, name=source.name)
        return copies.by_attributes(source, self._copy, *graph)  # Its arguments are not known.

    def _graph_like(self, source: keras.Model) -> tuple[Any, ...]:
        """The layers of a Sequential model, or the inputs and outputs of a functional one."""
        old_inputs = internals.input_structure(source) if structure.has_graph(source) else []
        inputs = keras.tree.map_structure(_like_input, old_inputs)
        if isinstance(source, keras.Sequential):
            layers = [new for layer in source.layers for new in self._chain(layer)]
            return ([*keras.tree.flatten(inputs), *layers],)

        pairs = zip(keras.tree.flatten(old_inputs), keras.tree.flatten(inputs), strict=True)
        tensors = {id(old): new for old, new in pairs}
        for node in (node for node in internals.nodes(source) if node.input_tensors):
            args, kwargs = node.arguments.fill_in(tensors)
            chain = self._chain(node.operation)
            result = chain[0](*args, **kwargs) if chain else (*args, *kwargs.values())[0]
            for layer in chain[1:]:
                # Attention may return its scores too; what follows acts on the first output.
                is_tuple = isinstance(result, tuple)
                result = (layer(result[0]), *result[1:]) if is_tuple else layer(result)
            tensors.update(zip(map(id, node.outputs), keras.tree.flatten(result), strict=True))
        outputs = keras.tree.map_structure(
            lambda old: tensors[id(old)], internals.output_structure(source)
        )
        return inputs, outputs


def _operations(model: keras.Model) -> list[Any]:
    return [node.operation for node in internals.nodes(model) if node.input_tensors]


def _like_input(tensor: keras.KerasTensor) -> keras.KerasTensor:
    layer = internals.producer(tensor)[0]
    return type(layer).from_config(layer.get_config()).output
