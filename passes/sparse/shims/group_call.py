"""Writes one call that applies a function to each of many tables."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.calls import FOLDED, FOR_EACH, call_attrs
from graphfix._ir.graph import function_attr
from graphfix._ir.live import UnreadFunction
from graphfix._tf import private

_CALL = "StatefulPartitionedCall"


def call_for_each(function: Any, members: Sequence[Sequence[tf.Tensor]], shared: Sequence[tf.Tensor]) -> None:
    """`function` takes the operands of one member and then the shared ones, and returns nothing."""
    name, operands = function.cached_definition.signature.name, [*(x for own in members for x in own), *shared]
    # To trace this definition would cost more than the calls that it stands for.
    definition = _tf.FunctionDef(signature={"name": f"graphfix_group_{_tf.ops.uid()}", "is_stateful": True})
    signature, width = definition.signature, len(members[0])
    arguments = [
        signature.input_arg.add(name=f"x{i}", type=x.dtype.as_datatype_enum).name for i, x in enumerate(operands)
    ]
    attrs = call_attrs(name, [*members[0], *shared])
    for start in range(0, width * len(members), width):
        inputs = [*arguments[start : start + width], *arguments[width * len(members) :]]
        call = definition.node_def.add(name=f"update{start}", op=_CALL, input=inputs, attr=attrs)
        signature.control_output.append(call.name)
        definition.control_ret[call.name] = call.name
    graph = tf.compat.v1.get_default_graph()
    private.add_function_recursive(graph)(UnreadFunction(definition, [function]))
    marks = {FOLDED: _tf.AttrValue(b=True), FOR_EACH: function_attr(name)}
    attrs = call_attrs(signature.name, operands) | marks
    private.create_op(graph)(_CALL, operands, [], attrs=attrs)
