"""Inside `build`: the new form of a region, and the gradients that take the place of those in the graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from graphfix._analysis.provenance import SCOPE
from graphfix._engine.rules import FINAL
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Value
from graphfix.passes.gradients.backward.passes import Backward
from graphfix.passes.gradients.backward.patterns import dense
from graphfix.passes.gradients.backward.region import Region, Written
from graphfix.passes.gradients.backward.shortcut import select


@dataclass
class NewForm:
    edit: Edit
    region: Region
    written: Written
    results: list[tf.Tensor]  # the general form, after the usual one if there is a shortcut
    all_sound: tf.Tensor | None = None  # whether the usual one serves
    # By the old value that each replaces: what comes through each of the results, and what comes by other ways.
    _own: dict[Value, Sequence[tf.Tensor]] = field(default_factory=dict)
    _rest: dict[Value, list[tf.Tensor]] = field(default_factory=dict)

    def value(self) -> tf.Tensor:
        return self._chosen([[result] for result in self.results])[0]

    def gradients(self, backward: Backward) -> list[tf.Tensor]:
        """For each input, what takes the place of its `GradientSum` in the graph."""
        tensor, inputs = self.edit.tensor, {x: self.written(x) for x in backward.inputs}
        inner = list(map(self.written, backward.side))

        def through(result: tf.Tensor) -> list[tf.Tensor]:
            found = tf.gradients(result, list(inputs.values()), tensor(backward.upstream), unconnected_gradients="zero")
            return list(map(dense, found))

        with tf.name_scope(SCOPE):
            entering = [_total(map(tensor, parts)) for parts in backward.side.values()]
            sides = _pulled_back(list(zip(inner, entering)), inputs)
            own, totals = list(map(through, self.results)), []
            for (x, part), chosen, *each in zip(backward.inputs.items(), self._chosen(own), *own):
                rest = [*([sides[x]] if x in sides else []), *map(tensor, part.others)]
                totals.append(_total([chosen, *rest]))
                self._own |= dict.fromkeys(part.total, each)
                self._rest |= dict.fromkeys(part.total, rest)
        return totals

    def second_gradients(self, outer: Backward) -> list[tf.Tensor]:
        """The same for a pass that also goes back through the gradients, once `gradients` has made those."""
        tensor, result = self.edit.tensor, self.region.result
        forward = set(map(self.region.name, self.region.inputs))
        inputs = {x: self.written(x) if x in forward else tensor(x) for x in outer.inputs}
        ends = self._own | {result: self.results}
        rest = self._rest | {value: [self.written(value)] for value in outer.side if value is not result}
        entering = {value: [upstream] for value, upstream in outer.upstreams.items()} | outer.side
        with tf.name_scope(SCOPE):
            seeds = {value: _total(map(tensor, parts)) for value, parts in entering.items()}
            sides = _pulled_back([(end, seeds[value]) for value in seeds for end in rest.get(value, ())], inputs)
            # Gates already keep the slopes of each side finite. The mask rules would guard hundreds of products again.
            with tf.name_scope(f"{FINAL}/{SCOPE}/"):
                own = [
                    _pulled_back([(ends[value][side], seeds[value]) for value in seeds if value in ends], inputs)
                    for side in range(len(self.results))
                ]
            # The gradient of an upstream comes round to the result, so it cannot share a conditional with the others.
            reached = [x for x in inputs if any(x in found for found in own)]
            chosen: dict[Value, tf.Tensor] = {}
            for group in ([x for x in reached if x in forward], *([x] for x in reached if x not in forward)):
                each = [[found[x] if x in found else tf.zeros_like(inputs[x]) for x in group] for found in own]
                chosen.update(zip(group, self._chosen(each)))
            terms = {x: [found[x] for found in (chosen, sides) if x in found] for x in inputs}
            return [
                _total([*terms[x], *map(tensor, part.others)] or [tf.zeros_like(inputs[x])])
                for x, part in outer.inputs.items()
            ]

    def _chosen(self, each: Sequence[list[tf.Tensor]]) -> list[tf.Tensor]:
        return each[0] if self.all_sound is None else select(self.all_sound, *each)


def _pulled_back(
    seeded: Sequence[tuple[tf.Tensor, tf.Tensor]], inputs: dict[Value, tf.Tensor]
) -> dict[Value, tf.Tensor]:
    """The gradient of each input that some tensors depend on. Each of those comes with its own gradient."""
    if not seeded:
        return {}
    found = tf.gradients([end for end, _ in seeded], list(inputs.values()), [seed for _, seed in seeded])
    return {value: dense(gradient) for value, gradient in zip(inputs, found) if gradient is not None}


def _total(terms: Iterable[tf.Tensor]) -> tf.Tensor:
    first, *others = terms
    return tf.add_n([first, *others]) if others else first
