"""Inside `build`: the new form of a region, and the gradients that take the place of those in the graph.

The gradients are derived from tensors alone, so that like layers can share one derivation.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from graphfix._analysis.provenance import SCOPE
from graphfix._engine.rules import FINAL
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Value
from graphfix.passes.gradients.backward.passes import Backward
from graphfix.passes.gradients.backward.patterns import dense
from graphfix.passes.gradients.backward.region import Region, Written
from graphfix.passes.gradients.backward.shortcut import select


class NewForm(NamedTuple):
    old: Value  # the result that it replaces
    results: list[tf.Tensor]  # the general form, after the usual one if there is a shortcut
    all_sound: tf.Tensor | None = None  # whether the usual one serves

    def chosen(self, each: Sequence[list[tf.Tensor]]) -> list[tf.Tensor]:
        """From some tensors for each of the results, those of the one that serves."""
        return each[0] if self.all_sound is None else select(self.all_sound, *each)

    def value(self) -> tf.Tensor:
        return self.chosen([[result] for result in self.results])[0]


class _Input(NamedTuple):
    tensor: tf.Tensor
    is_forward: bool  # or else the upstream of an inner pass
    totals: Sequence[Value]  # the old values that hold its gradient
    others: list[tf.Tensor]  # the terms of that gradient that come from outside the region


class _Entry(NamedTuple):
    old: Value  # the value whose gradient enters
    copy: tf.Tensor | None  # None unless it is an inner value of the region
    terms: list[tf.Tensor]


class Way(NamedTuple):
    """A backward pass, in the tensors of the new form."""

    inputs: list[_Input]
    entries: list[_Entry]

    @classmethod
    def of(cls, backward: Backward, edit: Edit, region: Region, written: Written) -> "Way":
        forward, tensor = set(map(region.name, region.inputs)), edit.tensor
        inputs = [
            _Input(written(x) if x in forward else tensor(x), x in forward, part.total, list(map(tensor, part.others)))
            for x, part in backward.inputs.items()
        ]
        entering = {value: [upstream] for value, upstream in backward.upstreams.items()} | backward.side
        copies = {value: written(value) for value in backward.side if value is not region.result}
        return cls(inputs, [_Entry(x, copies.get(x), list(map(tensor, terms))) for x, terms in entering.items()])


class Derivation:
    def __init__(self, form: NewForm) -> None:
        self.form = form
        # By the old value that each replaces: what comes through each of the results, and what comes by other ways.
        self._own: dict[Value, Sequence[tf.Tensor]] = {form.old: form.results}
        self._rest: dict[Value, list[tf.Tensor]] = {}

    def gradients(self, way: Way) -> list[tf.Tensor]:
        """For each input, what takes the place of its `GradientSum` in the graph."""
        inputs = [x.tensor for x in way.inputs]
        [upstream] = way.entries[0].terms

        def through(result: tf.Tensor) -> list[tf.Tensor]:
            return list(map(dense, tf.gradients(result, inputs, upstream, unconnected_gradients="zero")))

        with tf.name_scope(SCOPE):
            sides = _pulled_back([(entry.copy, _total(entry.terms)) for entry in way.entries[1:]], inputs)
            own, totals = list(map(through, self.form.results)), []
            for place, (x, chosen, *each) in enumerate(zip(way.inputs, self.form.chosen(own), *own)):
                rest = [*([sides[place]] if place in sides else []), *x.others]
                totals.append(_total([chosen, *rest]))
                self._own |= dict.fromkeys(x.totals, each)
                self._rest |= dict.fromkeys(x.totals, rest)
        return totals

    def second_gradients(self, way: Way) -> list[tf.Tensor]:
        """The same for a pass that also goes back through the gradients, once `gradients` has made those."""
        inputs = [x.tensor for x in way.inputs]
        rest = self._rest | {entry.old: [entry.copy] for entry in way.entries if entry.copy is not None}
        with tf.name_scope(SCOPE):
            seeds = {entry.old: _total(entry.terms) for entry in way.entries}
            sides = _pulled_back([(end, seeds[value]) for value in seeds for end in rest.get(value, ())], inputs)
            # Gates already keep the slopes of each side finite. The mask rules would guard hundreds of products again.
            with tf.name_scope(f"{FINAL}/{SCOPE}/"):
                own = [
                    _pulled_back([(self._own[x][side], seeds[x]) for x in seeds if x in self._own], inputs)
                    for side in range(len(self.form.results))
                ]
            # The gradient of an upstream comes round to the result, so it cannot share a conditional with the others.
            reached = [place for place in range(len(inputs)) if any(place in found for found in own)]
            forward = [place for place in reached if way.inputs[place].is_forward]
            chosen: dict[int, tf.Tensor] = {}
            for group in (forward, *([place] for place in reached if place not in forward)):
                each = [[found[i] if i in found else tf.zeros_like(inputs[i]) for i in group] for found in own]
                chosen.update(zip(group, self.form.chosen(each)))
            return [
                _total([*(found[i] for found in (chosen, sides) if i in found), *x.others] or [tf.zeros_like(x.tensor)])
                for i, x in enumerate(way.inputs)
            ]


def _pulled_back(seeded: Sequence[tuple[tf.Tensor, tf.Tensor]], inputs: list[tf.Tensor]) -> dict[int, tf.Tensor]:
    """By its place, the gradient of each input that some tensors depend on. Each of those comes with its own."""
    if not seeded:
        return {}
    found = tf.gradients([end for end, _ in seeded], inputs, [seed for _, seed in seeded])
    return {place: dense(gradient) for place, gradient in enumerate(found) if gradient is not None}


def _total(terms: Iterable[tf.Tensor]) -> tf.Tensor:
    first, *others = terms
    return tf.add_n([first, *others]) if others else first
