"""Which values decide that a step is not finite. The guard is built on these."""

from typing import NamedTuple

import tensorflow as tf

from graphfix._analysis.effects import PY_FUNCS, holds, is_collective, is_write
from graphfix._analysis.provenance import is_float
from graphfix._analysis.variables import written_variables
from graphfix._ir import calls
from graphfix._ir.branching import add_result
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Graph, Node, Value
from graphfix._ir.ops import IFS, WHILES, skip
from graphfix._ir.paths import downstream, upstream
from graphfix.passes.nonfinite.runtime import LOSS, label_of


class Check(NamedTuple):
    label: str
    value: Value  # floats that must be finite, or a verdict that must be true


def is_mark(node: Node) -> bool:
    return bool(label_of(node))


def all_finite(value: tf.Tensor) -> tf.Tensor:
    """x - x is 0 or NaN, so its sum cannot overflow, and a CPU sums floats much faster than it reduces booleans."""
    if value.dtype == tf.bool:
        return value
    total = value if value.shape.rank == 0 else tf.reduce_sum(value - value)
    return tf.math.is_finite(tf.abs(total) if total.dtype.is_complex else total)


def take_marks(graph: Graph, edit: Edit) -> list[Check]:
    """Remove the marks of a graph and of its functions, and return what they asked for."""
    checks = []
    for node in graph.ordered():
        if is_mark(node):
            checks.append(Check(label_of(node), node.inputs[0]))
            edit.remove(node)
        elif holds(node, is_mark):
            checks.append(Check("a loss or gradient of an inner function", _verdict_of(node, edit)))
    return list(dict.fromkeys(checks))


def _verdict_of(node: Node, edit: Edit) -> Value:
    def verdict(body: Graph, *so_far: Value) -> Value:
        values = [*so_far, *(check.value for check in take_marks(body, edit))]
        return edit.emit(lambda xs: tf.reduce_all([True, *map(all_finite, xs)]), values, like=body.sink)

    bodies = calls.specialize(node)
    if node.op not in WHILES:
        return add_result(node, {body: verdict(body) for body in dict.fromkeys(bodies)})
    body = bodies[1]
    so_far = calls.add_operand(node, edit.emit(lambda: tf.constant(True), like=node))[body]
    position = len(body.results) - 1
    body.set_input(body.sink, position, verdict(body, so_far))
    return node.outputs[position]


def unscaled_losses(graph: Graph, checks: list[Check]) -> list[Check]:
    """The losses before their scale, if the step has one: a variable that it tunes by whether gradients are finite."""
    early = upstream(check.value.node for check in checks)
    tuned = {
        handle
        for node in graph.nodes.values()
        if node.op in IFS and calls.bodies(node)
        for handle in set.intersection(*(set(written_variables(node, body)) for body in calls.bodies(node)))
        if handle.node in early and any(before.op == "IsFinite" for before in upstream([node.inputs[0].node]) - early)
    }
    scaled = downstream(handle.node for handle in tuned)

    def unscaled(loss: Value) -> Value:
        """In float16 the scaled loss may be infinite while all is well."""
        product = skip(loss).node
        others = [factor for factor in product.inputs if factor.node not in scaled]
        return others[0] if product.op == "Mul" and len(others) == 1 else loss

    return [Check(LOSS, unscaled(check.value)) for check in checks if tuned and check.label == LOSS]


def shared_checks(graph: Graph, checks: list[Check]) -> list[Check]:
    """The results of collectives. Workers must reach the same verdict, or some would wait for ever."""
    late = downstream(check.value.node for check in checks)
    shared = [node for node in graph.ordered() if node in late and holds(node, is_collective)]
    return [Check("a sum over replicas", value) for node in shared for value in node.outputs if is_float(value)]


def python_checks(graph: Graph, checks: list[Check]) -> list[Check]:
    """What a py_func in the update is given. Finite gradients can still overflow on their way to it."""
    if not (py_funcs := [node for node in graph.ordered() if node.op in PY_FUNCS]):
        return []
    steering = upstream(value.node for node in graph.nodes.values() if holds(node, is_write) for value in node.inputs)
    steering &= downstream(user for check in checks if check.label != LOSS for user in check.value.users)
    solvers = [node for node in py_funcs if node in steering and any(value.uses for value in node.outputs)]
    first = [node for node in solvers if upstream(value.node for value in node.inputs).isdisjoint(solvers)]
    return [Check("an input of a py_func", value) for node in first for value in node.inputs if is_float(value)]
