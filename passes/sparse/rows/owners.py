"""Which layer a table belongs to. A graph does not show layers, so a shim notes each one that a trace calls."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphfix._analysis.base import Facts
from graphfix._ir.graph import Node
from graphfix._ir.paths import walk
from graphfix._source import Line
from graphfix._tf import private
from graphfix._tracing.shims import Shim
from graphfix.passes.sparse.rows.layer_lines import LayerLines

_called: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Owner:
    name: str  # the weight's path, or the variable's name; empty if it was given none
    line: Line | None = None  # the line that made the layer
    layer: Any = None
    weight: Any = None  # as the layer holds it


class Owners:
    """An analysis: `facts[Owners].of(node)`."""

    def __init__(self, facts: Facts) -> None:
        self.layers = list(walk(list(_called), _sublayers))
        weights = {layer: layer.weights for layer in self.layers if layer.built}
        owners = {  # outer layers go first, so that the innermost wins
            id(private.keras_value.get(weight, weight)): (layer, weight)
            for layer in sorted(weights, key=lambda layer: (-len(weights[layer]), not hasattr(layer, "layers")))
            for weight in weights[layer]
        }
        self.known: dict[int, tuple[str, Any, Any]] = {}
        seen: Counter[tuple[str, str]] = Counter()
        references = private.weak_variables.get(private.cached_graph.get(facts.module.main.origin), ())
        for variable in (variable for reference in references if (variable := reference()) is not None):
            layer, weight = owners.get(id(variable), (None, None))
            name = getattr(weight, "path", variable.name).removesuffix(":0")
            seen[key := (name, str(variable.shape))] += 1
            name = f"{name} #{seen[key]}" if seen[key] > 1 else _given(name)  # or the log would keep only one
            handle = vars(variable).get(private.handle.name)  # reading the attribute would flush deferred rows
            self.known[id(handle)] = name, layer, weight

    @functools.cached_property
    def lines(self) -> LayerLines:
        return LayerLines(self.layers)

    def path(self, handle: Any) -> str:
        """The path of the Keras weight behind an eager handle; nothing for any other variable."""
        name, layer, _ = self.known.get(id(handle), ("", None, None))
        return "" if layer is None else name

    def of(self, node: Node) -> Owner:
        """For the node that gives a variable's handle: an argument of the main graph, or a file's VarHandleOp."""
        if node.binding is None:
            return Owner(_given(node.attr("shared_name", "")))
        name, layer, weight = self.known.get(id(node.binding), ("", None, None))
        return Owner(name) if layer is None else Owner(name, self.lines.of(layer), layer, weight)


def _given(name: str) -> str:
    return "" if name == "Variable" else name


def _sublayers(layer: Any) -> list[Any]:
    """A step may use the table of a layer that it never calls."""
    return [item for item in vars(layer).values() if any(kind.__name__ == "Layer" for kind in type(item).__mro__)]


def _note_layer(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _called[layer] = None
    return original(layer, *args, **kwargs)


SHIMS = (
    Shim("keras.src.layers.layer", "Layer.__call__", _note_layer),
    Shim("tf_keras.src.engine.base_layer", "Layer.__call__", _note_layer),
)
