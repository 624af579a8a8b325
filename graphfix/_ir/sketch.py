"""Traces the TensorFlow code of a rule into a scratch graph, from which an edit copies the ops."""

import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.graph import Value
from graphfix._tf import private

_FEW_ELEMENTS = 512


class Sketch:
    def __init__(self) -> None:
        self.stand_ins: dict[Value, tf.Tensor] = {}
        self.graph: Any = None
        self.result: Any = None
        self.arguments: Sequence[Any] = ()  # as `build` got them
        self.key: Hashable | None = None  # the `fingerprint` under which it is kept, if it has no `signature`

    def trace(self, build: Callable[..., Any], args: Sequence[Any]) -> None:
        with _tf.context.eager_mode(), _tf.record.stop_recording(), _tf.without_op_callbacks():
            self.graph = _tf.FuncGraph("graphfix")
            with self.graph.as_default(), _tf.AutomaticControlDependencies():
                self.arguments = tf.nest.map_structure(lambda x: self.tensor(x) if isinstance(x, Value) else x, args)
                self.result = build(*self.arguments)

    def tensor(self, value: Value) -> tf.Tensor:
        """The tensor that stands for a value."""
        if value not in self.stand_ins:
            attrs = {"dtype": _tf.AttrValue(type=tf.as_dtype(value.dtype).base_dtype.as_datatype_enum)}
            if _is_small_constant(value):  # so that shape inference sees axes
                op, attrs = "Const", attrs | {"value": value.node.attrs["value"]}
            else:
                op, attrs = "Placeholder", attrs | {"shape": _tf.AttrValue(shape=value.shape.as_proto())}
            with self.graph.control_dependencies(None), self.graph.name_scope(""):
                self.stand_ins[value] = private.create_op(self.graph)(op, [], [value.dtype], attrs=attrs).outputs[0]
        return self.stand_ins[value]

    def reuse(self, args: Sequence[Any]) -> None:
        """Make the same ops stand for another call that has the same `signature`."""
        self.stand_ins = {x: tensor for x, tensor in zip(args, self.arguments) if isinstance(x, Value)}

    def fingerprint(self, code: Callable[..., Any], args: Any) -> Hashable | None:
        """Equal where the ops so far are, and the code would go on alike. Values count only as the same or another."""
        if self.graph.captures or not _sees_only_its_arguments(code):
            return None
        numbers: dict[Value, int] = {}

        def described(item: Any) -> Any:
            if isinstance(item, Value):
                return numbers.setdefault(item, len(numbers))
            return item.name if isinstance(item, tf.Tensor) else item

        ops = self.graph.as_graph_def(add_shapes=True).SerializeToString(deterministic=True)
        return code, ops, repr(tf.nest.map_structure(described, args))


def signature(build: Callable[..., Any], args: Sequence[Any]) -> Hashable | None:
    """Equal for calls that trace the same ops. None if the code can see more than its arguments, as a closure can."""
    parts: list[Hashable] = []
    for item in (build, *args):
        if isinstance(item, Value):
            constant = item.node.attrs["value"].SerializeToString() if _is_small_constant(item) else None
            sizes = None if item.shape.rank is None else tuple(item.shape.as_list())
            parts.append((item.dtype, sizes, constant, next(index for index, x in enumerate(args) if x is item)))
        elif isinstance(item, bool) or _sees_only_its_arguments(item):
            parts.append(item)
        else:
            return None
    return tuple(parts)


def _sees_only_its_arguments(code: Any) -> bool:
    return isinstance(code, types.FunctionType) and not code.__closure__ and not any(code.__defaults__ or ())


def _is_small_constant(value: Value) -> bool:
    return value.op == "Const" and value.shape.is_fully_defined() and value.shape.num_elements() <= _FEW_ELEMENTS
