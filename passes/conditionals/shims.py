"""Every way of writing a conditional, where its predicate is a whole tensor. Scalars are left to TensorFlow."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._errors import GraphfixError
from graphfix._source import describe, is_own
from graphfix._tracing.shims import Shim, current_line
from graphfix.passes.conditionals import loops, promotion, wording
from graphfix.passes.conditionals.keras_code import is_plain_python
from graphfix.passes.conditionals.plan import may_be_one
from graphfix.passes.conditionals.recording import Branch
from graphfix.passes.conditionals.trace import Conditional, is_tensor_wide

Original = Callable[..., Any]

_RETURNED, _BROKE = "do_return", "break_"  # AutoGraph's names for its flags
_FLAG = re.compile(rf"({_RETURNED}|{_BROKE}|continue_)(_\d+)?")
_MOST_ROUNDS = 256  # of a Python loop that waits for a return, which may have no end of its own


def _flags(predicate: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(predicate), tf.bool)


def _cond(original: Original, pred: Any, true_fn: Branch, false_fn: Branch, name: str | None = "cond") -> Any:
    def stock(predicate: Any, first: Branch = true_fn, second: Branch = false_fn) -> Any:
        return original(predicate, first, second, name)

    return Conditional(_flags(pred), [true_fn, false_fn], stock).trace() if is_tensor_wide(pred) else stock(pred)


def _switch_case(original: Original, branch_index: Any, branch_fns: Sequence[Branch], *args: Any, **kwargs: Any) -> Any:
    def stock(index: Any, *branches: Branch) -> Any:
        return original(index, list(branches) or branch_fns, *args, **kwargs)

    if not is_tensor_wide(branch_index):
        return stock(branch_index)
    if branch_index.dtype != tf.int32:
        branch_index = tf.cast(tf.clip_by_value(tf.cast(branch_index, tf.int64), -1, len(branch_fns)), tf.int32)
    return Conditional(branch_index, branch_fns, stock).trace()


def _case(
    original: Original, cond_fn: Original, pairs: Any, default: Any, exclusive: bool, *args: Any, **kwargs: Any
) -> Any:
    """tf.case checks its predicates as scalars, partly inside its last branch."""
    listed = list(pairs.items() if isinstance(pairs, dict) else pairs) if isinstance(pairs, dict | list | tuple) else []
    predicates = [pair[0] for pair in listed if isinstance(pair, tuple) and pair]
    if not any(map(is_tensor_wide, predicates)) or (default is not None and not exclusive):
        return original(cond_fn, pairs, default, exclusive, *args, **kwargs)
    holding = functools.reduce(tf.add, (tf.cast(predicate, tf.int32) for predicate in predicates))
    place = f"of the tf.case {describe(current_line())}"
    checks = []
    if exclusive:
        checks.append(tf.Assert(tf.reduce_all(holding <= 1), [f"More than one exclusive condition {place} holds."]))
    is_alone = default is None and len(listed) == 1
    if default is None:
        checks.append(tf.Assert(tf.reduce_all(holding >= 1), [f"No condition {place} holds, and there is no default."]))
        default = listed[-1][1]
        listed = listed[:-1] or listed
    with tf.control_dependencies(checks):
        if is_alone:  # every element takes this branch, whose Python must run only once
            result = default()
            listed, default = [(predicates[0], lambda: result)], lambda: result
        return original(cond_fn, listed, default, False, *args, **kwargs)


def _constant_predicate(original: Original, pred: Any) -> Any:
    """smart_cond, and so keras.ops.cond, may take one branch while tracing only for one element."""
    several = is_tensor_wide(pred) and tf.TensorShape(pred.shape).num_elements() != 1
    return None if several else original(pred)


def _backend_switch(original: Original, condition: Any, then_expression: Any, else_expression: Any) -> Any:
    if not is_tensor_wide(condition) or tf.TensorShape(condition.shape).rank is None:  # for this, Keras calls tf.cond
        return original(condition, then_expression, else_expression)
    first, second = (branch() if callable(branch) else branch for branch in (then_expression, else_expression))
    rank, own = getattr(getattr(first, "shape", None), "rank", None), condition.shape
    if own.rank and rank and (own.rank == rank or (own.rank > 1 and own.is_compatible_with(first.shape[: own.rank]))):
        return original(condition, first, second)  # Keras already takes these for the leading axes

    def stock(predicate: tf.Tensor, *branches: Branch) -> Any:
        return original(condition, first, second)

    return Conditional(_flags(condition), [lambda: first, lambda: second], stock, is_elementwise=True).trace()


def _is_boolean_tensor(condition: Any) -> bool:
    return is_tensor_wide(condition) and condition.dtype == tf.bool


def _negates(condition: Any, flag: Any) -> bool:
    """What follows an early return is put under `if not do_return`."""
    return tf.is_symbolic_tensor(condition) and condition.op.type == "LogicalNot" and condition.op.inputs[0] is flag


def _ternary(original: Original, cond: Any, if_true: Branch, if_false: Branch, expr_repr: str) -> Any:
    def stock(predicate: Any, first: Branch = if_true, second: Branch = if_false) -> Any:
        return original(predicate, first, second, expr_repr)

    if not is_tensor_wide(cond):
        given: list[Any] = []
        result = stock(cond, *(functools.partial(_noting, branch, given) for branch in (if_true, if_false)))
        if tf.is_symbolic_tensor(result):
            promotion.remember_numbers(result, given)
        return result
    return Conditional(_flags(cond), [if_true, if_false], stock, is_elementwise=is_plain_python()).trace()


def _noting(branch: Branch, given: list[Any]) -> Any:
    given.append(branch())
    return given[-1]


def _if_statement(
    original: Original,
    cond: Any,
    body: Branch,
    orelse: Branch,
    get_state: Callable[[], tuple[Any, ...]],
    set_state: Callable[[tuple[Any, ...]], None],
    symbol_names: tuple[str, ...],
    nouts: int,
) -> None:
    if not _is_boolean_tensor(cond):
        original(cond, body, orelse, get_state, set_state, symbol_names, nouts)
        return
    start, names, line = get_state(), symbol_names[:nouts], current_line()
    if any(re.fullmatch(rf"{_BROKE}(_\d+)?", name) for name in names) and not may_be_one(cond.shape):
        raise wording.loop_error(line)
    returned: dict[Branch, bool] = {}

    def run(branch: Branch) -> tuple[Any, ...]:
        set_state(start)
        branch()
        state = get_state()[:nouts]
        set_state(start)
        flags = [value for name, value in zip(names, state) if name.startswith(_RETURNED)]
        returned[branch] = any(flag is True or (branch is orelse and _negates(cond, flag)) for flag in flags)
        return state

    def assign(recorded: Branch) -> None:
        set_state((*recorded(), *start[nouts:]))

    def stock(predicate: tf.Tensor, *recorded: Branch) -> tuple[Any, ...]:
        set_state(start)
        blocks: list[Branch] = [functools.partial(assign, branch) for branch in recorded] or [body, orelse]
        original(predicate, *blocks, get_state, set_state, symbol_names, nouts)
        return get_state()[:nouts]

    def complete(states: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        """An element that has not returned yet will be given its value later, so any will do."""
        columns = []
        for name, values in zip(names, zip(*states)):
            given = [value for value in values if not isinstance(value, _tf.UndefinedReturnValue)]
            if not given or any(isinstance(value, _tf.Undefined) for value in values):
                what = f"set {name!r}" if given else "return"
                raise GraphfixError(f"Both branches of the `if` {describe(line)} must {what}, as it tests a tensor.")
            columns.append([given[0] if isinstance(value, _tf.UndefinedReturnValue) else value for value in values])
        return list(zip(*columns)) or states

    branches = [functools.partial(run, body), functools.partial(run, orelse)]
    hidden = [position for position, name in enumerate(names) if _FLAG.fullmatch(name)]
    final = Conditional(cond, branches, stock, complete, hidden, is_plain_python()).trace()
    if returned and all(returned.values()):
        final = [True if name.startswith(_RETURNED) else value for name, value in zip(names, final)]
    set_state((*final, *start[nouts:]))


def _python_for(
    original: Original, items: Any, goes_on: Branch | None, body: Callable[[Any], None], *state: Any
) -> None:
    """Once some elements have returned, each further round is under an `if` on the others."""
    if goes_on is None:
        return original(items, goes_on, body, *state)
    get_state, set_state, names, _ = state
    rounds = itertools.count(1)

    def round_for_the_rest(item: Any) -> None:
        if not _is_boolean_tensor(rest := goes_on()):
            return body(item)
        if next(rounds) > _MOST_ROUNDS:
            raise wording.loop_error(current_line())
        _tf.autograph_flow.if_stmt(rest, lambda: body(item), lambda: None, get_state, set_state, names, len(names))

    original(items, lambda: _is_boolean_tensor(rest := goes_on()) or rest, round_for_the_rest, *state)


def _convert_ternary(original: Original, transformer: Any, node: Any) -> Any:
    """AutoGraph does not look for a ternary inside another."""
    return original(transformer, transformer.generic_visit(node))


def _separate_conversions(original: Original, *args: Any) -> Any:
    return original(*args), "graphfix"


def _hide_own_frames(original: Original, file: str) -> bool:
    """A traceback leaves out TensorFlow's frames, and the shims that stand among them."""
    return not is_own(file) and original(file)


