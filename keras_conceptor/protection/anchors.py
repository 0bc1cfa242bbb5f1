"""A head with anchors: one layer has the channels of an output several times, side by side."""

import collections
import dataclasses

import keras
from keras import layers

from keras_conceptor.backend import internals
from keras_conceptor.protection import paths, structure


@dataclasses.dataclass(frozen=True)
class Anchored:
    """Its `layer` has the output's channels `count` times, and `Reshape` layers take them apart.

    Attributes:
        caller: The layer itself, or KerasHub's `PredictionHead` that ends in it.
    """

    output: int
    layer: keras.Layer
    caller: keras.Layer
    reshapes: list[keras.Layer]
    count: int

    @classmethod
    def of_output(cls, model: keras.Model, index: int) -> "Anchored | None":
        """The same layer may serve several levels, whose positions are then concatenated."""
        if not structure.has_graph(model):
            return None
        nodes, output = internals.nodes(model), model.outputs[index]
        readers = collections.Counter(id(x) for node in nodes for x in node.input_tensors)
        readers.update(map(id, model.outputs))
        waiting, callers, reshapes, widths = [output], [], [], set()
        while waiting:
            layer, inputs = internals.producer(tensor := waiting.pop())
            joins_positions = (
                isinstance(layer, layers.Concatenate) and layer.axis % tensor.ndim < tensor.ndim - 1
            )
            if readers[id(tensor)] > 1:
                return None
            if joins_positions or type(layer).__name__ in (
                "Reshape",
                "ConceptorMemory",
                "Activation",
            ):
                waiting += inputs
                reshapes += [layer] * isinstance(layer, layers.Reshape)
            else:
                callers.append(layer)
                widths.add(tensor.shape[-1])
        caller, width = callers[0], output.shape[-1]
        layer = getattr(caller, "prediction_layer", caller)
        is_alone = (
            sum(node.operation is caller for node in nodes) == len(callers) == callers.count(caller)
        )
        is_plain = len(callers) == 1 and layer is caller and widths == {width}
        if is_plain or not (is_alone and reshapes and paths.is_plain_matrix(layer) and width):
            return None
        count, rest = divmod(layer.kernel.shape[-1], width)
        is_split = all(each.target_shape[-1] == width for each in reshapes)
        return cls(index, layer, caller, reshapes, count) if is_split and not rest else None

    @classmethod
    def of_layer(cls, model: keras.Model, layer: keras.Layer) -> "Anchored | None":
        heads = (
            cls.of_output(model, index)
            for index in range(len(getattr(model, "outputs", None) or ()))
        )
        return next((each for each in heads if each and each.layer is layer), None)

    def follow(self, model: keras.Model, width: int) -> None:
        """Tells the graph, and what makes it again from a config, of the output's new width."""
        for each in self.reshapes:
            each.target_shape = (*each.target_shape[:-1], width)
        if self.caller is not self.layer:
            self.caller.output_filters, model.num_classes = self.count * width, width
        paths.update_shapes(model, {id(self.caller)})
