"""Runs a Keras optimizer's code once for each kind of variable, and copies its ops for the others.

Running that code is half of a step's tracing. The copies also share one set of scalars, such as Adam's bias correction.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.op_kinds import ASSIGNS, ELEMENTWISE
from graphfix._tf import private

_LIBRARIES = ("keras.", "tf_keras.")
_HELPERS = {"_get_variable_index", "_var_key", "assign", "assign_add", "assign_sub"}  # they treat all variables alike
_OF_ONE_VARIABLE = {"name", "ndim", "path", "shape"}
_COPIED = ELEMENTWISE | ASSIGNS | {"Cast", "Identity", "ReadVariableOp"}


@dataclass(frozen=True)
class _Recording:
    inputs: list[tf.Tensor]  # the gradient, and the handles of the variable and its slots
    operations: list[tuple[tf.Operation, dict[str, Any]]]  # those that depend on the inputs, with their attributes

    def replay(self, inputs: Sequence[tf.Tensor]) -> None:
        create = private.create_op(tf.compat.v1.get_default_graph())
        copies = {id(old): new for old, new in zip(self.inputs, inputs, strict=True)}
        for op, attrs in self.operations:
            operands, dtypes = [copies.get(id(x), x) for x in op.inputs], [x.dtype for x in op.outputs]
            copies.update(zip(map(id, op.outputs), create(op.type, operands, dtypes, attrs=attrs).outputs))


def once_for_each_kind(optimizer: Any) -> Callable[..., None]:
    """The optimizer's `update_step`, for the variables of one application."""
    update_step, slots = optimizer.update_step, _slots(optimizer)
    if slots is None or tf.executing_eagerly() or tf.distribute.has_strategy():
        return update_step
    recordings: dict[Any, _Recording | None] = {}

    def update(gradient: Any, variable: Any, *rate: Any) -> None:
        graph, own = tf.compat.v1.get_default_graph(), _with_slots(optimizer, variable, slots)
        is_plain = tf.is_symbolic_tensor(gradient) and gradient.shape == variable.shape
        if own is None or not is_plain or not isinstance(graph, _tf.FuncGraph):
            return update_step(gradient, variable, *rate)
        key = graph, gradient.dtype, *(x.dtype for x in own), *map(id, rate)
        inputs = [graph.capture(x) for x in (gradient, *(x.handle for x in own))]
        if recording := recordings.get(key):
            for each in own:
                _tf.resource_variable_ops.variable_accessed(each)
            return recording.replay(inputs)
        known = None if key in recordings else len(graph.get_operations())
        update_step(gradient, variable, *rate)
        if known is not None:
            recordings[key] = _recorded(inputs, graph.get_operations()[known:])
        return None

    return update


def _slots(optimizer: Any) -> list[Sequence[Any]] | None:
    """The lists that `update_step` takes a variable's slots from. None unless it is sure to treat variables alike."""
    code = inspect.getattr_static(optimizer, "update_step")
    if not _is_librarys(code) or not _OF_ONE_VARIABLE.isdisjoint(code.__code__.co_names):
        return None
    named = {name: inspect.getattr_static(optimizer, name, None) for name in code.__code__.co_names}
    if any(callable(item) and not (name in _HELPERS and _is_librarys(item)) for name, item in named.items()):
        return None
    return [item for item in named.values() if isinstance(item, list) and item]


def _is_librarys(code: Any) -> bool:
    return inspect.isfunction(code) and code.__globals__["__name__"].startswith(_LIBRARIES)


def _with_slots(optimizer: Any, variable: Any, slots: list[Sequence[Any]]) -> list[Any] | None:
    indices = private.keras_variable_indices.get(optimizer) or private.tf_keras_variable_indices.get(optimizer, {})
    index = indices.get(private.keras_variable_key(optimizer)(variable))
    if index is None or any(index >= len(each) for each in slots):
        return None
    found = [private.keras_value.get(x, x) for x in (variable, *(each[index] for each in slots)) if x is not None]
    return found if all(isinstance(x, tf.Variable) and x.shape == variable.shape for x in found) else None


def _recorded(inputs: list[tf.Tensor], operations: list[tf.Operation]) -> _Recording | None:
    """None unless the update is elementwise, and all else that it uses is a scalar that it does not write."""
    dependent, copied = set(map(id, inputs)), []
    for op in (op for op in operations if op.type != "Placeholder"):
        is_own = [id(x) in dependent for x in op.inputs]
        if op.type not in _COPIED | {"Const"} or (op.type in ASSIGNS and not is_own[0]):
            return None
        if not all(own or x.shape.rank == 0 for own, x in zip(is_own, op.inputs)):
            return None
        if any(is_own):
            dependent.update(map(id, op.outputs))
            copied.append((op, {name: attr for name, attr in op.node_def.attr.items() if not name.startswith("_")}))
    return _Recording(inputs, copied)