def _return(original: Original, scope: Any, value: Any, did_return: Any) -> Any:
    if is_tensor_wide(did_return) and value is not None:
        raise GraphfixError(
            f"The function {describe(current_line())} returns under an `if` on a tensor, but some elements reach its "
            "end without a value. End it with a return statement."
        )
    return original(scope, value, did_return)


def _while_loop(original: Original, cond: Any, body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(cond, loops.keeping_shapes(body), *args, **kwargs)


def _verify_loop(original: Original, *args: Any, check_shapes: bool = True) -> Any:
    """AutoGraph checks the shapes before `keeping_shapes` has restored them. The loop checks them again afterwards."""
    return original(*args, check_shapes=check_shapes and not loops.is_reshaping())


def _loop_condition(original: Original, cond: Any, tag: str) -> Any:
    if tag == "while loop" and _is_boolean_tensor(cond) and not may_be_one(tf.TensorShape(cond.shape)):
        raise wording.loop_error(current_line())
    return original(cond, tag)


_OPS, _AUTOGRAPH = "tensorflow.python.ops", "tensorflow.python.autograph"
_TERNARY_VISITOR = "ConditionalExpressionTransformer.visit_IfExp"

SHIMS = (
    Shim(f"{_OPS}.cond_v2", "cond_v2", _cond, wording.RULE),
    Shim(f"{_OPS}.cond_v2", "indexed_case", _switch_case, wording.RULE),
    Shim(f"{_OPS}.control_flow_case", "_case_helper", _case, wording.RULE),
    Shim(f"{_OPS}.while_v2", "while_loop", _while_loop, wording.RULE),
    Shim(f"{_AUTOGRAPH}.operators.control_flow", "verify_tf_loop_vars", _verify_loop, wording.RULE),
    Shim("tensorflow.python.framework.smart_cond", "smart_constant_value", _constant_predicate, wording.RULE),
    Shim(f"{_AUTOGRAPH}.operators.conditional_expressions", "_tf_if_exp", _ternary, wording.RULE),
    Shim(f"{_AUTOGRAPH}.operators.control_flow", "_tf_if_stmt", _if_statement, wording.RULE),
    Shim(f"{_AUTOGRAPH}.operators.control_flow", "_py_for_stmt", _python_for, wording.RULE),
    Shim(f"{_AUTOGRAPH}.converters.conditional_expressions", _TERNARY_VISITOR, _convert_ternary, wording.RULE),
    Shim(f"{_AUTOGRAPH}.impl.api", "PyToTF.get_caching_key", _separate_conversions, wording.RULE),
    Shim(f"{_AUTOGRAPH}.core.function_wrappers", "FunctionScope.ret", _return, wording.RULE),
    Shim(f"{_AUTOGRAPH}.operators.control_flow", "_verify_tf_condition", _loop_condition, wording.LOOP_RULE),
)
DIRECT_SHIMS = (
    Shim("tensorflow.python.framework.tensor", "Tensor.__tf_tensor__", promotion.converted_as_a_number, wording.RULE),
    Shim(f"{_OPS}.math_ops", "_truediv_python3", promotion.dividing, wording.RULE),
    Shim("tf_keras.src.backend", "switch", _backend_switch, wording.RULE),
    Shim("keras.src.legacy.backend", "switch", _backend_switch, wording.RULE),
    Shim("tensorflow.python.util.traceback_utils", "include_frame", _hide_own_frames),
)
