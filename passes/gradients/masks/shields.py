"""Computes the ops between a risky op and its mask again, behind gates.

A gate passes a value as it is, and its gradient only where the mask keeps the value.
"""

import functools
import operator
from collections import Counter
from dataclasses import dataclass

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._analysis.sizes import ExactSizes
from graphfix._ir.edit import Edit, is_emitted, replay
from graphfix._ir.graph import Node
from graphfix._ir.paths import walk
from graphfix.passes.gradients.backward.edits import add_alarm, in_float32, is_zero, number, ones32, pull_back
from graphfix.passes.gradients.backward.gates import ALARM
from graphfix.passes.gradients.backward.promises import NONZERO, RESTATED
from graphfix.passes.gradients.backward.region import is_elementwise
from graphfix.passes.gradients.masks.risks import STRUCTURAL, Risks, is_weight
from graphfix.passes.gradients.ranges.growth import flattens_a_pole, may_share_an_overflow, saturates
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges, is_steep
from graphfix.passes.gradients.ranges.real_zeros import Supports

PICKERS = kinds.PICKS | kinds.OVERWRITES


@dataclass(frozen=True)
class _Keep:
    """Where a value counts. None means everywhere."""

    selected: tf.Tensor | None = None
    weighted: tf.Tensor | None = None  # where no factor is zero: this absorbs an infinite slope, but not a NaN


