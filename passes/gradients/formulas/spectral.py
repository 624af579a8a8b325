"""Repeated eigenvalues: a function of a matrix is smooth where its eigenvectors are not.

The derivative of `V f(L) V^T` along E is `V (K * (V^T E V)) V^T`, where `K[i, j]` is the divided difference
`(f(L[i]) - f(L[j])) / (L[i] - L[j])`, or the slope of f where the two meet (Daleckii and Krein). The new form adds that
term for `E = A - stop_gradient(A)`. Its value is 0, and ordinary differentiation then finds the right gradient.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Warned, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import ancestors, descendants, walk
from graphfix.passes.gradients.analysis.promises import FINITE
from graphfix.passes.gradients.analysis.reach import Reach
from graphfix.passes.gradients.formulas.marked_tanh import unmark
from graphfix.passes.gradients.formulas.region import Region, Written, is_formula, rerun, restate
from graphfix.passes.gradients.formulas.spectral_forms import (
    DECOMPOSITIONS,
    OPS,
    SPECTRAL,
    Form,
    SpectralForms,
    diagonal_of,
)
from graphfix.passes.gradients.formulas.tensors import Tensors
from graphfix.passes.gradients.formulas.terms import GROUP, LEAF, SUM, Atom, Term, Terms, is_guard_part, leaves
from graphfix.passes.gradients.gradient_edits import FORMULAS

_FARTHEST = 200

_FAULT = "This function of a matrix is differentiated through its eigenvectors, which fails where eigenvalues repeat."
_ADVICE = "Give it a tf.custom_gradient that uses divided differences, or use tf.linalg.sqrtm, expm or inv."

# The slope of each function in its first argument, given that argument and the function's value.
_SLOPES: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "Exp": lambda x, y: y,
    "Expm1": lambda x, y: y + 1,
    "Log": lambda x, y: 1 / x,
    "Log1p": lambda x, y: 1 / (1 + x),
    "Sqrt": lambda x, y: 0.5 / y,
    "Abs": lambda x, y: tf.sign(x),
    "Relu": lambda x, y: tf.sign(y),
    "Sigmoid": lambda x, y: y * (1 - y),
    "Softplus": lambda x, y: tf.sigmoid(x),
    "Tanh": lambda x, y: 1 - y * y,
    "Sin": lambda x, y: tf.cos(x),
    "Cos": lambda x, y: -tf.sin(x),
    "Sinh": lambda x, y: tf.cosh(x),
    "Cosh": lambda x, y: tf.sinh(x),
}
_DIFFERENTIABLE = {*_SLOPES, LEAF, SUM, GROUP, "Pow", "Maximum", "Minimum", "SelectV2"}


@rule("matrix-function", on=DECOMPOSITIONS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def matrix_function(node: Node, context: Context) -> Outcome | None:
    """Differentiate a matrix root, log or nearest rotation by divided differences, so that eigenvalues may repeat."""
    facts, forms, reach = context.facts, context.facts[SpectralForms], context.facts[Reach]
    vectors = [value for value in node.outputs[1:] if value.uses]
    if not vectors or not is_formula(facts, node):
        return None

    def passes(user: Node) -> bool:
        return user.op in OPS and is_formula(facts, user) and any((f := forms(x)) and f.is_open for x in user.inputs)

    later = list(itertools.islice(descendants(vectors, passes), _FARTHEST))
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
    return Repaired(f"{_FAULT} Its gradient now comes from divided differences.") if closed else None


def _has_unread_diagonal(product: Node, values: Value) -> bool:
    """Whether an operand is made from `diag(values)` by an elementwise op or an inverse, as in `sqrt(diag(values))`."""

    def passes(node: Node) -> bool:
        return node.op in kinds.ELEMENTWISE or node.op == "MatrixInverse" or node.op.startswith("MatrixDiagV")

    behind = list(itertools.islice(ancestors(product.inputs, passes), _FARTHEST))
    is_changed = not any(value.op.startswith("MatrixDiagV") for value in product.inputs)
    return is_changed and values in behind and any(value.op.startswith("MatrixDiagV") for value in behind)


def _chain(forms: SpectralForms, result: Value) -> list[Node]:
    """The ops through which the vectors reach a closed form."""

    def carriers(value: Value) -> list[Value]:
        return [value.node.inputs[position] for position in form.carriers] if (form := forms(value)) else []

    return [value.node for value in walk([result], carriers)]


def _region(facts: Facts, result: Value) -> Region:
    forms, terms = facts[SpectralForms], facts[Terms]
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


def _obstacle(facts: Facts, node: Node, form: Form) -> str:
    values, (rows, columns) = facts[Terms].leaf(node.output).only, node.inputs[0].shape[-2:]
    varying = [atom for own in form.weight.atoms for atom in own.inside() if SPECTRAL in atom.free]
    if any(atom.kind not in _DIFFERENTIABLE for atom in varying):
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


def _build(facts: Facts, region: Region, form: Form, written: Written) -> tf.Tensor:
    node, forms = form.vectors[0].node, facts[SpectralForms]
    matrix, outputs = written(node.inputs[0]), [written(value) for value in node.outputs]
    fixed = [tf.stop_gradient(tensor) for tensor in outputs]
    spectrum = _Spectrum(facts, region, written, form.weight, node.output, fixed[0])
    change = matrix - tf.stop_gradient(matrix)
    if facts[Reach].is_exposed(region.result.node):
        # A later tape may want second derivatives. Well apart, the eigenvectors give those; otherwise they are NaN.
        close = spectrum.has_close_pair()[..., None]
        outputs = [tf.where(close[..., None] if index else close, fixed[index], x) for index, x in enumerate(outputs)]
        change = tf.where(close[..., None], change, tf.zeros([], change.dtype))
        with tf.name_scope(FINITE):
            change += tf.abs(change) ** 1.5
    else:
        outputs = fixed
    weights = _Spectrum(facts, region, written, form.weight, node.output, outputs[0]).weights
    left, right = (value.index for value in form.vectors)
    with tf.name_scope(FINITE):
        moved = (_eigenvectors if node.op != "Svd" else _singular_vectors)(spectrum, change, fixed, left, right)
    starts = [
        outputs[left] * weights[..., None, :] + moved[0],
        outputs[right] if moved[1] is None else outputs[right] + moved[1],
    ]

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


def _times(coefficients: tf.Tensor, change: tf.Tensor) -> tf.Tensor:
    """A slope that is really infinite must not spoil the value, in which the change is 0."""
    return tf.math.multiply_no_nan(tf.stop_gradient(coefficients), change)


def _eigenvectors(spectrum: "_Spectrum", change: tf.Tensor, fixed: list[tf.Tensor], *_: int) -> list[tf.Tensor | None]:
    lower = tf.linalg.band_part(change, -1, 0)  # eigh reads the lower triangle alone
    symmetric = lower + tf.linalg.matrix_transpose(lower - tf.linalg.band_part(change, 0, 0))
    turned = tf.matmul(fixed[1], symmetric @ fixed[1], transpose_a=True)
    return [fixed[1] @ _times(spectrum.divided_differences(), turned), None]


def _singular_vectors(
    spectrum: "_Spectrum", change: tf.Tensor, fixed: list[tf.Tensor], left: int, right: int
) -> list[tf.Tensor | None]:
    """What to add to the first copy, times its weights, and to the second."""
    change = change if left == 1 else tf.linalg.matrix_transpose(change)
    first, second = fixed[left], fixed[3 - left]
    turned = tf.matmul(first, change @ second, transpose_a=True)
    mirrored, differences = tf.linalg.matrix_transpose(turned), spectrum.divided_differences()
    (s_i, s_j), (f_i, f_j) = _pairs(fixed[0]), _pairs(spectrum.weights)
    if left == right:
        share = tf.where(s_i + s_j > 0, s_j / (s_i + s_j), 0.5)
        return [first @ (_times(differences * share, turned) + _times(differences * (1 - share), mirrored)), None]
    twists = tf.linalg.set_diag((f_i + f_j) / (s_i + s_j), tf.zeros_like(fixed[0]))
    moved = first @ (_times(differences / 2, turned + mirrored) + _times(twists / 2, turned - mirrored))
    if first.shape[-2] > second.shape[-2]:  # the longer vectors can also turn out of their span
        return [moved + _times(f_j / s_j, change @ second - first @ turned), None]
    if first.shape[-2] < second.shape[-2]:
        return [moved, _times(1 / s_j, tf.matmul(change, first, transpose_a=True) - second @ mirrored)]
    return [moved, None]


def _pairs(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return x[..., :, None], x[..., None, :]


class _Spectrum:
    """The weights f, and their slopes, at given eigenvalues."""

    def __init__(self, facts: Facts, region: Region, written: Written, weight: Term, source: Value, values: tf.Tensor):
        self.tensors, self.weight, self.values = Tensors(region, written), weight, values
        self.tensors.dtype, self.leaf = values.dtype, facts[Terms].leaf(source).atoms[0]
        self.tensors.known[self.leaf] = values
        self.weights = self.tensors(weight) + tf.zeros_like(values)
        self.eps = float(np.finfo(values.dtype.as_numpy_dtype).eps)

    def _is_near(self, share: float) -> tf.Tensor:
        first, second = _pairs(self.values)
        return tf.abs(first - second) <= share * tf.reduce_max(tf.abs(self.values), -1)[..., None, None]

    def has_close_pair(self) -> tf.Tensor:
        """For each matrix, whether the gradient through its eigenvectors would lose half of its digits."""
        share = 3 * self.eps**0.5
        close = self._is_near(share) & (_agree(self.values, share) | _agree(self.weights, share)) | self._is_near(
            16 * self.eps
        )
        return tf.reduce_sum(tf.cast(close, tf.int32), [-2, -1]) > tf.shape(self.values)[-1]

    def divided_differences(self) -> tf.Tensor:
        """The mean of two slopes stands in for the quotient wherever rounding could explain all that they differ by."""
        slope = self._slope(self.weight)
        slopes = tf.zeros_like(self.values) + (0 if slope is None else slope)
        (x_i, x_j), (f_i, f_j), (d_i, d_j) = _pairs(self.values), _pairs(self.weights), _pairs(slopes)
        sizes = _pairs(tf.abs(self.weights) + tf.abs(tf.math.multiply_no_nan(slopes, self.values)))
        gap, rise, mean, share = x_i - x_j, f_i - f_j, (d_i + d_j) / 2, self.eps ** (1 / 3)
        misfit = tf.abs(rise - tf.math.multiply_no_nan(mean, gap))
        largest = tf.reduce_max(sizes[0], -2, keepdims=True)
        smooth = self._is_near(share) & _agree(slopes, share) & (misfit <= share * largest)
        return tf.where(smooth | (misfit <= 4 * self.eps * (sizes[0] + sizes[1])), mean, rise / gap)

    def _slope(self, term: Term) -> tf.Tensor | None:
        """Forward differentiation with ordinary ops. Those of tf.gradients would pass for a backward pass."""
        parts = []
        for atom, power in term.factors:
            if (inner := self._slope_of_atom(atom)) is not None:
                parts.append(tf.math.multiply_no_nan(self.tensors(term / Term.of(atom) * power), inner))
        return sum(parts[1:], parts[0]) if parts else None

    def _slope_of_atom(self, atom: Atom) -> tf.Tensor | None:
        if atom is self.leaf:
            return self.tensors.number(1)
        if self.leaf not in atom.inside():
            return None
        found = [self._slope(arg) for arg in atom.args]
        slopes = [self.tensors.number(0) if slope is None else slope for slope in found]
        if atom.kind in (SUM, GROUP):
            return sum(slopes[1:], slopes[0])
        (x, *others), y = map(self.tensors, atom.args), self.tensors.atom(atom)
        if atom.kind == "SelectV2":
            return tf.where(x, slopes[1], slopes[2])
        if atom.kind in ("Maximum", "Minimum"):
            return tf.where(tf.equal(x, y), *slopes)
        if atom.kind == "Pow":
            by_power = 0 if found[1] is None else y * tf.math.log(x) * found[1]
            return tf.math.multiply_no_nan(others[0] * x ** (others[0] - 1), slopes[0]) + by_power
        return tf.math.multiply_no_nan(_SLOPES[atom.kind](x, y), slopes[0])


def _agree(x: tf.Tensor, share: float) -> tf.Tensor:
    first, second = _pairs(x)
    return tf.abs(first - second) <= share * tf.maximum(tf.abs(first), tf.abs(second))
