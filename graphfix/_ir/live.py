"""Reads the functions of this process into the IR, with the shapes and source lines that only Python holds."""

from collections.abc import Iterable
from typing import Any

from graphfix import _tf
from graphfix._ir.graph import Graph, Module, Node, function_attr
from graphfix._ir.protos import read_function
from graphfix._tf import private


class UnreadFunction(_tf.atomic_function.AtomicFunction):
    """A function with side effects that is left out of the IR, so that its calls are single ops to the rules."""

    def __init__(self, definition: Any, callees: list[Any]) -> None:
        context = _tf.context.context()
        context.add_function_def(definition)
        options = _tf.atomic_function.CallOptions(is_stateful=True)
        super().__init__(definition.signature.name, context, None, callees, options)
        self._cached_definition = definition


def read_concrete_function(function: Any) -> Module:
    module = Module()
    atomic = private.inference_function(function)
    add_live_functions(module, private.functions(function.graph).values())
    module.main = _read(module, atomic)
    for node, tensor in zip(module.main.args, _captures(function, len(module.main.args))):
        node.binding = tensor if hasattr(tensor, "numpy") else None
    module.journal.clear()
    return module


def read_atomic_function(atomic: Any) -> Module:
    """With no argument bound to a tensor."""
    module = Module()
    add_live_functions(module, atomic.children)
    module.main = _read(module, atomic)
    module.journal.clear()
    return module


def _captures(function: Any, count: int) -> list[Any]:
    """For each argument, the tensor that is captured for it, if there is one."""
    captures = private.captured_inputs(function)
    if not any(map(callable, captures)):
        return [None] * (count - len(captures)) + list(captures)
    # A capture by reference, such as the key of a collective, may stand for any number of arguments.
    passed = set(map(id, captures))
    by_value = {id(inner): outer for outer, inner in function.graph.captures if id(outer) in passed}
    return [by_value.get(id(placeholder)) for placeholder in function.graph.inputs]


def add_live_functions(module: Module, atomics: Iterable[Any]) -> dict[str, str]:
    """Add the functions that the module lacks. Returns the names that had to change."""
    renamed: dict[str, str] = {}
    added = []
    pending = list(atomics)
    seen = set()
    for atomic in pending:
        name = atomic.cached_definition.signature.name
        known = module.functions.get(name)
        if name in seen or (known is not None and known.origin is atomic and not known.changed):
            continue
        seen.add(name)
        pending.extend(getattr(atomic, "children", ()))
        if isinstance(atomic, UnreadFunction):
            continue
        added.append(module.add_function(_read(module, atomic)))
        if added[-1].name != name:
            renamed[name] = added[-1].name
    for graph in added if renamed else ():
        for node in graph.nodes.values():
            rename_callees(node, renamed)
    return renamed


def rename_callees(node: Node, renamed: dict[str, str]) -> None:
    if node.op in renamed:
        node.graph.assign(node, "op", renamed[node.op])
        node.graph.module.note_calls(node)
    for key, proto in node.attrs.items():
        names = [proto.func] if proto.HasField("func") else list(proto.list.func)
        if any(function.name in renamed for function in names):
            copy = function_attr("")
            copy.CopyFrom(proto)
            for function in [copy.func] if copy.HasField("func") else copy.list.func:
                function.name = renamed.get(function.name, function.name)
            node.graph.set_attr(node, key, copy)


def _read(module: Module, atomic: Any) -> Graph:
    graph = read_function(module, atomic.cached_definition, _LiveSignatures(atomic))
    graph.origin = atomic
    source: Any = getattr(atomic, "_graphfix_graph", None) or private.cached_graph.get(atomic)
    if not hasattr(source, "inputs"):  # there was none, or it was dismantled with its function
        return graph
    operations = {operation.name: operation for operation in source.get_operations()}
    arguments = {node: tensor.op for node, tensor in zip(graph.args, source.inputs)}
    for node in graph.nodes.values():
        # A FunctionDef adds `_0` to an op whose name an argument or a result has taken.
        operation = arguments.get(node) or operations.get(node.name) or operations.get(node.name.removesuffix("_0"))
        if operation is not None and (node in arguments or operation.type == node.op):
            node.origin, node.trace = operation, operation.traceback
            for value, tensor in zip(node.outputs, operation.outputs):
                value.shape = tensor.shape
    return graph


class _LiveSignatures(dict[str, Any]):
    """The signatures of the functions that a body may use as ops."""

    def __init__(self, atomic: Any) -> None:
        definitions = (child.cached_definition for child in getattr(atomic, "children", ()))
        super().__init__((definition.signature.name, definition.signature) for definition in definitions)
