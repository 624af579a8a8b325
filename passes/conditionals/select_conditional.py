"""An If or a Case on a whole tensor becomes Select."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from graphfix._engine.rules import Context, Outcome, Promise, Restructured, rule
from graphfix._ir import calls
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import CALLS, IFS
from graphfix._ir.paths import walk
from graphfix.passes.conditionals import wording
from graphfix.passes.conditionals.guards import STEEP
from graphfix.passes.conditionals.plan import make_plan, may_be_one
from graphfix.passes.conditionals.replace import check_gradient_can_follow, replace_by_select, replace_result
from graphfix.passes.conditionals.select import guarded, only_element
from graphfix.passes.conditionals.select_gradients import Family
from graphfix.passes.conditionals.select_paths import split_paths
from graphfix.passes.conditionals.traced import (
    CONDITIONALS,
    gradients_beside,
    gradients_elsewhere,
    is_stored_flag,
    lineage,
    relatives,
    wide_selector,
)
from graphfix.passes.conditionals.wording import Obstacle


@rule(wording.RULE, on=CONDITIONALS, promise=Promise.WAS_AN_ERROR)
def select_conditional(node: Node, context: Context) -> Outcome | None:
    """A conditional on a whole tensor selects element by element, as np.where does, and so does its gradient."""
    module, selector = node.graph.module, wide_selector(node) or _scalar_that_xla_rejects(node, context)
    if selector is None or not context.facts.sites.can_run(node.graph) or is_stored_flag(selector, context):
        return None
    if _bring_gradients_together(node, context):
        # Go on at once: another rule that edited the backward branches first could hide their upstream gradients.
        copies = [node, *(copy for copy in context.edit.created if copy.op in CONDITIONALS)]
        outcomes = [outcome for copy in copies if copy.alive and (outcome := select_conditional.apply(copy, context))]
        return Restructured(also=tuple(part for outcome in outcomes for part in (outcome, *outcome.also)))
    mark = len(module.journal)
    try:
        repair = _Repair(context)
        repair.conditional(node, selector, may_split=selector.shape.rank != 0)
        repair.finish()
    except Obstacle as obstacle:
        module.roll_back(mark)
        return _refuse(node, selector, obstacle, context)
    return dataclasses.replace(repair.remarks[0], also=tuple(repair.remarks[1:]))


def _scalar_that_xla_rejects(node: Node, context: Context) -> Value | None:
    """`flag and x > 0` gives a scalar in one branch and a tensor in the other, which XLA cannot compile."""
    functions = calls.bodies(node)
    ranks = ({value.shape.rank for value in column} - {None} for column in zip(*(body.results for body in functions)))
    mixed = node.op in IFS and node.inputs[0].shape.rank == 0 and any(0 in found and len(found) > 1 for found in ranks)
    return node.inputs[0] if mixed and not lineage(node).steps and context.facts.sites.compiles(node) else None


def _bring_gradients_together(node: Node, context: Context) -> bool:
    """A tape puts the gradient of a called function in a function of its own. Inline one level of such calls."""
    module, root = node.graph.module, lineage(node).root
    apart = gradients_elsewhere(module, root)
    parts = [part for part in relatives(module, root) if part in apart or not gradients_beside(part)] if apart else []
    sites = dict.fromkeys(site for part in parts for site in context.facts.sites.of(part.graph))
    plain = [site for site in sites if site.op in CALLS and calls.bodies(site) and not calls.is_compiled(site)]
    for site in plain:
        context.edit.inline_call(site)
        for copy in context.edit.created:
            if copy.op in CONDITIONALS and copy.line is None:
                copy.trace = site.trace
    return bool(plain)


def _refuse(node: Node, selector: Value, obstacle: Obstacle, context: Context) -> Outcome | None:
    if not selector.shape.rank:  # nothing says that it is ever more than a scalar
        return None
    if context.options.offline:
        return obstacle.declined()
    if not may_be_one(selector.shape):
        raise obstacle.error(node.line) from None
    checked = context.edit.emit(only_element, selector, obstacle.error(node.line))
    for member in (node, *gradients_beside(node)):
        context.edit.set_input(member, 0, checked)
    return Restructured(also=(obstacle.declined(),))


class _Repair:
    """One conditional with those nested in it, innermost first, as their results decide how it lines up."""

    def __init__(self, context: Context) -> None:
        self.context, self.edit = context, context.edit
        self.remarks: list[Outcome] = []
        self.replaced: list[Node] = []

    def conditional(self, node: Node, selector: Value, may_split: bool = True) -> None:
        module, given = node.graph.module, selector
        mark, logged, replaced = len(module.journal), len(self.remarks), len(self.replaced)
        if node.op in IFS and selector.dtype != tf.bool:
            selector = self.edit.emit(tf.cast, selector, tf.bool, like=node)
        family = Family(node, self.edit)
        count = len(self.edit.created)
        self._nested(family.branch_nodes)
        nodes = [inner for inner in (*family.branch_nodes, *self.edit.created[count:]) if inner not in self.replaced]
        results = {value: family.branch_values(value) for value in family.results}
        plan = make_plan(selector, list(results.values()), nodes, self.context.facts)
        if plan.splits() and may_split and not family.gradients:
            module.roll_back(mark)
            del self.remarks[logged:], self.replaced[replaced:]
            with_many, finish = split_paths(node, given, self.edit)
            self.conditional(with_many, with_many.graph.args[0].output, may_split=False)
            for old, new, stale in finish():
                replace_result(old, new, stale, self.edit)
            self.replaced.append(node)
            return
        if family.gradients:
            check_gradient_can_follow(plan, results.values())
        self.remarks += [dataclasses.replace(remark, at=node) for remark in plan.remarks]
        for guard in (guard for guard in plan.guards if guard.node.op not in STEEP):  # left to the gradient rules
            operand = self.edit.emit(guarded, selector, guard.node.inputs[1], guard, len(calls.bodies(node)), like=node)
            self.edit.set_input(guard.node, 1, operand)
        reshaped = [old for result, old in enumerate(results) if may_split and result in plan.reshaped]
        if self.context.facts.sites.under_xla(node.graph):  # it cannot compile branches that differ in rank
            reshaped = [old for old in reshaped if len({value.shape.rank for value in results[old]}) == 1]
        lined_up = {
            old: replace_by_select(old, selector, values, alignment, self.context, keeps_one=old in reshaped)
            for (old, values), alignment in zip(results.items(), plan.alignments)
        }
        family.select_gradients(lined_up, {lined_up[old] for old in reshaped})
        self.replaced += [node, *family.gradients]

    def _nested(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if (selector := wide_selector(node)) is not None:
                self.conditional(node, selector)
            elif node.op in CALLS and _holds_conditional(node):
                count = len(self.edit.created)
                for old, new in zip(node.outputs, self.edit.inline(node)):
                    self.edit.replace(old, new)
                self.replaced.append(node)
                self._nested(self.edit.created[count:])

    def finish(self) -> None:
        """Remove what was replaced. Only the values that forward and backward branches share can still be in use."""
        roots = {lineage(node).root for node in self.replaced if node.op in CONDITIONALS}
        pending = self.replaced
        self.edit.module.loosened.update(dict.fromkeys(_optionals_after(pending)))  # a tape leaves some unused
        while pending:
            self.edit.sweep()
            unused = [node for node in pending if not any(value.uses for value in node.outputs)]
            if not unused:
                raise wording.gradient_taken("a loop, another conditional or a compiled function lies between the two")
            for node in unused:
                if node.alive:
                    self.edit.remove(node)
            pending = [node for node in pending if node.alive]
        if any(gradients_elsewhere(self.edit.module, root) for root in roots):
            raise wording.gradient_taken("a loop, another conditional or a compiled function lies between the two")


def _optionals_after(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in walk(nodes, lambda node: filter(_is_optional, node.successors())) if node not in nodes]


def _is_optional(node: Node) -> bool:
    return [value.dtype for value in node.outputs] == [tf.variant]


def _holds_conditional(call: Node) -> bool:
    inside = (node for body in calls.bodies(call) for node in body.nodes.values())
    return any(wide_selector(node) is not None or (node.op in CALLS and _holds_conditional(node)) for node in inside)
