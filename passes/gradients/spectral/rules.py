"""Repeated eigenvalues: a function of a matrix is smooth where its eigenvectors are not.

A matrix whose gradient TensorFlow gets right keeps that gradient. For any other, the vectors are held fixed, and terms
of value 0 are added to them that carry the true first and second derivatives.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Warned, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import ancestors, descendants, finds, walk
from graphfix.passes.gradients.algebra.norm_guard import is_guard_part
from graphfix.passes.gradients.algebra.tensors import Tensors
from graphfix.passes.gradients.algebra.terms import leaves
from graphfix.passes.gradients.backward.edits import FORMULAS
from graphfix.passes.gradients.backward.marked_tanh import unmark
from graphfix.passes.gradients.backward.promises import FINITE, RESTATED
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.backward.region import Region, Written, is_formula, rerun
from graphfix.passes.gradients.backward.restating import restate
from graphfix.passes.gradients.spectral.changes import Eigenvectors, SingularVectors
from graphfix.passes.gradients.spectral.divided_differences import anywhere
from graphfix.passes.gradients.spectral.jets import DIFFERENTIABLE, Jet, Jets
from graphfix.passes.gradients.spectral.matrix_forms import (
    DECOMPOSITIONS,
    OPS,
    SPECTRAL,
    Literal,
    MatrixForm,
    SpectralForms,
    diagonal_of,
)

_FAULT = "This function of a matrix is differentiated through its eigenvectors, which fails where eigenvalues repeat."
_ADVICE = "Give it a tf.custom_gradient that uses divided differences, or use tf.linalg.sqrtm, expm or inv."


@rule("matrix-function", on=DECOMPOSITIONS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def matrix_function(node: Node, context: Context) -> Outcome | None:
    """Differentiate a matrix root, log or nearest rotation by divided differences, so that eigenvalues may repeat."""
    facts, forms, reach = context.facts, context.facts[SpectralForms], context.facts[Reach]
    vectors = [value for value in node.outputs[1:] if value.uses]
    if not vectors or not is_formula(facts, node):
        return None

    def is_open(value: Value) -> bool:
        return (form := forms(value)) is not None and form.is_open and form.vectors[0].node is node

    def passes(user: Node) -> bool:
        return user.op in OPS and any(map(is_open, user.inputs)) and is_formula(facts, user)

    later = list(descendants(vectors, passes))
    for value in later:
        if value.op in kinds.CONTRACTIONS and not forms(value) and _has_unread_diagonal(value.node, node.output):
            why = "its diagonal matrix is changed after it is made"
            return Warned(f"{_FAULT} It was left as it is, because {why}.", "Apply tf.linalg.diag last.", value.node)
    closed = [(value, form) for value in later if (form := forms(value)) and not form.is_open]
    trained = reach.is_differentiated
    closed = [item for item in closed if reach.is_exposed(item[0].node) or any(map(trained, _chain(forms, item[0])))]
    for value, form in closed:
        if why := _obstacle(facts, node, form):
            return Warned(f"{_FAULT} It was left as it is, because {why}.", _ADVICE, value.node)
    if unmark(context, [x for value, _ in closed for x in _region(facts, value).closed_to]):
        return matrix_function.apply(node, context)
    for value, form in closed[::-1]:
        region = _region(facts, value)
        restate(context, region, functools.partial(_build, facts, region, form), _FAULT, _ADVICE)
    return Repaired(f"{_FAULT} There, its gradient now comes from divided differences.") if closed else None


def _has_unread_diagonal(product: Node, values: Value) -> bool:
    """Whether an operand is made from `diag(values)` by an elementwise op or an inverse, as in `sqrt(diag(values))`."""

    def passes(node: Node) -> bool:
        return node.op in kinds.ELEMENTWISE or node.op == "MatrixInverse" or node.op.startswith("MatrixDiagV")

    def is_diagonal(value: Value) -> bool:
        return value.op.startswith("MatrixDiagV")

    def has(test: Callable[[Value], bool]) -> bool:
        return finds(test, ancestors(product.inputs, passes))

    return not any(map(is_diagonal, product.inputs)) and has(is_diagonal) and has(lambda value: value is values)


def _chain(forms: SpectralForms, result: Value) -> list[Node]:
    """The ops through which the vectors reach a closed form."""

    def carriers(value: Value) -> list[Value]:
        return [value.node.inputs[position] for position in form.carriers] if (form := forms(value)) else []

    return [value.node for value in walk([result], carriers)]


def _region(facts: Facts, result: Value) -> Region:
    forms, terms = facts[SpectralForms], facts[Literal]
    members = {value for node in _chain(forms, result) for value in node.outputs}
    for value in list(members):
        if (form := forms(value)) and form.skip is not None:
            weight = value.node.inputs[1 - form.carriers[0]]
            vector = diagonal_of(forms, weight) if value.op in kinds.CONTRACTIONS else None
            opened = ancestors(
                [vector or weight], lambda n: terms.is_opened(n.output) or is_guard_part(facts, n.output)
            )
            members.update(x for x in opened if terms.is_opened(x) or is_guard_part(facts, x))
            members.update([weight] if vector else [])
    return Region(facts, result, members.__contains__)


def _obstacle(facts: Facts, node: Node, form: MatrixForm) -> str:
    values, (rows, columns) = facts[Literal].leaf(node.output).only, node.inputs[0].shape[-2:]
    varying = [atom for own in form.weight.atoms for atom in own.inside() if SPECTRAL in atom.free]
    if any(atom.kind not in DIFFERENTIABLE for atom in varying):
        return "the slope of its function of the eigenvalues is not known"
    others = [atom.data for atom in leaves(form.weight) if SPECTRAL in atom.free and atom is not values]
    behind = ancestors(
        [x for x in others if x.dtype.is_floating], lambda n: n is not node and n.op not in kinds.BARRIERS
    )
    if node.output in behind:
        return "its weights are not an elementwise function of the eigenvalues"
    if node.op == "Svd" and (None in (rows, columns) or rows != columns):
        is_thin = not node.attr("full_matrices", False) and None not in (rows, columns)
        if not is_thin or (form.vectors[0] is form.vectors[1] and form.vectors[0].shape[-2] != min(rows, columns)):
            return "it has more singular vectors, or longer ones, than singular values"
    return ""


def _build(facts: Facts, region: Region, form: MatrixForm, written: Written) -> tf.Tensor:
    forms, starts = facts[SpectralForms], _starts(facts, region, form, written)

    def again(value: Value, side: int) -> tf.Tensor:
        """The value with these in place of the vectors, and without its weights."""
        own = forms(value)
        assert own is not None
        if not own.carriers:
            return starts[side]
        sides = (0, 1) if len(own.carriers) == 2 else (side,)
        parts = [again(value.node.inputs[position], each) for position, each in zip(own.carriers, sides)]
        if own.skip is not None:
            order = [old % len(own.skip) for old in sorted(own.skip, key=own.skip.__getitem__)]
            return parts[0] if order == sorted(order) else tf.transpose(parts[0], order)
        if value.op in ("Square", "Pow"):
            return parts[0] * parts[1]
        given = dict(zip(own.carriers, parts))
        return rerun(value.node, [given[i] if i in given else written(x) for i, x in enumerate(value.node.inputs)])[0]

    return again(region.result, 0)


def _starts(facts: Facts, region: Region, form: MatrixForm, written: Written) -> list[tf.Tensor]:
    """The two copies of the vectors, one of them times the weights. For a sound matrix they are the user's own."""
    node, twice = form.vectors[0].node, written.twice
    matrix, outputs = written(node.inputs[0]), [written(value) for value in node.outputs]
    fixed = [tf.stop_gradient(tensor) for tensor in outputs]
    sides = [value.index for value in form.vectors]
    changes = Eigenvectors(*fixed) if node.op != "Svd" else SingularVectors(fixed[0], fixed[1], fixed[2], sides)
    weights = _Weights(facts, region, written, form)
    with tf.name_scope(f"{RESTATED}/{FINITE}"):
        table = changes.differences(weights.jet(fixed[0], tf.stop_gradient))
        needed = changes.is_needed(table)
        frozen = tf.stop_gradient(matrix)
        change, is_curved = tf.where(needed, matrix, frozen) - frozen, needed
        if twice:
            is_curved &= ~anywhere(~tf.math.is_finite(table.f.curvature[..., None] * table.unit))
            change += _end_of_series(change, needed, is_curved)
        if twice and weights.parameters:  # a second derivative may be taken by one of these
            table = changes.differences(
                weights.jet(fixed[0], lambda x: tf.where(needed[..., 0], x, tf.stop_gradient(x)))
            )
        table.keep(needed, is_curved)
        addition = changes.addition(table, change, twice)
    values = tf.where(needed[..., 0], fixed[0], outputs[0])
    starts = [tf.where(needed, fixed[side], outputs[side]) for side in sides]
    starts[changes.weighted] = starts[changes.weighted] * weights.at(values)[..., None, :] + addition
    return starts


