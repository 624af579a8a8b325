"""The root of `a*a - 2*a*b + b*b`, which rounding can make negative."""

from collections.abc import Iterator

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import same
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.analysis.norms import is_root
from graphfix.passes.gradients.analysis.ranges import Ranges
from graphfix.passes.gradients.analysis.reach import Reach
from graphfix.passes.gradients.fallbacks import has_fallback
from graphfix.passes.gradients.gradient_edits import FORMULAS, number
from graphfix.passes.gradients.safe_norm import flatten_gradient, guard_root

_MOST_OPS = 16
_ROUNDING = {tf.float16: 2**-5, tf.bfloat16: 2**-3, tf.float64: 2**-26}  # of the squares; a half of the digits
_ROUNDING_FLOAT32 = 2**-9  # a GPU rounds the inputs of a float32 matrix product to TF32, with 10 bits of mantissa


@rule("expanded-distance", on=("Sqrt", "Pow"), promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def expanded_distance(node: Node, context: Context) -> Outcome | None:
    """Treat the root of an expanded squared distance, or of `mean(x*x) - mean(x)**2`, as the norm that it is."""
    edit, facts = context.edit, context.facts
    if not is_root(facts, node):
        return None
    reader = node
    while kinds.is_reshape(earlier := reader.inputs[0].node) or earlier.op == "Identity":
        reader = earlier
    energy = reader.inputs[0]
    clamped = energy.op in ("Maximum", "Relu") and facts[Ranges](energy).low == 0
    expansion = next((x for x in energy.node.inputs if facts[Ranges](x).low < 0), energy) if clamped else energy
    squares = _squares(facts, expansion)
    if not squares or not facts[Reach].is_model_code(node) or has_fallback(facts, node.output):
        return None
    repaired = flatten_gradient(node, context)
    if not clamped:

        def nonnegative(total: tf.Tensor, *terms: tf.Tensor) -> tf.Tensor:
            rounding = sum(terms[1:], terms[0]) * -_ROUNDING.get(total.dtype, _ROUNDING_FLOAT32)
            return tf.where((total < 0) & (total >= rounding), number(0, total), total)

        rounded = edit.emit(nonnegative, energy, *squares)
        if reader.op == "Pow":  # the gradient of a power reads its argument again
            edit.replace(energy, rounded)
        edit.set_input(reader, 0, rounded)
    repaired |= facts[Reach].is_exposed(node) and guard_root(node, context)
    if repaired or not clamped:
        return Repaired(
            "For equal points this root met 0, or a rounding error below 0. It now gives 0, with gradient 0."
        )
    return None


def _squares(facts: Facts, total: Value) -> list[Value]:
    """The squared terms, if the sum is a square that was multiplied out."""
    terms: list[tuple[Value, float, tuple[Value, Value]]] = []
    for term, sign in _addends(total):
        if len(terms) == 3 or (product := _product(facts, term)) is None:
            return []
        terms.append((term, sign * product[0], product[1:]))
    squares = [(term, scale, pair[0]) for term, scale, pair in terms if scale > 0 and same(facts, *pair)]
    crosses = [(scale, pair) for _, scale, pair in terms if scale < 0]
    if len(crosses) != 1 or not squares or len(squares) + 1 != len(terms):
        return []
    if len(squares) == 1 and facts.root(squares[0][0]).op != "Mean":
        return []
    scale, (x, y) = crosses[0]
    (_, first, a), (_, second, b) = squares[0], squares[-1]
    matches = (same(facts, x, a) and same(facts, y, b)) or (same(facts, x, b) and same(facts, y, a))
    return [term for term, *_ in squares] if matches and scale**2 == len(squares) ** 2 * first * second else []


def _addends(total: Value) -> Iterator[tuple[Value, int]]:
    pending = [(total, 1)]
    for value, sign in pending:
        if len(pending) < _MOST_OPS and (value.op in kinds.ADDS or value.op in ("Sub", "AddN")):
            pending += [(x, -sign if value.op == "Sub" and i else sign) for i, x in enumerate(value.node.inputs)]
        else:
            yield value, sign


def _product(facts: Facts, term: Value) -> tuple[float, Value, Value] | None:
    """The term as a number times the product of two tensors, whatever is then summed or moved."""
    scale, value = _strip(facts, term)
    node = value.node
    if node.op == "Square" or (node.op == "Pow" and _number(facts, node.inputs[1]) == 2):
        pair = [node.inputs[0]] * 2
    elif (node.op == "Mul" or node.op in kinds.CONTRACTIONS) and len(node.inputs) == 2:
        pair = node.inputs
    else:
        return None
    (first, x), (second, y) = (_strip(facts, factor) for factor in pair)
    return scale * first * second, x, y


def _strip(facts: Facts, value: Value) -> tuple[float, Value]:
    """The value as a number times a tensor that is then summed or moved."""
    scale = 1.0
    for _ in range(_MOST_OPS):
        node = (value := facts.root(value)).node
        numbers = [_number(facts, x) for x in node.inputs] if node.op == "Mul" else [None, None]
        if node.op in kinds.COPIES | kinds.SUMS or node.op == "Neg" or "Diag" in node.op or kinds.is_reshape(node):
            scale, value = -scale if node.op == "Neg" else scale, node.inputs[0]
        elif factor := numbers[0] or numbers[1]:
            scale, value = scale * factor, node.inputs[bool(numbers[0])]
        else:
            break
    return scale, value


def _number(facts: Facts, value: Value) -> float | None:
    known = facts[Ranges](value)
    return known.low if known.low == known.high else None
