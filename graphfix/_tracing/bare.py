"""A function that is only ever called eagerly needs no Python graph, which is most of the cost of a rebuild."""

from typing import Any

from graphfix import _tf
from graphfix._collector import without_collections
from graphfix._ir.graph import Module
from graphfix._tracing.lower import debug_info, function_def, register_functions


class BareFunction(_tf.atomic_function.AtomicFunction):
    """Runs the module. It takes the arguments of `model`, an AtomicFunction, and then `state`."""

    @without_collections()
    def __init__(self, model: Any, module: Module) -> None:
        register_functions(module)
        proto, callees = function_def(module.main)
        context, name = _tf.context.context(), model.cached_definition.signature.name
        proto.signature.name = f"{name.rpartition('_')[0]}_graphfix_{_tf.ops.uid()}"
        context.add_function_def(proto)
        super().__init__(proto.signature.name, context, model.function_type, callees, model.call_options)
        self._cached_definition = proto
        self.state = [node.binding for node in module.main.args[len(model.cached_definition.signature.input_arg) :]]
        self._traces = {name: node.trace for name, node in module.main.nodes.items() if node.trace is not None}

    @property
    def graph_debug_info(self) -> Any:
        return debug_info(self._traces)
