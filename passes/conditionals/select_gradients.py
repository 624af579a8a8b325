"""Part of the select rule: conditionals that a tape already made as the gradients of one that now selects.

Each backward branch is given the upstream gradient of its own elements and zero elsewhere, and the results are added.
"""

import re
from collections.abc import Collection, Mapping

import tensorflow as tf

from graphfix._ir.calls import bodies, operands
from graphfix._ir.edit import Edit
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import skip
from graphfix._ir.paths import walk
from graphfix.passes.conditionals import wording
from graphfix.passes.conditionals.select import narrow, own_share, select
from graphfix.passes.conditionals.traced import gradients_beside, lineage

_SEED = re.compile(r"(?:^|/)grad_ys_(\d+)$")  # the Identity through which a backward branch takes an upstream gradient
_OPTIONALS = ("OptionalFromValue", "OptionalNone")
_NO_GRADIENT = frozenset({"StopGradient", "ZerosLike", "OnesLike"})


class Family:
    """A conditional and its gradients, each with all its branches copied beside it."""

    def __init__(self, forward: Node, edit: Edit) -> None:
        self.forward, self.edit = forward, edit
        self.gradients = gradients_beside(forward)
        self._values: dict[Value, list[Value]] = {}  # for each output of a member: its value in each branch
        self._copies: dict[Node, list[dict[Node, Node]]] = {}
        self._shared: set[Value] = set()  # outputs that only carry a branch's intermediate value to its gradient
        for member in (forward, *self.gradients):
            self._inline(member)
        self.results = [value for value in forward.outputs if value not in self._shared]
        self.branch_nodes = [copy for copies in self._copies[forward] for copy in copies.values()]
        self.branch_nodes += [value.node for result in self.results for value in self._values[result]]

    def branch_values(self, output: Value) -> list[Value]:
        return self._values[output]

    def _inline(self, member: Node) -> None:
        edit, results = self.edit, []
        self._copies[member] = []
        for branch, body in enumerate(bodies(member)):
            count = len(edit.created)
            values = edit.inline(member, body)
            copies = dict(zip((node for node in body.nodes.values() if node.op != ARG), edit.created[count:]))
            self._copies[member].append(copies)
            # The identities keep track of a result that is itself replaced later.
            results.append([edit.emit(tf.identity, value, like=member) for value in values])
            for copy in copies.values() if member is not self.forward else ():
                if copy.op == "OptionalGetValue" and (content := self._content(copy.inputs[0], branch, copy)):
                    edit.replace(copy.output, content)
        for output in member.outputs:
            values = self._values[output] = [branch[output.index] for branch in results]
            real = [value for value in values if skip(value).op != "FakeParam"]
            if len(real) < len(values):  # under XLA, each intermediate value has an output to itself
                edit.replace(output, (real or values)[0])
                self._shared.add(output)
            elif output.dtype == tf.variant and (member is not self.forward or skip(values[0]).op in _OPTIONALS):
                self._shared.add(output)

    def _content(self, optional: Value, branch: int, like: Node) -> Value | None:
        """What an optional holds for one branch. Second derivatives add optionals and make zeros like them."""
        optional = skip(optional)
        if optional in self._values:
            return self._content(self._values[optional][branch], branch, like)
        if optional.op == "OptionalFromValue":
            return optional.node.inputs[0]
        if optional.op not in ("ZerosLike", "AddN"):
            return None
        parts = [self._content(part, branch, like) for part in optional.node.inputs]
        if any(part is None for part in parts):
            return None
        return self.edit.emit(tf.add_n if optional.op == "AddN" else lambda x: tf.zeros_like(x[0]), parts, like=like)

    def select_gradients(self, lined_up: Mapping[Value, Value], keeping_one: Collection[Value]) -> None:
        """`lined_up` has the selector as it was lined up with each result.

        `keeping_one` has those of them under which one element keeps its branch's shape.
        """
        if any(len(lineage(member).steps) > 2 for member in self.gradients):
            raise wording.gradient_taken("it is of third order or higher")
        firsts = {m: self._mask_seeds(m, lined_up) for m in self.gradients if len(lineage(m).steps) == 1}
        for member in self.gradients:
            self._merge(member, {} if member in firsts else self._upstream_gradients(member, firsts), keeping_one)

    def _mask_seeds(self, member: Node, lined_up: Mapping[Value, Value]) -> dict[int, list[Value]]:
        """Returns the selectors that apply to each operand that is an upstream gradient."""
        differentiable = [value for value in self.forward.outputs if _is_differentiable(value)]
        masked: dict[int, list[Value]] = {}
        for branch, (body, copies) in enumerate(zip(bodies(member), self._copies[member])):
            seeds = _seeds(body)
            for position, result in enumerate(differentiable):
                if result not in lined_up:
                    continue
                if position not in seeds or not set(seeds[position].inputs[0].users) <= set(seeds.values()):
                    raise wording.gradient_taken("its upstream gradient is sparse or cannot be found")
                copy, values = copies[seeds[position]], self._values[result]
                share = self.edit.emit(own_share, lined_up[result], copy.inputs[0], values, branch, like=member)
                self.edit.set_input(copy, 0, share)
                masked.setdefault(body.args.index(seeds[position].inputs[0].node), []).append(lined_up[result])
        return masked

    def _upstream_gradients(self, second: Node, firsts: Mapping[Node, dict[int, list[Value]]]) -> dict[Value, Value]:
        """The outputs of a second derivative that belong to an upstream gradient of the first, with their selectors."""
        parents = [member for member in firsts if lineage(member).steps == lineage(second).steps[:1]]
        if not parents:
            raise wording.gradient_taken("its first and second derivatives are in different functions")
        first = max(parents, key=lambda member: len(member.outputs))  # being differentiated gave it more outputs
        masked = firsts[first]
        reaching = {index for body in bodies(first) for index in _reaching_arguments(body)}
        indices = [index for index in range(len(operands(first))) if index in reaching]
        if len(indices) != len(second.outputs) or any(len(set(selectors)) > 1 for selectors in masked.values()):
            raise wording.gradient_taken("the outputs of its second derivative cannot be matched with inputs")
        return {output: masked[index][0] for index, output in zip(indices, second.outputs) if index in masked}

    def _merge(self, member: Node, selected: Mapping[Value, Value], keeping_one: Collection[Value]) -> None:
        outputs = [output for output in member.outputs if output not in self._shared]
        integer = [output.dtype is not None and output.dtype.is_integer for output in outputs] + [False]
        for position, output in enumerate(outputs):
            values = self._values[output]
            if output in selected:
                new = self.edit.emit(select, selected[output], values, like=member)
                if selected[output] in keeping_one:
                    new = self.edit.emit(narrow, selected[output], new, values, like=member)
            elif integer[position + 1]:  # the values or the indices of an IndexedSlices
                new = self.edit.emit(tf.concat, values, 0, like=member)
            else:
                new = values[0] if integer[position] else self.edit.emit(tf.add_n, values, like=member)
            if not new.shape.is_compatible_with(output.shape):
                raise wording.gradient_taken("the number of its sparse rows was fixed then")
            self.edit.replace(output, new)


def _is_differentiable(value: Value) -> bool:
    dtype = value.dtype
    return dtype is not None and (dtype.is_floating or dtype.is_complex or dtype in (tf.variant, tf.resource))


def _seeds(body: Graph) -> dict[int, Node]:
    named = ((_SEED.search(node.name), node) for node in reversed(body.nodes.values()) if node.op == "Identity")
    return {int(match[1]): node for match, node in named if match and node.inputs[0].op == ARG}


def _reaching_arguments(body: Graph) -> set[int]:
    """The arguments for which differentiating the function gives a gradient."""

    def operands(value: Value) -> list[Value]:
        return [] if value.op in _NO_GRADIENT else list(filter(_is_differentiable, value.node.inputs))

    seen = set(walk(filter(_is_differentiable, body.results), operands))
    return {index for index, argument in enumerate(body.args) if argument.output in seen}