def _or_nan(test: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Negating the opposite test would not do: Grappler turns `not a < b` into `a >= b`, which is false for NaN."""
    return test | tf.math.is_nan(x)


def _gate(x: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    """The value of x. Its gradient is selected, not multiplied, so it is 0 outside `keep` whatever comes back."""
    return tf.where(keep, x, tf.stop_gradient(x))


def _tangent(x: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    """Zeros, which vary with x where a gate is closed."""
    with tf.name_scope(RESTATED), tf.name_scope(ALARM):
        change = x - tf.stop_gradient(x)
        return tf.where(keep | tf.math.is_nan(change), number(0, x), change)


def _with_zero_slope(x: tf.Tensor, tangent: tf.Tensor, where: tf.Tensor) -> tf.Tensor:
    """The value of x. In places, its gradient is multiplied by 0 on the way to the tangent, so a NaN gets there."""
    with tf.name_scope(RESTATED), tf.name_scope(ALARM):
        return x + tf.where(where, tangent * tf.stop_gradient(tangent), number(0, x))


def _with_infinite_slope(x: tf.Tensor, weight: tf.Tensor, where: tf.Tensor, is_negative: tf.Tensor) -> tf.Tensor:
    """The value of x, with an infinite slope for a weight of 0 in places.

    MulNoNan gives its weight the gradient 0 whenever the gradient that arrives is 0, even if that is only chance.
    """
    with tf.name_scope(RESTATED), tf.name_scope(ALARM), tf.name_scope(NONZERO):
        root = tf.where(where, weight, number(1, weight)) ** 0.5  # the gradient of Sqrt would give 0 for 0 / 0
        steep = tf.where(where, root * tf.where(is_negative, number(-1, x), number(1, x)), number(0, x))
    with tf.name_scope(RESTATED), tf.name_scope(ALARM):
        return x + steep


def _both(first: tf.Tensor | None, second: tf.Tensor | None) -> tf.Tensor | None:
    return second if first is None else first if second is None else first & second


def _any(masks: list[tf.Tensor | None]) -> tf.Tensor | None:
    found = masks[0]
    for mask in masks[1:]:
        found = None if found is None or mask is None else found if mask is found else found | mask
    return found


def _needs_equal_shapes(node: Node) -> bool:
    """Whether the op takes several tensors and does not broadcast them, as Select, AddN and RsqrtGrad do not."""
    return not is_elementwise(node) and sum(map(is_float, node.inputs)) > 1


class Shield:
    """`region` holds some maskers and the ops that lead to them from risky ones, each before its inputs."""

    def __init__(self, edit: Edit, facts: Facts, maskers: list[Node], region: list[Node]) -> None:
        self.tensor, self.facts, self.region = edit.tensor, facts, region
        self.maskers = dict.fromkeys(maskers)
        self.has_new_gate = False
        self._own: dict[Node, list[tf.Tensor | None]] = {}  # where each input counts, for all that the op itself says
        weights = [(node, i) for node in region if node.op == "Mul" for i in (0, 1) if weighs(facts, node, i)]
        self.supports = {(n, i): facts[Supports].of_weight(edit, n.inputs[i], n.inputs[1 - i]) for n, i in weights}
        # A gate behind a weight also closes the mixed derivative by that weight, so an alarm must stand in for it.
        terms = [node.inputs[1 - i].node for node in region for i in self._varying_weights(node)]
        inside = set(region)
        # The gate before a flattened pole also stops a NaN that comes back from later ops, which must get through.
        self._flattening = {node for node in region if flattens_a_pole(facts, node)}
        terms += self._flattening
        self._weighed = set(walk(terms, lambda node: (x.node for x in node.inputs if x.node in inside)))
        self._tangents: dict[Node, tf.Tensor] = {}
        inner = [node for node in region if node not in self.maskers]
        self.reshapes = any(node.op in STRUCTURAL | kinds.ROW_WISE or _needs_equal_shapes(node) for node in inner)
        # A copy that one masker's mask has stretched would stretch a narrower masker that shares it.
        shapes = [masker.output.shape for masker in maskers]
        self.reshapes |= any(not shape.is_fully_defined() or shape != shapes[0] for shape in shapes[1:])
        # A value that two ops read counts wherever either does, so each must stop its own gradient on the way there.
        readers = Counter(source for node in region for source in {value.node for value in node.inputs})
        self.forks = {node for node in region if readers[node] > 1}

    def build(self) -> list[tf.Tensor]:
        """What replaces each masker."""
        asked: dict[Node, list[tuple[_Keep, Node]]] = {node: [] for node in self.region}
        keeps, edges = {}, {}
        for node in self.region:
            selected = [self._fit(wish.selected, node, reader) for wish, reader in asked[node]]
            weighted = [self._fit(wish.weighted, node, reader) for wish, reader in asked[node]]
            keeps[node] = _Keep(_any(selected), _any(weighted)) if asked[node] else _Keep()
            if keeps[node].selected is not None and may_share_an_overflow(self.facts, node):
                overflowed = tf.math.is_inf(self.tensor(node.inputs[1]))
                keeps[node] = _Keep(_any([keeps[node].selected, overflowed]), keeps[node].weighted)
            edges[node] = self._carry_back(node, keeps[node])
            for value, keep in zip(node.inputs, edges[node]):
                asked.get(value.node, []).append((keep, node))
        copies: dict[Node, tf.Tensor] = {}
        for node in reversed(self.region):
            copies[node] = self._copy(node, keeps[node], edges[node], copies)
        return [copies[masker] for masker in self.maskers]

    def _fit(self, mask: tf.Tensor | None, node: Node, reader: Node) -> tf.Tensor | None:
        """A reader's mask, made no larger than the node's own shape. Among elementwise ops alone it may be larger."""
        shape = node.output.shape
        if mask is None or not self.reshapes or reader.op in STRUCTURAL | kinds.ROW_WISE:
            return mask
        if mask.shape.rank is None or not self.facts[ExactSizes].stretches_only_ones(node.output, reader.output):
            return pull_back(tf.identity, [ones32(self.tensor(node.output))], mask)[0]
        if mask.shape.rank > shape.rank:
            mask = tf.reduce_any(mask, list(range(mask.shape.rank - shape.rank)))
        axes = [axis for axis in range(-mask.shape.rank, 0) if shape[axis] == 1 and mask.shape[axis] != 1]
        return tf.reduce_any(mask, axes, keepdims=True) if axes else mask

    def _carry_back(self, node: Node, keep: _Keep) -> list[_Keep]:
        """Where each input of the node counts."""
        op, inputs = node.op, [self.tensor(value) for value in node.inputs]
        if op in STRUCTURAL:
            selects = op in PICKERS | kinds.EXTREMES and keep.selected is None
            kept = self._through_structure(node, tf.constant(True) if selects else keep.selected)
            return list(map(_Keep, kept, self._through_structure(node, keep.weighted)))
        if op in kinds.ROW_WISE:
            is_whole = keep.selected is None or keep.selected.shape.rank == 0
            return [_Keep(keep.selected if is_whole else tf.reduce_any(keep.selected, -1, keepdims=True))]
        selected: list[tf.Tensor | None] = [None] * len(inputs)
        weighted = selected.copy()
        if op == "Select":
            chosen = ~is_zero(replay(node, [inputs[0], tf.ones_like(inputs[1]), tf.zeros_like(inputs[1])])[0])
            selected[1:] = chosen, ~chosen
        elif op == "SelectV2":
            selected[1:] = inputs[0], tf.equal(inputs[0], False)  # not `~`, for the reason given in `_or_nan`
        elif op in ("Maximum", "Minimum"):
            wins = [inputs[0] >= inputs[1], inputs[1] >= inputs[0]][:: 1 if op == "Maximum" else -1]
            selected = list(map(_or_nan, wins, inputs))
        elif op in kinds.CLAMPS:
            selected = [_or_nan((inputs[0] > 0) & (inputs[0] < 6) if op == "Relu6" else inputs[0] > 0, inputs[0])]
        elif op == "Mul":
            weighted = [self._where_weighted(node, position) for position in (1, 0)]
        elif op == "MulNoNan":
            weighted[0] = ~is_zero(inputs[1])
            selected[0] = weighted[0] | tf.math.is_finite(inputs[0])
        elif saturates(self.facts, node):
            finite = tf.math.is_finite(self.tensor(node.output))
            selected = [~(tf.math.is_inf(x) & finite) for x in inputs]
        self._own[node] = selected if op != "MulNoNan" else [None, None]
        return [_Keep(_both(keep.selected, s), _both(keep.weighted, w)) for s, w in zip(selected, weighted)]

    def _where_weighted(self, product: Node, position: int) -> tf.Tensor | None:
        if (product, position) not in self.supports:
            return None
        support = self.supports[product, position]
        return ~is_zero(self.tensor(product.inputs[position])) if support is None else self.tensor(support)

    def _varying_weights(self, node: Node) -> list[int]:
        """The positions of the op's weights that a gradient can be taken for, apart from their terms."""
        positions = [1] if node.op == "MulNoNan" else [i for i in (0, 1) if (node, i) in self.supports]
        if (
            not positions
            or self.facts[Provenance].is_backward(node)
            or self.facts[Ingredients].are_related(*node.inputs)
        ):
            return []
        return [position for position in positions if not self.facts[NormForms].is_fixed(node.inputs[position])]

    def _carry_forward(self, node: Node, tangents: list[tf.Tensor | None]) -> tf.Tensor:
        """Zeros in the op's shape. Each varies with the gated values that the element in its place is made from."""
        inputs = [self.tensor(value) for value in node.inputs]
        given = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}
        if node.op in kinds.ROW_WISE:
            return tf.reduce_sum(given[0], -1, keepdims=True)
        if node.op in kinds.EXTREMES:
            won = tf.where(self._through_structure(node, tf.constant(True))[0], given[0], number(0, given[0]))
            return tf.reduce_sum(won, inputs[1], bool(node.attr("keep_dims")))
        if node.op not in STRUCTURAL:
            own = self._own[node]
            parts = [x if own[index] is None else tf.where(own[index], x, number(0, x)) for index, x in given.items()]
            return tf.cast(functools.reduce(operator.add, parts), node.output.dtype)
        fill = tf.ones_like if node.op in kinds.CONTRACTIONS else tf.zeros_like
        others = [fill(x) if is_float(value) else x for x, value in zip(inputs, node.inputs)]
        shaped = {index: tf.zeros_like(inputs[index]) + tangent for index, tangent in given.items()}
        if node.op in kinds.CONTRACTIONS:
            return tf.add_n([replay(node, [*others[:i], x, *others[i + 1 :]])[0] for i, x in shaped.items()])
        return replay(node, [shaped.get(index, x) for index, x in enumerate(others)])[0]

    def _through_structure(self, node: Node, mask: tf.Tensor | None) -> list[tf.Tensor | None]:
        positions = [index for index, value in enumerate(node.inputs) if is_float(value)]
        if mask is None:
            return [None] * len(node.inputs)
        if node.op in kinds.SUMS and (node.attr("keep_dims") or mask.shape.rank == 0):
            return [mask, None]
        inputs = [self.tensor(value) for value in node.inputs]

        def apply(*probes: tf.Tensor) -> tf.Tensor:
            placed = dict(zip(positions, probes))
            return in_float32(node)(*(placed.get(index, x) for index, x in enumerate(inputs)))

        probe = (lambda x: tf.cast(tf.stop_gradient(x), tf.float32)) if node.op in kinds.EXTREMES else ones32
        found = dict(zip(positions, pull_back(apply, [probe(inputs[index]) for index in positions], mask)))
        return [found.get(index) for index in range(len(inputs))]

    def _copy(self, node: Node, keep: _Keep, edges: list[_Keep], copies: dict[Node, tf.Tensor]) -> tf.Tensor:
        ranges, inputs, tangents = self.facts[Ranges], [], []
        mask_input = node in self.maskers and node.op in kinds.SELECTS | PICKERS
        several = sum(value.node in copies for value in node.inputs) > 1 and node.op in kinds.CURVED
        for value, edge in zip(node.inputs, edges):
            x = copies[value.node] if value.node in copies else self.tensor(value)
            mask = edge.selected if node.op in STRUCTURAL | kinds.ROW_WISE else keep.selected
            if keep.weighted is not None and is_steep(ranges, node):
                base = self.tensor(node.inputs[0])
                mask = _both(mask, keep.weighted | ~is_zero(base if node.op in kinds.ROOTS else tf.abs(base) - 1))
            if mask is not None and node.op in kinds.CONTRACTIONS and ranges(value).nonfinite:
                x = tf.where(mask | tf.math.is_finite(x), x, number(0, x))
            tangents.append(self._tangents.get(value.node))
            if (
                mask is not None
                and not mask_input
                and (several or value.node not in copies or value.node in self.forks)
            ):
                if (
                    node in self._weighed
                    and tangents[-1] is None
                    and x.dtype.is_floating
                    and not self.facts[Risks](value).sealed
                ):
                    tangents[-1] = _tangent(x, mask)
                x = x if self.facts[NormForms].is_fixed(value) else _gate(x, mask)
                self.has_new_gate |= not self.facts[Risks](value).sealed
            inputs.append(x)
        copy = replay(node, inputs)[0]
        for position in self._varying_weights(node):
            if (tangent := tangents[1 - position]) is not None:
                copy = add_alarm(copy, inputs[position], _both(is_zero(inputs[position]), keep.selected), tangent)
            if node.op == "MulNoNan" and is_emitted(node):
                dropped = _both(is_zero(inputs[1]) & ~tf.math.is_finite(inputs[0]), keep.selected)
                copy = _with_infinite_slope(copy, inputs[1], dropped, inputs[0] < 0)
        if node in self._flattening:
            for tangent, own in zip(tangents, self._own[node]):
                if tangent is not None and own is not None:
                    copy = _with_zero_slope(copy, tangent, _both(~own, keep.selected))
        if node in self._weighed and any(tangent is not None for tangent in tangents):
            with tf.name_scope(RESTATED), tf.name_scope(ALARM):
                self._tangents[node] = self._carry_forward(node, tangents)
        if node.op in kinds.CONTRACTIONS and keep.selected is not None:
            return tf.where(keep.selected, copy, tf.stop_gradient(self.tensor(node.output)))
        return copy


def weighs(facts: Facts, product: Node, position: int) -> bool:
    """Whether a factor is a weight. In a gradient that is differentiated again, a zero factor is only chance."""
    return not facts[Provenance].is_backward(product) and is_weight(facts, product, position)
