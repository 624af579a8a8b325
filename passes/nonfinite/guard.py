"""Makes a step whose loss or gradient is not finite change nothing.

The writes go under one scalar If, with the arithmetic that only they need. A write that the loss itself waits for,
such as a dropout seed's, cannot be held back, so the other branch puts the old value back.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.base import Facts
from graphfix._analysis.effects import PY_FUNCS, TABLE_WRITES, holds, is_initializer, is_write, within
from graphfix._analysis.kernels import devices_of
from graphfix._analysis.provenance import is_float
from graphfix._analysis.variables import handle_before_loops, written_variables
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._errors import GraphfixError
from graphfix._ir import calls
from graphfix._ir.branching import put_under_if
from graphfix._ir.edit import Edit
from graphfix._ir.graph import SINK, Graph, Module, Node, Value
from graphfix._ir.ops import CALLS, WHILES, is_pure, is_removable
from graphfix._ir.paths import downstream, upstream
from graphfix._source import describe
from graphfix.passes.nonfinite.checks import (
    all_finite,
    is_mark,
    python_checks,
    shared_checks,
    take_marks,
    unscaled_losses,
)
from graphfix.passes.nonfinite.runtime import DROPPED, GUARD, UNSEEN, Skips, label_of, mark

_VERDICT = "_graphfix_verdict"  # on a guard's predicate, since a guarded write looks like any write under an If


@rule(GUARD, on=SINK, promise=Promise.CHANGES_TRAINING)
def nonfinite_guard(sink: Node, context: Context) -> Outcome | None:
    """With on_nonfinite="skip" or "raise", drop a step whose loss or gradient is not finite."""
    mode, edit, module = context.options.on_nonfinite, context.edit, sink.graph.module
    if mode == "allow" or sink.graph is not module.main:
        return None
    notes = []
    labels = set(map(label_of, _marks(module)))
    if not labels and any(_VERDICT in node.attrs for graph in module.graphs() for node in graph.nodes.values()):
        return None
    if not labels or UNSEEN in labels:
        _mark_writes(module.main, edit)
        notes.append("The graph does not show its gradients, so every value that is written is checked.")
    if not (marks := _marks(module)):
        return None
    skips = Skips()
    for graph in list(_steps(module.main, edit)):
        notes += _guard(graph, context, skips)
    if stray := _marks(module):
        raise GraphfixError(
            f"on_nonfinite={mode!r} cannot guard the gradient taken {describe(stray[0].line)}, inside a dataset's "
            "function or a loop's condition. Loop over iter(dataset), or decorate the step that the loop calls."
        )
    then = ", and an error is raised" if mode == "raise" else ""
    message = f"A step whose loss or gradient is not finite changes no state{then}."
    return Repaired(" ".join([message, *dict.fromkeys(notes)]), at=marks[0], skips=skips)


def _marks(module: Module) -> list[Node]:
    return [node for graph in module.graphs() for node in graph.nodes.values() if is_mark(node)]


def _mark_writes(main: Graph, edit: Edit) -> None:
    for result in main.results:
        if is_float(result) and result.shape.rank == 0:
            edit.emit(mark, result, "a scalar result", like=result.node)
    for write in dict.fromkeys(
        inner for node in list(main.nodes.values()) for inner in within(node) if is_write(inner)
    ):
        for value in filter(is_float, write.inputs):
            edit.emit(mark, value, "a value for a variable", like=write)


def _steps(graph: Graph, edit: Edit) -> Iterator[Graph]:
    """The innermost graphs that hold all the marks and writes. So in a training loop, each turn is a step."""
    busy = [node for node in graph.nodes.values() if holds(node, lambda inner: is_mark(inner) or is_write(inner))]
    if len(busy) == 1 and calls.bodies(busy[0]):
        bodies = calls.specialize(busy[0])
        for body in bodies[1:] if busy[0].op in WHILES else dict.fromkeys(bodies):
            yield from _steps(body, edit)
    elif any(holds(node, is_mark) for node in busy):
        yield graph


def _guard(graph: Graph, context: Context, skips: Skips) -> Iterator[str]:
    """Guard one graph. Yields what the log should add."""
    edit, marked = context.edit, (node for node in graph.nodes.values() if holds(node, is_mark))
    compiled = any(map(context.facts.sites.compiles, marked)) or context.options.target == "xla"
    _flatten(graph, edit, compiled)
    like = next(node for node in graph.nodes.values() if holds(node, is_mark))
    checks = take_marks(graph, edit)
    if shared := shared_checks(graph, checks):
        checks = shared
        yield "Only sums over replicas are checked, so that all replicas agree."
    elif losses := unscaled_losses(graph, checks):
        checks = losses
        yield "Gradients that overflow are left to the step's own loss scaling, which must see them to adapt."
    checks += python_checks(graph, checks)
    finite, verdict = edit.emit(_judge, [check.value for check in checks], like=like)
    graph.set_attr(verdict.node, _VERDICT, _tf.AttrValue(b=True))
    _sweep(graph, edit, keep=verdict)

    early = upstream([verdict.node])
    in_order = [node for node in graph.ordered() if node in early]
    undone = {handle: dtype for node in in_order for handle, dtype in written_variables(node).items()}
    conditional = put_under_if(_update(graph, early, set(undone)), verdict, like)
    otherwise = calls.bodies(conditional)[1]
    _mute(otherwise, edit)
    readers = [node for node in otherwise.nodes.values() if node not in otherwise.args and not is_pure(node)]

    users = [node for node in in_order if _takes(node, set(undone))]
    graph.add_controls(conditional, users)
    initializers = [n for n in in_order if is_initializer(n) and not set(undone).isdisjoint(n.inputs)]
    old = edit.emit(_read, list(undone), list(undone.values()), like=like, after=initializers)
    for user in users:
        graph.add_controls(user, [value.node for handle, value in zip(undone, old) if _takes(user, {handle})])
    raises = context.options.on_nonfinite == "raise"
    skips.needs_raising |= raises and compiled
    device = _device_of_variables(graph, context.facts) if compiled else ""
    drop = functools.partial(_drop, [check.label for check in checks], skips, device, raises and not compiled)
    edit.emit(drop, list(undone), old, finite, like=otherwise.sink)
    restores = [node for node in otherwise.nodes.values() if is_write(node)]
    for reader in readers:
        otherwise.add_controls(reader, restores)
    if undone:
        yield f"The check waits for writes to {len(undone)} of the variables, so these are copied and put back."
    if any(holds(node, lambda inner: inner.op in TABLE_WRITES) for node in early):
        yield "It also waits for a change to a lookup table, which is not undone."


def _device_of_variables(graph: Graph, facts: Facts) -> str:
    """XLA reaches only the variables of its own device, so the count of skipped steps must live beside them."""
    users = (node for node in graph.nodes.values() if any(value.dtype == tf.resource for value in node.inputs))
    pinned = (site.device for site in facts.sites.enclosing(graph) if site.device)
    return next(itertools.chain((device for node in users for device in devices_of(node, facts)), pinned), "")


def _judge(values: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    finite = tf.stack([all_finite(value) for value in values])
    return finite, tf.reduce_all(finite)


def _read(handles: list[tf.Tensor], dtypes: list[tf.DType]) -> list[tf.Tensor]:
    return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) for handle, dtype in zip(handles, dtypes)]


def _drop(
    labels: list[str], skips: Skips, device: str, raises: bool, handles: list[Any], old: list[Any], finite: tf.Tensor
) -> None:
    """The branch of a dropped step: put the old values back, count the step and, if asked to, raise the error."""
    for handle, value in zip(handles, old):
        tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    skips.record(labels, finite, device)
    if raises:
        with tf.control_dependencies(tf.compat.v1.get_default_graph().get_operations()):
            message = tf.gather([f"{DROPPED} {label}." for label in labels], tf.argmin(tf.cast(finite, tf.float32)))
            tf.raw_ops.Assert(condition=tf.reduce_all(finite), data=[message])


def _is_held_back(node: Node) -> bool:
    return is_write(node) or node.op in PY_FUNCS


def _takes(node: Node, handles: set[Value]) -> bool:
    if is_pure(node) or is_initializer(node) or node.op == "VarIsInitializedOp":
        return False
    return any(value.dtype == tf.resource and handle_before_loops(value) in handles for value in node.inputs)


def _flatten(graph: Graph, edit: Edit, compiled: bool) -> None:
    """Inline the calls that hold marks or writes, so that each write is judged by itself."""
    while inner := [
        node
        for node in graph.nodes.values()
        if node.op in CALLS and (compiled or not calls.is_compiled(node))
        if holds(node, lambda inner: is_mark(inner) or _is_held_back(inner))
    ]:
        for call in inner:
            edit.inline_call(call)


def _sweep(graph: Graph, edit: Edit, keep: Value | None = None) -> None:
    """Drop dead nodes, which would otherwise hold tables outside the branch."""
    for node in reversed(graph.ordered()):
        if is_removable(node) and not any(value.uses or value is keep for value in node.outputs):
            edit.remove(node)


def _update(graph: Graph, early: set[Node], undone: set[Value]) -> list[Node]:
    """The nodes that go under the If, in running order."""
    late = [node for node in graph.ordered() if node not in early]
    held = [node for node in late if holds(node, _is_held_back) or _takes(node, undone)]
    needed = upstream(held)
    region = needed & downstream(held)
    for node in reversed(late):
        # A node that is only ordered after this one, and is no part of the update, can wait for the If instead.
        after = {user for value in node.outputs for user in value.users} | needed.intersection(node.control_users)
        # A dense gradient stays outside as an operand, where the sparse rules know it.
        if is_removable(node) and after <= region and node.op != "UnsortedSegmentSum":
            region.add(node)
    return [node for node in late if node in region]


def _mute(body: Graph, edit: Edit) -> None:
    """Take the writes and py_funcs out of a function. Its results then come from the state as it was."""
    for node in reversed(body.ordered()):
        used = [value for value in node.outputs if value.uses]
        if not holds(node, _is_held_back):
            if is_removable(node) and not used:
                edit.remove(node)
        elif used and node.op not in WHILES and calls.bodies(node):
            for inner in dict.fromkeys(calls.specialize(node)):
                _mute(inner, edit)
        else:
            for value in used:
                stand_in = node.inputs[value.index] if node.op in WHILES else edit.emit(_blank(value), like=node)
                edit.replace(value, stand_in)
            edit.remove(node)


def _blank(value: Value) -> Callable[[], tf.Tensor]:
    """For a result that was never computed: NaN, or zero."""
    shape = [1 if size is None else size for size in value.shape] if value.shape.rank else []
    return lambda: tf.constant(float("nan"), value.dtype, shape) if is_float(value) else tf.zeros(shape, value.dtype)
