"""Runs a Keras optimizer's code once for each kind of variable, and copies its ops for the others.

Running that code is half of a step's tracing. The copies also share one set of scalars, such as Adam's bias correction.
For a table, the copy is one folded call.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.op_kinds import ASSIGNS, ELEMENTWISE, SELECTS
from graphfix._ir.calls import FOLDED
from graphfix._ir.graph import function_attr
from graphfix._tf import private
from graphfix.passes.sparse.runtime import xla
from graphfix.passes.sparse.shims.folding import may_fold

_LIBRARIES = ("keras.", "tf_keras.")
_HELPERS = {"_get_variable_index", "_var_key", "assign", "assign_add", "assign_sub"}  # they treat all variables alike
_OF_ONE_VARIABLE = {"name", "ndim", "path", "shape"}
_COPIED = ELEMENTWISE | ASSIGNS | {"Cast", "Identity", "ReadVariableOp"}


@dataclass(frozen=True)
class _Recording:
    inputs: list[tf.Tensor]  # the gradient, and the handles of the variable and its slots
    operations: list[tuple[tf.Operation, dict[str, Any]]]  # those that depend on the inputs, with their attributes

    def replay(self, inputs: Sequence[tf.Tensor]) -> None:
        self._copy(self.inputs, inputs)

    def fold(self, inputs: Sequence[tf.Tensor]) -> None:
        """The same as one call."""
        graph, own = tf.compat.v1.get_default_graph(), dict(zip(map(id, self.inputs), inputs, strict=True))
        (function, attrs), operands = self._function, [own.get(id(x), x) for x in self._operands]
        private.add_function_recursive(graph)(function)
        private.create_op(graph)("StatefulPartitionedCall", operands, [], attrs=attrs)

    @functools.cached_property
    def can_fold(self) -> bool:
        """One write gains nothing. A select may choose by a scalar, which the analysis of idle rows must see."""
        types = [op.type for op, _ in self.operations]
        writes_all = all(x.dtype != tf.resource for x in self._operands[len(self._written) :])
        return writes_all and sum(x in ASSIGNS for x in types) > 1 and SELECTS.isdisjoint(types)

    @functools.cached_property
    def _written(self) -> list[tf.Tensor]:
        return list({id(op.inputs[0]): op.inputs[0] for op, _ in self.operations if op.type in ASSIGNS}.values())

    @functools.cached_property
    def _operands(self) -> list[tf.Tensor]:
        made = {id(x) for op, _ in self.operations for x in op.outputs}
        taken = (x for op, _ in self.operations for x in op.inputs if id(x) not in made)
        return list({id(x): x for x in (*self._written, self.inputs[0], *taken)}.values())

    @functools.cached_property
    def _function(self) -> tuple[Any, dict[str, Any]]:
        """A function for tables of any shape, and the attributes of a call of it."""

        def graphfix_update(*operands: tf.Tensor) -> None:
            self._copy(self._operands, operands)

        specs = [tf.TensorSpec(None if x is self.inputs[0] else x.shape, x.dtype) for x in self._operands]
        function = private.inference_function(xla.traced(graphfix_update, *specs))
        return function, {
            "f": function_attr(function.cached_definition.signature.name),
            "Tin": _tf.AttrValue(list={"type": [x.dtype.as_datatype_enum for x in self._operands]}),
            "Tout": _tf.AttrValue(list={}),
            FOLDED: _tf.AttrValue(b=True),
        }

    def _copy(self, old: Sequence[tf.Tensor], new: Sequence[tf.Tensor]) -> None:
        create = private.create_op(tf.compat.v1.get_default_graph())
        copies = dict(zip(map(id, old), new, strict=True))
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
            is_table = any(op.type == "ResourceGather" for op in inputs[1].consumers())
            is_of_one_type = all(x.dtype == gradient.dtype for x in own)
            folds = is_table and is_of_one_type and recording.can_fold and may_fold(own[0])
            return recording.fold(inputs) if folds else recording.replay(inputs)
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
