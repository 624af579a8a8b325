"""Which values are used at all, and which may be differentiated later, by an outer tape or once exported."""

import functools
from collections.abc import Callable, Iterable

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.links import sources
from graphfix._analysis.op_kinds import BARRIERS
from graphfix._analysis.provenance import Provenance, Step, carries, is_float
from graphfix._ir.calls import bodies
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import CALLS, IDENTITIES, WHILES, is_pure, is_reference
from graphfix._ir.paths import walk

_NORM_TAIL = IDENTITIES | {"Sqrt", "Pow", "Select", "SelectV2", "Squeeze"}


class Reach:
    """Values made since this was worked out count as used and as exposed."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.module = facts, facts.module
        self._provenance = facts[Provenance]
        self._nodes = [node for graph in self.module.graphs() for node in graph.nodes.values()]

    def is_used(self, node: Node) -> bool:
        return node not in self._unused

    def is_exposed(self, node: Node) -> bool:
        """Whether a gradient may later be taken through the node. No one differentiates a step that trains."""
        return node not in self._hidden and not self._provenance.in_custom_gradient(node)

    def is_differentiated(self, node: Node) -> bool:
        return bool(self.steps(node))

    def steps(self, node: Node) -> list[Step]:
        """The steps that differentiate a forward op, less those whose gradient nobody takes."""
        return [step for step in self._provenance.steps(node) if self.is_used(step.node)]

    def is_model_code(self, node: Node) -> bool:
        """Whether a forward op belongs to the model or its loss, and not to an optimizer or a custom gradient."""
        provenance = self._provenance
        if provenance.in_custom_gradient(node) or provenance.is_backward(node):
            return False
        if self.is_differentiated(node):
            return True
        return self.is_used(node) and not provenance.from_gradient(node.output) and node not in self._only_for_updates

    def _results(self, graph: Graph) -> list[Value]:
        if graph.results or graph.sink.controls or graph.args or graph.origin or graph is not self.module.main:
            return graph.results
        return [value for node in graph.nodes.values() if is_pure(node) for value in node.outputs if not value.uses]

    @functools.cached_property
    def _entries(self) -> list[Graph]:
        return [self.module.main, *(self.module.functions[name] for name in self.module.exported)]

    @functools.cached_property
    def _effects(self) -> list[Node]:
        return [node for node in self._nodes if node.op != ARG and not is_pure(node) and not bodies(node)]

    @functools.cached_property
    def _unused(self) -> set[Node]:
        roots = [value for graph in self._entries for value in self._results(graph)]
        roots += [value for node in self._effects for value in node.inputs]
        roots += [value for node in self.module.main.sink.controls for value in node.outputs if not bodies(node)]
        for node in self._nodes:
            if node.op not in CALLS and (callees := self.module.callees(node)):
                called = bodies(node)  # control flow needs its predicate; any other op, all of its functions
                roots += node.inputs[:1] if called and node.op not in WHILES else []
                roots += called[0].results if called and node.op in WHILES else []
                roots += [] if called else [value for callee in callees for value in callee.results]
        return self._outside(self._ancestors(roots, lambda value: True))

    @functools.cached_property
    def _hidden(self) -> set[Node]:
        provenance = self._provenance
        training = {node.graph for node in self._writes if any(map(provenance.from_gradient, node.inputs))}
        training |= {site.graph for graph in list(training) for site in self.facts.sites.enclosing(graph)}
        results = [value for graph in self._entries if graph not in training for value in self._results(graph)]
        exposed = self._ancestors(results, _differentiable)
        # What the user computes from a gradient is clipping or logging, unless it ends in a scalar such as a penalty.
        scalars = [value for value in results if value.shape.rank == 0 and provenance.from_gradient(value)]
        tails = self._ancestors(scalars, lambda value: value.op in _NORM_TAIL or bool(bodies(value.node)))
        beyond = [operand for value in tails for operand in value.node.inputs if value.op not in _NORM_TAIL]
        penalized = self._ancestors(beyond, _differentiable)
        return self._outside(
            value
            for value in exposed
            if value in penalized or not provenance.from_gradient(value) or provenance.is_backward(value.node)
            or _feeds_backward_op(value, provenance)
        )  # fmt: skip

    @functools.cached_property
    def _writes(self) -> list[Node]:
        return [node for node in self._effects if any(map(_is_variable, node.inputs[:1]))]

    @functools.cached_property
    def _only_for_updates(self) -> set[Node]:
        """Arithmetic on slots and step counts, which is not computed from a gradient but ends in variables alone."""
        provenance, writes = self._provenance, set(self._writes)
        roots = [value for graph in self._entries for value in self._results(graph)]
        roots += [value for node in self._effects if node not in writes for value in node.inputs]
        roots = [value for value in roots if not provenance.from_gradient(value)]
        roots += [step.forward.output for step in map(provenance.step, self._nodes) if step and step.forward.alive]
        return self._outside(self._ancestors(roots, lambda value: not _is_variable(value)))

    def _ancestors(self, roots: Iterable[Value], passes: Callable[[Value], bool]) -> set[Value]:
        """The roots and what they are computed from, across functions. The walk stops where `passes` is false."""

        def earlier(value: Value) -> list[Value]:
            if not passes(value):
                return []
            crossing = value.op in (ARG, "IdentityN") or bodies(value.node)
            return sources(self.facts, value) if crossing else value.node.inputs

        return set(walk(roots, earlier))

    def _outside(self, values: Iterable[Value]) -> set[Node]:
        return set(self._nodes) - {value.node for value in values}


def _differentiable(value: Value) -> bool:
    return carries(value) and value.op not in BARRIERS


def _feeds_backward_op(value: Value, provenance: Provenance) -> bool:
    return is_float(value) and any(map(provenance.is_backward, value.users))


def _is_variable(value: Value) -> bool:
    return value.dtype == tf.resource or is_reference(value)
