"""A graph does not show which value is the loss, or which gradient was asked for and came back None."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._engine.rules import Promise, named_repair
from graphfix._ir.ops import CALLS, IFS, WHILES
from graphfix._source import user_line
from graphfix._tf import private
from graphfix._tracing.shims import Session, Shim, current_session
from graphfix.passes.nonfinite.runtime import GUARD, LOSS, UNSEEN, mark

NO_GRADIENT = "no-gradient"
no_gradient = named_repair(
    NO_GRADIENT, "Name the op that cut off a variable whose gradient is None.", promise=Promise.ONLY_WARNS
)

_NEED_NO_VALUES = ("Shape", "Size", "VariableShape", "ZerosLike", "OnesLike")


def _taking_gradients(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    gradients, session = original(*args, **kwargs), current_session()
    assert session is not None
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    targets, sources = given.get("target", given.get("ys")), given.get("sources", given.get("xs"))
    variables = [private.keras_value.get(source, source) for source in tf.nest.flatten(sources)]
    pairs = [pair for pair in zip(variables, tf.nest.flatten(gradients)) if isinstance(pair[0], tf.Variable)]
    losses = [target for target in tf.nest.flatten(targets) if isinstance(target, tf.Tensor)]
    if given.get("output_gradients", given.get("grad_ys")) is not None:
        losses = []  # only a part of a longer backward pass
    if pairs and session.options.on_nonfinite != "allow" and GUARD not in session.options.disable:
        _mark(losses, pairs)
    if losses and NO_GRADIENT not in session.options.disable and not tf.executing_eagerly():
        _warn_of_missing(session, losses, [variable for variable, gradient in pairs if gradient is None])
    return gradients


def _name(variable: tf.Variable) -> str:
    return f"`{variable.name.removesuffix(':0')}`"


def _mark(losses: list[tf.Tensor], pairs: list[tuple[tf.Variable, Any]]) -> None:
    if any(frame.name == "_pfor_impl" for frame in _tf.tf_stack.extract_stack()):
        return mark(tf.constant(0.0), UNSEEN)  # vectorized_map copies these ops, and would leave their marks behind
    watched = [(LOSS, loss) for loss in losses]
    for variable, gradient in pairs:
        if gradient is not None:
            rows = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
            watched.append((f"the gradient of {_name(variable)}", rows))
    for label, tensor in watched:
        if not tf.executing_eagerly():
            mark(tensor, label)
        elif not tf.reduce_all(tf.math.is_finite(tf.abs(tensor))):
            raise FloatingPointError(f"A NaN or infinity is in {label}, and a step run eagerly cannot be skipped.")


def _warn_of_missing(session: Session, losses: list[tf.Tensor], variables: list[tf.Variable]) -> None:
    cuts = _cuts(losses) if variables else {}
    for variable in variables:
        name = f"{_name(variable)} of shape {variable.shape}"
        handles = [handle.op for handle in _handles(variable) if handle.op in cuts]
        if not handles:
            message = f"The variable {name} gets no gradient: the loss does not depend on it."
            session.note(NO_GRADIENT, "warning", message, "Use it in the loss, or leave it out of the sources.")
        elif (cut := cuts[handles[0]]) is None:
            message = f"The variable {name} gets no gradient: the tape did not record its way to the loss."
            advice = "Compute the loss inside the tape's block, and watch the variable if it is not trainable."
            session.note(NO_GRADIENT, "warning", message, advice)
        else:
            line = user_line(cut.traceback)
            message = f"The variable {name} gets no gradient: {cut.type} cuts it off."
            advice = "If it should learn, use a differentiable op there, or give that op a tf.custom_gradient."
            session.note(NO_GRADIENT, "warning", message, advice, line, at=cut)


def _handles(variable: tf.Variable) -> Iterator[tf.Tensor]:
    """The variable's handles in the graph being traced, found without capturing anything new."""
    wanted = {id(private.handle.get(part)) for part in private.replica_values.get(variable, [variable])}
    graph = tf.compat.v1.get_default_graph()
    while hasattr(graph, "captures"):
        for internal in graph.internal_captures:
            if id(_outermost(internal)) in wanted:
                yield internal
        graph = graph.outer_graph


def _outermost(tensor: tf.Tensor) -> tf.Tensor:
    captures = getattr(tensor.graph, "captures", ()) if tf.is_symbolic_tensor(tensor) else ()
    return next((_outermost(external) for external, internal in captures if internal is tensor), tensor)


def _cuts(losses: list[tf.Tensor]) -> dict[tf.Operation, tf.Operation | None]:
    """For each op that the losses depend on, an op that blocks the way back to it, or None if some way is open."""
    cuts: dict[tf.Operation, tf.Operation | None] = {}
    passed: dict[tf.Operation, list[tf.Tensor]] = defaultdict(list)  # what the arguments of inner functions are given
    open_ways = [(loss, None) for loss in losses if tf.is_symbolic_tensor(loss)]
    blocked_ways: list[tuple[tf.Tensor, Any]] = []
    seen = set()
    for ways in (open_ways, blocked_ways):
        for tensor, cut in ways:
            operation = tensor.op
            if tensor.ref() in seen or operation.type in _NEED_NO_VALUES:
                continue
            seen.add(tensor.ref())
            cuts.setdefault(operation, cut)
            if not (earlier := _look_inside(tensor, passed) or passed.get(operation)):
                # Of a run of blocking ops, such as ArgMax and then Cast, the earliest is the one to name.
                earlier, cut = list(operation.inputs), operation if _blocks(operation) else cut
            (open_ways if cut is None else blocked_ways).extend((x, cut) for x in earlier)
    return cuts


def _look_inside(tensor: tf.Tensor, passed: dict[tf.Operation, list[tf.Tensor]]) -> list[tf.Tensor]:
    """The results behind an output of a call, conditional or loop."""
    operation, results = tensor.op, []
    attrs = operation.node_def.attr if operation.type in CALLS | IFS | WHILES else {}
    for key in {"f", "then_branch", "else_branch", "body"}.intersection(attrs):
        body = getattr(private.functions(operation.graph).get(attrs[key].func.name), "graph", None)
        if body is None or tensor.value_index >= len(body.outputs):
            return []
        for index, (argument, operand) in enumerate(zip(body.inputs, operation.inputs[operation.type in IFS :])):
            passed[argument.op] += [operand, *(body.outputs[index : index + 1] if key == "body" else ())]
        results.append(body.outputs[tensor.value_index])
    return results


def _blocks(operation: tf.Operation) -> bool:
    carriers = (tf.resource, tf.variant)
    if not any(x.dtype.is_floating or x.dtype.is_complex or x.dtype in carriers for x in operation.outputs):
        return True
    if operation.type in ("Floor", "Ceil", "Round", "Rint", "FloorDiv"):  # their gradient functions return None
        return True
    try:
        return bool(operation.inputs) and _tf.ops.get_gradient_function(operation) is None
    except LookupError:  # a call, whose gradient is made on demand
        return False


SHIMS = (
    Shim("tensorflow.python.eager.backprop", "GradientTape.gradient", _taking_gradients),
    Shim("tensorflow.python.ops.gradients_impl", "gradients", _taking_gradients),
    Shim("tensorflow.python.ops.gradients_impl", "gradients_v2", _taking_gradients),
)