def _end_of_series(change: tf.Tensor, needed: tf.Tensor, is_curved: tf.Tensor) -> tf.Tensor:
    """A zero whose third derivative is NaN, as the series lacks that one. Without a curvature, so is the second."""
    one = tf.ones([], change.dtype)
    power = tf.abs(tf.where(needed, change, one)) ** tf.where(is_curved, 2.5 * one, 1.5 * one)
    return tf.where(needed, power, 0 * one)


class _Weights:
    """The function f of the eigenvalues, which may also depend on other tensors: its parameters."""

    def __init__(self, facts: Facts, region: Region, written: Written, form: MatrixForm) -> None:
        self.region, self.written, self.term = region, written, form.weight
        self.node = form.vectors[0].node
        self.variable = facts[Literal].leaf(self.node.output).atoms[0]
        others = (atom for atom in dict.fromkeys(leaves(self.term)) if atom is not self.variable)
        self.parameters = [atom for atom in others if atom.data.dtype.is_floating]

    def _tensors(self, values: tf.Tensor) -> Tensors:
        tensors = Tensors(self.region, self.written)
        tensors.dtype, tensors.known[self.variable] = values.dtype, values
        return tensors

    def at(self, values: tf.Tensor) -> tf.Tensor:
        return self._tensors(values)(self.term) + tf.zeros_like(values)

    def jet(self, values: tf.Tensor, hold: Callable[[tf.Tensor], tf.Tensor]) -> Jet:
        """f with its derivatives. Each parameter first passes through `hold`."""
        tensors = self._tensors(values)
        tensors.known |= {atom: hold(tensors.atom(atom)) for atom in self.parameters}
        cannot_fall = tf.equal(values, 0) if self.node.op == "Svd" else tf.constant(False)
        return Jets(tensors, self.variable, cannot_fall)(self.term).map(lambda part: part + tf.zeros_like(values))
