"""Runs one node eagerly, as a function of values: a variable goes in as its contents, and comes out changed."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node
from graphfix._ir.ops import VARIABLE_READS, op_def

Kernel = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]

# Where XLA and the CPU kernels disagree about zero times infinity or about NaN. Compiling every op would take minutes.
_BACKENDS_DIFFER = frozenset(
    {"SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "ReluGrad", "Relu6Grad", "EluGrad", "SeluGrad", "Relu", "Relu6"}
    | {"Maximum", "Minimum", "Max", "Min", "ClipByValue", "Sign", "MaxPool"}
)


def widened(dtype: tf.DType) -> tf.DType:
    return tf.float64 if dtype.is_floating else tf.complex128 if dtype.is_complex else dtype


def kernel(node: Node, variables: Sequence[int], xla: bool, wide: bool = False) -> Kernel:
    """`variables` are the positions of the inputs that are variables. Their new contents follow the node's outputs."""
    if node.op == "Const":
        constant = tf.io.parse_tensor(node.attrs["value"].tensor.SerializeToString(), node.output.dtype)
        constant = tf.cast(constant, widened(constant.dtype)) if wide else constant
        return lambda inputs: [constant]
    if node.op == "ReadVariableOp" and variables:
        return list
    if xla and not variables and (node.op in _BACKENDS_DIFFER or node.op.startswith("Xla")):
        compiled = _tf.function(lambda inputs: replay(node, inputs), jit_compile=True, autograph=False)
        return lambda inputs: compiled.get_concrete_function(inputs)(inputs)  # a plain call would warn of retracing
    declared = {attr.name for attr in getattr(op_def(node.op), "attr", ())}
    attrs = tuple(item for name in declared & node.attrs.keys() for item in (name, _python(node.attrs[name], wide)))

    def run(values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        copies = {i: _tf.resource_variable_ops.ResourceVariable(values[i], trainable=False) for i in variables}
        inputs = [copies[i].handle if i in copies else value for i, value in enumerate(values)]
        outputs = _tf.execute.quick_execute(node.op, len(node.outputs), inputs, attrs, _tf.context.context())
        return [*(outputs or ()), *(copy.read_value() for copy in copies.values() if node.op not in VARIABLE_READS)]

    return run


def _python(attr: Any, wide: bool) -> Any:
    """An attribute in the form that an eager op takes."""
    kind = attr.WhichOneof("value")
    if kind == "list":
        return [_item(field.name, item, wide) for field, items in attr.list.ListFields() for item in items]
    return _item(kind, getattr(attr, kind), wide)


def _item(kind: str, item: Any, wide: bool) -> Any:
    if kind == "type" and wide:
        return widened(tf.as_dtype(item)).as_datatype_enum
    if kind == "shape":
        return None if item.unknown_rank else tf.TensorShape(item).as_list()
    return item.name if kind == "func" else item
